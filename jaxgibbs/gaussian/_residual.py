"""The test that decides whether a solution is accurate enough to return.

A solution satisfies two linear identities in the user's own energy, one for its mean and one for
its covariance. Their residuals, with the energy's entries perturbed by their rounding, give the
errors to first order. This sees both a problem that is sensitive and a route that was unstable.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _reals
from jaxgibbs._core._guard import IllConditionedError, Require
from jaxgibbs.gaussian import _accuracy, _energies, _roots
from jaxgibbs.gaussian._accuracy import TOLERANCE, TRIALS, norm, ratio
from jaxgibbs.gaussian._conditional import Conditional
from jaxgibbs.gaussian._distribution import Gaussian
from jaxgibbs.gaussian._energies import Energy, Quadratic

# A mean smaller than this share of the spread is judged as if it were that large.
_NEGLIGIBLE_MEAN = 1e-3
# An error this large in the covariance means that even a variance's sign is in doubt.
_SINGULAR = 0.25
_MEAN, _DRAWS, _WORST = range(3)


class Errors(NamedTuple):
    """Relative errors of the mean and the covariance, and the free energy's absolute error."""

    mean: jax.Array
    covariance: jax.Array
    free_energy: jax.Array


def require_accurate(
    require: Require,
    solved: Conditional,
    energy: Energy,
    white: Gaussian,
    *,
    has_prior: bool,
    free_energy: jax.Array | None,
) -> None:
    mean_error, covariance_error, energy_error = errors(solved, energy, white, has_prior=has_prior)
    # Widening an energy does not bring back the digits that it lost.
    dtype = min(solved.root.dtype, _reals.dtype_of(energy[0]), key=lambda each: each.itemsize)
    way_out = _accuracy.way_out(dtype)
    if isinstance(energy, Quadratic):
        way_out += " Or, if the hessian is J'J, pass gaussian.LeastSquares(J, r)."
    with_what = ", even with the prior," if has_prior else ","
    require(
        covariance_error < _SINGULAR,
        f"The energy has no minimum: its hessian is not positive definite{with_what} or is too "
        f"nearly singular for {dtype} to tell. If it should have one: {way_out}",
        error=IllConditionedError,
    )
    require(
        (mean_error <= TOLERANCE) & (covariance_error <= TOLERANCE),
        f"This problem is too ill-conditioned for {dtype}: the estimated relative errors are {{}} "
        f"in the mean and {{}} in the covariance. {way_out}",
        mean_error,
        covariance_error,
        error=IllConditionedError,
    )
    if free_energy is not None:
        # A free energy can be zero, so one below the finest temperature is judged against that.
        require(
            energy_error <= TOLERANCE * (abs(free_energy) + 1 / solved.betas.max()),
            f"This problem is too ill-conditioned for {dtype}: the free energy is {{}}, "
            f"give or take {{}}. {way_out}",
            free_energy,
            energy_error,
            error=IllConditionedError,
        )


def errors(solved: Conditional, energy: Energy, white: Gaussian, *, has_prior: bool) -> Errors:
    """Estimates them all in two rounds of products with vectors.

    Three kinds of noise go through the solution. Its offset gives the mean. Plain noise gives
    draws, whose error is that of the covariance as a whole. Noise that is scaled to the finest
    temperature shows the variance in the worst direction, however small that variance is.
    """
    solved, energy, white = jax.lax.stop_gradient((solved, energy, white))
    root, betas, dtype = solved.root, solved.betas[None, :], solved.root.dtype
    given_dtype, rounding = _reals.dtype_of(energy[0]), _energies.rounding(energy)
    energy = _energies.prepared(Require(), energy, dtype)
    if (
        isinstance(energy, Quadratic)
        and energy.hessian.ndim == root.ndim == 1
        and white.is_diagonal
    ):
        return _diagonal_errors(solved, energy, white, rounding, given_dtype)
    kind = jnp.repeat(jnp.arange(3), TRIALS)[:, None]
    is_mean = (kind == _MEAN).astype(dtype)
    units = jnp.where(kind == _WORST, jnp.sqrt(betas / betas.max()), 1)

    def respond(noise: jax.Array, _: Any) -> tuple[jax.Array, jax.Array]:
        nested = _roots.solve(root, units * noise)
        shifts = solved.unwhiten(nested, white)
        points = shifts + is_mean * white.mean[None, :]
        gradients = _energies.rounded_gradients(energy, points, is_mean[:, 0], rounding)
        gradients = solved.whiten_gradients(gradients, white)
        if has_prior:
            gradients += nested / betas
        implied = betas / units * _roots.solve(root, gradients, transpose=True)
        residuals = implied - (1 - is_mean) * noise
        return residuals, jnp.where(kind == _WORST, residuals, shifts).reshape(3, TRIALS, -1)

    # The second round turns residuals into errors, and starts in the directions that were worst.
    vectors = _accuracy.trial_vectors(len(root), dtype)
    start = jnp.vstack([jnp.tile(solved.offset, (TRIALS, 1)), vectors, vectors])
    _, (first, second) = jax.lax.scan(respond, start, length=2)
    means, draws = first[_MEAN] + white.mean[None, :], first[_DRAWS]
    mean_error = ratio(norm(second[_MEAN]), norm(means) + _NEGLIGIBLE_MEAN * norm(draws))
    whole = 2 * norm(second[_DRAWS]) / norm(draws)
    worst = norm(first[_WORST])
    covariance_error = jnp.array([whole, worst / norm(vectors), ratio(norm(second[_WORST]), worst)])
    # The free energy starts from the energy at the prior's mean, and has its rounding too.
    reach = (draws**2).mean(axis=0) + white.mean**2
    energy_error = _energies.value_error(energy, means[0], reach, given_dtype)
    return Errors(mean_error, covariance_error.max(), energy_error)


def _diagonal_errors(
    solved: Conditional, energy: Quadratic, white: Gaussian, rounding: float, given_dtype: Any
) -> Errors:
    """Independent coordinates need no trial vectors, of which there would be dozens."""
    spreads = 1 / (solved.root * white.precision_root)
    shifts, responses = solved.offset * spreads, solved.betas * spreads * spreads
    means = white.mean + shifts
    # The share of each precision that is curvature. It exceeds 1 only where that is negative.
    shares = responses * abs(energy.hessian)
    slips = responses * abs(energy.linear) + shares * (abs(white.mean) + abs(shifts))
    mean_error = ratio(rounding * norm(slips), norm(means) + _NEGLIGIBLE_MEAN * norm(spreads))
    energy_error = _energies.value_error(energy, means, spreads**2 + white.mean**2, given_dtype)
    return Errors(mean_error, 4 * rounding * shares.max(), energy_error)
