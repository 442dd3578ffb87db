"""Bins of equal count (Chelombiev et al. 2019)."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgibbs._core import _checks
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.information import _arguments, _offsets
from jaxgibbs.information._ceilings import at_most
from jaxgibbs.information._equal_rows import information_in_codes, ordered_integers
from jaxgibbs.information._estimator import Information

_MOST_BINS = 2**15  # its square must fit in an int32


@at_most(lambda examples, units, options: units * math.log2(options["bins"]))
def adaptive_binned(
    activations: ArrayLike, labels: ArrayLike, *, num_classes: int | None = None, bins: int = 30
) -> Information:
    """The information in a layer whose activations are put in equally full bins, in bits.

    As in `binned`, `I(X;F) = H(B)` and `I(Y;F) = H(B) - H(B|Y)` for the whole row of bins B. The
    edges are quantiles of the layer's distinct values (Chelombiev et al. 2019).

    The values of all units are pooled, and one that repeats, such as a ReLU's zero, counts once.
    No increasing map of the activations changes the result.

    Args:
        activations: (examples, ...), finite.
        labels: as in `gibbs`.
        num_classes: needed only when the labels are traced.
        bins: the number of bins. Each holds the same number of distinct values, give or take one.

    Returns:
        An `Information` of I(X;F), I(Y;F) and their difference.

    Examples:
        >>> found = adaptive_binned([1, 2, 3, 1000], [0, 0, 1, 1], bins=2)
        >>> [round(float(bits), 3) for bits in found]
        [1.0, 1.0, 0.0]
    """
    matrix, indices, num_classes = _arguments.checked(activations, labels, num_classes)
    if _checks.whole_number(bins, "bins") > _MOST_BINS:
        raise ValueError(f"bins must be at most {_MOST_BINS:,}, but is {bins:,}.")
    matrix = _arguments.on_device(_offsets.ranks(matrix))
    return _adaptive_binned(matrix, indices, bins=int(bins), num_classes=num_classes)


@guarded
def _adaptive_binned(
    require: Require, matrix: jax.Array, indices: jax.Array, *, bins: int, num_classes: int
) -> Information:
    _arguments.require_finite(require, matrix)
    keys = ordered_integers(matrix)  # XLA sorts integers several times faster
    ordered = jnp.sort(keys.ravel(), stable=False)
    ranks = jnp.cumsum(ordered != jnp.append(ordered[:1], ordered[:-1]), dtype=jnp.int32)
    # The first rank at or past each quantile: ceil(k * last_rank / bins), kept from overflowing.
    k, (whole, rest) = jnp.arange(bins, dtype=jnp.int32), jnp.divmod(ranks[-1], bins)
    edges = ordered[jnp.searchsorted(ranks, k * whole - (-k * rest) // bins)]
    codes = jnp.searchsorted(edges, keys, side="right", method="scan_unrolled")
    return information_in_codes(require, codes, indices, num_classes, matrix.dtype)
