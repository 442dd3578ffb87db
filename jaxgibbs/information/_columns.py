"""Putting a matrix's columns on one scale. Nothing here sees a label or another variable."""

import jax
import jax.numpy as jnp

# So many values at each end of a column may be outliers. More may well be a rare class.
_OUTLIERS, _OUTLYING_SHARE = 4, 0.001
# How far past the other values an outlier may lie, in units of their range.
_FENCE = 0.5


def standardized(matrix: jax.Array) -> jax.Array:
    """For columns whose range is about 1 or more, or else constant."""
    matrix = matrix - matrix.mean(axis=0, keepdims=True)
    return matrix / jnp.maximum(matrix.std(axis=0, keepdims=True), 1e-3)


def fenced(matrix: jax.Array) -> jax.Array:
    """The bulk of each column spans 0 to 1, and outliers are moved to just outside of it."""
    count = len(matrix)
    ends = 1 + min(_OUTLIERS + int(_OUTLYING_SHARE * count), count // 10)
    # Much cheaper than sorting the columns.
    high, low = (s * jax.lax.top_k(s * matrix.T, ends)[0].min(axis=1)[None] for s in (1, -1))
    scaled = jnp.clip((matrix - low) / jnp.where(high > low, high - low, 1), -_FENCE, 1 + _FENCE)
    # Where the bulk is constant, as in a rare one-hot column, the exceptions are all there is.
    return jnp.where(high > low, scaled, jnp.sign(matrix - low))
