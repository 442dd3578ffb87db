"""Labels, in any of their usual forms, as class indices."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgibbs import _checks

# Stands for a label that was wrong under a trace, where nothing can be raised.
INVALID = -1


def label_vector(labels: Any, name: str = "labels") -> Any:
    """Labels of shape (n,), (n, 1) or one-hot (n, classes) as a vector of their values."""
    labels = labels if _checks.is_traced(labels) else np.asarray(labels)
    if labels.ndim not in (1, 2) or labels.shape[1:] == (0,):
        raise ValueError(
            f"{name} must have shape (examples,), (examples, 1) or, one-hot, (examples, classes), "
            f"but have shape {labels.shape}."
        )
    if labels.ndim == 1 or labels.shape[1] == 1:
        return labels.reshape(len(labels))
    one_hot = ((labels == 1).sum(axis=1) == 1) & ((labels != 0).sum(axis=1) == 1)
    if _checks.is_traced(labels):
        return jnp.where(one_hot, labels.argmax(axis=1), INVALID)
    if not one_hot.all():
        raise ValueError(
            f"{name} of shape {labels.shape} must be one-hot, but row {np.argmin(one_hot)} is not. "
            "Give one class per example."
        )
    return labels.argmax(axis=1)


def renumber(labels: Any, name: str = "labels") -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of concrete labels in sorted order, and each label's place among them."""
    values = label_vector(labels, name)
    _require_whole(values, name)
    classes, indices = np.unique(values, return_inverse=True)
    return classes, indices.astype(np.int32)


def class_indices(
    labels: Any, num_classes: int, name: str = "labels", limit: str = "num_classes"
) -> Any:
    """Labels that must already lie in range(num_classes), as int32. `limit` names that bound."""
    values = label_vector(labels, name)
    if _checks.is_traced(values):
        indices = values.astype(int)
        valid = (indices.astype(values.dtype) == values) & (indices >= 0) & (indices < num_classes)
        return jnp.where(valid, indices, INVALID).astype(jnp.int32)

    advice = "Renumber them from 0, for example with np.unique(labels, return_inverse=True)."
    if values.dtype.kind in "OSUT":
        raise TypeError(f"{name} must be numbers here, but have dtype {values.dtype}. {advice}")
    _require_whole(values, name)
    outside = (values < 0) | (values >= num_classes)
    if outside.any():
        example = np.argmax(outside)
        raise ValueError(
            f"{name} do not fit {limit}: example {example} has label {values[example]}, "
            f"but only 0 to {num_classes - 1} are possible. {advice}"
        )
    return values.astype(np.int32)


def _require_whole(values: np.ndarray, name: str) -> None:
    if jnp.issubdtype(values.dtype, jnp.inexact):
        whole = np.isfinite(values) & (values == np.round(values.real))
        if not whole.all():
            example = np.argmin(whole)
            found = "NaN" if np.isnan(values[example]) else values[example]
            raise ValueError(
                f"{name} must name classes, but example {example} has label {found}. "
                "Drop missing labels, and bin continuous targets."
            )
