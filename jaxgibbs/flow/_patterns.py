"""Fixed numbers to probe functions with. They are the same on any device and in any JAX."""

import math
from typing import Any

import jax
import jax.numpy as jnp


def pattern(shape: tuple[int, ...], dtype: Any = jnp.float32) -> jax.Array:
    """Scattered numbers of either sign, from 0.5 to 1 in size."""
    # Multiples of the golden ratio, modulo 1, in exact integer arithmetic.
    bits = jnp.arange(1, math.prod(shape) + 1, dtype=jnp.uint32) * jnp.uint32(0x9E3779B1)
    centered = (bits >> 9).astype(jnp.float32) / 2**23 - 0.5
    return (centered + jnp.copysign(0.5, centered)).astype(dtype).reshape(shape)


def along_pattern(array: jax.Array) -> jax.Array:
    return (jnp.real(array).astype(jnp.float32) * pattern(array.shape)).sum()


def sketch(tree: Any) -> jax.Array:
    """Two numbers for each array, which move in proportion to almost any change in it."""
    arrays = [
        jnp.real(leaf).astype(jnp.float32).ravel()
        for leaf in jax.tree.leaves(tree)
        if jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool
    ]
    return jnp.array([[jnp.linalg.norm(array), along_pattern(array)] for array in arrays])
