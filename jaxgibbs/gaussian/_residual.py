"""The test that decides whether a solution is accurate enough to return.

A solution satisfies two linear identities in the user's own energy, one for its mean and one for
its covariance. Their residuals, with the energy's entries perturbed by their rounding, give the
errors to first order. This sees both a problem that is sensitive and a route that was unstable.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs import _reals
from jaxgibbs._guard import Require
from jaxgibbs.gaussian import _accuracy, _energies, _roots
from jaxgibbs.gaussian._accuracy import PROBES, TOLERANCE, norm, ratio
from jaxgibbs.gaussian._conditional import Conditional
from jaxgibbs.gaussian._distribution import Gaussian
from jaxgibbs.gaussian._energies import Energy, Quadratic

# A mean smaller than this share of the spread is judged as if it were that large.
_NEGLIGIBLE_MEAN = 1e-3
# An error this large in the covariance means that even a variance's sign is in doubt.
_SINGULAR = 0.25


def require_accurate(
    require: Require, solved: Conditional, energy: Energy, white: Gaussian, *, has_prior: bool
) -> None:
    mean_error, covariance_error = errors(solved, energy, white, has_prior=has_prior)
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
    )
    require(
        (mean_error <= TOLERANCE) & (covariance_error <= TOLERANCE),
        f"This problem is too ill-conditioned for {dtype}: the estimated relative errors are {{}} "
        f"in the mean and {{}} in the covariance. {way_out}",
        mean_error,
        covariance_error,
    )


def errors(
    solved: Conditional, energy: Energy, white: Gaussian, *, has_prior: bool
) -> tuple[jax.Array, jax.Array]:
    """The relative errors of the mean, and of the variance in the worst direction."""
    solved, energy, white = jax.lax.stop_gradient((solved, energy, white))
    root, betas, dtype = solved.root, solved.betas, solved.root.dtype
    rounding = float(jnp.finfo(_reals.dtype_of(energy[0])).eps) / 4
    energy = _energies.prepared(Require(), energy, dtype)
    # Without a prior the temperatures only scale the root's rows, so it is judged at just one.
    units = (jnp.ones_like(betas) if has_prior else jnp.sqrt(betas / betas.max()))[None, :]
    is_mean = jnp.repeat(jnp.array([1, 0], dtype), PROBES)[:, None]

    def residuals(noise: jax.Array, _: Any) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        nested = _roots.solve(root, units * noise)
        shifts = solved.unwhiten(nested, white)
        points = shifts + is_mean * white.mean[None, :]
        gradients = _energies.rounded_gradients(energy, points, is_mean[:, 0], rounding)
        gradients = solved.whiten_gradients(gradients, white)
        if has_prior:
            gradients += nested / betas[None, :]
        steps = betas[None, :] / units * _roots.solve(root, gradients, transpose=True)
        wrong = steps - (1 - is_mean) * noise
        return wrong, (wrong[PROBES:], shifts)

    # The second round turns the mean's residual into its error, and starts the covariance's
    # probes in the directions that the first found to be worst.
    probes = _accuracy.probes(len(root), dtype)
    start = jnp.vstack([jnp.tile(solved.offset[None, :] / units, (PROBES, 1)), probes])
    _, ((first, second), (shifts, corrections)) = jax.lax.scan(residuals, start, length=2)
    spread = norm(shifts[PROBES:]) + norm(white.mean)
    size = norm(shifts[:PROBES] + white.mean[None, :]) + _NEGLIGIBLE_MEAN * spread
    covariance_error = jnp.maximum(norm(first) / norm(probes), ratio(norm(second), norm(first)))
    return ratio(norm(corrections[:PROBES]), size), covariance_error
