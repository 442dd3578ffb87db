"""The root of a falling function of unknown scale, which may be undefined past some point."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_GROWTH = 16
_MOST_STEPS = 200


class _Bracket(NamedTuple):
    """Distances from 0 along `direction`, and the function there, signed to be positive at `near`.

    The pulls are those values too, less what the Illinois rule took off an end that stayed put.
    """

    steps: jax.Array
    direction: jax.Array
    ends: jax.Array
    values: jax.Array
    pulls: jax.Array
    moved: jax.Array


def falling_root(
    function: Callable[[jax.Array], jax.Array], dtype: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A root with implicit derivatives, whether it is one, and the function's value there.

    NaN counts as lying beyond the root, or at 0 as a sign that the root is positive.
    """
    start = jnp.zeros((), dtype)
    root, (found, closest) = jax.lax.custom_root(
        function, start, _search, lambda slope, y: y / slope(jnp.ones_like(y)), has_aux=True
    )
    return root, found > 0, closest


def _search(
    function: Callable[[jax.Array], jax.Array], start: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    limits = jnp.finfo(start.dtype)

    def narrow(bracket: _Bracket) -> jax.Array:
        near, far = bracket.ends
        return (near >= far * (1 - 4 * limits.eps)) | (far < limits.tiny * _GROWTH)

    def unfinished(bracket: _Bracket) -> jax.Array:
        hopeless = (bracket.steps >= _MOST_STEPS) | (bracket.ends[0] > float(limits.max) ** 0.5)
        return ~(narrow(bracket) | (bracket.values == 0).any() | hopeless)

    def advance(bracket: _Bracket) -> _Bracket:
        first = bracket.steps == 0
        point = jnp.where(first, 0, _next_point(bracket))
        value = function(bracket.direction * point)
        direction = jnp.where(first & (value < 0), -1, bracket.direction)
        value = jnp.where(jnp.isnan(value), jnp.where(first, jnp.inf, -jnp.inf), direction * value)
        moved = jnp.array([value >= 0, value < 0])
        pulls = jnp.where((moved == bracket.moved).all(), bracket.pulls / 2, bracket.pulls)
        return _Bracket(
            bracket.steps + 1,
            direction,
            jnp.where(moved, point, bracket.ends),
            jnp.where(moved, value, bracket.values),
            jnp.where(moved, value, pulls),
            moved,
        )

    ends, unknown = jnp.array([[0, jnp.inf], [jnp.inf, -jnp.inf]], start.dtype)
    opening = _Bracket(jnp.array(0), start + 1, ends, unknown, unknown, jnp.array([False, False]))
    last = jax.lax.while_loop(unfinished, advance, opening)
    found = (last.values == 0).any() | (narrow(last) & jnp.isfinite(last.values).all())
    best = abs(last.values).argmin()
    extras = (found.astype(start.dtype), last.direction * last.values[best])
    return last.direction * last.ends[best], extras


def _next_point(bracket: _Bracket) -> jax.Array:
    """Finds the root's order of magnitude, then closes in by false position."""
    (near, far), (above, below) = bracket.ends, bracket.pulls
    secant = near + (far - near) * (above / (above - below))
    return jnp.select(
        [far == jnp.inf, near == 0, far > 3 * near, (near < secant) & (secant < far)],
        [jnp.maximum(_GROWTH * near, 1), far / _GROWTH, near * jnp.sqrt(far / near), secant],
        (near + far) / 2,
    )
