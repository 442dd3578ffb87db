"""What all estimators share: their result, and how they read their arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs import _checks, _labels


class Information(NamedTuple):
    """The information in a layer F, in bits.

    Attributes:
        i_x: I(X;F), about the input.
        i_y: I(Y;F), about the label.
        i_xbar: I(Xbar;F) = I(X;F) - I(Y;F), about the input beyond its label.
    """

    i_x: jax.Array
    i_y: jax.Array
    i_xbar: jax.Array


Estimator = Callable[..., Information]


def activation_matrix(activations: Any) -> jax.Array:
    """Activations as an (examples, units) matrix of at least single precision."""
    array = _checks.real_rows(activations, "activations")
    narrow_float = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize <= 4
    return jnp.asarray(array, jnp.float32 if narrow_float else float).reshape(len(array), -1)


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
