"""Jacobians of a network's outputs, held as outer products and never as one matrix.

A layer's gradient is what its units read, times the gradient at those units. So a wide layer costs
the sum of its two widths for each example, not their product.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _rewrite
from jaxgibbs.posterior import _layout, _linear, _operations
from jaxgibbs.posterior._model import Model

Pair = Callable[[jax.Array, jax.Array], jax.Array]
"""Takes two arrays of shape (examples, rows, n) to some products of each example's rows."""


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


class Applications(NamedTuple):
    """One block as a sum of outer products, one for each position at which its layer is applied.

    Attributes:
        inputs: of shape (examples, positions, inputs).
        gradients: of shape (examples, rows, positions, units).
    """

    inputs: jax.Array
    gradients: jax.Array

    def summed(self) -> Factor:
        if self.inputs.shape[1] == 1:
            return Factor(self.inputs[:, 0], self.gradients[:, :, 0])
        whole = jnp.einsum("ita,ictu->icau", *self).reshape(*self.gradients.shape[:2], -1)
        return Factor(jnp.ones((len(whole), 1), whole.dtype), whole)


def linearize(
    model: Model, rows_of: Callable[..., tuple[jax.Array, Any]], x: jax.Array, *others: jax.Array
) -> tuple[list[Applications], Any]:
    """Each block's Jacobian of `rows @ outputs`, where `rows, kept = rows_of(outputs, *others)`.

    All of that is for one example. What is kept is returned too, stacked over the examples.
    """
    blocks, leaves = model.layout.blocks, jax.tree.leaves(model.variables)
    example = jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
    program = _operations.trace(model.layout.net, model.variables, example)
    found = _linear.linear_layers(program)
    layers = {block.leaf: found[block.leaf] for block in blocks if block.positions}
    # A nudge is a zero added to a layer's result, or to any other leaf. Its gradient is wanted.
    zeros = {block.leaf: jnp.zeros_like(leaves[block.leaf]) for block in blocks}
    for leaf, layer in layers.items():
        zeros[leaf] = jnp.zeros_like(program.equations[layer.position].outvars[0].aval)

    def forward(nudges: dict[int, jax.Array], example: jax.Array) -> tuple[jax.Array, Any]:
        inputs = {}

        def step(position: int, equation: Any, operands: list[Any]) -> list[Any]:
            results = program.operate(equation, operands)
            for leaf, layer in layers.items():
                if layer.position == position:
                    inputs[leaf] = _linear.inputs_by_position(program, layer, operands)
                    results = [results[0] + nudges[leaf]]
            return results

        nudged = [
            leaf + nudges[index] if index in nudges and index not in layers else leaf
            for index, leaf in enumerate(leaves)
        ]
        return program.run([*nudged, example], step).astype(float), inputs

    def of_example(example: jax.Array, *others: jax.Array) -> tuple[list[Applications], Any]:
        outputs, pull_back, inputs = jax.vjp(lambda z: forward(z, example), zeros, has_aux=True)
        rows, kept = rows_of(outputs, *others)
        (gradients,) = jax.vmap(pull_back)(rows)
        return [
            _applications(block, layers.get(block.leaf), inputs, gradients[block.leaf])
            for block in blocks
        ], kept

    return _rewrite.program(jax.vmap(of_example))(x, *others)


def _applications(
    block: _layout.Block, layer: _linear.Linear | None, inputs: Any, gradients: jax.Array
) -> Applications:
    gradients = gradients.astype(float)
    if layer is None:
        return Applications(jnp.ones((1, 1)), gradients.reshape(len(gradients), 1, -1))
    read = inputs[block.leaf].astype(float)
    read = jnp.pad(read, [(0, 0), (0, block.rows - layer.inputs)], constant_values=1)
    return Applications(read, jax.vmap(lambda g: _linear.as_rows(g, layer.unit_axes))(gradients))


def summed(blocks: Sequence[Applications]) -> list[Factor]:
    return [block.summed() for block in blocks]


def explicit(factors: Sequence[Factor]) -> jax.Array:
    """J itself, with shape (examples x rows, weights)."""
    pieces = [inputs[:, None, :, None] * gradients[:, :, None, :] for inputs, gradients in factors]
    return jnp.hstack([piece.reshape(piece.shape[0] * piece.shape[1], -1) for piece in pieces])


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
    terms = [
        jnp.inner(a.inputs, b.inputs)[:, None, :, None] * jnp.inner(a.gradients, b.gradients)
        for a, b in zip(left, right, strict=True)
    ]
    total = sum(terms[1:], terms[0])
    return total.reshape(total.shape[0] * total.shape[1], -1)


def same_rows(left: jax.Array, right: jax.Array) -> jax.Array:
    """The `Pair` that gives variances."""
    return (left * right).sum(axis=2)


def paired_rows(
    factors: Sequence[Factor], pair: Pair, variances: jax.Array | None = None
) -> jax.Array:
    """Within each example, entries of `J diag(variances) J'`, or of `J J'`."""
    if variances is None:
        scales = [(inputs**2).sum(axis=1, keepdims=True) for inputs, _ in factors]
    else:
        matrices = _layout.split(variances, [factor.shape for factor in factors])
        scales = [
            factor.inputs**2 @ matrix for factor, matrix in zip(factors, matrices, strict=True)
        ]
    terms = [pair(g * s[:, None], g) for (_, g), s in zip(factors, scales, strict=True)]
    return sum(terms[1:], terms[0])


def numbers_per_example(layout: _layout.Layout, rows: int) -> int:
    """About how many numbers `linearize` and `summed` hold for each example."""
    inputs = sum(block.positions * block.rows for block in layout.blocks)
    units = sum(block.sides[1] for block in layout.blocks)
    return inputs + layout.activations + rows * (layout.activations + layout.outputs + units)
