"""Real arguments of distributions: their conversion, their common dtype and their ranges."""

import math
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _checks
from jaxgibbs._core._guard import Require

Tree = TypeVar("Tree")


class TwoParts(NamedTuple):
    """Numbers beyond JAX's precision, held as their rounded values and what the rounding lost."""

    rounded: Any
    lost: Any

    @classmethod
    def of(cls, value: jax.Array) -> "TwoParts":
        return cls(value, jnp.zeros_like(value))

    @property
    def value(self) -> jax.Array:
        return self.rounded + self.lost


def array(value: Any, name: str) -> Any:
    """Any array-like of real numbers, which may hold traced ones."""
    if isinstance(value, list | tuple) and _checks.holds_traced(value):
        value = jnp.asarray(value)
    converted = _checks.as_array(value)
    if not _checks.is_real(converted):
        raise TypeError(f"{name} must be real numbers, but is of type {type(value).__name__}.")
    return converted


def scalar(value: Any, name: str) -> Any:
    converted = array(value, name)
    if converted.ndim:
        raise ValueError(
            f"{name} must be a scalar, but has shape {converted.shape}. Use jax.vmap for several."
        )
    return converted


def positive(value: Any, name: str) -> Any:
    """A scalar that is checked now if it is concrete, even when the other arguments are traced."""
    converted = scalar(value, name)
    limits = np.finfo(jnp.result_type(float))
    if not _checks.is_traced(converted) and not limits.tiny <= float(converted) <= limits.max:
        raise ValueError(f"{name} must be positive and finite in {limits.dtype}, but is {value}.")
    return converted if _checks.is_traced(converted) else float(converted)


def is_wide(array: Any) -> bool:
    """Whether JAX would round this array on the way in."""
    return array.dtype != jax.dtypes.canonicalize_dtype(array.dtype)


def loses_digits(array: Any) -> bool:
    """Whether its values are known now, and may have more digits than JAX's floats."""
    long_integers = jnp.issubdtype(array.dtype, jnp.integer) and array.dtype.itemsize >= 4
    in_float32 = jnp.result_type(float) == jnp.float32
    return in_float32 and not _checks.is_traced(array) and (long_integers or is_wide(array))


def two_parts(array: Any) -> TwoParts:
    """Rounds down, and keeps the digits that float32 drops: beside a large offset, they matter."""
    working = jax.dtypes.canonicalize_dtype(np.float64)
    if array.dtype in (np.int32, np.uint32) and working == np.float32:
        low_bits = jnp.where(abs(array.astype(working)) >= 2**24, array % 256, 0)
        return cast(TwoParts(array - low_bits, low_bits), working)
    if not is_wide(array):
        return TwoParts(array, np.float32(0))
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = array.astype(working)
        finite = np.isfinite(rounded)
        rounded = np.where(finite & (rounded > array), np.nextafter(rounded, -np.inf), rounded)
        return TwoParts(rounded, np.where(finite, array - rounded, 0).astype(working))


def dtype_of(tree: Any) -> Any:
    """The widest float type of the arrays in `tree`, and at least float32. Scalars have no say."""
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(tree) if jnp.ndim(leaf)]
    sizes = [dtype.itemsize for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    return jax.dtypes.canonicalize_dtype(jnp.float32 if max(sizes, default=8) < 8 else jnp.float64)


def cast(tree: Tree, dtype: Any) -> Tree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).astype(dtype), tree)


def promote(tree: Tree) -> Tree:
    return cast(tree, dtype_of(tree))


def repeat(values: jax.Array, counts: tuple[int, ...]) -> jax.Array:
    """`jnp.repeat` would have the compiler fold an index as long as the result, which is slow."""
    pairs = zip(values, counts, strict=True)
    return jnp.concatenate([jnp.full(count, value) for value, count in pairs])


def signs(shape: tuple[int, ...], dtype: Any, *, stream: int = 0) -> jax.Array:
    """Fixed rows of +1 and -1 that look random. A hash compiles far faster than a generator."""
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32) * 8 + (stream + 1)
    for multiplier in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
    return jnp.where(bits >> 31, -1, 1).astype(dtype).reshape(shape)


def sample_shape(shape: Any) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, list | tuple) else (shape,)
    return tuple(_checks.whole_number(size, "each size in shape", minimum=0) for size in sizes)


def temperature(require: Require, value: Any, dtype: Any) -> jax.Array:
    value = cast(value, dtype)
    require(
        (value > 0) & jnp.isfinite(value) & jnp.isfinite(1 / value),
        "The temperature at the finest scale must be positive and finite, but is {}.",
        value,
    )
    return value


def fraction(require: Require, value: Any, name: str, dtype: Any) -> jax.Array:
    value = cast(value, dtype)
    require((value >= 0) & (value <= 1), f"{name} must lie in [0, 1], but is {{}}.", value)
    return value


def renyi_order(require: Require, value: Any, dtype: Any) -> jax.Array:
    value = cast(value, dtype)
    require(value >= 0, "order must not be negative, but is {}.", value)
    # An infinite order differs from this one by less than rounding.
    return jnp.minimum(value, float(jnp.finfo(dtype).eps) ** -2)
