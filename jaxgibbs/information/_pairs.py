"""Sums over all pairs of examples, tile by tile, so that memory stays linear in the examples."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _device, _rows
from jaxgibbs._core._batching import batch_max

# A CPU's tile stays in cache. An accelerator asks the host before each, so it takes few.
_CPU_TILE_ROWS, _ACCELERATOR_TILE_ROWS = 512, 4096

Tile = Callable[[Any, Any, jax.Array], tuple[jax.Array, Callable[[], jax.Array]]]


def sum_over_pairs(
    tile: Tile, rows: Any, indices: jax.Array, *, symmetric: bool
) -> tuple[jax.Array, jax.Array]:
    """Each example's sum of a term over all other examples, and over the others of its class.

    Args:
        tile: takes two slices of `rows`, and which of their pairs are wanted. It returns whether
            any of those terms counts, and a function that computes the matrix of all.
        rows: a pytree of arrays over the examples. The first leaf sets the dtype.
        indices: each example's class.
        symmetric: whether a pair's order is irrelevant, which halves the work.
    """
    examples, dtype = len(indices), jax.tree.leaves(rows)[0].dtype
    most = _CPU_TILE_ROWS if _device.is_cpu() else _ACCELERATOR_TILE_ROWS
    count = -(-examples // most)
    size = -(-examples // count)

    def tiled(array: jax.Array, mode: str = "constant") -> jax.Array:
        widths = [(0, count * size - examples)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, widths, mode).reshape(count, size, *array.shape[1:])

    rows = jax.tree.map(lambda array: tiled(array, mode="edge"), rows)
    classes, real = tiled(indices), tiled(jnp.ones(examples, bool))

    @jax.checkpoint
    def sums_of_tile(i: jax.Array, j: jax.Array) -> jax.Array:
        def are_pairs() -> jax.Array:
            place = jnp.arange(size)
            others = (i != j) | (place[:, None] != place[None])
            return others & real[i][:, None] & real[j][None]

        counts, compute = tile(_rows.take(rows, i), _rows.take(rows, j), are_pairs())

        def sums() -> jax.Array:
            # Computed anew, since a mask that enters a branch is written out in full.
            terms = jnp.where(are_pairs(), compute(), 0)
            own = jnp.where(classes[i][:, None] == classes[j][None], terms, 0)
            return jnp.array([[terms.sum(axis), own.sum(axis)] for axis in (1, 0)[:sides]])

        return jax.lax.cond(batch_max(counts), sums, lambda: jnp.zeros((sides, 2, size), dtype))

    def add_tile(totals: jax.Array, pair: jax.Array) -> tuple[jax.Array, None]:
        i, j = pair
        found = sums_of_tile(i, j)
        totals = totals.at[i].add(found[0])
        return (totals.at[j].add(jnp.where(i == j, 0, found[1])) if symmetric else totals), None

    sides = 2 if symmetric else 1
    wanted = np.ones((count, count), bool)
    pairs = jnp.asarray(np.argwhere(np.triu(wanted) if symmetric else wanted), jnp.int32)
    totals, _ = jax.lax.scan(add_tile, jnp.zeros((count, 2, size), dtype), pairs)
    of_any, of_own = totals.swapaxes(0, 1).reshape(2, -1)[:, :examples]
    return of_any, of_own
