"""Cross-validation: every example is scored by a model that was fitted without its fold."""

import jax
import jax.numpy as jnp

FOLDS = 5


def shuffled(key: jax.Array, original: jax.Array) -> jax.Array:
    """A random order of the examples, in which copies of one `original` follow each other."""
    return jnp.argsort(jax.random.bits(key, original.shape, jnp.uint32)[original])


def of_the_others(by_fold: jax.Array) -> jax.Array:
    """For each fold along the first axis, the mean over all other folds.

    What is chosen by that mean has not been chosen for its luck on the fold itself.
    """
    return (by_fold.sum(axis=0, keepdims=True) - by_fold) / (FOLDS - 1)
