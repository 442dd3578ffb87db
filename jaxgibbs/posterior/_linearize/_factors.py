"""A Jacobian as outer products, and never as one matrix.

A layer's gradient is what its units read, times the gradient at those units. So a wide layer costs
the sum of its two widths for each example, not their product.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs.posterior._linearize import _layout


class Factor(NamedTuple):
    """One block of the Jacobian: for each example, the outer product of these two.

    Attributes:
        inputs: of shape (examples, inputs).
        gradients: of shape (examples, rows, units).
    """

    inputs: jax.Array
    gradients: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.inputs.shape[-1], self.gradients.shape[-1]

    @classmethod
    def of(cls, values: jax.Array) -> "Factor":
        """A block with no such form, from an array whose first axes are (examples, rows)."""
        return cls(jnp.ones((len(values), 1), values.dtype), values.reshape(*values.shape[:2], -1))


def explicit(factors: Sequence[Factor]) -> jax.Array:
    """J itself, with shape (examples x rows, weights)."""
    pieces = [inputs[:, None, :, None] * gradients[:, :, None, :] for inputs, gradients in factors]
    return jnp.hstack([piece.reshape(piece.shape[0] * piece.shape[1], -1) for piece in pieces])


def merged(factors: Sequence[Factor]) -> Factor:
    return Factor.of(explicit(factors).reshape(*factors[0].gradients.shape[:2], -1))


def times(factors: Sequence[Factor], weights: jax.Array) -> jax.Array:
    """J w, for each vector w along the last axis."""
    matrices = _layout.split(weights, [factor.shape for factor in factors])
    changes = [
        jnp.einsum("...iu,icu->...ic", jnp.einsum("ia,...au->...iu", inputs, matrix), gradients)
        for (inputs, gradients), matrix in zip(factors, matrices, strict=True)
    ]
    return sum(changes[1:], changes[0]).reshape(*weights.shape[:-1], -1)


def transposed_times(factors: Sequence[Factor], rows: jax.Array) -> jax.Array:
    """J' c, for each vector c along the last axis."""
    batch = rows.shape[:-1]
    rows = rows.reshape(*batch, *factors[0].gradients.shape[:2])
    matrices = [
        jnp.einsum("ia,...iu->...au", inputs, jnp.einsum("...ic,icu->...iu", rows, gradients))
        for inputs, gradients in factors
    ]
    return jnp.concatenate([matrix.reshape(*batch, -1) for matrix in matrices], axis=-1)


def gram(left: Sequence[Factor], right: Sequence[Factor]) -> jax.Array:
    """One Jacobian times the transpose of another."""
    # At another sequence length, the same block can have another form.
    pairs = [
        (a, b) if a.shape == b.shape else (merged([a]), merged([b]))
        for a, b in zip(left, right, strict=True)
    ]
    terms = [
        jnp.inner(a.inputs, b.inputs)[:, None, :, None] * jnp.inner(a.gradients, b.gradients)
        for a, b in pairs
    ]
    total = sum(terms[1:], terms[0])
    return total.reshape(total.shape[0] * total.shape[1], -1)
