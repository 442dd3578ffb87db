"""Checks of the data and of the network, before anything is trained."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs import _checks, _labels
from jaxgibbs.networks import Network


class Examples(NamedTuple):
    """Checked inputs and class indices, on the device."""

    x: jax.Array
    y: jax.Array


def checked_network(net: Any) -> Network:
    if not isinstance(net, Network):
        raise TypeError(
            f"net must be a networks.Network, such as networks.mlp((96, 32, 10)), "
            f"but is a {type(net).__name__}. Adapt a Flax model with networks.from_linen or "
            "networks.from_nnx."
        )
    return net


def checked_inputs(data: Any, split: str) -> jax.Array:
    """The inputs of a pair `(x, y)`. Integers stay integers, as an embedding needs them."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError(f"{split} must be a pair (inputs, labels), but is a {type(data).__name__}.")
    name = f"The {split} inputs"
    x = _checks.real_rows(data[0], name)
    dtype = jax.dtypes.canonicalize_dtype(np.dtype(x.dtype).newbyteorder("="))
    if not _checks.is_traced(x) and dtype != np.bool_:
        _require_in_range(np.asarray(x), dtype, name)
    return jnp.asarray(x if isinstance(x, jax.Array) else x.astype(dtype, copy=False))


def _require_in_range(x: np.ndarray, dtype: Any, name: str) -> None:
    """Refuses NaN, infinities, and numbers that JAX's narrower dtype would wrap or overflow."""
    limits: Any = jnp.finfo(dtype) if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype)
    if not (limits.min <= x.min() and x.max() <= limits.max):
        where = tuple(np.argwhere(~((limits.min <= x) & (x <= limits.max)))[0])
        found = "NaN" if np.isnan(x[where]) else f"{x[where]}, which is beyond {dtype},"
        raise ValueError(f"{name} hold {found} in example {where[0]}. Drop or replace such values.")


def checked_examples(x: jax.Array, labels: Any, num_classes: int, split: str) -> Examples:
    limit = f"the output layer of width {num_classes}"
    y = _labels.class_indices(labels, num_classes, f"The {split} labels", limit)
    _checks.same_length(x, y, f"The {split} inputs")
    return Examples(x, jnp.asarray(y))


def require_function_or_none(value: Any, name: str, form: str) -> None:
    if not (value is None or callable(value)):
        raise TypeError(f"{name} must be a function, {form}, but is {value!r}.")


def require_names(value: Any, name: str, example: str) -> None:
    if not (isinstance(value, Mapping) and value and all(isinstance(key, str) for key in value)):
        raise TypeError(f"{name} must be a dict with one or more names, such as {example}.")
