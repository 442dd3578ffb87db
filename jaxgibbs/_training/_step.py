"""One run's state, and one step of any optax optimiser on any objective."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgibbs._core import _checks
from jaxgibbs._core._examples import Examples
from jaxgibbs._training import _strips
from jaxgibbs.networks import Variables


class Keys(NamedTuple):
    """Separate streams, so that what is measured, and when, never changes the training."""

    init: jax.Array
    order: jax.Array
    train: jax.Array
    measure: jax.Array
    optimizer: jax.Array


class State(NamedTuple):
    """One run between two steps. The step number travels apart, since all runs share it."""

    keys: Keys
    variables: Variables
    optimizer: optax.OptState
    order: jax.Array | None = None  # this epoch's permutation, where it is kept between calls

    @property
    def learned(self) -> tuple[Variables, optax.OptState]:
        return self.variables, self.optimizer


@dataclasses.dataclass(frozen=True)
class Trainer:
    """`objective(key, variables, batch)` gives the loss, and the variables with new statistics."""

    objective: Callable[..., tuple[jax.Array, Variables]]
    optimizer: optax.GradientTransformation
    precision: str

    def start(self, key: jax.Array, init: Callable[[jax.Array], Variables]) -> State:
        keys = Keys(*jax.random.split(key, len(Keys._fields)))
        variables = dict(init(keys.init))
        # A noisy optimiser brings one key, which would give every seed the same noise.
        salt = jax.random.bits(keys.optimizer, dtype=jnp.uint32)
        optimizer_state = jax.tree.map(
            lambda leaf: jax.random.fold_in(leaf, salt) if _checks.is_key(leaf) else leaf,
            self.optimizer.init(variables["params"]),
        )
        return State(keys, variables, optimizer_state)

    def update(self, step: jax.Array, batch: Examples, state: State) -> State:
        """The state after `step + 1` updates, from the state after `step`."""

        def loss(params: Any) -> tuple[jax.Array, dict[str, Any]]:
            key = jax.random.fold_in(state.keys.train, step)
            value, variables = self.objective(key, {**state.variables, "params": params}, batch)
            return value, {name: variables[name] for name in state.variables if name != "params"}

        params = state.variables["params"]
        with jax.default_matmul_precision(self.precision):
            (value, others), grads = jax.value_and_grad(loss, has_aux=True)(params)
            grads = jax.tree.map(_strips.in_row_order, grads)
            updates, optimizer_state = _update(
                self.optimizer, params, grads, state.optimizer, value, lambda each: loss(each)[0]
            )
        # Wider inputs would widen running statistics, but a loop's state must keep its dtype.
        variables = jax.tree.map(
            lambda old, new: new.astype(old.dtype),
            state.variables,
            others | {"params": optax.apply_updates(params, updates)},
        )
        return state._replace(variables=variables, optimizer=optimizer_state)


def checked_optimizer(optimizer: Any) -> optax.GradientTransformation:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be one like optax.adam(1e-3), but is {optimizer!r}.")
    return optimizer


def call_of(optimizer: optax.GradientTransformation, params: Any) -> tuple[Any, ...]:
    """A function that does all that an optimiser does, and arguments to trace it with."""

    def everything(params: Any, grads: Any, state: Any, value: Any) -> Any:
        return optimizer.init(params), _update(
            optimizer, params, grads, state, value, optax.tree.norm
        )

    return everything, params, params, jax.eval_shape(optimizer.init, params), 1.0


def _update(optimizer: Any, params: Any, grads: Any, state: Any, value: Any, value_fn: Any) -> Any:
    """Line searches and Polyak steps need the extras, and some other optimisers refuse them."""
    extras = {"value": value, "grad": grads, "value_fn": value_fn}
    accepted = inspect.signature(optimizer.update).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in accepted.values()):
        extras = {name: extra for name, extra in extras.items() if name in accepted}
    return optimizer.update(grads, state, params, **extras)
