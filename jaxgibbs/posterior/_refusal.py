"""Refusing a result that rounding has made wrong by more than 1%, or might have."""

import jax
import jax.numpy as jnp

from jaxgibbs._core import _reals
from jaxgibbs._core._guard import IllConditionedError, Require
from jaxgibbs.gaussian import _accuracy
from jaxgibbs.posterior._covariance import Mean
from jaxgibbs.posterior._prior import TemperedPrior

# A mean smaller than this share of the prior's spread is judged as if it were that large.
_NEGLIGIBLE_MEAN = 1e-3


def require_accurate(require: Require, error: jax.Array, what: str) -> None:
    dtype = jnp.result_type(float)
    way_out = "Use a higher temperature or a narrower prior."
    if dtype != jnp.float64:
        way_out = 'Call jax.config.update("jax_enable_x64", True) at the start of the program.'
    require(
        error <= _accuracy.TOLERANCE,
        f"This posterior is too ill-conditioned for {dtype}: the estimated relative error in "
        f"{what} is {{}}. {way_out}",
        jnp.where(jnp.isnan(error), jnp.inf, error).max(),
        error=IllConditionedError,
    )


def require_accurate_mean(require: Require, mean: Mean, tempered: TemperedPrior) -> None:
    size = _accuracy.norm(mean.offset) + _NEGLIGIBLE_MEAN * jnp.sqrt(tempered.variances.min())
    require_accurate(require, _accuracy.norm(mean.error) / size, "its mean")


def require_accurate_energy(
    require: Require, least: jax.Array, magnitude: jax.Array, tempered: TemperedPrior
) -> None:
    """`least` is what remains of terms that added up to `magnitude`."""
    size = abs(least) + tempered.schedule.temperature
    require_accurate(require, abs(noise(magnitude, 1)) / size, "its evidence")


def noise(magnitudes: jax.Array, roundings: int) -> jax.Array:
    """Errors of this many roundings in numbers of these magnitudes, with signs that look random."""
    signs = _reals.signs(magnitudes.shape, magnitudes.dtype, stream=5)
    return roundings * jnp.finfo(magnitudes.dtype).eps * signs * jax.lax.stop_gradient(magnitudes)
