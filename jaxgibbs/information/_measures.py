"""The arithmetic of Gibbs measures, row by row."""

import jax
import jax.numpy as jnp

from jaxgibbs._core._sums import nonnegative_sum

# Below this, exp is 0 in every dtype. It keeps 0 * -inf out of both values and gradients.
_UNDERFLOWED = -1e3


def softmax_terms(rows: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each row's unnormalised measure, the sum of that, and the measure's entropy."""
    shifted = rows - jax.lax.stop_gradient(rows.max(axis=1, keepdims=True))
    weights = jnp.exp(shifted)
    partition = weights.sum(axis=1)
    mean_shifted = (weights * jnp.maximum(shifted, _UNDERFLOWED)).sum(axis=1) / partition
    return weights, partition, jnp.log(partition) - mean_shifted


def entropy_of_shares(table: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's sum, and the entropy of the row divided by that. An empty row has none."""
    masses = nonnegative_sum(table).value
    probs = table / jnp.where(masses > 0, masses, 1)[:, None]
    return masses, nonnegative_sum(probs * -jnp.log(jnp.where(probs > 0, probs, 1))).value
