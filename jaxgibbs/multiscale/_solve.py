"""Asadi & Abbe's Algorithms 1 and 2, for either family. Under decimation, 2 is Marginalize-Tilt."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs import gaussian
from jaxgibbs._core import _reals
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs._core._reals import TwoParts
from jaxgibbs.multiscale import _entropies, _schedule, _search
from jaxgibbs.multiscale._families import Scales, family_of
from jaxgibbs.multiscale._schedule import Schedule


class Solution(NamedTuple):
    """The optimum of a multiscale problem.

    Attributes:
        distribution: log-probabilities in the shape of the energy, or a `Gaussian`.
        free_energy: the least value of the objective, in the units of the energy.
        multiplier: the factor on the energy in that objective. It is 1 unless `mean_energy` is set.
        scales: those of the problem.
    """

    distribution: Any
    free_energy: jax.Array
    multiplier: jax.Array
    scales: Scales

    @property
    def marginals(self) -> tuple[Any, ...]:
        """The distribution at each scale, finest first. They are computed when asked for."""
        marginals = _entropies.marginals
        for _ in self.free_energy.shape:
            marginals = jax.vmap(marginals)
        return marginals(self.distribution, self.scales)


def max_entropy(
    energy: Any, temperatures: Any, scales: Scales, *, mean_energy: Any = None
) -> Solution:
    """Minimises `E[energy] - sum_i s_i H_i`, where `H_i` is the entropy at scale i (Algorithm 1).

    A Gaussian problem needs a positive definite Hessian, and has no answer at alpha 1. A discrete
    one has its limit there, with a free energy of -inf.

    Args:
        energy: an array over the states, where +inf forbids one; or a `gaussian.Quadratic` or
            `gaussian.LeastSquares`.
        temperatures: the `s_i`, finest first, or a `Schedule`. Only the first must be positive.
        scales: the `Scales`, from `discrete` or `gaussian`.
        mean_energy: if given, the entropy term alone is maximised, among distributions with this
            mean energy. That is the answer above for `multiplier * energy`, at one multiplier.

    Returns:
        A `Solution`, with the optimal distribution and the least value of the objective.

    Examples:
        >>> from jaxgibbs import discrete
        >>> energy = jnp.array([[0.0, 0.0], [5.0, 5.0]])
        >>> solution = max_entropy(energy, [1.0, 9.0], discrete.decimation((2, 2)))
        >>> print(jnp.exp(solution.marginals[1]).round(2))
        [0.62 0.38]
    """
    return _solution(energy, None, temperatures, scales, mean_energy)


def min_relative_entropy(
    energy: Any, prior: Any, temperatures: Any, scales: Scales, *, mean_energy: Any = None
) -> Solution:
    """Minimises `E[energy] + sum_i s_i KL_i`, with `KL_i` from the prior at scale i (Algorithm 2).

    Args:
        energy: an array over the states, where +inf forbids one; or a `gaussian.Quadratic` or
            `gaussian.LeastSquares`.
        prior: log-probabilities, or a `Gaussian`.
        temperatures: the `s_i`, finest first, or a `Schedule`. Only the first must be positive.
        scales: from `discrete` or `gaussian`.
        mean_energy: if given, the entropy term alone is optimised, among distributions with this
            mean energy. That is the answer above for `multiplier * energy`, at one multiplier.

    Returns:
        A `Solution`, with the optimal distribution and the least value of the objective.

    Examples:
        >>> from jaxgibbs import discrete
        >>> energy, prior = jnp.array([[0.0, 9.0], [5.0, 9.0]]), jnp.zeros((2, 2))
        >>> solution = min_relative_entropy(energy, prior, [1.0, 9.0], discrete.decimation((2, 2)))
        >>> print(jnp.exp(solution.marginals[1]).round(2))  # at one scale it would be [0.99 0.01]
        [0.62 0.38]
    """
    prior = family_of(scales).as_distribution(prior, "prior", scales)
    return _solution(energy, prior, temperatures, scales, mean_energy)


def _solution(energy: Any, prior: Any, temperatures: Any, scales: Scales, target: Any) -> Solution:
    energy = family_of(scales).as_energy(energy, scales)
    temperatures = _schedule.checked(temperatures, scales.depth)
    if target is None:
        return Solution(*_unconstrained(energy, prior, temperatures, scales), scales)
    target = _reals.two_parts(_reals.scalar(target, "mean_energy"))
    return Solution(*_constrained(energy, prior, temperatures, scales, target), scales)


def _renormalize(
    require: Require, energy: Any, prior: Any, schedule: Schedule, scales: Scales
) -> tuple[Any, jax.Array]:
    """Both algorithms: without a prior this is the first, and with one the second.

    The paper marginalises and tilts a distribution. This carries its energy instead,
    `V_(i+1) = -S_i log E[exp(-V_i / S_i) | scale i + 1]`, with `S_i = s_1 + ... + s_i`. The
    conditionals are the same, the last V is the free energy, and only `beta_i = 1 / S_i` is needed,
    which stays finite at alpha 1.
    """
    family = family_of(scales)
    tilts = jnp.hstack([jnp.ones_like(schedule.temperature), family.as_tilts(schedule.tilts)])
    betas = tilts.at[0].set(1 / schedule.temperature).cumprod()
    level, eliminated = family.start(require, energy, prior, betas[0]), []
    for step, beta, tilt in family.stages(scales, betas, tilts):
        conditional, level = family.eliminate(require, level, step, beta, tilt)
        eliminated.append((conditional, step))
    solved, _ = eliminated.pop()
    for conditional, step in reversed(eliminated):
        solved = family.refine(solved, conditional, step)
    return family.finish(require, solved, level, energy, prior)


@guarded
def _unconstrained(
    require: Require, energy: Any, prior: Any, temperatures: Any, scales: Scales
) -> tuple[Any, jax.Array, jax.Array]:
    schedule = _schedule.as_schedule(require, temperatures, _reals.dtype_of((energy, prior)))
    distribution, free_energy = _renormalize(require, energy, prior, schedule, scales)
    return distribution, free_energy, jnp.ones_like(free_energy)


@guarded
def _constrained(
    require: Require, energy: Any, prior: Any, temperatures: Any, scales: Scales, target: TwoParts
) -> tuple[Any, jax.Array, jax.Array]:
    family, dtype = family_of(scales), _reals.dtype_of((energy, prior))
    schedule = _schedule.as_schedule(require, temperatures, dtype)
    require(jnp.isfinite(target.rounded), "mean_energy must be finite, not {}.", target.rounded)
    target = _reals.cast(target, dtype)

    def solve(require: Require, multiplier: jax.Array) -> tuple[Any, jax.Array]:
        scaled = family.affine(energy, multiplier, target)
        return _renormalize(require, scaled, prior, schedule, scales)

    def surplus(multiplier: jax.Array) -> jax.Array:
        distribution, _ = solve(Require(), multiplier)
        return family.mean_energy(distribution, family.affine(energy, jnp.ones((), dtype), target))

    multiplier, found, miss = _search.falling_root(surplus, dtype)
    unmet = (
        "No multiple of the energy gives the mean energy {}, as far as "
        f"{_reals.dtype_of(energy[0])} can tell: the closest misses it by {{}}."
    )
    if isinstance(energy, gaussian.LeastSquares):
        unmet += " For a negative multiple, give the energy as a Quadratic."
    # If no multiple could be solved at all, the plain problem's error names the cause.
    require(found | ~jnp.isfinite(miss), unmet, target.value, miss)
    distribution, free_energy = solve(require, jnp.where(found, multiplier, 1))
    require(found, unmet, target.value, miss)
    return distribution, free_energy + multiplier * target.value, multiplier
