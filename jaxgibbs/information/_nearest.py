"""Exact neighbour searches in the maximum norm, with memory linear in the points.

The points are dealt into tiles, as into the leaves of a k-d tree. Two tiles are compared as one
dense block, and only if their bounds allow a neighbour. In few dimensions that skips most blocks.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_TILE, _TILES_AT_ONCE = 128, 4
# So many coordinates are compared in one fused loop.
_FUSED = 16
# Where a point that does not count is put. It is finite, so that differences are never NaN.
_FAR = 1e30


class Tiles(NamedTuple):
    """Points as (coordinates, tiles, points), with each tile's bounds and each point's index."""

    points: jax.Array
    low: jax.Array
    high: jax.Array
    order: jax.Array
    kept: jax.Array


def tiled(points: jax.Array, kept: jax.Array) -> Tiles:
    """Only the `kept` rows of (points, coordinates) are anyone's neighbours."""
    count, width = points.shape
    tiles = -(-count // _TILE)
    kept = jnp.pad(kept, (0, tiles * _TILE - count))
    points = jnp.where(kept[:, None], jnp.pad(points, [(0, len(kept) - count), (0, 0)]), _FAR)
    levels, place = (tiles - 1).bit_length(), jnp.arange(len(kept), dtype=jnp.int32)

    def halve(level: Any, index: jax.Array) -> jax.Array:
        # From both ends in turn, since the first and the last belong to different variables.
        axis = jnp.where(level % 2, width - 1 - level // 2 % width, level // 2 % width)
        branch = (place // _TILE) >> (levels - level).astype(jnp.int32)
        return jax.lax.sort((branch, points[index, axis], index), num_keys=2, is_stable=False)[2]

    turns = jnp.arange(levels if width > 1 else min(levels, 1))
    index = jax.lax.scan(lambda index, level: (halve(level, index), None), place, turns)[0]
    index = index.reshape(tiles, _TILE)
    points, kept = jnp.moveaxis(points[index], 2, 0), kept[index]
    high = jnp.where(kept[None], points, -_FAR).max(axis=2)
    return Tiles(points, points.min(axis=2), high, index, kept)


def radii(tiles: Tiles, neighbours: int) -> jax.Array:
    """For each point, by its index, the distance to its `neighbours`-th nearest other point."""
    count = len(tiles.kept)

    def kth(distances: jax.Array) -> jax.Array:
        return -jax.lax.top_k(-distances, neighbours + 1)[0].min(axis=1)  # one is the point itself

    def of_tile(tile: jax.Array) -> jax.Array:
        own, kept = tiles.points[:, tile], tiles.kept[tile]

        def note(closest: jax.Array, chosen: jax.Array, distances: jax.Array) -> jax.Array:
            return closest.at[chosen].set(distances.min(axis=-1), mode="drop")

        reach = kth(_distances(own, tiles, tile[None, None])[0]) if neighbours < _TILE else _FAR
        blank = jnp.full((count, _TILE), jnp.inf, own.dtype)
        closest = _over_near_tiles(tiles, own, jnp.where(kept, reach, -1), note, blank)
        # The k nearest points lie in the k tiles that come closest.
        best = jax.lax.top_k(-closest.T, min(neighbours + 1, count))[1]
        return kth(_distances(own, tiles, best.T).swapaxes(0, 1).reshape(_TILE, -1))

    return _by_index(tiles, jax.lax.map(of_tile, jnp.arange(count)))


def counts(tiles: Tiles, radii: jax.Array) -> jax.Array:
    """For each point, by its index, how many points lie strictly within its radius, with itself."""
    count = len(tiles.kept)

    def of_tile(tile: jax.Array) -> jax.Array:
        own, reach = tiles.points[:, tile], radii[tile]

        def add(total: jax.Array, chosen: jax.Array, distances: jax.Array) -> jax.Array:
            inside = jnp.where(distances < reach[None, :, None], 1, 0).astype(own.dtype).sum(-1)
            return total + jnp.where(chosen[:, None] < count, inside, 0).sum(axis=0)

        return _over_near_tiles(tiles, own, reach, add, jnp.zeros_like(reach))

    radii = jnp.where(tiles.kept, radii.at[tiles.order].get(mode="clip"), -1)
    return _by_index(tiles, jax.lax.map(of_tile, jnp.arange(count)))


def _over_near_tiles(
    tiles: Tiles, own: jax.Array, reach: jax.Array, update: Callable[..., Any], state: Any
) -> Any:
    """Calls `update(state, chosen, distances)` with all tiles within reach of any `own` point.

    The distances are over (chosen tiles, own points, their points). Past the end, `chosen` holds
    the number of tiles.
    """
    count = len(tiles.kept)
    few = min(len(own), _FUSED)  # a gap in any coordinates is a lower bound
    gaps = [
        jnp.maximum(tiles.low[k, :, None] - own[None, k], own[None, k] - tiles.high[k, :, None])
        for k in range(few)
    ]
    near = (functools.reduce(jnp.maximum, gaps) <= reach[None]).any(axis=1)
    queue = jnp.flatnonzero(near, size=count + _TILES_AT_ONCE, fill_value=count)

    def visit(turn: jax.Array, state: Any) -> Any:
        chosen = jax.lax.dynamic_slice_in_dim(queue, turn * _TILES_AT_ONCE, _TILES_AT_ONCE)
        return update(state, chosen, _distances(own, tiles, chosen[:, None]))

    return jax.lax.fori_loop(0, -(-near.sum() // _TILES_AT_ONCE), visit, state)


def _distances(own: jax.Array, tiles: Tiles, chosen: jax.Array) -> jax.Array:
    """Over (chosen, own points, their points). `chosen` has one column, or one for each point."""

    def widen(found: Any, both: Any) -> tuple[jax.Array, None]:
        for one, other in zip(both[0], both[1].at[:, chosen].get(mode="clip"), strict=True):
            gap = abs(one[None, :, None] - other)
            found = jnp.where(gap > found, gap, found)  # `maximum` would also check for NaN
        return found, None

    both, first = (own, tiles.points), (len(own) - 1) % _FUSED + 1
    found = widen(0, (own[:first], tiles.points[:first]))[0]
    if first == len(own):
        return found
    rest = tuple(each[first:].reshape(-1, _FUSED, *each.shape[1:]) for each in both)
    return jax.lax.scan(widen, found, rest)[0]


def _by_index(tiles: Tiles, values: jax.Array) -> jax.Array:
    return jnp.zeros_like(values.ravel()).at[tiles.order.ravel()].set(values.ravel())
