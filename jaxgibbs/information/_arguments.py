"""How estimators and diagnostics read activations and labels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _checks, _device, _labels, _reals
from jaxgibbs._core._guard import Require

# Up to this many values, padding a matrix takes far less time than compiling for its shape.
_MOST_PADDED = 2**22


def checked(activations: Any, labels: Any, num_classes: int | None) -> tuple[Any, Any, int]:
    """The activation matrix, each row's class index, and how many classes there are."""
    matrix = activation_matrix(activations)
    indices, num_classes = labels_and_classes(labels, num_classes)
    _checks.same_length(matrix, indices, "activations")
    return matrix, indices, num_classes


def checked_pair(a: Any, b: Any, least: int, who: str) -> tuple[Any, Any]:
    """Two variables as matrices, with at `least` so many examples."""
    a, b = activation_matrix(a, "The values of a"), activation_matrix(b, "The values of b")
    if len(a) != len(b):
        raise ValueError(
            f"a and b differ in length: {len(a)} and {len(b)} rows. "
            "Give both the same examples, along the first axis."
        )
    if len(a) < least:
        raise ValueError(f"{who} needs at least {least} examples, but there are {len(a)}.")
    return a, b


def activation_matrix(activations: Any, name: str = "activations") -> Any:
    """Of shape (examples, units), with all the digits that it came with. See `_offsets`."""
    array = _checks.real_rows(activations, name)
    return array.reshape(len(array), -1)


def on_device(matrix: Any) -> jax.Array:
    """In at least single precision."""
    narrow_float = jnp.issubdtype(matrix.dtype, jnp.floating) and matrix.dtype.itemsize <= 4
    return jnp.asarray(matrix, jnp.float32 if narrow_float else float)


def padded(matrix: Any, indices: Any, where: Any) -> tuple[Any, Any, Any]:
    """A small batch on the host gets a power of two of rows, so that lengths share their programs.

    `where` marks the rows that count, or is None for all.
    """
    arrays, spare = (matrix, indices, where), (1 << (len(matrix) - 1).bit_length()) - len(matrix)
    if _checks.holds_traced(arrays) or (len(matrix) + spare) * matrix.shape[1] > _MOST_PADDED:
        return arrays
    placed = any(isinstance(each, jax.Array) and each.committed for each in arrays)
    if placed or (isinstance(matrix, jax.Array) and not _device.is_cpu()):
        return arrays
    where = np.ones(len(matrix), bool) if where is None else where
    return (
        np.pad(matrix, [(0, spare), (0, 0)]),
        np.pad(indices, (0, spare)),
        np.pad(where, (0, spare)),
    )


def labels_and_classes(labels: Any, num_classes: int | None) -> tuple[Any, int]:
    """Class indices, and how many classes there are."""
    if num_classes is not None:
        num_classes = _checks.whole_number(num_classes, "num_classes")
        return _labels.class_indices(labels, num_classes), num_classes
    if _checks.is_traced(labels):
        raise TypeError(
            "num_classes is needed when the labels are traced, as under jit or vmap. "
            "Pass it as a static Python integer."
        )
    classes, indices = _labels.renumber(labels)
    return indices, len(classes)


def require_finite(require: Require, matrix: jax.Array) -> None:
    finite = jnp.isfinite(matrix).all(axis=1)
    example = finite.argmin()
    require(
        finite,
        "activations of example {} hold NaN or an infinity. "
        "Check the inputs, and whether training has diverged.",
        example,
    )


def finite_pair(require: Require, a: jax.Array, b: jax.Array) -> jax.Array:
    """Their columns side by side, with no gradient. What is refused becomes 0, to end all loops."""
    for name, matrix in {"a": a, "b": b}.items():
        finite = jnp.isfinite(matrix).all(axis=1)
        message = f"{name} holds NaN or an infinity in example {{}}. Drop or replace such values."
        require(finite, message, finite.argmin())
    dtype = max(a.dtype, b.dtype, key=lambda each: each.itemsize)
    joint = jax.lax.stop_gradient(jnp.hstack([a.astype(dtype), b.astype(dtype)]))
    return jnp.where(jnp.isfinite(joint), joint, 0)


def require_labels(require: Require, indices: jax.Array) -> None:
    require(indices != _labels.INVALID, "A label lies outside range(num_classes).")


def own_class_sizes(require: Require, indices: jax.Array, num_classes: int) -> jax.Array:
    """For each example, the size of its class."""
    require_labels(require, indices)
    return jnp.bincount(indices, length=num_classes)[indices]


def positive(require: Require, value: Any, name: str, dtype: Any) -> jax.Array:
    value = _reals.cast(value, dtype)
    require(
        (value > 0) & (value < jnp.inf), f"{name} must be positive and finite, but is {{}}.", value
    )
    return value
