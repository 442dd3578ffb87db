"""The adapter for Flax linen modules."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import flax
import flax.linen as nn
import jax

from jaxgibbs._core import _fingerprint
from jaxgibbs.networks import _layers, _modes
from jaxgibbs.networks._network import Layers, ModuleNetwork, Network, Variables

_LINEAR = (nn.Dense, nn.DenseGeneral, nn.Einsum, nn.Conv, nn.ConvLocal, nn.ConvTranspose)
_NOT_LAYERS = ("losses", "metrics", "perturbations")
_MISSING_STATE = (flax.errors.ScopeCollectionNotFound, flax.errors.ModifyScopeVariableError)


class _Mode(NamedTuple):
    module: nn.Module
    kwargs: dict[str, Any]
    switched: bool  # whether anything tells the module which mode this is
    unclear: bool = False  # whether its fixed statistics may be meant for evaluation only


def from_linen(
    module: nn.Module,
    *,
    train_kwargs: Mapping[str, Any] | None = None,
    eval_kwargs: Mapping[str, Any] | None = None,
    logits: Callable[[Any], jax.Array] | None = None,
    blocks: type | Sequence[type] | None = None,
) -> Network:
    """Adapts an unmodified linen module. Its own trained variables serve as they are.

    Its layers are the arrays that it sows, in the order of computation. If it sows none, they are
    the inputs of each Dense or Conv after the first, and always that of the last. They are named
    as `"Dense_1:in"`. A layer inside a `scan` has no single input, and is left out.

    Args:
        module: an instance, whose `__call__` takes a batch of inputs: an array, or a pytree.
        train_kwargs: further arguments of `__call__` in training. A switch needs none if it is an
            argument or a field named `train`, `training`, `is_training`, `deterministic` or
            `use_running_average`. A field that freezes the statistics is never switched, and with
            `{}` no field that is set.
        eval_kwargs: the same for measuring, with dropout off and statistics fixed.
        logits: takes the module's output to its logits, if it returns something else.
        blocks: a class of submodule, or several, such as a residual block. The layers are then
            their outputs, named as `"Block_0:out"`.

    Returns:
        A `Network` whose variables are the module's own.

    Examples:
        >>> net = from_linen(nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)]))
        >>> x = jax.numpy.ones((5, 3))
        >>> list(net.apply(net.init(jax.random.key(0), x), x))
        ['layers_2:in', 'logits']
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            "module must be an instance of flax.linen.Module, as in from_linen(MyModel()), but is "
            f"of type {type(module).__name__}. For NNX, use from_nnx."
        )
    training, evaluation = _training(module, train_kwargs), _evaluation(module, eval_kwargs)
    return ModuleNetwork(
        init=functools.partial(_init_linen, training.module, training.kwargs),
        apply=jax.jit(
            functools.partial(_apply, evaluation, logits, _layers.checked_blocks(blocks))
        ),
        train=jax.jit(functools.partial(_train, training, logits)),
    )


def _evaluation(module: nn.Module, given: Any) -> _Mode:
    switches = _modes.switches(training=False)
    kwargs = _call_kwargs(module, switches, given, "eval_kwargs")
    unset = {name: on for name, on in switches.items() if name not in kwargs}
    return _Mode(module.clone(**_switched_fields(module, unset)), kwargs, switched=True)


def _training(module: nn.Module, given: Any) -> _Mode:
    switches = _modes.switches(training=True)
    kwargs = _call_kwargs(module, switches, given, "train_kwargs")
    unset = {name: on for name, on in switches.items() if name not in kwargs}
    found = [(name, value) for name, value in _switch_values(module) if name in unset]
    # Where something already asks for training, a field that says otherwise freezes its part.
    trains = len(unset) < len(switches) or any(value == unset[name] for name, value in found)
    frozen = {
        name
        for name, value in found
        if name in _modes.FREEZING and value and (trains or ("use_running_average", True) in found)
    }
    if given == {}:
        frozen = {name for name, value in found if value is not None}
    changes = _switched_fields(module, {n: on for n, on in unset.items() if n not in frozen})
    switched = given is not None or bool(kwargs or found)
    unclear = bool(frozen) and not trains and given is None
    return _Mode(module.clone(**changes), kwargs, switched, unclear)


def _call_kwargs(module: nn.Module, switches: dict[str, bool], given: Any, option: str) -> Any:
    # Flax's custom is that a switch comes either as a field or as an argument, never as both.
    offered = {name: on for name, on in switches.items() if _fields(module).get(name) is None}
    return _modes.call_kwargs(module, offered, given, option)


def _fields(holder: Any) -> dict[str, Any]:
    fields = dataclasses.fields(holder)
    return {f.name: getattr(holder, f.name) for f in fields if f.init and f.name != "parent"}


def _is_config(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module)


def _switch_values(holder: Any) -> Iterator[tuple[str, bool | None]]:
    for name, value in _fields(holder).items():
        if _modes.is_switch(name, value):
            yield name, value
        elif _is_config(value):
            yield from _switch_values(value)


def _switched_fields(holder: Any, switches: dict[str, bool]) -> dict[str, Any]:
    """New values for a dataclass's switches, and for any configuration in it that has some."""
    changes: dict[str, Any] = {}
    for name, value in _fields(holder).items():
        if name in switches and _modes.is_switch(name, value):
            changes[name] = switches[name]
        elif _is_config(value) and (inner := _switched_fields(value, switches)):
            changes[name] = dataclasses.replace(value, **inner)
    return changes


def _init_linen(module: nn.Module, kwargs: dict[str, Any], key: jax.Array, x: Any) -> Variables:
    variables = module.init({"params": key, "dropout": jax.random.fold_in(key, 1)}, x, **kwargs)
    return _without_sown(module, kwargs, variables, x)


def _apply(
    mode: _Mode, select: Any, blocks: _layers.Blocks, variables: Variables, x: Any
) -> Layers:
    variables = _without_sown(mode.module, mode.kwargs, variables, x)

    def call(mutable: Any) -> tuple[jax.Array, Any]:
        output, made = mode.module.apply(variables, x, mutable=mutable, **mode.kwargs)
        return _layers.checked_logits(output, select), made

    def sowing() -> tuple[jax.Array, list[Any]]:
        logits, sown = call(flax.core.DenyList([*variables, "params", *_NOT_LAYERS]))
        # A collection that the module reads would have been initialised anew, without a word.
        # So where there may be one, the logits come from the call that the user would make.
        if others := [name for name in sown if name != "intermediates"]:
            sown = jax.tree.map(lambda value: None if value is logits else value, sown)
            try:
                logits, _ = call([])
            except _MISSING_STATE:
                raise ValueError(
                    f"The variables lack some of {others}. Pass all that the model has."
                ) from None
        return logits, list(sown.values())

    def marking() -> jax.Array:
        running: list[tuple[str, ...]] = []

        def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
            layer = context.module
            wanted = isinstance(layer, blocks or _LINEAR) and context.method_name == "__call__"
            # A subclass, such as `nn.remat` makes, calls its parent, but is one block.
            if not wanted or (blocks and layer.path in running):
                return method(*args, **kwargs)
            name = "/".join(layer.path) or type(layer).__name__
            running.append(layer.path)
            output = _layers.marked_call(name, method, args, kwargs, is_block=bool(blocks))
            running.pop()
            return output

        with nn.intercept_methods(intercept):
            # A collection that no model has, so that nn.jit reuses no trace that lacks the marks.
            return call([__name__])[0]

    try:
        return _layers.find_layers(sowing, marking, blocks)
    except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
        raise ValueError(
            f"{type(mode.module).__name__} draws random numbers or updates its variables in "
            "evaluation mode. Give eval_kwargs that turn dropout off and fix the statistics."
        ) from error


def _train(
    mode: _Mode, select: Any, key: jax.Array, variables: Variables, x: Any
) -> tuple[jax.Array, Variables]:
    def require_switch(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if not mode.switched and (isinstance(layer, nn.BatchNorm) or _modes.has_dropout(layer)):
            raise _modes.no_switch(mode.module, layer)
        return call(*args, **kwargs)

    if mode.unclear:
        raise _modes.in_evaluation_mode(
            mode.module, "make it with all of its switches set for training"
        )
    variables = _without_sown(mode.module, mode.kwargs, variables, x)
    # Flax takes any stream that is not named here from "params".
    rngs = dict(zip(("params", "dropout"), jax.random.split(key), strict=True))
    state = [name for name in variables if name != "params"]
    with nn.intercept_methods(require_switch):
        output, updated = mode.module.apply(variables, x, rngs=rngs, mutable=state, **mode.kwargs)
    return _layers.checked_logits(output, select), {**variables, **updated}


def _without_sown(
    module: nn.Module, kwargs: dict[str, Any], variables: Variables, x: Any
) -> dict[str, Any]:
    """Drops what an earlier call left behind: it is no state, and would grow with every call."""

    def output(left_out: str | None, variables: Variables, x: Any) -> Any:
        key, kept = jax.random.key(0), {n: v for n, v in variables.items() if n != left_out}
        rngs = {"params": key, "dropout": key}
        return module.apply(kept, x, rngs=rngs, mutable=list(kept), **kwargs)[0]

    def is_state(name: str) -> bool:
        if name in ("params", "batch_stats", "intermediates", "perturbations"):
            return name in ("params", "batch_stats")
        try:
            without = _fingerprint.of_function(functools.partial(output, name), variables, x)
        except _MISSING_STATE:
            return True
        whole = _fingerprint.of_function(functools.partial(output, None), variables, x)
        return without.checksum != whole.checksum

    return {name: collection for name, collection in variables.items() if is_state(name)}
