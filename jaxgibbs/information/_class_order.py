"""Gibbs entropies without a table of classes by units, for when there are very many of both.

The examples are visited class by class, so only one class's sum is open at a time.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _labels
from jaxgibbs._core._guard import nan_where
from jaxgibbs._core._reals import TwoParts
from jaxgibbs._core._sums import add_totals, nonnegative_sum
from jaxgibbs.information._measures import entropy_of_shares, softmax_terms

# Summing a table accurately holds about this many copies of it.
TABLE_COPIES = 5
_SMALL_TABLE, _ROWS = 2**22, 32


def saves_memory(examples: int, classes: int, units: int) -> bool:
    """Whether the table would be large, and larger than the activations themselves."""
    return classes * units > _SMALL_TABLE and examples < TABLE_COPIES * classes


@jax.jit
def entropies(matrix: jax.Array, indices: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """H(F), H(F|X) and H(F|Y), in nats."""
    count, order = len(matrix), jnp.argsort(indices)
    closes = jnp.append(indices[order][1:] != indices[order][:-1], True)
    # Padding repeats the first example, with no weight.
    chunks = [
        jnp.pad(each, (0, -count % _ROWS)).reshape(-1, _ROWS)
        for each in (order, closes, jnp.ones(count, matrix.dtype))
    ]

    def add_chunk(carry: Any, chunk: list[jax.Array]) -> tuple[Any, None]:
        (still_open, totals), (rows, closes, counts) = carry, chunk
        weights, partition, own = softmax_terms(matrix[rows])
        shares, closed = counts / partition, closes.sum()
        probs = weights * shares[:, None]
        table = jax.ops.segment_sum(probs, closes.cumsum() - closes.astype(int), _ROWS + 1)
        table = table.at[0].add(still_open)
        masses, of_class = entropy_of_shares(table)
        of_closed = jnp.where(jnp.arange(_ROWS + 1) < closed, masses * of_class, 0)
        sums = (
            TwoParts.of(jnp.matmul(shares, weights, precision="highest")),
            *map(nonnegative_sum, (counts * own, of_closed)),
        )
        return (table[closed], add_totals(totals, sums)), None

    row, zero = jnp.zeros_like(matrix[0]), jnp.zeros((), matrix.dtype)
    blank = row, (TwoParts.of(row), TwoParts.of(zero), TwoParts.of(zero))
    (_, (pooled, given_x, given_y)), _ = jax.lax.scan(add_chunk, blank, chunks)
    factor = nan_where((indices == _labels.INVALID).any(), matrix.dtype)
    h_f = entropy_of_shares(pooled.value[None])[1][0]
    return factor * h_f, factor * given_x.value / count, factor * given_y.value / count
