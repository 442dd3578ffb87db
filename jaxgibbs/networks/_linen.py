"""The adapter for Flax linen modules."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax
import flax.linen as nn
import jax

from jaxgibbs.networks import _layers, _modes
from jaxgibbs.networks._network import FlaxNetwork, Layers, Network, Variables

_LINEAR = (nn.Dense, nn.DenseGeneral, nn.Einsum, nn.Conv, nn.ConvLocal, nn.ConvTranspose)
_NOT_LAYERS = ("losses", "metrics", "perturbations")


class _Mode(NamedTuple):
    module: nn.Module
    kwargs: dict[str, Any]
    switched: bool  # whether anything tells the module which mode this is


def from_linen(
    module: nn.Module,
    *,
    train_kwargs: Mapping[str, Any] | None = None,
    eval_kwargs: Mapping[str, Any] | None = None,
    logits: Callable[[Any], jax.Array] | None = None,
) -> Network:
    """Adapts an unmodified linen module. Its own trained variables serve as they are.

    Its layers are the arrays that it sows, in the order of computation. If it sows none, they are
    the inputs of each Dense or Conv after the first, without duplicates, named as `"Dense_1:in"`.

    Args:
        module: an instance, whose `__call__` takes a batch of inputs.
        train_kwargs: further arguments of `__call__` in training. A switch needs none if it is an
            argument or a field named `train`, `training`, `is_training`, `deterministic` or
            `use_running_average`.
        eval_kwargs: the same for measuring, with dropout off and statistics fixed.
        logits: takes the module's output to its logits, if it returns something else.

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
    training = _mode(module, train_kwargs, "train_kwargs", training=True)
    evaluation = _mode(module, eval_kwargs, "eval_kwargs", training=False)
    return FlaxNetwork.adapted(
        init=functools.partial(_init_linen, training.module, training.kwargs),
        apply=functools.partial(_apply, evaluation, logits),
        train=functools.partial(_train, training, logits),
    )


def _mode(module: nn.Module, given: Any, option: str, *, training: bool) -> _Mode:
    switches = _modes.switches(training=training)
    # Flax's custom is that a switch comes either as a field or as an argument, never as both.
    offered = {name: on for name, on in switches.items() if _fields(module).get(name) is None}
    kwargs = _modes.call_kwargs(module, offered, given, option)
    changes = _switched_fields(module, {n: on for n, on in switches.items() if n not in kwargs})
    return _Mode(module.clone(**changes), kwargs, given is not None or bool(kwargs or changes))


def _fields(holder: Any) -> dict[str, Any]:
    fields = dataclasses.fields(holder)
    return {f.name: getattr(holder, f.name) for f in fields if f.init and f.name != "parent"}


def _switched_fields(holder: Any, switches: dict[str, bool]) -> dict[str, Any]:
    """New values for a dataclass's switches, and for any configuration in it that has some."""
    changes: dict[str, Any] = {}
    for name, value in _fields(holder).items():
        is_config = dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module)
        if name in switches and isinstance(value, bool | None):
            changes[name] = switches[name]
        elif is_config and (inner := _switched_fields(value, switches)):
            changes[name] = dataclasses.replace(value, **inner)
    return changes


def _init_linen(module: nn.Module, kwargs: dict[str, Any], key: jax.Array, x: Any) -> Variables:
    variables = module.init({"params": key, "dropout": jax.random.fold_in(key, 1)}, x, **kwargs)
    return _without_sown(module, kwargs, variables, x)


def _apply(mode: _Mode, select: Any, variables: Variables, x: Any, *, hidden: bool) -> Layers:
    variables = _without_sown(mode.module, mode.kwargs, variables, x)

    def sowing() -> tuple[jax.Array, list[Any]]:
        fresh = flax.core.DenyList([*variables, "params", *_NOT_LAYERS])
        output, sown = mode.module.apply(variables, x, mutable=fresh, **mode.kwargs)
        # A collection that the module needs would have been initialised anew, without a word.
        others = [name for name in sown if name != "intermediates"]
        if others and not _runs(mode.module, mode.kwargs, variables, x):
            raise ValueError(f"The variables lack some of {others}. Pass all that the model has.")
        return _layers.checked_logits(output, select), list(sown.values())

    def watching(watch: _layers.Watcher) -> jax.Array:
        def intercept(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            if isinstance(context.module, _LINEAR) and context.method_name == "__call__":
                watch("/".join(context.module.path), (*args, *kwargs.values())[0])
            return call(*args, **kwargs)

        with nn.intercept_methods(intercept):
            return _layers.checked_logits(mode.module.apply(variables, x, **mode.kwargs), select)

    try:
        return _layers.find_layers(sowing, watching, hidden=hidden)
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

    def is_state(name: str) -> bool:
        if name in ("params", "batch_stats", "intermediates"):
            return name != "intermediates"
        return not _runs(module, kwargs, {n: v for n, v in variables.items() if n != name}, x)

    return {name: collection for name, collection in variables.items() if is_state(name)}


def _runs(module: nn.Module, kwargs: dict[str, Any], variables: Variables, x: Any) -> bool:
    """Whether the module needs no other collections than these."""
    key = jax.random.key(0)
    options = {"rngs": {"params": key, "dropout": key}, "mutable": list(variables), **kwargs}
    try:
        jax.eval_shape(lambda: module.apply(variables, x, **options))
    except (flax.errors.ScopeCollectionNotFound, flax.errors.ModifyScopeVariableError):
        return False
    return True
