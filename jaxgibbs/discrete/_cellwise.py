"""Normalising and soft minima within each cell, on flat arrays. Cells of no mass are safe."""

import jax
import jax.numpy as jnp

from jaxgibbs._core import _elementary
from jaxgibbs.discrete._steps import Step, whole


def total(terms: jax.Array) -> jax.Array:
    return whole(terms.size).sum(terms)[0]


def on_support(log_p: jax.Array, values: jax.Array) -> jax.Array:
    """`values`, with zeros where there is no mass, so that products and gradients stay finite."""
    return jnp.where(log_p == -jnp.inf, 0, values)


def power(log_p: jax.Array, exponent: jax.Array) -> jax.Array:
    """Log-weights raised to a power. What is impossible stays so, even at the power 0."""
    return jnp.where(log_p == -jnp.inf, -jnp.inf, exponent * on_support(log_p, log_p))


def minimum(values: jax.Array, log_weights: jax.Array, step: Step) -> jax.Array:
    """The least value with any weight in each cell, or 0. It is a reference point: no gradient."""
    negated = jnp.where(log_weights == -jnp.inf, -jnp.inf, -jax.lax.stop_gradient(values))
    least = -step.max(negated)
    return jnp.where(least == jnp.inf, 0, least)


def split(log_weights: jax.Array, step: Step) -> tuple[jax.Array, jax.Array]:
    """The log-probability of each state given its cell, and the log of each cell's weight."""
    # A GPU may fuse a product into the subtraction below, and miss a huge peak by its rounding.
    log_weights = jax.lax.optimization_barrier(log_weights)
    peak = step.max(jax.lax.stop_gradient(log_weights))
    empty = peak == -jnp.inf
    shifted = log_weights - step.spread(jnp.where(empty, 0, peak))
    log_sum = jnp.log(jnp.where(empty, 1, step.sum(jnp.exp(shifted))))
    return shifted - step.spread(log_sum), peak + log_sum


def normalize(log_weights: jax.Array) -> jax.Array:
    return split(log_weights, whole(log_weights.size))[0]


def soft_minimum(
    values: jax.Array, log_weights: jax.Array, log_terms: jax.Array, beta: jax.Array, step: Step
) -> tuple[jax.Array, jax.Array]:
    """The Gibbs distribution within each cell, and `-log E[exp(-beta values)] / beta`.

    The weights sum to one in each cell, and `values` are finite. `log_terms` is
    `log_weights - beta * values`, or -inf for a forbidden state. At `beta = 0` the soft minimum is
    the mean, and nothing may be forbidden. A cell with no terms gives infinity.
    """
    log_gibbs, log_mean = split(log_terms, step)

    # When the mean is near 1 its logarithm is mostly rounding, which a small beta would magnify.
    # So each state's shortfall, weight (1 - exp(-beta value)) / beta, is summed instead.
    weights, exponents = jnp.exp(log_weights), beta * values
    far = jnp.where(log_terms == -jnp.inf, log_weights > -jnp.inf, abs(exponents) > 1)
    shortfalls = jnp.where(
        far,
        (weights - jnp.exp(jnp.minimum(log_terms, 1))) / jnp.where(far, beta, 1),
        weights
        * values
        * _elementary.expm1_ratio(-on_support(log_terms, jnp.where(far, 0, exponents))),
    )
    shortfall = step.sum(shortfalls)
    warm, empty = abs(log_mean) < 0.5, log_mean == -jnp.inf
    value = jnp.where(
        warm,
        shortfall * _elementary.log1p_ratio(jnp.where(warm, -beta * shortfall, 0)),
        -jnp.where(empty, 0, log_mean) / jnp.where(warm | empty, 1, beta),
    )
    return log_gibbs, jnp.where(empty, jnp.inf, value)
