"""How alike two examples' activations are (Lan & Barner, equations 6 to 8)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgibbs._core import _memory, _sums
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs._core._reals import TwoParts
from jaxgibbs.information import _arguments
from jaxgibbs.information._offsets import less_row_peaks
from jaxgibbs.information._pairs import sum_over_pairs


class Correlations(NamedTuple):
    """Means of the sample correlation over pairs of distinct examples. NaN if there is no pair.

    Attributes:
        same: over pairs with the same label.
        different: over pairs with different labels.
    """

    same: jax.Array
    different: jax.Array


def correlation_matrix(activations: ArrayLike) -> jax.Array:
    """The correlation of each pair of examples across the units (Lan & Barner, equation 6).

    An example whose units are all equal has no correlation, so its row and column are NaN.

    Args:
        activations: (examples, ...), finite. All axes but the first are flattened into units.

    Returns:
        Pearson's correlations, of shape (examples, examples).

    Examples:
        >>> correlation_matrix([[1, 2, 3], [6, 4, 2]]).round(3).tolist()
        [[1.0, -1.0], [-1.0, 1.0]]
    """
    matrix = _arguments.on_device(less_row_peaks(_arguments.activation_matrix(activations)))
    _memory.require_on_device(
        2 * len(matrix) ** 2 * matrix.dtype.itemsize,
        f"The correlation matrix of {len(matrix):,} examples",
        "Use fewer examples, or take its means with information.correlations.",
    )
    return _correlation_matrix(matrix)


def correlations(
    activations: ArrayLike,
    labels: ArrayLike,
    *,
    num_classes: int | None = None,
    absolute: bool = False,
) -> Correlations:
    """The means of `correlation_matrix` over same-label and different-label pairs.

    They take time and memory linear in the examples. Examples that have no correlation are left
    out, and so is the pair of an example with itself.

    Args:
        activations: (examples, ...), finite.
        labels: as in `gibbs`.
        num_classes: needed only when the labels are traced.
        absolute: whether to average magnitudes, as the paper's matrices show them. The time is
            then quadratic.

    Returns:
        The `Correlations` of `same`-label and of `different`-label pairs.

    Examples:
        >>> [round(float(r), 3) for r in correlations([[1, 2], [0, 5], [3, 1]], [0, 0, 1])]
        [1.0, -1.0]
    """
    matrix, indices, num_classes = _arguments.checked(activations, labels, num_classes)
    matrix = _arguments.on_device(less_row_peaks(matrix))
    return _correlations(matrix, indices, num_classes=num_classes, absolute=bool(absolute))


def _directions(require: Require, matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Rows centred and of length 1, and which of them vary. The others are zero."""
    _arguments.require_finite(require, matrix)
    # Subtracting an entry first makes a constant row exactly zero, as its rounded mean would not.
    shifted = matrix - matrix[:, :1]
    peaks = jax.lax.stop_gradient(abs(shifted).max(axis=1, keepdims=True))
    varies = peaks > 0
    scaled = shifted / jnp.where(varies, peaks, 1)
    centered = scaled - scaled.mean(axis=1, keepdims=True)
    squares = jnp.square(centered).sum(axis=1, keepdims=True)
    return centered / jnp.sqrt(jnp.where(varies, squares, 1)), varies[:, 0]


@guarded
def _correlation_matrix(require: Require, matrix: jax.Array) -> jax.Array:
    rows, varies = _directions(require, matrix)
    return jnp.where(varies[:, None] & varies[None], jnp.clip(rows @ rows.T, -1, 1), jnp.nan)


@guarded
def _correlations(
    require: Require, matrix: jax.Array, indices: jax.Array, *, num_classes: int, absolute: bool
) -> Correlations:
    rows, varies = _directions(require, matrix)
    _arguments.require_labels(require, indices)
    sizes = jnp.bincount(indices, varies.astype(jnp.int32), length=num_classes).astype(rows.dtype)
    if absolute:
        of_any, of_own = sum_over_pairs(_magnitudes, rows, indices, symmetric=True)
        same, different = (len(rows) * _sums.mean(sums) for sums in (of_own, of_any - of_own))
    else:
        # A sum of products over pairs is the product of two sums.
        def by_class(rows: jax.Array, indices: jax.Array) -> TwoParts:
            return TwoParts.of(jax.nn.one_hot(indices, num_classes, dtype=rows.dtype).T @ rows)

        sums = _sums.sum_over_chunks(by_class, rows, indices).value
        same = jnp.square(sums).sum() - sizes.sum()
        different = (sums * (sums.sum(axis=0, keepdims=True) - sums)).sum()
    totals = jnp.stack([same, different])
    pairs = jnp.stack([sizes @ (sizes - 1), sizes @ (sizes.sum() - sizes)])
    return Correlations(*jnp.where(pairs > 0, totals / jnp.maximum(pairs, 1), jnp.nan))


def _magnitudes(
    a: jax.Array, b: jax.Array, _: jax.Array
) -> tuple[jax.Array, Callable[[], jax.Array]]:
    return jnp.array(True), lambda: abs(a @ b.T)
