"""The adapter for Flax NNX models. NNX is imported only when one is adapted."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxgibbs._core import _batching, _checks
from jaxgibbs.networks import _layers, _modes, _nnx_check
from jaxgibbs.networks._network import Layers, ModuleNetwork, Network, Variables
from jaxgibbs.networks._nnx_copy import Blueprint, mark_layers, nnx_variables


class _Mode(NamedTuple):
    """How to make a model and call it."""

    blueprint: Blueprint
    kwargs: dict[str, Any]
    takes_rngs: bool
    select: Callable[[Any], jax.Array] | None
    training: bool
    given: Mapping[str, Any] | None  # how the user has said to call it
    blocks: _layers.Blocks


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
    blocks: type | Sequence[type] | None = None,
) -> Network:
    """Adapts an unmodified NNX model, which is itself left as it was.

    Layers are found as by `from_linen`, and named as `"linear2:in"`. Measuring is in the mode of
    `model.eval()`. Training leaves each dropout and batch norm as you set it, so a frozen one stays
    frozen. Random streams get new keys each step. On its first call, the network is compared with
    the model itself, and refused if they differ.

    Args:
        model: a function `rngs -> model`, which gives each seed fresh weights. Or an instance:
            then `init` ignores its key, and returns the weights that the model has now.
        train_kwargs: as in `from_linen`. A `__call__` that takes `rngs` is given them. A model
            that is wholly in evaluation mode is trained only if this is given, as `{}` at least.
        eval_kwargs: as in `from_linen`.
        logits: as in `from_linen`.
        blocks: as in `from_linen`.

    Returns:
        A `Network` whose variables are those that `nnx_variables` gives.

    Examples:
        >>> from flax import nnx
        >>> def make(rngs):
        ...     first, second = nnx.Linear(3, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)
        ...     return nnx.Sequential(first, nnx.relu, second)
        >>> net, x = from_nnx(make), jax.numpy.ones((5, 3))
        >>> list(net.apply(net.init(jax.random.key(0), x), x))
        ['layers/2:in', 'logits']
    """
    from flax import nnx

    # Only its structure counts, and this kind of key compiles fastest.
    example = _instance(model, jax.random.key(0, impl="unsafe_rbg"))
    blueprint = Blueprint.of(example)

    def mode(given: Any, option: str, *, training: bool) -> _Mode:
        offered = {**_modes.switches(training=training), "rngs": None}
        kwargs = _modes.call_kwargs(example, offered, given, option)
        takes_rngs = "rngs" in kwargs and "rngs" not in (given or {})
        if takes_rngs:
            del kwargs["rngs"]
        return _Mode(
            blueprint, kwargs, takes_rngs, logits, training, given, _layers.checked_blocks(blocks)
        )

    training = mode(train_kwargs, "train_kwargs", training=True)
    evaluation = mode(eval_kwargs, "eval_kwargs", training=False)
    return ModuleNetwork(
        init=functools.partial(_init_nnx, nnx.clone(model) if model is example else model),
        apply=jax.jit(functools.partial(_apply, evaluation, [example])),
        train=jax.jit(functools.partial(_train, training)),
    )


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
        # A sweep shards seeds, not weights, so it has no mesh for the axes that those may name.
        with nnx.use_eager_sharding(False):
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
    if mode.given is None:
        _require_clear_intent(mode, mode.blueprint.build(key, variables), variables, x)
    outcome = _run(mode, key, variables, x)
    return outcome.logits, outcome.variables


def _require_clear_intent(mode: _Mode, model: Any, variables: Variables, x: Any) -> None:
    """Judges by what the model does, since its own code can override the attributes."""
    from flax import nnx

    flags = [value for _, name, value in _switches(model) if name in _modes.FREEZING]
    after_eval = True in flags and False not in flags
    if mode.kwargs and not after_eval:
        return
    layers: list[Any] = [layer for _, layer in nnx.iter_modules(model)]
    dropouts = [each for each in layers if _modes.has_dropout(each)]
    norms = [each for each in layers if isinstance(each, nnx.BatchNorm)]
    for kind, flag, acts in zip(
        (dropouts, norms), _modes.FREEZING, (_is_random, _updates), strict=True
    ):
        expected = [layer for layer in kind if after_eval or not getattr(layer, flag)]
        if expected and not acts(mode, variables, x):
            if after_eval:
                raise _modes.in_evaluation_mode(model, "call model.train() before from_nnx")
            raise _modes.no_switch(model, expected[0])


def _apply(mode: _Mode, unchecked: list[Any], variables: Variables, x: Any) -> Layers:
    """`unchecked` holds the user's own model, until a first input has given the shape to try."""
    key, random = jax.random.key(0), _is_random(mode, variables, x)
    if random or _updates(mode, variables, x):
        raise ValueError(
            f"The model {'draws random numbers' if random else 'updates its variables'} in "
            "evaluation mode. Give eval_kwargs that turn dropout off and fix the statistics."
        )
    for model in unchecked:
        _nnx_check.require_same_logits(
            model,
            lambda model, x: _call(mode, jax.random.key(0), model, x).logits,
            lambda variables, x: _run(mode, jax.random.key(0), variables, x, marked=True).logits,
            x,
        )
    unchecked.clear()

    def sowing() -> tuple[jax.Array, list[Any]]:
        outcome = _run(mode, key, variables, x)
        return outcome.logits, outcome.sown

    return _layers.find_layers(
        sowing, lambda: _run(mode, key, variables, x, marked=True).logits, mode.blocks
    )


def _run(
    mode: _Mode, key: jax.Array, variables: Variables, x: Any, *, marked: bool = False
) -> _Outcome:
    """Calls a fresh copy of the model."""
    state_key, call_key = jax.random.split(key)
    model = mode.blueprint.build(state_key, variables)
    if marked:
        mark_layers(model, mode.blocks)
    return _call(mode, call_key, model, x)


def _call(mode: _Mode, key: jax.Array, model: Any, x: Any) -> _Outcome:
    from flax import nnx

    def call(model: Any) -> Any:
        for _, module in nnx.iter_modules(model):
            # capture gives every module this attribute, which a container takes for an entry.
            if isinstance(module, nnx.Dict | nnx.List) and "__captures__" in vars(module):
                delattr(module, "__captures__")
        return model(x, **mode.kwargs, **({"rngs": nnx.Rngs(key)} if mode.takes_rngs else {}))

    _set_switches(model, mode)
    kinds: Any = [nnx.Intermediate, *nnx.Intermediate.__subclasses__()]
    output, *sown = nnx.capture(call, *kinds)(model)
    logits = _layers.checked_logits(output, mode.select)
    return _Outcome(logits, nnx_variables(model), [nnx.to_pure_dict(each) for each in sown])


def _switches(model: Any) -> Iterator[tuple[Any, str, bool | None]]:
    from flax import nnx

    for _, module in nnx.iter_modules(model):
        for name, value in list(vars(module).items()):
            if _modes.is_switch(name, value):
                yield module, name, value


def _set_switches(model: Any, mode: _Mode) -> None:
    """Training sets only those that are unset, and the model's own with any copies of it."""
    wanted, found = _modes.switches(training=mode.training), list(_switches(model))
    own = {name: vars(model).get(name) for name in wanted if name not in _modes.FREEZING}
    # Where one part is set for training, another that is not has been frozen on purpose.
    as_it_is = mode.given == {} or any(name in own and on == wanted[name] for _, name, on in found)
    for module, name, value in found:
        if not mode.training or value is None or (value == own.get(name) and not as_it_is):
            setattr(module, name, wanted[name])


def _is_random(mode: _Mode, variables: Variables, x: Any) -> bool:
    return _batching.depends_on(jax.random.key(0), lambda key: _run(mode, key, variables, x).logits)


def _updates(mode: _Mode, variables: Variables, x: Any) -> bool:
    return _batching.depends_on(x, lambda x: _run(mode, jax.random.key(0), variables, x).variables)
