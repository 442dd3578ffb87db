"""The mixture of Gaussians around a layer's rows, which KDE and the noisy channel evaluate."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _reals, _rows
from jaxgibbs.information import _distances
from jaxgibbs.information._pairs import sum_over_pairs

# The error allowed in a term's exponent, in units of the dtype's rounding: 3e-5 in float32.
_ROUNDINGS = 256
# No draw of noise goes further than this many standard deviations in a given direction.
_LONGEST_DRAW = 7


def neighbors(
    matrix: jax.Array, indices: jax.Array, variance: jax.Array, noise: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Each example's sum of kernel values over all examples, and over those of its class.

    The kernel of example j is read at `t_i + z_i`, relative to example i's own kernel there.
    Row `z_i` of `noise` has the kernel's variance, or is zero if that is None.
    """
    eps = float(jnp.finfo(matrix.dtype).eps)
    # In order along some line, clusters share tiles, and most tiles of two clusters are skipped.
    line = _reals.signs(matrix.shape[1:], matrix.dtype)
    order = jnp.argsort(jax.lax.stop_gradient(matrix) @ line)
    matrix, indices, noise = _rows.take((matrix, indices, noise), order)
    rows, method = _distances.split(matrix, 2 * variance * _ROUNDINGS * eps)
    # Beyond this distance, all terms together are lost in rounding beside an example's own 1.
    draw = 0 if noise is None else _LONGEST_DRAW
    reach = jnp.sqrt(variance) * (draw + math.sqrt(draw**2 + 2 * math.log(len(matrix) / eps)))

    def tile(
        first: Any, second: Any, wanted: jax.Array
    ) -> tuple[jax.Array, Callable[[], jax.Array]]:
        (a, z), (b, _) = first, second
        rough = _distances.rough(a, b)

        def kernel() -> jax.Array:
            squares = jnp.maximum(_distances.refine(method, rough, a, b), 0)
            if z is not None:
                squares = _with_noise(squares, z, a, b, variance)
            return jnp.exp(squares * (-0.5 / variance))

        return ~_distances.all_beyond(reach, jnp.where(wanted, rough, jnp.inf), a, b), kernel

    found = sum_over_pairs(tile, (rows, noise), indices, symmetric=noise is None)
    of_any, of_own = (jnp.ones_like(each).at[order].add(each) for each in found)
    return of_any, of_own


def _with_noise(
    squares: jax.Array, z: jax.Array, a: _distances.Rows, b: _distances.Rows, variance: jax.Array
) -> jax.Array:
    """`|a + z - b|^2 - |z|^2`, from `|a - b|^2`."""
    along = (z * (a.coarse + a.rest)).sum(axis=1)[:, None] - z @ (b.coarse + b.rest).T
    # For rows far longer than the noise, this product's rounding outweighs a short distance.
    longest = _LONGEST_DRAW * jnp.sqrt(jax.lax.stop_gradient(variance * squares))
    return squares + 2 * jnp.clip(along, -longest, longest)
