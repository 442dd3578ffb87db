"""One chain's step, in coordinates where the prior is standard normal.

Each scale feels its share of the energy's force, and has a clock of its own. A coarser scale's runs
slower, so that it feels the mean force over the finer ones. The splitting is BAOAB (Leimkuhler &
Matthews 2013), whose step leaves a Gaussian's law unchanged.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _reals

# In units where a typical coordinate has frequency 1.
FRICTION = 0.5


class Target(NamedTuple):
    """What is sampled. Scales run from the coarsest, as the coordinates do.

    Attributes:
        sizes: the coordinates in each scale.
        shares: of the force, for each scale. The finest has 1.
        energy: `energy(position, batch)` estimates the energy over the finest temperature.
        batches: how many make up all the data.
        batch: `batch(key)` draws one.
        fold: `fold(key, update, state, first, last)` applies `update(step, batch, state)`.
        summaries: what is judged of a position, as a vector with the energy first.
    """

    sizes: tuple[int, ...]
    shares: jax.Array
    energy: Callable[[jax.Array, Any], jax.Array]
    batches: int
    batch: Callable[[jax.Array], Any]
    fold: Callable[..., Any]
    summaries: Callable[[jax.Array], jax.Array]

    @property
    def levels(self) -> jax.Array:
        """How often a scale is slowed. Those with equal shares have a potential, and one clock."""
        return jnp.append(jnp.cumsum((self.shares[:-1] != self.shares[1:])[::-1])[::-1], 0)

    def force(self, position: jax.Array, batch: Any) -> jax.Array:
        return -self.by_coordinate(self.shares) * jax.grad(self.energy)(position, batch) - position

    def by_coordinate(self, by_scale: jax.Array) -> jax.Array:
        return _reals.repeat(by_scale, self.sizes)

    def mean_by_scale(self, by_coordinate: jax.Array) -> jax.Array:
        return jnp.stack([part.mean() for part in jax.lax.split(by_coordinate, self.sizes)])


class Settings(NamedTuple):
    """`widths` are each coordinate's unit of length, and so the preconditioner."""

    step_size: jax.Array
    ratio: jax.Array
    widths: jax.Array


class State(NamedTuple):
    position: jax.Array
    momentum: jax.Array


class Felt(NamedTuple):
    """Means over a stretch of steps.

    Attributes:
        excess: for each scale, by how much it was hotter than 1. That is the heat which the
            friction took, which has the mean of `momentum^2 - 1`, and far less noise.
        squared_forces: for each coordinate. With minibatches, they are mostly noise.
    """

    excess: jax.Array
    squared_forces: jax.Array


def advance(
    target: Target, settings: Settings, key: jax.Array, state: State, first: Any, last: Any
) -> tuple[State, Felt]:
    """The state at step `last`."""
    of_scale = settings.step_size * settings.ratio ** target.levels.astype(settings.ratio.dtype)
    renewed = -jnp.expm1(-2 * FRICTION * of_scale)
    moves, kept, fresh = (
        target.by_coordinate(each) for each in (of_scale, jnp.sqrt(1 - renewed), jnp.sqrt(renewed))
    )
    moves *= settings.widths
    order, noise = jax.random.split(key)

    def update(step: jax.Array, batch: Any, carry: tuple[State, jax.Array, jax.Array]) -> Any:
        (position, momentum), heat, squares = carry
        force = target.force(position, batch)
        kicked = momentum + moves * force
        drawn = jax.random.normal(jax.random.fold_in(noise, step), position.shape, position.dtype)
        momentum = kept * kicked + fresh * drawn
        state = State(position + moves * (kicked + momentum) / 2, momentum)
        return state, heat + (kicked - momentum) * (kicked + momentum), squares + force**2

    zeros = jnp.zeros_like(state.position)
    state, heat, squares = target.fold(order, update, (state, zeros, zeros), first, last)
    excess = target.mean_by_scale(heat) / (renewed * (last - first))
    # A scale that feels only its prior is exact, and may be too slow to measure.
    return state, Felt(jnp.where(target.shares > 0, excess, 0), squares / (last - first))
