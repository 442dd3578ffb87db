"""Values and examples that repeat, which an estimator for continuous variables must notice."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs.information._equal_rows import first_equal_row, hashed_uniform, ordered_integers

# A row that appears more often than this is a value that the variables take, and no accident.
_MOST_COPIES = 12
# With so many possible rows for each example, two examples are seldom equal by chance.
_SPARSE = 20


class Repeats(NamedTuple):
    """For each example.

    Attributes:
        original: the example of which it is a copy, or else its own index.
        kept: whether it is in the sample once the copies are taken out.
        sizes: (3, examples), how many kept ones share its value of a, of b, and of both.
    """

    original: jax.Array
    kept: jax.Array
    sizes: jax.Array


def repeats(a: jax.Array, b: jax.Array, in_order: jax.Array) -> Repeats:
    """Tells copies of an example, as after resampling, from draws that happen to be equal.

    A copy is its original's nearest neighbour, and leaks it from one fold to another, so it would
    pass for a dependence. `in_order` has each column of a and b sorted.
    """
    count, own = len(a), jnp.arange(len(a), dtype=jnp.int32)
    sides = [first_equal_row(ordered_integers(each)) for each in (a, b)]
    firsts = jnp.stack([*sides, first_equal_row(jnp.stack(sides, axis=1))])
    copied = is_copied(firsts[2]) & (_log_possible_rows(in_order) > math.log(_SPARSE * count))
    original = jnp.where(copied, firsts[2], own)
    # Frequent rows were copied as often as the others, so the same share of them stays.
    share = jnp.where(copied.any(), (copied & (original == own)).sum() / copied.sum(), 1)
    kept = jnp.where(copied, original == own, hashed_uniform(count, a.dtype) <= share)

    def sizes(first: jax.Array) -> jax.Array:
        return jnp.bincount(first, kept.astype(a.dtype), length=count)[first]

    return Repeats(original, kept, jax.vmap(sizes)(firsts))


def is_copied(first: jax.Array) -> jax.Array:
    """Whether each row is one of many distinct rows that appear a few times each."""
    count = len(first)
    is_rare = jnp.bincount(first, length=count)[first] <= _MOST_COPIES
    distinct = (is_rare & (first == jnp.arange(count, dtype=first.dtype))).sum()
    return is_rare & (distinct > int(2 * count**0.5))


def _log_possible_rows(in_order: jax.Array) -> jax.Array:
    """For rounded or discrete columns, the product of how many steps each one spans."""
    gaps = jnp.diff(in_order, axis=0)
    finest = jnp.where(gaps > 0, gaps, jnp.inf).min(axis=0)
    return jnp.log1p((in_order[-1] - in_order[0]) / finest).sum()


class Ranks(NamedTuple):
    """Over (examples, columns). A value and its equals take the places from `first` to `last`."""

    first: jax.Array
    last: jax.Array
    in_order: jax.Array


def ranks(matrix: jax.Array) -> Ranks:
    count, place = len(matrix), jnp.arange(len(matrix), dtype=jnp.int32)

    def of_column(column: jax.Array) -> Ranks:
        order = jax.lax.sort_key_val(ordered_integers(column), place, is_stable=False)[1]
        in_order = column[order]
        steps = in_order[1:] != in_order[:-1]
        first = jax.lax.cummax(jnp.where(jnp.append(True, steps), place, 0))
        last = jax.lax.cummin(jnp.where(jnp.append(steps, True), place, count), reverse=True)
        return Ranks(place.at[order].set(first), place.at[order].set(last), in_order)

    return Ranks(*(each.T for each in jax.lax.map(of_column, matrix.T)))
