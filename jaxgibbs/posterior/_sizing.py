"""How large a batch may be, and how many backward passes each example gets."""

import math
from typing import NamedTuple

from jaxgibbs.posterior._linearize._layout import Layout

# What one batch may hold, in numbers or for each weight. More would only leave the cache.
_BATCH_NUMBERS, _NUMBERS_PER_WEIGHT = 2**26, 64
_MOST_EXAMPLES = 2048
# An approximate curvature is summed exactly up to this many rows for each example, or this many
# numbers in all the backward passes.
_EXACT_ROWS, _EXACT_NUMBERS = 100, 2**31
# Beyond those, it takes this many random directions over all examples and positions, if it may.
_SAMPLES_IN_ALL, _MOST_SAMPLES = 2**14, 32


class Footprint(NamedTuple):
    """How many numbers a structure and its posterior hold, and each example of a batch adds."""

    held: int
    per_example: int


def automatic_batch(count: int, numbers_each: int, most: int = _MOST_EXAMPLES) -> int:
    """Equal batches, as large as is useful."""
    most = min(max(_BATCH_NUMBERS // numbers_each, 1), most)
    return -(-count // -(-count // most))


def curvature_batch(layout: Layout, count: int, numbers_each: int) -> int:
    """Each batch adds to a total for each weight, so a large network's must be larger."""
    least = _NUMBERS_PER_WEIGHT * layout.size // numbers_each
    return max(automatic_batch(count, numbers_each), automatic_batch(count, 1, min(least, 32) or 1))


def affordable_rows(layout: Layout, examples: int) -> int:
    """How many backward passes for each example take no time to speak of."""
    return max(_EXACT_NUMBERS // (examples * layout.activations), 1)


def numbers_per_example(layout: Layout, rows: int) -> int:
    """About how many numbers a Jacobian of this many rows holds for each example."""
    read = sum(block.positions * block.rows for block in layout.blocks if not block.is_table)
    whole = sum(
        min(block.size, block.positions * block.columns or block.size) for block in layout.blocks
    )
    return read + layout.activations + rows * (layout.activations + layout.outputs + whole)


def numbers_in_factors(layout: Layout, rows: int) -> int:
    """What the same Jacobian holds as `Factor`s."""
    return sum(block.sides[0] + rows * block.sides[1] for block in layout.blocks)


def automatic_samples(layout: Layout, examples: int, rows: int) -> int | None:
    """The random directions that stand in for an example's rows, or None to take them all."""
    each = numbers_per_example(layout, rows)
    if rows <= _EXACT_ROWS or each <= min(_BATCH_NUMBERS, _EXACT_NUMBERS / examples):
        return None
    return min(math.ceil(_SAMPLES_IN_ALL / (examples * layout.positions)), _MOST_SAMPLES)
