"""The information in rows of integer codes, which rests on finding equal rows in linear time."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core._guard import Require
from jaxgibbs.information import _arguments
from jaxgibbs.information._estimator import Information, from_neighbors

# With this many, a round leaves 3% of the distinct rows to the next.
_SLOTS_PER_ROW = 16


def information_in_codes(
    require: Require, codes: jax.Array, indices: jax.Array, num_classes: int, dtype: np.dtype
) -> Information:
    group = first_equal_row(codes)
    group_in_class = first_equal_row(jnp.stack([group, indices], axis=1))
    of_any, of_own = (
        jnp.bincount(first, length=len(first))[first].astype(dtype)
        for first in (group, group_in_class)
    )
    sizes = _arguments.own_class_sizes(require, indices, num_classes)
    return from_neighbors(of_any, of_own, sizes)


def ordered_integers(values: jax.Array) -> jax.Array:
    """A distinct integer for each distinct float, in the same order."""
    values, integer = jax.lax.stop_gradient(values), jnp.dtype(f"int{8 * values.dtype.itemsize}")
    pattern = jax.lax.bitcast_convert_type(abs(values), integer)
    return jnp.where(values < 0, -pattern, pattern)


def first_equal_row(codes: jax.Array) -> jax.Array:
    """For each row, the index of the first row that equals it in every entry.

    A hash only proposes a match. A row that differs from its proposal waits for the next round,
    which has another hash. Each round settles at least the first row in every slot.
    """
    words = jax.lax.bitcast_convert_type(codes, jnp.uint32).reshape(len(codes), -1)
    rows, columns = words.shape
    slots = min(_SLOTS_PER_ROW * rows, 2**30)

    def settle(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        salt, first = state
        salts = scramble(salt * np.uint32(columns) + jnp.arange(columns, dtype=jnp.uint32))
        hashes = scramble(words + salts[None]).sum(axis=1, dtype=jnp.uint32)
        slot = (hashes % np.uint32(slots)).astype(jnp.int32)
        bids = jnp.where(first < 0, jnp.arange(rows, dtype=jnp.int32), rows)
        winner = jnp.full(slots, rows, jnp.int32).at[slot].min(bids)[slot]
        equal = (words == words.at[winner].get(mode="clip")).all(axis=1)
        return salt + 1, jnp.where((first < 0) & equal, winner, first)

    start = jnp.uint32(1), jnp.full(rows, -1, jnp.int32)
    return jax.lax.while_loop(lambda state: (state[1] < 0).any(), settle, start)[1]


def scramble(words: jax.Array) -> jax.Array:
    """A one-to-one map that spreads each bit over the word."""
    for odd in (0x9E3779B1, 0x2C1B3C6D):
        words = words * np.uint32(odd)
        words = words ^ (words >> 16)
    return words


def hashed_uniform(count: int, dtype: np.dtype) -> jax.Array:
    """Numbers from 0 to below 1 that pass for random, and are always the same."""
    bits = scramble(scramble(jnp.arange(1, count + 1, dtype=jnp.uint32))) >> 8
    return bits.astype(dtype) / 2**24
