"""Elementary functions whose values or derivatives, as usually written, fail at some point."""

import math
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp


@jax.custom_jvp
def quotient(top: jax.Array, bottom: jax.Array) -> jax.Array:
    """top / bottom. JAX's own derivative squares the bottom, which overflows long before this."""
    return top / bottom


quotient.defjvps(
    lambda tangent, _, top, bottom: tangent / bottom,
    lambda tangent, value, top, bottom: -(value * tangent) / bottom,
)


def nonnegative(x: jax.Array) -> jax.Array:
    """What only rounding can make negative, with its derivatives intact at zero."""
    return x - jax.lax.stop_gradient(jnp.minimum(x, 0))


@jax.custom_jvp
def once_differentiable(x: jax.Array, where: jax.Array) -> jax.Array:
    """x itself. Where `where` holds, any second derivative through it is NaN."""
    return x


@jax.custom_jvp
def rough_ones(x: jax.Array, where: jax.Array) -> jax.Array:
    """Ones. Where `where` holds, their derivative in x is NaN."""
    return jnp.ones_like(x)


once_differentiable.defjvps(lambda tangent, _, x, where: tangent * rough_ones(x, where), None)
rough_ones.defjvps(
    lambda tangent, one, _, where: tangent * jnp.where(where, jnp.nan, 0 * one), None
)


@jax.custom_jvp
def stop_gradient_if(x: jax.Array, condition: jax.Array) -> jax.Array:
    """x itself. Under the condition, not even a NaN passes back through it."""
    return x


stop_gradient_if.defjvps(lambda tangent, _, x, condition: jnp.where(condition, 0, tangent), None)


def log1p_ratio(x: jax.Array) -> jax.Array:
    """log(1 + x) / x."""
    return _near_zero(x, lambda x: jnp.log1p(x) / x, ((-1) ** k / (k + 1) for k in range(6)))


def expm1_ratio(x: jax.Array) -> jax.Array:
    """(exp(x) - 1) / x."""
    return _near_zero(x, lambda x: jnp.expm1(x) / x, (1 / math.factorial(k + 1) for k in range(6)))


def expm1_excess(x: jax.Array) -> jax.Array:
    """exp(x) - 1 - x."""
    series = (0 if k < 2 else 1 / math.factorial(k) for k in range(8))
    return _near_zero(x, lambda x: jnp.expm1(x) - x, series)


def _near_zero(
    x: jax.Array, formula: Callable[[jax.Array], jax.Array], coefficients: Iterable[float]
) -> jax.Array:
    # Six terms reach the rounding error within this radius.
    near = abs(x) < float(jnp.finfo(x.dtype).eps) ** (1 / 6)
    small, total = jnp.where(near, x, 0), jnp.zeros_like(x)
    for coefficient in reversed(list(coefficients)):
        total = total * small + coefficient
    return jnp.where(near, total, formula(jnp.where(near, 1, x)))
