"""Squared distances between rows, by matrix products where those are accurate enough.

`|a|^2 + |b|^2 - 2ab` errs by the rounding of the squared norms, which a narrow kernel magnifies.
So each row is split into a coarse part, on a grid where that formula is exact, and a remainder
hundreds of times shorter, whose correction errs that much less.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core._batching import batch_max


class Rows(NamedTuple):
    """Rows as given, and centred as `coarse + rest`."""

    given: jax.Array
    coarse: jax.Array
    rest: jax.Array


def direct(a: jax.Array, b: jax.Array) -> jax.Array:
    """By differences, which are accurate at any scale."""
    return jnp.square(a[:, None] - b[None]).sum(axis=-1)


def split(matrix: jax.Array, tolerance: jax.Array) -> tuple[Rows, jax.Array]:
    """The rows, and the cheapest method for `refine` that errs by about `tolerance` or less."""
    eps = float(jnp.finfo(matrix.dtype).eps)
    tolerance = tolerance / max(1, matrix.shape[1] / 128)  # longer sums round more
    centered = matrix - jax.lax.stop_gradient(matrix.mean(axis=0, keepdims=True))
    fixed = jax.lax.stop_gradient(centered)
    lengths = _lengths(fixed)
    # With rows under 1 / sqrt(2 eps) steps long, every sum of products is a float exactly.
    _, exponent = jnp.frexp(lengths.max() * (2 * eps) ** 0.5)
    step = jnp.ldexp(jnp.ones((), matrix.dtype), exponent)
    # Estimates are means over the examples, so it is the mean error that counts.
    whole_serves = eps * jnp.square(lengths).mean() <= tolerance
    coarse = jnp.where(whole_serves, centered, jnp.round(fixed / step) * step)
    coarse = jnp.where(jnp.isfinite(8 * lengths.max() ** 2), coarse, 0)  # or products overflow
    rest = centered - coarse
    split_serves = eps * lengths.mean() * _lengths(jax.lax.stop_gradient(rest)).max() <= tolerance
    method = jnp.where(whole_serves, 0, jnp.where(split_serves, 1, 2))
    return Rows(matrix, coarse, rest), batch_max(method)


def rough(a: Rows, b: Rows) -> jax.Array:
    """Between the coarse parts."""
    own_a, own_b = (jnp.square(rows.coarse).sum(axis=1) for rows in (a, b))
    return _expanded(own_a, own_b, [2 * a.coarse], [b.coarse])


def all_beyond(reach: jax.Array, squares: jax.Array, a: Rows, b: Rows) -> jax.Array:
    """Whether the `rough` distances prove that every pair is further apart than `reach`."""
    reach, squares, a, b = jax.lax.stop_gradient((reach, squares, a, b))
    return squares.min() > (reach + _lengths(a.rest).max() + _lengths(b.rest).max()) ** 2


def refine(method: jax.Array, squares: jax.Array, a: Rows, b: Rows) -> jax.Array:
    """The squared distances, from the `rough` ones."""

    def corrected() -> jax.Array:
        # What is missing is (rest_a - rest_b) . (u_a - u_b), with u = 2 coarse + rest.
        u_a, u_b = (2 * rows.coarse + rows.rest for rows in (a, b))
        own_a, own_b = (u_a * a.rest).sum(axis=1), (u_b * b.rest).sum(axis=1)
        return squares + _expanded(own_a, own_b, [u_a, a.rest], [b.rest, u_b])

    return jax.lax.switch(method, [lambda: squares, corrected, lambda: direct(a.given, b.given)])


def _expanded(
    own_a: jax.Array, own_b: jax.Array, left: list[jax.Array], right: list[jax.Array]
) -> jax.Array:
    """`own_a[i] + own_b[j] - left[i] . right[j]` as one product, which saves a pass over it."""
    ones = jnp.ones_like(own_a)
    negated = [-part for part in left]
    return jnp.column_stack([*negated, own_a, ones]) @ jnp.column_stack([*right, ones, own_b]).T


def _lengths(matrix: jax.Array) -> jax.Array:
    return jnp.linalg.norm(matrix, axis=1)
