"""Keeping what an estimator needs of float64 or integer activations on their way to float32.

Each estimator ignores some change of its activations, such as a shift of each unit. Making that
change first leaves float32's digits for what counts. Other arrays pass through as they are.
"""

from typing import Any

import numpy as np

from jaxgibbs._core import _reals
from jaxgibbs._core._guard import IllConditionedError

# An offset this many times the values' own range is worth removing.
_CROWDING = 16
_SAMPLED_ROWS = 64
# Rounding may reach this share of an estimator's resolution, or merge this share of the values.
_HARMLESS = 0.01


def less_row_peaks(matrix: Any) -> Any:
    """For what depends only on the differences between an example's units."""
    if not _reals.loses_digits(matrix):
        return matrix
    matrix = np.asarray(matrix, float)
    peaks = matrix.max(axis=1, keepdims=True)
    return matrix - np.where(np.isfinite(peaks), peaks, 0)


def less_unit_offsets(matrix: Any, resolution: Any) -> tuple[Any, Any]:
    """For what depends only on the differences between examples. Returns the offsets too.

    Args:
        resolution: the difference that the estimator must see; None for a typical one.

    Raises:
        IllConditionedError: if a unit's values lie in clusters too far apart for any one offset.
    """
    if not _reals.loses_digits(matrix):
        return matrix, None
    matrix = np.asarray(matrix, np.int64 if matrix.dtype.kind == "i" else float)
    sample = matrix[np.linspace(0, len(matrix) - 1, _SAMPLED_ROWS).astype(int)]
    if not np.isfinite(sample).all():
        return matrix, None
    # Medians, so that an outlier does not cost the others their digits.
    middles = np.sort(sample, axis=0)[len(sample) // 2]
    deviations = np.median(abs(sample - middles), axis=0)
    offsets = np.where(abs(middles) > _CROWDING * deviations, middles, 0)
    shifted = matrix - offsets if offsets.any() else matrix
    if resolution is None:
        resolution = np.linalg.norm(deviations)
    if isinstance(resolution, float) and resolution > 0:
        _require_resolved(shifted, resolution)
    return shifted, offsets if offsets.any() else None


def in_own_units(matrix: Any) -> Any:
    """For what depends on neither the offset nor the scale of any column."""
    if not _reals.loses_digits(matrix) or not np.isfinite(matrix := np.asarray(matrix)).all():
        return matrix
    matrix = np.asarray(matrix, np.int64 if matrix.dtype.kind == "i" else float)
    matrix = matrix - np.quantile(matrix, 0.5, axis=0, method="lower")
    largest = abs(matrix).max(axis=0)
    return matrix / np.where(largest > 0, largest, 1)


def in_order(matrix: Any) -> Any:
    """As `in_own_units`, but a column whose values that would merge becomes its ranks."""
    found = in_own_units(matrix)
    if not _reals.loses_digits(matrix) or not np.isfinite(found).all():
        return found
    for column, given in zip(found.T, np.asarray(matrix).T, strict=True):
        distinct, places = np.unique(given, return_inverse=True)
        if len(np.unique(column.astype(np.float32))) < (1 - _HARMLESS) * len(distinct):
            column[:] = places
    return found


def less_common_offset(matrix: Any) -> tuple[Any, float]:
    """For what depends only on each value's place in the whole layer's range."""
    if not _reals.loses_digits(matrix):
        return matrix, 0
    low, high = float(matrix.min()), float(matrix.max())
    if np.isfinite(low) and abs(low) > _CROWDING * (high - low):
        return np.asarray(matrix, float) - low, low
    return matrix, 0


def ranks(matrix: Any) -> Any:
    """For what depends only on the order of the values."""
    if not _reals.loses_digits(matrix) or not np.isfinite(matrix := np.asarray(matrix)).all():
        return matrix
    with np.errstate(over="ignore"):
        if (matrix.astype(np.float32) == matrix).all():
            return matrix
    return np.unique(matrix, return_inverse=True)[1].reshape(matrix.shape)


def _require_resolved(matrix: np.ndarray, resolution: float) -> None:
    largest = np.maximum(matrix.max(axis=0), -matrix.min(axis=0))
    coarse = np.isfinite(largest) & (largest * 2.0**-24 > _HARMLESS * resolution)
    for unit in np.flatnonzero(coarse):
        values = np.unique(matrix[:, unit])
        with np.errstate(over="ignore"):
            rounded = values.astype(np.float32)
        merged = (rounded[1:] == rounded[:-1]) & (
            abs(rounded - values)[1:] > _HARMLESS * resolution
        )
        if merged.sum() > _HARMLESS * len(values):
            raise IllConditionedError(
                f"float32 cannot hold these activations: unit {unit} spans {np.ptp(values):.3g}, "
                f"and differences of {resolution:.3g} count. Enable jax_enable_x64."
            )
