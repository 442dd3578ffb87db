"""Calling any optax optimiser alike, those with needs of their own included."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgibbs._training import _settings
from jaxgibbs._training._settings import Settings


class _WithSlowWeights(NamedTuple):
    """Lookahead's slow weights are kept with its state, so that `params` has its usual form."""

    slow: Any
    state: optax.OptState


def is_optimizer(value: Any) -> bool:
    return hasattr(value, "init") and hasattr(value, "update")


def checked(optimizer: Any) -> optax.GradientTransformation:
    if not is_optimizer(optimizer):
        raise TypeError(
            f"optimizer must be one like optax.adam(1e-3), but is {optimizer!r}. A sweep also "
            "takes a function that makes one, such as optax.adam, with its settings in grid=."
        )
    return optimizer


def made(optimizer: Any, settings: Settings) -> optax.GradientTransformation:
    if is_optimizer(optimizer) or not settings:
        return checked(optimizer)
    return checked(_settings.given(optimizer, settings, 0)())


def init(optimizer: optax.GradientTransformation, params: Any) -> optax.OptState:
    pair = optax.LookaheadParams.init_synced(params)
    # An optimiser that names parts of the weights fails on the pair, and so is no lookahead.
    with contextlib.suppress(Exception):
        if _states(jax.eval_shape(lambda pair: optimizer.init(pair), pair), optax.LookaheadState):
            return _WithSlowWeights(params, optimizer.init(pair))
    return optimizer.init(params)


def update(
    optimizer: optax.GradientTransformation,
    params: Any,
    grads: Any,
    state: optax.OptState,
    value: jax.Array,
    value_fn: Callable[[Any], jax.Array],
) -> tuple[optax.Updates, optax.OptState]:
    if isinstance(state, _WithSlowWeights):
        pair = optax.LookaheadParams(fast=params, slow=state.slow)
        updates, inner = update(optimizer, pair, grads, state.state, value, value_fn)
        return updates.fast, _WithSlowWeights(optax.apply_updates(state.slow, updates.slow), inner)
    # Line searches and Polyak steps need the extras, and some other optimisers refuse them.
    extras = {"value": value, "grad": grads, "value_fn": value_fn}
    accepted = inspect.signature(optimizer.update).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in accepted.values()):
        extras = {name: extra for name, extra in extras.items() if name in accepted}
    return optimizer.update(grads, state, params, **extras)


def evaluated(params: Any, state: optax.OptState) -> Any:
    """The weights to predict with. Some optimisers take their gradients at other ones."""
    if isinstance(state, _WithSlowWeights):
        return state.slow
    for each in _states(state, optax.contrib.ScheduleFreeState):
        params = _averaged(each, params)
    return params


def call_of(optimizer: Any, params: Any, settings: Settings) -> tuple[Any, ...]:
    """A function that does all that an optimiser does, and the arguments to trace it with."""

    def start(params: Any, settings: Settings) -> optax.OptState:
        return init(made(optimizer, settings), params)

    def everything(params: Any, grads: Any, state: Any, value: Any, settings: Settings) -> Any:
        chosen = made(optimizer, settings)
        return init(chosen, params), update(chosen, params, grads, state, value, optax.tree.norm)

    return everything, params, params, jax.eval_shape(start, params, settings), 1.0, settings


def _averaged(state: Any, params: Any) -> Any:
    """Under `optax.partition`, a schedule-free optimiser holds only some of the weights."""

    def of_leaf(z: Any, y: Any) -> Any:
        if isinstance(z, optax.MaskedNode):
            return y
        average = optax.contrib.schedule_free_eval_params(state._replace(z=z), y)
        return jnp.asarray(average).astype(y.dtype)

    return jax.tree.map(of_leaf, state.z, params, is_leaf=lambda z: isinstance(z, optax.MaskedNode))


def _states(state: Any, kind: type) -> list[Any]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]
