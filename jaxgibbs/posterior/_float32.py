"""The policy for rounding: a result is accurate to 1%, or it is refused.

Each result comes with an estimate of its own error, from a repeated step or from simulated
roundings. Estimates can fall short, so refusals start at 0.4%. Nothing is rescued by jitter or by
clipping, which would change the answer in silence. The same holds in float64.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _reals
from jaxgibbs._core._guard import IllConditionedError, Require
from jaxgibbs.gaussian import _accuracy
from jaxgibbs.posterior._prior import TemperedPrior

# A mean smaller than this share of the prior's spread is judged as if it were that large.
NEGLIGIBLE_MEAN = 1e-3


class Mean(NamedTuple):
    """A posterior's mean.

    Attributes:
        offset: from the prior's mean.
        error: a vector that is like its error in size and direction.
        least: its part of the free energy: the expanded loss there, and the prior's penalty.
    """

    offset: jax.Array
    error: jax.Array
    least: jax.Array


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


def require_accurate_mean(
    require: Require, mean: Mean, magnitude: jax.Array, tempered: TemperedPrior
) -> None:
    """`mean.least` is what remains of terms that added up to `magnitude`."""
    size = _accuracy.norm(mean.offset) + NEGLIGIBLE_MEAN * jnp.sqrt(tempered.variances.min())
    require_accurate(require, _accuracy.norm(mean.error) / size, "its mean")
    size = abs(mean.least) + tempered.schedule.temperature
    require_accurate(require, abs(noise(magnitude, 1)) / size, "its evidence")


def noise(magnitudes: jax.Array, roundings: int) -> jax.Array:
    """Errors of this many roundings in numbers of these magnitudes, with signs that look random."""
    signs = _reals.signs(magnitudes.shape, magnitudes.dtype, stream=5)
    return roundings * jnp.finfo(magnitudes.dtype).eps * signs * jax.lax.stop_gradient(magnitudes)
