"""How large a batch may be, and accurate sums over batches."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _sums
from jaxgibbs._core._reals import TwoParts

# What one batch may hold, in numbers. More would only leave the cache.
_BATCH_NUMBERS = 2**26
_MOST_EXAMPLES = 2048


class Footprint(NamedTuple):
    """How many numbers a structure and its posterior hold, and each example of a batch adds."""

    held: int
    per_example: int


def automatic_batch(count: int, numbers_each: int, most: int = _MOST_EXAMPLES) -> int:
    """Equal batches, as large as is useful."""
    most = min(max(_BATCH_NUMBERS // numbers_each, 1), most)
    return -(-count // -(-count // most))


def zeros(shapes: Any) -> Any:
    """Empty sums, for a pytree of lists and dicts whose leaves are shapes."""
    return jax.tree.map(
        lambda shape: TwoParts.of(jnp.zeros(shape)),
        shapes,
        is_leaf=lambda node: type(node) is tuple,
    )


def added(totals: Any, terms: Any) -> Any:
    return _sums.add_totals(totals, jax.tree.map(TwoParts.of, terms))


def values(totals: Any) -> Any:
    return jax.tree.map(lambda t: t.value, totals, is_leaf=lambda node: isinstance(node, TwoParts))
