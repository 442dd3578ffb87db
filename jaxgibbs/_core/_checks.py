"""Argument checks. Shapes are always checked; values only when they are concrete."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def holds_traced(tree: Any) -> bool:
    return any(map(is_traced, jax.tree.leaves(tree)))


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_real(array: Any) -> bool:
    return any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool))


def as_array(value: Any) -> Any:
    """Any array-like as NumPy, unless it is JAX's already and may be traced or on a device."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(
            "An array has masked values, which would count as data. Drop or fill them."
        )
    if hasattr(value, "requires_grad") and hasattr(value, "numpy"):
        # NumPy takes no PyTorch tensor that has a gradient, lies on a GPU or is bfloat16.
        narrow_float = value.is_floating_point() and value.itemsize < 4
        return (value.float() if narrow_float else value).numpy(force=True)
    if hasattr(value, "iloc"):
        return _from_pandas(value)
    return value if isinstance(value, jax.Array) else np.asarray(value)


def on_host(array: Any) -> Any:
    """Under a trace, work on a concrete JAX array is traced too, but work on NumPy's is not."""
    return array if is_traced(array) else np.asarray(array)


def _from_pandas(table: Any) -> np.ndarray:
    """NumPy would make Python objects of booleans beside numbers, and of nullable columns."""
    dtypes = list(table.dtypes) if table.ndim == 2 else [table.dtype]
    plain = [getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)) for dtype in dtypes]
    if not plain or any(dtype.kind not in "biuf" for dtype in plain):
        return np.asarray(table)
    common = np.result_type(*plain)
    if table.isna().any(axis=None):
        return table.to_numpy(np.promote_types(common, np.float32), na_value=np.nan)
    return table.to_numpy(common)


def real_rows(value: Any, name: str) -> Any:
    """`value` as an array of real numbers with at least one example along its first axis."""
    array = as_array(value)
    if not is_real(array):
        columns = value.dtypes.items() if hasattr(value, "iloc") and array.ndim == 2 else ()
        faults = [f"column {c!r} is {dtype}" for c, dtype in columns if dtype.kind not in "biuf"]
        found = ", and ".join(faults[:3]) or f"their dtype is {array.dtype}"
        raise TypeError(f"{name} must be real numbers, but {found}.")
    if array.ndim == 0:
        raise ValueError(f"{name} must have one row per example, but a scalar was given.")
    if len(array) == 0:
        raise ValueError(f"{name} hold no examples: their shape is {array.shape}.")
    if array.size == 0:
        raise ValueError(f"{name} hold no values for each example: their shape is {array.shape}.")
    return array


def same_length(rows: Any, labels: Any, name: str) -> None:
    if len(rows) != len(labels):
        raise ValueError(
            f"{name} and their labels differ in length: {len(rows)} rows and {len(labels)} labels. "
            "Give one label per example, with examples along the first axis."
        )


def whole_number(value: Any, name: str, *, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a Python integer, but is {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {value}.")
    return int(value)


def whole_numbers(values: Any, name: str, example: str) -> tuple[int, ...]:
    """A sequence of at least one positive integer."""
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence, such as {example}, but is {values!r}.")
    entries = values.tolist() if isinstance(values, np.ndarray | jax.Array) else list(values)
    if not entries:
        raise ValueError(f"{name} is empty. Give a sequence such as {example}.")
    return tuple(whole_number(entry, f"each entry of {name}") for entry in entries)


def require_function_or_none(value: Any, name: str, form: str) -> None:
    if not (value is None or callable(value)):
        raise TypeError(f"{name} must be a function, {form}, but is {value!r}.")


def require_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, but is {value!r}.")


def require_names(value: Any, name: str, example: str) -> None:
    if not (isinstance(value, Mapping) and value and all(isinstance(key, str) for key in value)):
        raise TypeError(f"{name} must be a dict with one or more names, such as {example}.")


def single_key(key: Any) -> jax.Array:
    """One typed random key, from either of JAX's two kinds."""
    if getattr(key, "dtype", None) == np.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    if not is_key(key) or key.shape:
        raise TypeError(f"key must be one JAX key, such as jax.random.key(0), but is {key!r}.")
    return key
