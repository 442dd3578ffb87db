"""Passes over any number of rows, chunk by chunk, and sums that stay accurate in float32."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxgibbs._core import _device, _rows
from jaxgibbs._core._reals import TwoParts

# Short enough that a plain float32 sum is accurate, and that a chunk fits in memory.
CHUNK_ROWS, _MOST_VALUES_IN_A_CHUNK = 512, 2**25
# Where rows must be parted anyway, a CPU takes as many as stay in its cache.
_VALUES_IN_CACHE, _LEAST_ROWS = 2**21, 32
# An accelerator needs more work for each kernel, so it takes chunks side by side, up to these.
_MOST_LANES, _MOST_VALUES = 128, 2**23

Totals = TypeVar("Totals")


def nonnegative_sum(terms: jax.Array) -> TwoParts:
    """The sum over the last axis, accurate in whatever order the backend adds.

    In a plain sum, near-equal terms all round the same way: in a wide layer, 1e-4 bits and more.
    """
    # Passing through a number above the sum puts each term on a grid where addition is exact.
    ceiling = 2 * jax.lax.stop_gradient(terms.sum(axis=-1, keepdims=True))
    coarse = (terms + ceiling) - ceiling
    return TwoParts(coarse.sum(axis=-1), (terms - coarse).sum(axis=-1))


def mean(terms: jax.Array) -> jax.Array:
    """The mean of all terms. A second pass adds what near-equal terms lost to rounding."""
    rough = jax.lax.stop_gradient(terms.mean())
    return rough + (terms - rough).mean()


def _two_sum(a: jax.Array, b: jax.Array) -> TwoParts:
    """Knuth's error-free addition."""
    rounded = a + b
    b_part = rounded - a
    return TwoParts(rounded, (a - (rounded - b_part)) + (b - b_part))


def add_totals(first: Totals, second: Totals) -> Totals:
    """Adds two pytrees of `TwoParts`."""

    def add(a: TwoParts, b: TwoParts) -> TwoParts:
        rounded, lost = _two_sum(a.rounded, b.rounded)
        # Folding the loss back in keeps it small, so that its own rounding never matters.
        return _two_sum(rounded, lost + (a.lost + b.lost))

    return jax.tree.map(add, first, second, is_leaf=lambda node: isinstance(node, TwoParts))


def chunk_rows(made: int) -> int:
    """Fewer than usual where `made` values for each row, as of a long sequence, would not fit."""
    return min(CHUNK_ROWS, max(2, _MOST_VALUES_IN_A_CHUNK // max(made, 1)))


def sum_over_chunks(
    summarize: Callable[..., Totals], *arrays: Any, made: int = 0, rows: int | None = None
) -> Totals:
    """Adds up `summarize(*chunk)`, a pytree of `TwoParts`, over chunks of the arrays' rows.

    `made` is how many values it computes from each row, where they are not just a copy of it.
    That sets the `rows` in a chunk, unless they are given.
    """
    length, rows = _rows.count(arrays), rows or chunk_rows(made)
    lanes = min(_MOST_LANES, _MOST_VALUES // (CHUNK_ROWS * (made + _rows.values_per_row(arrays))))
    if not _device.is_cpu() and lanes > 1 and length > CHUNK_ROWS:
        return _sum_in_lanes(summarize, arrays, lanes, made)
    if _device.is_cpu() and length > rows and made:
        rows = min(rows, max(_LEAST_ROWS, _VALUES_IN_CACHE // made))
    full_chunks = (length - 1) // rows
    # The ragged end starts the sum, so no row needs padding or a mask.
    totals = summarize(*_rows.take(arrays, slice(full_chunks * rows, None)))
    if full_chunks == 0:
        return totals

    def add_chunk(index: jax.Array, totals: Totals) -> Totals:
        return add_totals(totals, summarize(*_slice(arrays, index * rows, rows)))

    return jax.lax.fori_loop(0, full_chunks, add_chunk, totals)


def _slice(arrays: Any, start: jax.Array, rows: int) -> Any:
    return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, rows), arrays)


def _sum_in_lanes(
    summarize: Callable[..., Totals], arrays: tuple[Any, ...], most_lanes: int, made: int
) -> Totals:
    length = _rows.count(arrays)
    turns = -(-length // (most_lanes * CHUNK_ROWS))
    lanes = -(-length // (turns * CHUNK_ROWS))
    # Chunks shrink a little to share the rows evenly, which for round numbers leaves none over.
    rows, left_over = divmod(length, turns * lanes)

    def turn(index: Any) -> Totals:
        parts = _slice(arrays, index * lanes * rows, lanes * rows)
        parts = jax.tree.map(lambda part: part.reshape(lanes, rows, *part.shape[1:]), parts)
        found = jax.vmap(summarize)(*parts)
        return jax.tree.map(lambda leaf: leaf.sum(axis=0), found)

    if turns == 1:
        totals = turn(0)
    else:
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(turn, 0))
        totals = jax.lax.fori_loop(0, turns, lambda i, totals: add_totals(totals, turn(i)), zeros)
    if left_over:
        rest = _rows.take(arrays, slice(length - left_over, None))
        totals = add_totals(totals, sum_over_chunks(summarize, *rest, made=made))
    return totals


def map_over_chunks(function: Callable[..., Any], *arrays: Any, rows: int = CHUNK_ROWS) -> Any:
    """`function(*arrays)`, for a function that treats each row alone and returns rows."""
    length = _rows.count(arrays)
    if length <= rows:
        return function(*arrays)

    def write_chunk(index: jax.Array, outputs: Any) -> Any:
        # The last chunk overlaps the one before, so that all have one shape.
        start = jnp.minimum(index * rows, length - rows)
        found = function(*_slice(arrays, start, rows))
        write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(write, outputs, found)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arrays))
    return jax.lax.fori_loop(0, -(-length // rows), write_chunk, blank)
