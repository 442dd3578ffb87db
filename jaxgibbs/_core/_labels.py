"""Labels, in any of their usual forms, as class indices."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _checks, _sums
from jaxgibbs._core._guard import nan_where
from jaxgibbs._core._reals import TwoParts

# Stands for a label that was wrong under a trace, where nothing can be raised.
INVALID = -1


def label_vector(labels: Any, name: str = "labels") -> Any:
    """Labels of shape (n,), (n, 1) or one-hot (n, classes) as a vector of their values."""
    labels = labels if _checks.is_traced(labels) else plain_array(labels, name)
    if labels.ndim not in (1, 2) or labels.shape[1:] == (0,):
        raise ValueError(
            f"{name} must have shape (examples,), (examples, 1) or, one-hot, (examples, classes), "
            f"but have shape {labels.shape}."
        )
    if labels.ndim == 1 or labels.shape[1] == 1:
        return labels.reshape(len(labels))
    one, zero = np.ones((), labels.dtype), np.zeros((), labels.dtype)
    one_hot = ((labels == one).sum(axis=1) == 1) & ((labels != zero).sum(axis=1) == 1)
    if _checks.is_traced(labels):
        return jnp.where(one_hot, labels.argmax(axis=1), INVALID)
    if not one_hot.all():
        raise ValueError(
            f"{name} of shape {labels.shape} must be one-hot, but row {np.argmin(one_hot)} is not. "
            "Give one class per example."
        )
    return labels.argmax(axis=1)


def renumber(
    labels: Any, name: str = "labels", *, fractions: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of concrete labels in sorted order, and each label's place among them."""
    values = label_vector(labels, name)
    classes, indices = np.unique(values, return_inverse=True)
    # Fractions that repeat can name classes; those that mostly do not are continuous targets.
    repeated = fractions and 2 * len(classes) <= len(values)
    _require_classes(values, name, fractions=repeated)
    return classes, indices.astype(np.int32)


def invalid_beside(ignored: int | None) -> int:
    """What stands for a wrong label, where the user's ignored label may be `INVALID` itself."""
    return INVALID - (ignored == INVALID)


def class_indices(
    labels: Any,
    num_classes: int,
    name: str = "labels",
    limit: str = "num_classes",
    ignored: int | None = None,
    positions: tuple[int, ...] = (),
) -> Any:
    """Labels that must already lie in range(num_classes) or be `ignored`, as int32.

    `limit` names that bound. If each example has `positions`, its labels follow each other.
    """
    values = label_vector(labels, name)
    if _checks.is_traced(values):
        indices = values.astype(int)
        valid = (indices >= 0) & (indices < num_classes)
        valid = valid if ignored is None else valid | (indices == ignored)
        valid &= indices.astype(values.dtype) == values
        return jnp.where(valid, indices, invalid_beside(ignored)).astype(jnp.int32)

    advice = "Renumber them from 0, alike in all splits: np.searchsorted(np.unique(all_y), y)."
    if are_strings(values):
        raise TypeError(f"{name} must be numbers here, but have dtype {values.dtype}. {advice}")
    _require_classes(values, name, fractions=False)
    outside = ((values < 0) | (values >= num_classes)) & (values != ignored)
    if outside.any():
        place = int(np.argmax(outside))
        if positions and ignored is None and values[place] < 0:
            advice = f"If that marks padding, pass ignore_label={int(values[place])}."
        raise ValueError(
            f"{name} do not fit {limit}: example {place // math.prod(positions)} has label "
            f"{values[place]}, but only 0 to {num_classes - 1} are possible. "
            + (f"Make room for {int(values.max()) + 1} classes." if values.min() == 0 else advice)
        )
    return values.astype(np.int32)


def are_strings(labels: Any) -> bool:
    return labels.dtype.kind in "SUT"


def plain_array(labels: Any, name: str) -> np.ndarray:
    """Python objects, as pandas gives them, become numbers or strings, so that checks see them."""
    array = np.asarray(_checks.as_array(labels))
    if array.dtype != object:
        return array
    for place, label in np.ndenumerate(array):
        if not isinstance(label, str | bytes | numbers.Real | np.bool_) or label != label:
            raise ValueError(f"{name} hold {label!r} for example {place[0]}. Drop missing labels.")
    return np.array(array.tolist())


def _require_classes(values: np.ndarray, name: str, *, fractions: bool) -> None:
    if jnp.issubdtype(values.dtype, jnp.inexact):
        usable = np.isfinite(values) & (fractions | (values == np.round(values.real)))
        if not usable.all():
            example = np.argmin(usable)
            found = "NaN" if np.isnan(values[example]) else values[example]
            raise ValueError(
                f"{name} must name classes, but example {example} has label {found}. "
                "Drop missing labels, and bin continuous targets."
            )


def counts(indices: Any, num_classes: int, kept: Any = None) -> TwoParts:
    """The size of each class. A wrong traced label makes one NaN."""

    def count(indices: Any, kept: Any) -> TwoParts:
        ones = jnp.where(True if kept is None else kept, nan_where(indices < 0, float), 0)
        return TwoParts.of(jnp.zeros(num_classes).at[indices].add(ones, mode="drop"))

    # Whole numbers add exactly, so the chunks can be long.
    return _sums.sum_over_chunks(count, *jax.tree.map(jnp.ravel, (indices, kept)), rows=2**14)
