"""Values and examples that repeat, which an estimator for continuous variables must notice."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs.information._equal_rows import first_equal_row, ordered_integers

# A variable counts as continuous if this share of the distinct examples have a value of their own.
_DISTINCT = 0.99


class Repeats(NamedTuple):
    """For each example.

    Attributes:
        original: the example of which it is a copy, or else its own index.
        sizes: (3, examples), how many originals share its value of a, of b, and of both.
    """

    original: jax.Array
    sizes: jax.Array

    @property
    def kept(self) -> jax.Array:
        return self.original == jnp.arange(len(self.original), dtype=self.original.dtype)


def repeats(a: jax.Array, b: jax.Array) -> Repeats:
    """Tells copies of an example, as after resampling, from draws that happen to be equal.

    A copy is its original's nearest neighbour, and leaks it from one fold to another, so it would
    pass for a dependence. Equal rows are copies if the data are otherwise continuous and varied.
    """
    count, own = len(a), jnp.arange(len(a), dtype=jnp.int32)
    sides = [first_equal_row(ordered_integers(each)) for each in (a, b)]
    firsts = jnp.stack([*sides, first_equal_row(jnp.stack(sides, axis=1))])
    distinct = (firsts == own[None]).sum(axis=1, dtype=a.dtype)
    continuous = (distinct[:2].max() >= _DISTINCT * distinct[2]) & (distinct[2] > 2 * count**0.5)
    rare = jnp.bincount(firsts[2], length=count)[firsts[2]] <= int(count**0.5)
    original = jnp.where(continuous & rare, firsts[2], own)

    def sizes(first: jax.Array) -> jax.Array:
        return jnp.bincount(first, (original == own).astype(a.dtype), length=count)[first]

    return Repeats(original, jax.vmap(sizes)(firsts))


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
