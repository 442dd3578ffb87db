"""A user's inputs and labels, checked and put on the device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _checks, _reals
from jaxgibbs._core._guard import IllConditionedError

# A column must span this many of float32's steps, unless those are faint beside the inputs' scale.
_LEAST_STEPS, _FAINT = 256, 1e-5


class Examples(NamedTuple):
    """Checked inputs and class indices, on the device."""

    x: jax.Array
    y: jax.Array


def checked_inputs(data: Any, split: str, *, like: Any = None) -> jax.Array:
    """The inputs of a pair `(x, y)`. Integers stay integers, as an embedding needs them.

    A DataFrame with the same columns as `like` takes their order.
    """
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError(f"{split} must be a pair (inputs, labels), but is a {type(data).__name__}.")
    x = data[0]
    own, wanted = (list(getattr(each, "columns", ())) for each in (x, like))
    if own != wanted and set(own) == set(wanted):
        x = x[wanted]
    return checked_rows(x, f"The {split} inputs")


def checked_rows(value: Any, name: str) -> jax.Array:
    """Finite numbers, with one row per example."""
    x = _checks.real_rows(value, name)
    dtype = jax.dtypes.canonicalize_dtype(np.dtype(x.dtype).newbyteorder("="))
    if not _checks.is_traced(x) and dtype != np.bool_:
        _require_in_range(np.asarray(x), dtype, name)
    return jnp.asarray(x if isinstance(x, jax.Array) else x.astype(dtype, copy=False))


def _require_in_range(x: np.ndarray, dtype: Any, name: str) -> None:
    """Refuses NaN, infinities, and numbers that JAX's narrower dtype would wrap or overflow."""
    limits: Any = jnp.finfo(dtype) if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype)
    low, high = x.min(axis=0), x.max(axis=0)
    if not (limits.min <= low.min() and high.max() <= limits.max):
        where = tuple(np.argwhere(~((limits.min <= x) & (x <= limits.max)))[0])
        found = "NaN" if np.isnan(x[where]) else f"{x[where]}, which is beyond {dtype},"
        raise ValueError(f"{name} hold {found} in example {where[0]}. Drop or replace such values.")
    if _reals.loses_digits(x):
        _require_room_beside_offset(np.ravel(low).astype(float), np.ravel(high).astype(float), name)


def _require_room_beside_offset(low: np.ndarray, high: np.ndarray, name: str) -> None:
    """A network's inputs cannot be shifted for the user, as an estimator's can."""
    extents, steps = high - low, np.spacing(np.maximum(-low, high).astype(np.float32))
    # What is within float64's own rounding, or faint beside the other columns, is no signal.
    matters = (extents > 2**-20 * steps) & (steps > _FAINT * min(extents.max(), 1))
    if (crowded := matters & (extents < _LEAST_STEPS * steps)).any():
        column = crowded.argmax()
        raise IllConditionedError(
            f"{name} have an offset that float32 cannot hold: column {column} varies by "
            f"{extents[column]:.3g} near {low[column]:.6g}, where its steps are "
            f"{steps[column]:.3g}. Subtract the offset, or enable jax_enable_x64."
        )
