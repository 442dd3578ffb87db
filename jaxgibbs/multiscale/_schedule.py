"""Temperatures, one for each scale, and their form as tilts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _checks, _elementary, _reals
from jaxgibbs._core._guard import Require, guarded


class Schedule(NamedTuple):
    """Temperatures `s_1, ..., s_d` in a form that stays finite when they do not.

    Attributes:
        temperature: `s_1`, that of the finest scale.
        tilts: for each coarser scale i, `S_(i-1) / S_i`, where `S_i = s_1 + ... + s_i`. A tilt of
            1 is a temperature of 0, and a tilt of 0 an infinite one.
    """

    temperature: Any
    tilts: Any

    @property
    def temperatures(self) -> jax.Array:
        """`s_1, ..., s_d`. They are infinite at alpha 1, and where they overflow."""
        temperature, tilts = _reals.promote(
            (jnp.asarray(self.temperature), jnp.asarray(self.tilts))
        )
        ones = jnp.ones((*tilts.shape[:-1], 1), tilts.dtype)
        shares = jnp.concatenate([ones, 1 - tilts], axis=-1)
        products = jnp.concatenate([ones, tilts], axis=-1).cumprod(axis=-1)
        numerators = temperature[..., None] * shares
        infinite = jnp.isinf(numerators / products) | (products == 0)
        finite = _elementary.quotient(numerators, jnp.where(infinite, 1, products))
        return jnp.where(infinite, jnp.where(shares == 0, 0, jnp.inf), finite)


def schedule(temperature: Any, alpha: Any, depth: int | None = None) -> Schedule:
    """The paper's schedule: each coarser scale takes the share `alpha` of the total so far.

    That is `s_i / (s_1 + ... + s_i) = alpha`, so every tilt is `1 - alpha`. Alpha 0 gives the
    ordinary Gibbs distribution. Alpha 1 leaves every scale but the finest at the prior.

    Args:
        temperature: that of the finest scale.
        alpha: in [0, 1]. A scalar, or one value for each coarser scale.
        depth: the number of scales. It may be left out if `alpha` has one value for each coarser
            scale.

    Returns:
        A `Schedule`, which can be passed wherever `temperatures` are taken.

    Examples:
        >>> print(schedule(temperature=1.0, alpha=0.5, depth=4).temperatures)
        [1. 1. 2. 4.]
    """
    temperature, alpha = _reals.scalar(temperature, "temperature"), _reals.array(alpha, "alpha")
    if depth is None and alpha.ndim == 0:
        raise ValueError("alpha is a scalar, so give the number of scales too: depth=scales.depth.")
    coarser = len(alpha) if depth is None else _checks.whole_number(depth, "depth") - 1
    if alpha.shape not in [(), (coarser,)]:
        raise ValueError(
            f"alpha has shape {alpha.shape}, but {coarser + 1} scales need a scalar or shape "
            f"{(coarser,)}: the finest has none. Use jax.vmap for several schedules."
        )
    # Subtracting first keeps the digits of an alpha near 1 that float32 would drop.
    return _schedule(temperature, alpha, jnp.broadcast_to(1 - 1.0 * alpha, (coarser,)))


def checked(temperatures: Any, depth: int) -> Any:
    """A `Schedule` or an array, for `depth` scales."""
    if isinstance(temperatures, Schedule):
        finest = _reals.scalar(temperatures.temperature, "A schedule's temperature")
        temperatures = Schedule(finest, _reals.array(temperatures.tilts, "tilts"))
        shape = temperatures.tilts.shape
        fits, told = shape == (depth - 1,), f"The schedule has tilts of shape {shape}"
    else:
        temperatures = _reals.array(temperatures, "temperatures")
        shape = temperatures.shape
        fits, told = (shape or (1,)) == (depth,), f"temperatures has shape {shape}"
    if not fits:
        raise ValueError(
            f"{told}, but there are {depth} scales. Give {depth} temperatures, finest first, "
            f"or multiscale.schedule(temperature, alpha, depth={depth})."
        )
    return temperatures


def as_weights(require: Require, temperatures: Any, dtype: Any) -> jax.Array:
    """`s_1, ..., s_d`."""
    if isinstance(temperatures, Schedule):
        return as_schedule(require, temperatures, dtype).temperatures
    weights = _reals.cast(temperatures, dtype).ravel()
    require(weights >= 0, "No temperature may be negative or NaN, but they are {}.", weights)
    return weights


def as_schedule(require: Require, temperatures: Any, dtype: Any) -> Schedule:
    if isinstance(temperatures, Schedule):
        finest = _reals.temperature(require, temperatures.temperature, dtype)
        return Schedule(finest, _reals.fraction(require, temperatures.tilts, "Each tilt", dtype))
    weights = as_weights(require, temperatures, dtype)
    infinite = jnp.isinf(weights.cumsum())
    totals = jnp.where(infinite, 0, weights).cumsum()
    tilts = jnp.where(infinite[1:], 0, _elementary.quotient(totals[:-1], totals[1:]))
    return Schedule(_reals.temperature(require, weights[0], dtype), tilts)


@guarded
def _schedule(
    require: Require, temperature: jax.Array, alpha: jax.Array, tilts: jax.Array
) -> Schedule:
    dtype = jnp.result_type(float)
    _reals.fraction(require, alpha, "alpha", dtype)
    require(tilts >= 0, "alpha must lie in [0, 1], but exceeds 1 by {}.", -tilts)
    return Schedule(_reals.temperature(require, temperature, dtype), tilts.astype(dtype))
