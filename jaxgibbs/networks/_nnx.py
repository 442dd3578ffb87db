"""The adapter for Flax NNX models. NNX is imported only when one is adapted."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs.networks import _layers, _modes
from jaxgibbs.networks._network import Layers, Network, Variables

_WATCHER: contextvars.ContextVar[_layers.Watcher] = contextvars.ContextVar("watcher")


class _Mode(NamedTuple):
    """A model without its arrays, and how to call it."""

    graph: Any
    rng_shapes: Any
    kwargs: dict[str, Any]
    select: Callable[[Any], jax.Array] | None
    training: bool


def from_nnx(
    model: Any,
    *,
    train_kwargs: Mapping[str, Any] | None = None,
    eval_kwargs: Mapping[str, Any] | None = None,
    logits: Callable[[Any], jax.Array] | None = None,
) -> Network:
    """Adapts an unmodified NNX model, which is itself never changed.

    Layers are found as by `from_linen`, and named as `"linear2:in"`. The modes are those of the
    model's own `train()` and `eval()`, and its random streams are keyed anew at every step.

    Args:
        model: a function `rngs -> model`, which gives each seed fresh weights. Or an instance:
            then `init` ignores its key, and returns the weights that the model has now.
        train_kwargs: as in `from_linen`. A `__call__` that takes `rngs` is given them.
        eval_kwargs: as in `from_linen`.
        logits: as in `from_linen`.

    >>> from flax import nnx
    >>> def make(rngs):
    ...     first, second = nnx.Linear(3, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)
    ...     return nnx.Sequential(first, nnx.relu, second)
    >>> net, x = from_nnx(make), jnp.ones((5, 3))
    >>> list(net.apply(net.init(jax.random.key(0), x), x))
    ['layers/2:in', 'logits']
    """
    from flax import nnx

    if isinstance(model, nnx.Module):
        model = example = nnx.clone(model)
    else:
        example = nnx.eval_shape(lambda: _build(model, jax.random.key(0)))
    graph, rngs, *_ = nnx.split(example, nnx.RngState, ...)
    rng_shapes = jax.eval_shape(lambda leaves: leaves, nnx.to_pure_dict(rngs))

    def mode(given: Any, option: str, *, training: bool) -> _Mode:
        offered = {**_modes.switches(training=training), "rngs": None}
        kwargs = _modes.call_kwargs(example, offered, given, option)
        return _Mode(graph, rng_shapes, kwargs, logits, training)

    return Network(
        init=functools.partial(_init_nnx, model),
        apply=jax.jit(functools.partial(_apply, mode(eval_kwargs, "eval_kwargs", training=False))),
        train=jax.jit(functools.partial(_train, mode(train_kwargs, "train_kwargs", training=True))),
    )


def nnx_variables(model: Any) -> Variables:
    """An NNX model's arrays as they are now, in the form that its adapted network takes.

    They are plain dicts under `"params"`, `"batch_stats"` and, for any others, `"state"`. To put
    them back, call `nnx.update(model, *variables.values())`.
    """
    from flax import nnx

    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be a flax.nnx.Module, but is of type {type(model).__name__}.")
    _, *states = nnx.state(model, nnx.RngState, nnx.Param, nnx.BatchStat, ...)
    named = zip(("params", "batch_stats", "state"), states, strict=True)
    return {name: nnx.to_pure_dict(state) for name, state in named if state or name == "params"}


def _build(factory: Any, key: jax.Array) -> Any:
    from flax import nnx

    advice = (
        "model must be a flax.nnx.Module, or a function that makes one, as in "
        "from_nnx(lambda rngs: MyModel(10, rngs=rngs)). For linen, use from_linen."
    )
    try:
        # An NNX class shows only (*args, **kwargs).
        by_name = {"rngs", "kwargs"} & set(inspect.signature(factory).parameters)
        model = factory(rngs=nnx.Rngs(key)) if by_name else factory(nnx.Rngs(key))
    except Exception as error:
        raise TypeError(f"{advice} Calling it with rngs failed: {error}") from error
    if not isinstance(model, nnx.Module):
        raise TypeError(f"{advice} It made a {type(model).__name__}.")
    return model


def _init_nnx(model: Any, key: jax.Array, x: Any) -> Variables:
    from flax import nnx

    return nnx_variables(model if isinstance(model, nnx.Module) else _build(model, key))


def _train(mode: _Mode, key: jax.Array, variables: Variables, x: Any) -> tuple[Any, Variables]:
    logits, updated, _ = _run(mode, key, variables, x)
    return logits, updated


def _apply(mode: _Mode, variables: Variables, x: Any) -> Layers:
    key = jax.random.key(0)
    random = _depends_on(key, lambda key: _run(mode, key, variables, x)[0])
    if random or _depends_on(x, lambda x: _run(mode, key, variables, x)[1]):
        raise ValueError(
            f"The model {'draws random numbers' if random else 'updates its variables'} in "
            "evaluation mode. Give eval_kwargs that turn dropout off and fix the statistics."
        )

    def watching(watch: _layers.Watcher) -> jax.Array:
        token = _WATCHER.set(watch)
        try:
            return _run(mode, key, variables, x, watched=True)[0]
        finally:
            _WATCHER.reset(token)

    return _layers.find_layers(lambda: _run(mode, key, variables, x)[::2], watching)


def _run(
    mode: _Mode, key: jax.Array, variables: Variables, x: Any, *, watched: bool = False
) -> tuple[jax.Array, Variables, list[Any]]:
    """Calls a fresh copy of the model. Returns its logits, its variables, and what it sowed."""
    from flax import nnx

    state_key, call_key = jax.random.split(key)
    model: Any = nnx.merge(mode.graph, _seeded(state_key, mode.rng_shapes), *variables.values())
    (model.train if mode.training else model.eval)(training=mode.training)
    if watched:
        _watch_linear_layers(model)
    kwargs = mode.kwargs
    if kwargs.get("rngs", "not taken") is None:
        kwargs = kwargs | {"rngs": nnx.Rngs(call_key)}
    kinds: Any = [nnx.Intermediate, *nnx.Intermediate.__subclasses__()]
    output, *sown = nnx.capture(model, *kinds)(x, **kwargs)
    logits = _layers.checked_logits(output, mode.select)
    return logits, nnx_variables(model), [nnx.to_pure_dict(each) for each in sown]


def _seeded(key: jax.Array, rng_shapes: Any) -> Any:
    """Every random stream with a key of its own, and a count of zero."""
    shapes, structure = jax.tree.flatten(rng_shapes)
    leaves = (
        jnp.zeros(each.shape, each.dtype)
        if jnp.issubdtype(each.dtype, jnp.integer)
        else jax.random.split(jax.random.fold_in(key, index), each.shape)
        for index, each in enumerate(shapes)
    )
    return jax.tree.unflatten(structure, leaves)


def _depends_on(argument: jax.Array, function: Callable[[jax.Array], Any]) -> bool:
    """Whether any output depends on the argument, which vmap finds out without computing."""
    found = []

    @jax.custom_batching.custom_vmap
    def probe(outputs: Any) -> Any:
        return outputs

    @probe.def_vmap
    def _(size: int, batched: list[Any], outputs: Any) -> tuple[Any, Any]:
        found.append(True)
        return outputs, batched[0]

    jax.eval_shape(jax.vmap(lambda each: probe(function(each))), argument[None])
    return bool(found)


def _watch_linear_layers(model: Any) -> None:
    from flax import nnx

    linear: Any = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Conv, nnx.ConvTranspose)
    for path, module in nnx.iter_modules(model):
        if isinstance(module, linear):
            module.watched_as = "/".join(map(str, path))
            kind: Any = type(module)
            module.__class__ = _watched(kind)


@functools.cache
def _watched(kind: Any) -> type:
    """NNX has no interceptors, so a copy's layers become instances of this subclass."""

    def call(self: Any, inputs: jax.Array, *args: Any, **kwargs: Any) -> Any:
        _WATCHER.get()(self.watched_as, inputs)
        return kind.__call__(self, inputs, *args, **kwargs)

    return type(kind)(kind.__name__, (kind,), {"__call__": call})
