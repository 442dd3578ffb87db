"""The principal axes of each layer's inputs, along which a variational posterior is independent.

Noise does most harm along the few directions in which the inputs are large. A posterior with these
axes can be narrow there, and keep the prior's variance elsewhere at no cost in divergence.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _blas, _lapack, _rows, _sums
from jaxgibbs.posterior._linearize._layout import Block, Layout
from jaxgibbs.posterior._noise import Noisy
from jaxgibbs.posterior._structures._explicit import Axes

# Each step multiplies by the axes, so a layer with more inputs keeps its weights' own.
_LONGEST_SIDE = 2**12 + 1
_EXAMPLES = 2**13


def are_small(layout: Layout) -> bool:
    return all(block.rows <= _blas.SMALL_SIDE for block in filter(_has_axes, layout.blocks))


def unturned(layout: Layout) -> Axes:
    return [(jnp.eye(block.rows) if _has_axes(block) else None, None) for block in layout.blocks]


def found(key: jax.Array, noisy: Noisy, x: Any) -> Axes:
    """In rising order of the inputs' mean square. A convolution gives one patch per example."""
    layout, count = noisy.model.layout, _rows.count(x)
    rows_key, noise_key = jax.random.split(key)

    def inputs(rows: jax.Array) -> dict[int, jax.Array]:
        noise, place = jax.random.split(jax.random.fold_in(noise_key, rows[0]))
        return {
            leaf: read[
                jnp.arange(len(rows)), jax.random.randint(place, rows.shape, 0, read.shape[1])
            ]
            for leaf, read in noisy.drawn(noise, _rows.take(x, rows)).inputs.items()
        }

    rows = jax.random.permutation(rows_key, count)[:_EXAMPLES]
    held = layout.activations + sum(block.positions * block.rows for block in noisy.layers)
    read = jax.lax.stop_gradient(_sums.map_over_chunks(inputs, rows, rows=_sums.chunk_rows(held)))

    def axes(inputs: jax.Array) -> jax.Array:
        return _lapack.eigenvectors(inputs.T @ inputs)

    return [(axes(read[block.leaf]) if _has_axes(block) else None, None) for block in layout.blocks]


def _has_axes(block: Block) -> bool:
    return block.positions > 0 and not block.is_table and block.rows <= _LONGEST_SIDE
