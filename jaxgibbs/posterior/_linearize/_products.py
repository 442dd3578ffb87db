"""Which covariances of the outputs to take: some within each example, or all there are."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs.posterior._linearize._forms import Form, Pair, by_unit


class Within(NamedTuple):
    pair: Pair

    def of_rows(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """For arrays of shape (examples, rows, n), those entries of `left right'`."""
        return self.pair(left, right)

    def of_block(self, form: Form, variances: jax.Array | None) -> jax.Array:
        """Entries of `J diag(variances) J'`, for variances in the block's shape, or of `J J'`."""
        return form.paired(self.pair, variances)


class Across:
    """Each result has the shape (examples, rows, examples, rows)."""

    def of_rows(self, left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.inner(left, right)

    def of_block(self, form: Form, variances: jax.Array | None) -> jax.Array:
        inputs, gradients = factor = form.factor()
        variances = None if variances is None else variances.reshape(factor.shape)
        if factor.shape[0] == 1:
            rows = gradients * inputs[:, None]
            return jnp.inner(rows if variances is None else rows * variances[None], rows)

        def with_all(example: tuple[jax.Array, jax.Array]) -> jax.Array:
            scales = by_unit(inputs * example[0][None], variances)
            return jnp.inner(example[1], gradients * scales[:, None])

        return jax.lax.map(with_all, (inputs, gradients))


Products = Within | Across

VARIANCES = Within(lambda left, right: (left * right).sum(axis=2))
