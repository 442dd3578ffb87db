"""Mutual information from nearest neighbours (Kraskov, Stögbauer & Grassberger 2004)."""

import math

import jax
import jax.numpy as jnp
from jax.scipy.special import digamma
from jax.typing import ArrayLike

from jaxgibbs._core import _checks, _sums
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.information import _arguments, _nearest, _offsets, _repeats
from jaxgibbs.information._equal_rows import hashed_uniform

# In standard deviations. Float32 still tells thousands of values apart within it.
_JITTER = 1e-3
# A value counts towards its column's scale only up to this many times the bulk's half-width.
_OUTLYING = 5


def ksg(a: ArrayLike, b: ArrayLike, *, neighbours: int = 3) -> jax.Array:
    """The mutual information between two continuous variables, by nearest neighbours, in bits.

        I(A;B) = psi(k) + psi(n) - mean_i [psi(a_i + 1) + psi(b_i + 1)]

    Here `psi` is the digamma function. For example i, take the distance to its k-th nearest
    neighbour in A and B together, in the maximum norm. `a_i` and `b_i` count the other examples
    that are closer than that in A alone, and in B alone. This is the first estimator of Kraskov,
    Stögbauer & Grassberger (2004).

    It is unbiased for independent variables, so it can be a little below 0. It is too low for
    dependent ones in more than a few dimensions, where `mutual` does better. It never passes
    `psi(n) - psi(k)`.

    Each column is standardised first, so units do not matter. Discrete or rounded values may tie.
    An example that appears up to 12 times, in data too fine for that to be chance, counts once.

    Args:
        a: (examples, ...), finite. All axes but the first are flattened.
        b: likewise, with the same examples.
        neighbours: k. More give less variance and more bias.

    Returns:
        A scalar. It works under `jit` and `vmap`.

    Raises:
        ValueError: if the lengths differ, there are no more examples than `neighbours`, or a value
            is not finite. Under a trace, the last gives NaN instead.

    Examples:
        For a correlation of 0.8, the true value is 0.74 bits:

        >>> import numpy as np
        >>> a, noise = np.random.default_rng(0).normal(size=(2, 1000))
        >>> round(float(ksg(a, 0.8 * a + 0.6 * noise)), 1)
        0.7
    """
    neighbours = _checks.whole_number(neighbours, "neighbours")
    a, b = _arguments.checked_pair(a, b, neighbours + 1, f"ksg with {neighbours} neighbours")
    a, b = (_arguments.on_device(_offsets.in_own_units(each)) for each in (a, b))
    return _ksg(a, b, neighbours=neighbours)


@guarded
def _ksg(require: Require, a: jax.Array, b: jax.Array, *, neighbours: int) -> jax.Array:
    joint = _arguments.finite_pair(require, a, b)
    ranks = _repeats.ranks(joint)
    repeats = _repeats.repeats(a, b, ranks.in_order)
    kept = repeats.kept.sum(dtype=joint.dtype)
    require(kept > neighbours, "Only {} examples are distinct. Ask for fewer neighbours.", kept)
    points = _scaled_by_bulk(joint, ranks.in_order)
    found = terms(points, a.shape[1], ranks, repeats, neighbours)
    return _sums.mean(jnp.where(repeats.kept, found, 0)) * (len(a) / math.log(2)) / kept


def terms(
    points: jax.Array, width: int, ranks: _repeats.Ranks, repeats: _repeats.Repeats, neighbours: int
) -> jax.Array:
    """Each example's share of the estimate, in nats. A is the first `width` columns of `points`."""
    count, kept = len(points), repeats.kept
    # Noise that is independent of everything breaks ties, and adds no information.
    tied = (ranks.last > ranks.first) & (ranks.last - ranks.first < count - 1)
    noise = _JITTER * hashed_uniform(points.size, points.dtype).reshape(points.shape)
    points = points + jnp.where(tied, noise, 0)
    radii = _nearest.radii(_nearest.tiled(points, kept), neighbours)
    sides = points[:, :width], points[:, width:]
    within = [_nearest.counts(_nearest.tiled(side, kept), radii)[:count] for side in sides]
    found = jnp.stack([*within, jnp.full_like(within[0], neighbours)])
    # Where a whole example repeats often, its frequencies serve, and have less variance.
    found = jnp.where(repeats.sizes[2:] > neighbours, repeats.sizes, jnp.maximum(found, 1))
    of_a, of_b, of_both, of_all = digamma(
        jnp.vstack([found, jnp.broadcast_to(kept.sum(dtype=found.dtype), count)])
    )
    return (of_both - of_a) + (of_all - of_b)


def _scaled_by_bulk(matrix: jax.Array, in_order: jax.Array) -> jax.Array:
    """Outliers stay where they are: they are nobody's neighbours, and clipped ones would tie."""
    count = len(matrix)
    low, middle, high = (in_order[None, k] for k in (count // 20, count // 2, -1 - count // 20))
    bulk, whole = jnp.maximum(high - middle, middle - low), in_order[-1:] - in_order[:1]
    unit = jnp.where(bulk > 0, bulk, jnp.where(whole > 0, whole, 1))
    matrix = (matrix - middle) / unit
    scale = jnp.clip(matrix, -_OUTLYING, _OUTLYING).std(axis=0, keepdims=True)
    return matrix / jnp.where(scale > 0, scale, 1)
