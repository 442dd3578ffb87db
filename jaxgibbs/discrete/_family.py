"""What `multiscale` asks of a family, for discrete distributions."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _memory, _reals
from jaxgibbs._core._guard import Require
from jaxgibbs._core._reals import TwoParts
from jaxgibbs.discrete import _arguments, _cellwise, _measures
from jaxgibbs.discrete._scales import Scales, same_states
from jaxgibbs.discrete._steps import Step, whole

# Below this inverse temperature, the price of a forbidden cell is too large for float32.
_FROZEN = 1e-30
_WORKING_ARRAYS = 6


class Level(NamedTuple):
    """The energy at one scale: `floor + excess + offset`.

    `floor` is the least energy in each cell, one of the user's own numbers, so ties and small gaps
    survive any offset. `excess` is infinite in a cell that cannot occur. Where `in_nats`, it has
    been divided by the total temperature, as it would overflow otherwise.
    """

    floor: jax.Array
    excess: jax.Array
    offset: jax.Array
    in_nats: jax.Array
    log_prior: jax.Array | None


def as_distribution(value: Any, name: str, scales: Scales) -> Any:
    return _arguments.distribution(value, name, scales, "scales")


def as_energy(value: Any, scales: Scales) -> TwoParts:
    energy = _arguments.energy(value)
    same_states(energy.rounded.shape, "energy", scales.shape, "scales")
    return energy


def as_tilts(tilts: jax.Array) -> jax.Array:
    return tilts


def stages(scales: Scales, betas: jax.Array, tilts: jax.Array) -> list[tuple[Step, Any, Any]]:
    coarsest = scales.steps[-1].coarse_shape if scales.steps else scales.shape
    return list(zip([*scales.steps, whole(math.prod(coarsest))], betas, tilts, strict=True))


def start(
    require: Require, energy: TwoParts, log_prior: jax.Array | None, beta: jax.Array
) -> Level:
    states = energy.rounded.size
    needed = _WORKING_ARRAYS * states * beta.dtype.itemsize
    _memory.require_on_device(needed, f"Solving over {states:,} states", "Use fewer states.")
    rounded, lost = _arguments.energies(require, _reals.cast(energy, beta.dtype))
    forbidden = rounded == jnp.inf
    require(~forbidden.all(), "energy is +inf in every state, so no distribution has any mass.")
    if log_prior is not None:
        log_prior = _arguments.log_weights(require, log_prior.astype(beta.dtype), "The prior")
        require(
            (~forbidden & (log_prior > -jnp.inf)).any(),
            "The prior has no mass on any state of finite energy.",
        )
    floor, excess = jnp.where(forbidden, 0, rounded), jnp.where(forbidden, jnp.inf, lost)
    return Level(floor, excess, jnp.zeros_like(beta), jnp.array(False), log_prior)


def eliminate(
    require: Require, level: Level, step: Step, beta: jax.Array, tilt: jax.Array
) -> tuple[jax.Array, Level]:
    """The solution given each cell, and the energy that the cells are left with."""
    rescaled = jnp.where(level.in_nats, tilt, beta)
    if level.log_prior is None:
        floor = _cellwise.minimum(level.floor, -level.excess, step)
        gaps = level.floor - step.spread(floor)
        log_weights = _cellwise.power(-level.excess, rescaled) - beta * gaps
        conditional, log_sum = _cellwise.split(log_weights, step)
        peak = log_sum.max()
        # An infinite temperature times no entropy is nothing.
        offset = level.offset - peak / jnp.where((peak == 0) & (beta == 0), 1, beta)
        return conditional, Level(floor, peak - log_sum, offset, jnp.array(True), None)

    log_weights, log_prior = _cellwise.split(level.log_prior, step)
    forbidden = level.excess == jnp.inf
    floor = _cellwise.minimum(level.floor, jnp.where(forbidden, -jnp.inf, log_weights), step)
    gaps, excess = level.floor - step.spread(floor), jnp.where(forbidden, 0, level.excess)
    # To avoid a forbidden cell at an infinite temperature costs an infinite free energy. The
    # distribution is then the limit from finite temperatures.
    in_nats = level.in_nats | ((beta < _FROZEN) & (forbidden & (log_weights > -jnp.inf)).any())
    gaps = jnp.where(in_nats, beta, 1) * gaps + jnp.where(in_nats, rescaled, 1) * excess
    beta = jnp.where(in_nats, 1, beta)
    log_terms = jnp.where(forbidden, -jnp.inf, log_weights - beta * gaps)
    conditional, excess = _cellwise.soft_minimum(gaps, log_weights, log_terms, beta, step)
    offset = jnp.where(in_nats, jnp.inf, level.offset)
    return conditional, Level(floor, excess, offset, in_nats, log_prior)


def refine(coarse: jax.Array, conditional: jax.Array, step: Step) -> jax.Array:
    return step.spread(coarse) + conditional


def finish(
    require: Require, log_p: jax.Array, last: Level, energy: TwoParts, log_prior: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The distribution and its free energy."""
    return log_p.reshape(energy.rounded.shape), last.floor[0] + last.excess[0] + last.offset


def affine(energy: TwoParts, multiplier: jax.Array, origin: TwoParts) -> TwoParts:
    """`multiplier * (energy - origin)`. Forbidden states stay forbidden."""
    energy = _reals.cast(energy, multiplier.dtype)
    forbidden = energy.rounded == jnp.inf
    finite = jnp.where(forbidden, 0, energy.rounded)
    shifted = (finite - origin.rounded) + (energy.lost - origin.lost)
    return TwoParts(jnp.where(forbidden, jnp.inf, multiplier * shifted), jnp.zeros_like(multiplier))


mean_energy = _measures.mean_energy_of


def entropy_by_scale(require: Require, log_p: jax.Array, scales: Scales) -> jax.Array:
    marginals = _marginals(require, log_p, "p", scales)
    return jnp.stack([_measures.entropy_of(each) for each in marginals])


def kl_by_scale(
    require: Require, log_p: jax.Array, log_q: jax.Array, scales: Scales
) -> tuple[jax.Array, jax.Array]:
    """The divergences, and how much of each could come from rounding alone."""
    ps, qs = _marginals(require, log_p, "p", scales), _marginals(require, log_q, "q", scales)
    kls = jnp.stack([_measures.kl_of(p, q) for p, q in zip(ps, qs, strict=True)])
    rounding = 4 * jnp.finfo(kls.dtype).eps * (1 + _measures.entropy_of(ps[0]))
    return kls, jnp.full_like(kls, rounding**2)


def _marginals(require: Require, log_p: jax.Array, name: str, scales: Scales) -> list[jax.Array]:
    marginals = [_arguments.log_probabilities(require, log_p, name)]
    for step in scales.steps:
        marginals.append(_cellwise.split(marginals[-1], step)[1])
    return marginals
