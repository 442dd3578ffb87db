"""The adapter for Flax linen modules."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax
import flax.linen as nn
import jax

from jaxgibbs.networks import _layers, _modes
from jaxgibbs.networks._network import Layers, Network, Variables

_LINEAR = (nn.Dense, nn.DenseGeneral, nn.Einsum, nn.Conv, nn.ConvLocal, nn.ConvTranspose)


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
    return Network(
        init=functools.partial(_init_linen, training.module, training.kwargs),
        apply=jax.jit(functools.partial(_apply, evaluation, logits)),
        train=jax.jit(functools.partial(_train, training, logits)),
    )


def _mode(module: nn.Module, given: Any, option: str, *, training: bool) -> _Mode:
    switches = _modes.switches(training=training)
    fields = {field.name: getattr(module, field.name) for field in dataclasses.fields(module)}
    # Flax's custom is that a switch comes either as a field or as an argument, never as both.
    offered = {name: value for name, value in switches.items() if fields.get(name) is None}
    kwargs = _modes.call_kwargs(module, offered, given, option)
    changes: dict[str, Any] = {
        name: value
        for name, value in switches.items()
        if name in fields and isinstance(fields[name], bool | None) and name not in kwargs
    }
    switched = given is not None or bool(kwargs or changes)
    return _Mode(module.clone(**changes), kwargs, switched)


def _init_linen(module: nn.Module, kwargs: dict[str, Any], key: jax.Array, x: Any) -> Variables:
    rngs = {"params": key, "dropout": jax.random.fold_in(key, 1)}
    return _without_sown(module.init(rngs, x, **kwargs))


def _apply(mode: _Mode, select: Any, variables: Variables, x: Any) -> Layers:
    variables = _without_sown(variables)

    def sowing() -> tuple[jax.Array, list[Any]]:
        fresh = flax.core.DenyList([*variables, "params", "perturbations"])
        output, sown = mode.module.apply(variables, x, mutable=fresh, **mode.kwargs)
        if "batch_stats" in sown:
            raise ValueError('The variables lack "batch_stats". Pass all that the model has.')
        return _layers.checked_logits(output, select), list(sown.values())

    def watching(watch: _layers.Watcher) -> jax.Array:
        def intercept(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            if isinstance(context.module, _LINEAR) and context.method_name == "__call__":
                watch("/".join(context.module.path), args[0] if args else kwargs["inputs"])
            return call(*args, **kwargs)

        with nn.intercept_methods(intercept):
            return _layers.checked_logits(mode.module.apply(variables, x, **mode.kwargs), select)

    try:
        return _layers.find_layers(sowing, watching)
    except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
        raise ValueError(
            f"{type(mode.module).__name__} draws random numbers or updates its variables in "
            "evaluation mode. Give eval_kwargs that turn dropout off and fix the statistics."
        ) from error


def _train(
    mode: _Mode, select: Any, key: jax.Array, variables: Variables, x: Any
) -> tuple[jax.Array, Variables]:
    def require_switch(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if not mode.switched and isinstance(context.module, nn.Dropout | nn.BatchNorm):
            raise ValueError(
                f"{type(mode.module).__name__} has a {type(context.module).__name__}, but no known "
                "switch for training mode. Give train_kwargs and eval_kwargs, or train_kwargs={} "
                "to train it as it is."
            )
        return call(*args, **kwargs)

    variables = _without_sown(variables)
    # Flax takes any stream that is not named here from "params".
    rngs = dict(zip(("params", "dropout"), jax.random.split(key), strict=True))
    state = [name for name in variables if name != "params"]
    with nn.intercept_methods(require_switch):
        output, updated = mode.module.apply(variables, x, rngs=rngs, mutable=state, **mode.kwargs)
    return _layers.checked_logits(output, select), {**variables, **updated}


def _without_sown(variables: Variables) -> dict[str, Any]:
    """Drops what an earlier call left behind: it is no state, and would grow with every call."""

    def is_sown(name: str, collection: Any) -> bool:
        entries = jax.tree.leaves(collection, is_leaf=lambda node: isinstance(node, tuple))
        tuples = bool(entries) and all(isinstance(entry, tuple) for entry in entries)
        return name in ("intermediates", "perturbations") or (tuples and name != "params")

    return {name: each for name, each in variables.items() if not is_sown(name, each)}
