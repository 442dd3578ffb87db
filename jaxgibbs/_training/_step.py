"""One run's state, and one step of any optax optimiser on any objective."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgibbs._core import _checks, _rewrite
from jaxgibbs._core._examples import Examples
from jaxgibbs._training import _optimizers, _strips
from jaxgibbs._training._settings import Settings
from jaxgibbs.networks import Variables


class Keys(NamedTuple):
    """Separate streams, so that what is measured, and when, never changes the training."""

    init: jax.Array
    order: jax.Array
    train: jax.Array
    measure: jax.Array
    optimizer: jax.Array

    def of_epoch(self, epoch: jax.Array) -> jax.Array:
        return jax.random.fold_in(self.order, epoch)


class State(NamedTuple):
    """One run between two steps. The step number travels apart, since all runs share it."""

    keys: Keys
    settings: Settings
    variables: Variables
    optimizer: optax.OptState
    order: jax.Array | None = None  # this epoch's permutation, where it is kept between calls

    @property
    def learned(self) -> tuple[Variables, optax.OptState]:
        return self.variables, self.optimizer

    @property
    def evaluated(self) -> Variables:
        """The variables to measure and to predict with."""
        params = _optimizers.evaluated(self.variables["params"], self.optimizer)
        return {**self.variables, "params": params}


@dataclasses.dataclass(frozen=True)
class Trainer:
    """How to train.

    Attributes:
        objective: `objective(key, variables, batch, settings)` gives the loss, and the variables
            with their statistics updated.
        optimizer: an optax optimiser, or a function that makes one from some of the settings.
        precision: of matrix products.
    """

    objective: Callable[..., tuple[jax.Array, Variables]]
    optimizer: Any
    precision: str

    def start(
        self, key: jax.Array, init: Callable[[jax.Array], Variables], settings: Settings
    ) -> State:
        keys = Keys(*jax.random.split(key, len(Keys._fields)))
        variables = dict(init(keys.init))
        # A noisy optimiser brings one key, which would give every seed the same noise.
        salt = jax.random.bits(keys.optimizer, dtype=jnp.uint32)
        optimizer_state = jax.tree.map(
            lambda leaf: jax.random.fold_in(leaf, salt) if _checks.is_key(leaf) else leaf,
            _optimizers.init(_optimizers.made(self.optimizer, settings), variables["params"]),
        )
        return State(keys, settings, variables, optimizer_state)

    def update(self, step: jax.Array, batch: Examples, state: State) -> State:
        """The state after `step + 1` updates, from the state after `step`."""

        def loss(params: Any) -> tuple[jax.Array, dict[str, Any]]:
            key = jax.random.fold_in(state.keys.train, step)
            variables: Variables = {**state.variables, "params": params}
            value, variables = self.objective(key, variables, batch, state.settings)
            return value, {name: variables[name] for name in state.variables if name != "params"}

        params = state.variables["params"]
        with jax.default_matmul_precision(self.precision):
            with_gradient = _rewrite.program(jax.value_and_grad(loss, has_aux=True))
            (value, others), grads = with_gradient(params)
            # JAX gives a complex weight the conjugate of its direction of steepest ascent.
            grads = jax.tree.map(lambda each: _strips.in_row_order(each.conj()), grads)
            optimizer = _optimizers.made(self.optimizer, state.settings)
            updates, optimizer_state = _optimizers.update(
                optimizer, params, grads, state.optimizer, value, lambda each: loss(each)[0]
            )
        # Wider inputs or settings would widen these, but a loop's state must keep its dtypes.
        variables, optimizer_state = jax.tree.map(
            lambda old, new: new if _checks.is_key(old) else jnp.asarray(new, jnp.result_type(old)),
            state.learned,
            (others | {"params": optax.apply_updates(params, updates)}, optimizer_state),
        )
        return state._replace(variables=variables, optimizer=optimizer_state)
