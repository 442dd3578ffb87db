"""One step of coarsening: a partition of the states into cells, with reductions over each cell.

Every method takes and returns flat arrays.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _checks, _memory

# No sum runs over more terms than this, since a long float32 sum drifts by whole percents.
_LONGEST_SUM = 128


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LeadingAxes:
    """Keeps the first `kept` axes of `shape`."""

    shape: tuple[int, ...]
    kept: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def coarse_shape(self) -> tuple[int, ...]:
        return self.shape[: self.kept]

    def sum(self, values: jax.Array) -> jax.Array:
        rows = self._rows(values)
        while rows.shape[1] > _LONGEST_SUM:
            padded = jnp.pad(rows, [(0, 0), (0, -rows.shape[1] % _LONGEST_SUM)])
            rows = padded.reshape(len(rows), -1, _LONGEST_SUM).sum(axis=2)
        return rows.sum(axis=1)

    def max(self, values: jax.Array) -> jax.Array:
        return self._rows(values).max(axis=1)

    def spread(self, by_cell: jax.Array) -> jax.Array:
        return jnp.repeat(by_cell, math.prod(self.shape[self.kept :]))

    def _rows(self, values: jax.Array) -> jax.Array:
        return values.reshape(math.prod(self.coarse_shape), -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cells:
    """Any map from states to cells. A sum passes through `rounds`, which give `counts` terms."""

    cell_of_state: jax.Array
    rounds: tuple[jax.Array, ...]
    counts: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def coarse_shape(self) -> tuple[int, ...]:
        return self.counts[-1:]

    def sum(self, values: jax.Array) -> jax.Array:
        for groups, count in zip(self.rounds, self.counts, strict=True):
            values = jax.ops.segment_sum(values, groups, count)
        return values

    def max(self, values: jax.Array) -> jax.Array:
        return jax.ops.segment_max(values, self.cell_of_state, self.counts[-1])

    def spread(self, by_cell: jax.Array) -> jax.Array:
        return by_cell[self.cell_of_state]


Step = LeadingAxes | Cells


def whole(size: int) -> LeadingAxes:
    """The step that puts every state in one cell."""
    return LeadingAxes((size,), 0)


def cells(cell_of_state: Any, name: str) -> Cells:
    if _checks.holds_traced(cell_of_state):
        raise TypeError(
            f"{name} is traced, but its values set the number of cells. "
            "Call discrete.coarsening outside jit, and pass in its result."
        )
    given = np.asarray(cell_of_state)
    if not _checks.is_real(given) or given.ndim == 0 or given.size == 0:
        raise TypeError(f"{name} must be an array with the cell of each state, not {given!r}.")
    wrong = ~((given >= 0) & (given < np.iinfo(np.int32).max) & (np.floor(given) == given))
    if wrong.any():
        raise ValueError(
            f"{name} must number its cells 0, 1, 2, ..., but holds {given[wrong][0]}. "
            "np.unique(labels, return_inverse=True)[1] renumbers any labels."
        )
    flat = given.ravel().astype(np.int32)
    count = int(flat.max()) + 1
    _memory.require(16 * count, f"The {count:,} cells of {name}", "Number them without gaps.")
    rounds = _short_sums(flat)
    counts = tuple(int(groups.max()) + 1 for groups in rounds)
    on_device = tuple(jnp.asarray(groups) for groups in rounds)
    return Cells(jnp.asarray(flat) if rounds[1:] else on_device[0], on_device, counts, given.shape)


def _short_sums(cell_of_term: np.ndarray) -> list[np.ndarray]:
    """Maps whose composition is the given one, none of which merges too many terms."""
    if np.bincount(cell_of_term).max() <= _LONGEST_SUM:
        return [cell_of_term]
    order = np.argsort(cell_of_term, kind="stable")
    starts_group = np.diff(cell_of_term[order], prepend=-1) > 0
    starts_group[::_LONGEST_SUM] = True
    group_of_term = np.empty_like(cell_of_term)
    group_of_term[order] = np.cumsum(starts_group) - 1
    return [group_of_term, *_short_sums(cell_of_term[order[starts_group]])]
