"""The adapter for Flax NNX models. NNX is imported only when one is adapted."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs import _batching, _checks
from jaxgibbs.networks import _layers, _modes
from jaxgibbs.networks._network import FlaxNetwork, Layers, Network, Variables

_WATCHER: contextvars.ContextVar[_layers.Watcher] = contextvars.ContextVar("watcher")


class _Mode(NamedTuple):
    """A model without its arrays, and how to call it."""

    graph: Any
    scratch: Any  # the shapes of its random streams and intermediates, which each call makes anew
    kwargs: dict[str, Any]
    takes_rngs: bool
    select: Callable[[Any], jax.Array] | None
    training: bool
    switched: bool  # whether an argument tells the model which mode this is


class _Outcome(NamedTuple):
    logits: jax.Array
    variables: Variables
    sown: list[Any]


def from_nnx(
    model: Any,
    *,
    train_kwargs: Mapping[str, Any] | None = None,
    eval_kwargs: Mapping[str, Any] | None = None,
    logits: Callable[[Any], jax.Array] | None = None,
) -> Network:
    """Adapts an unmodified NNX model, which is itself never changed.

    Layers are found as by `from_linen`, and named as `"linear2:in"`. Switches that are attributes
    are set in every submodule, as by `train()` and `eval()`. Random streams get new keys each step.

    Args:
        model: a function `rngs -> model`, which gives each seed fresh weights. Or an instance:
            then `init` ignores its key, and returns the weights that the model has now.
        train_kwargs: as in `from_linen`. A `__call__` that takes `rngs` is given them.
        eval_kwargs: as in `from_linen`.
        logits: as in `from_linen`.

    Examples:
        >>> from flax import nnx
        >>> def make(rngs):
        ...     first, second = nnx.Linear(3, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)
        ...     return nnx.Sequential(first, nnx.relu, second)
        >>> net, x = from_nnx(make), jnp.ones((5, 3))
        >>> list(net.apply(net.init(jax.random.key(0), x), x))
        ['layers/2:in', 'logits']
    """
    from flax import nnx

    model = nnx.clone(model) if isinstance(model, nnx.Module) else model
    modes = []

    def inspect_model(key: jax.Array) -> None:
        example = _instance(model, key)
        graph, scratch, *_ = nnx.split(example, _scratch_kinds(), ...)
        shapes = jax.eval_shape(lambda: nnx.to_pure_dict(scratch))
        for training, given, option in [
            (True, train_kwargs, "train_kwargs"),
            (False, eval_kwargs, "eval_kwargs"),
        ]:
            offered = {**_modes.switches(training=training), "rngs": None}
            kwargs = _modes.call_kwargs(example, offered, given, option)
            takes_rngs = "rngs" in kwargs and "rngs" not in (given or {})
            if takes_rngs:
                del kwargs["rngs"]
            switched = given is not None or bool(kwargs)
            modes.append(_Mode(graph, shapes, kwargs, takes_rngs, logits, training, switched))

    # Under a trace, making a model costs no memory.
    jax.eval_shape(inspect_model, jax.random.key(0))
    return FlaxNetwork.adapted(
        init=functools.partial(_init_nnx, model),
        apply=functools.partial(_apply, modes[1]),
        train=functools.partial(_train, modes[0]),
    )


def nnx_variables(model: Any) -> Variables:
    """An NNX model's arrays as they are now, in the form that its adapted network takes.

    They are plain dicts under `"params"`, `"batch_stats"` and, for any others, `"state"`. To put
    them back, call `nnx.update(model, *variables.values())`.
    """
    from flax import nnx

    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be a flax.nnx.Module, but is of type {type(model).__name__}.")
    _, *states = nnx.state(model, _scratch_kinds(), nnx.Param, nnx.BatchStat, ...)
    named = zip(("params", "batch_stats", "state"), states, strict=True)
    return {name: nnx.to_pure_dict(state) for name, state in named if state or name == "params"}


def _scratch_kinds() -> Any:
    from flax import nnx

    return nnx.RngState, nnx.Intermediate


def _instance(factory: Any, key: jax.Array) -> Any:
    from flax import nnx

    if isinstance(factory, nnx.Module):
        return factory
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
    # NNX takes a bare array for data, but a traced one for a constant.
    for _, module in nnx.iter_modules(model):
        for name, value in list(vars(module).items()):
            if _checks.is_traced(value):
                setattr(module, name, nnx.data(value))
    return model


def _init_nnx(model: Any, key: jax.Array, x: Any) -> Variables:
    return nnx_variables(_instance(model, key))


def _train(mode: _Mode, key: jax.Array, variables: Variables, x: Any) -> tuple[Any, Variables]:
    from flax import nnx

    if not mode.switched:
        # The model's own code can override the attributes, through an argument that we do not know.
        model = _merged(mode, key, variables)
        layers = [layer for _, layer in nnx.iter_modules(model)]
        dropouts = list(filter(_modes.has_dropout, layers))
        norms = [layer for layer in layers if isinstance(layer, nnx.BatchNorm)]
        if dropouts and not _is_random(mode, variables, x):
            raise _modes.no_switch(model, dropouts[0])
        if norms and not _updates(mode, variables, x):
            raise _modes.no_switch(model, norms[0])
    outcome = _run(mode, key, variables, x)
    return outcome.logits, outcome.variables


def _apply(mode: _Mode, variables: Variables, x: Any, *, hidden: bool) -> Layers:
    key, random = jax.random.key(0), _is_random(mode, variables, x)
    if random or _updates(mode, variables, x):
        raise ValueError(
            f"The model {'draws random numbers' if random else 'updates its variables'} in "
            "evaluation mode. Give eval_kwargs that turn dropout off and fix the statistics."
        )

    def sowing() -> tuple[jax.Array, list[Any]]:
        outcome = _run(mode, key, variables, x)
        return outcome.logits, outcome.sown

    def watching(watch: _layers.Watcher) -> jax.Array:
        token = _WATCHER.set(watch)
        try:
            return _run(mode, key, variables, x, watched=True).logits
        finally:
            _WATCHER.reset(token)

    return _layers.find_layers(sowing, watching, hidden=hidden)


def _run(
    mode: _Mode, key: jax.Array, variables: Variables, x: Any, *, watched: bool = False
) -> _Outcome:
    """Calls a fresh copy of the model."""
    from flax import nnx

    state_key, call_key = jax.random.split(key)
    model = _merged(mode, state_key, variables)
    if watched:
        _watch_linear_layers(model)

    def call(model: Any) -> Any:
        for _, module in nnx.iter_modules(model):
            # capture gives every module this attribute, which a Dict would count as an entry.
            if isinstance(module, nnx.Dict) and "__captures__" in vars(module):
                delattr(module, "__captures__")
        return model(x, **mode.kwargs, **({"rngs": nnx.Rngs(call_key)} if mode.takes_rngs else {}))

    kinds: Any = [nnx.Intermediate, *nnx.Intermediate.__subclasses__()]
    output, *sown = nnx.capture(call, *kinds)(model)
    logits = _layers.checked_logits(output, mode.select)
    return _Outcome(logits, nnx_variables(model), [nnx.to_pure_dict(each) for each in sown])


def _merged(mode: _Mode, key: jax.Array, variables: Variables) -> Any:
    """A model in this mode, whose every random stream has a key of its own."""
    from flax import nnx

    shapes, structure = jax.tree.flatten(mode.scratch)
    scratch = [
        jax.random.split(jax.random.fold_in(key, index), each.shape)
        if jnp.issubdtype(each.dtype, jax.dtypes.prng_key)
        else jnp.zeros(each.shape, each.dtype)
        for index, each in enumerate(shapes)
    ]
    model: Any = nnx.merge(mode.graph, jax.tree.unflatten(structure, scratch), *variables.values())
    for _, module in nnx.iter_modules(model):
        for name, value in _modes.switches(training=mode.training).items():
            if name in vars(module) and isinstance(getattr(module, name), bool | None):
                setattr(module, name, value)
    return model


def _is_random(mode: _Mode, variables: Variables, x: Any) -> bool:
    return _batching.depends_on(jax.random.key(0), lambda key: _run(mode, key, variables, x).logits)


def _updates(mode: _Mode, variables: Variables, x: Any) -> bool:
    return _batching.depends_on(x, lambda x: _run(mode, jax.random.key(0), variables, x).variables)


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

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        _WATCHER.get()(self.watched_as, (*args, *kwargs.values())[0])
        return kind.__call__(self, *args, **kwargs)

    return type(kind)(kind.__name__, (kind,), {"__call__": call})
