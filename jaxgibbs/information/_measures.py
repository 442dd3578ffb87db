"""The arithmetic of Gibbs measures, row by row."""

import jax
import jax.numpy as jnp

from jaxgibbs._core._sums import nonnegative_sum


def softmax_terms(rows: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each row's unnormalised measure, the sum of that, and the measure's entropy."""
    shifted = rows - jax.lax.stop_gradient(rows.max(axis=1, keepdims=True))
    weights = jnp.exp(shifted)
    partition = weights.sum(axis=1)
    # The guard keeps 0 * -inf out of both the value and the gradient.
    mean_shifted = (weights * jnp.where(weights > 0, shifted, 0)).sum(axis=1) / partition
    return weights, partition, jnp.log(partition) - mean_shifted


def entropy_of_shares(table: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's sum, and the entropy of the row divided by that. An empty row has none."""
    masses = nonnegative_sum(table).value
    probs = table / jnp.where(masses > 0, masses, 1)[:, None]
    return masses, nonnegative_sum(probs * -jnp.log(jnp.where(probs > 0, probs, 1))).value
