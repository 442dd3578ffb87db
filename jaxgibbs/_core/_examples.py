"""A user's inputs and targets, checked."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _checks, _reals, _rows
from jaxgibbs._core._guard import IllConditionedError

# A column must span this many of float32's steps, unless those are faint beside the inputs' scale.
_LEAST_STEPS, _FAINT = 256, 1e-5


class Examples(NamedTuple):
    """Checked inputs and targets. Either may be a pytree of arrays."""

    x: Any
    y: Any


def checked_tree(
    tree: Any, examples: int | None, name: str, *, like: Any = None, finite: bool = True
) -> Any:
    """`host_rows` for each array of a pytree. A DataFrame takes the column order of `like`'s."""
    columns = {} if like is None else column_names(like, examples)

    def checked(array: Any, path: str) -> Any:
        own, wanted = _columns(array), columns.get(path, [])
        array = array[wanted] if own != wanted and set(own) == set(wanted) else array
        return host_rows(array, name + path, finite=finite)

    tree = _rows.map_arrays(checked, tree, examples)
    lengths = {path: len(leaf) for path, leaf in _rows.by_path(tree).items()}
    if len(set(lengths.values())) != 1:
        found = ", ".join(f"{path} has {length}" for path, length in lengths.items())
        raise ValueError(
            f"{name} must be arrays of one length, with a row for each example, but "
            f"{found or 'there are none'}. Close the model over what all examples share."
        )
    return tree


def column_names(tree: Any, examples: int | None) -> dict[str, list[Any]]:
    """By the path of each of a user's arrays. Only a DataFrame has any."""
    columns: dict[str, list[Any]] = {}
    _rows.map_arrays(lambda array, path: columns.update({path: _columns(array)}), tree, examples)
    return columns


def host_rows(value: Any, name: str, *, finite: bool = True) -> Any:
    """Numbers in one of JAX's dtypes, with one row per example. Nothing is moved to a device.

    Integers stay integers, as an embedding needs them.
    """
    x = _checks.real_rows(value, name)
    dtype = jax.dtypes.canonicalize_dtype(np.dtype(x.dtype).newbyteorder("="))
    if not _checks.is_traced(x) and dtype != np.bool_:
        values = np.asarray(x)
        _require_in_range(
            values if finite else np.where(np.isfinite(values), values, 0), dtype, name
        )
    return x if isinstance(x, jax.Array) else x.astype(dtype, copy=False)


def _columns(table: Any) -> list[Any]:
    return list(getattr(table, "columns", ()))


def _require_in_range(x: np.ndarray, dtype: Any, name: str) -> None:
    """Refuses NaN, infinities, and numbers that JAX's narrower dtype would wrap or overflow."""
    limits: Any = jnp.finfo(dtype) if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype)
    if not (limits.min <= x.min() and x.max() <= limits.max):
        where = tuple(np.argwhere(~((limits.min <= x) & (x <= limits.max)))[0])
        found = "NaN" if np.isnan(x[where]) else f"{x[where]}, which is beyond {dtype},"
        raise ValueError(f"{name} hold {found} in example {where[0]}. Drop or replace such values.")
    if _reals.loses_digits(x):
        low, high = (np.ravel(end(x, axis=0)).astype(float) for end in (np.min, np.max))
        _require_room_beside_offset(low, high, name)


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
