"""Each example's Jacobian, by one backward pass for each of its rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _jaxprs, _rewrite, _rows
from jaxgibbs.networks import Variables
from jaxgibbs.posterior._linearize import _layers, _operations
from jaxgibbs.posterior._linearize._forms import Applied, Form, LookedUp, Whole
from jaxgibbs.posterior._linearize._layers import Linear
from jaxgibbs.posterior._linearize._layout import Block, Layout


def linearize(
    layout: Layout,
    variables: Variables,
    rows_of: Callable[..., tuple[jax.Array, Any]],
    x: Any,
    *others: Any,
) -> tuple[list[Form], Any]:
    """Each block's Jacobian of `rows . outputs`, where `rows, kept = rows_of(outputs, *others)`.

    All of that is for one example. What is kept is returned too, stacked over the examples.
    """
    blocks, leaves = layout.blocks, jax.tree.leaves(variables)
    program = _operations.trace(layout.net, variables, x)
    found = _layers.linear_layers(program)
    layers = {block.leaf: found[block.leaf] for block in blocks if block.is_read_by(found)}
    # A nudge is a zero added to a layer's result, or else to a block. Its gradient is wanted.
    zeros = {block.leaf: jnp.zeros(block.shape) for block in blocks}
    for leaf, layer in layers.items():
        zeros[leaf] = jnp.zeros_like(program.equations[layer.position].outvars[0].aval)

    def forward(nudges: dict[int, jax.Array], example: Any) -> tuple[jax.Array, Any]:
        inputs = {}

        def step(position: int, equation: Any, operands: list[Any]) -> list[Any]:
            results = _jaxprs.operate(program.jaxpr, equation, operands)
            for leaf, layer in layers.items():
                if layer.position == position:
                    inputs[leaf] = _layers.inputs_by_position(program, layer, operands)
                    results = [results[0] + nudges[leaf]]
            return results

        nudged = list(leaves)
        for block in (block for block in blocks if block.leaf not in layers):
            for leaf, nudge in block.as_leaves(nudges[block.leaf], leaves).items():
                nudged[leaf] += nudge
        return program.run([*nudged, *jax.tree.leaves(example)], step), inputs

    def of_batch(x: Any, *others: Any) -> tuple[Any, Any, Any]:
        each = jax.tree.map(
            lambda zero: jnp.zeros((_rows.count(x), *zero.shape), zero.dtype), zeros
        )
        faster = _rewrite.model(jax.vmap(forward))
        outputs, pull_back, inputs = jax.vjp(lambda z: faster(z, x), each, has_aux=True)
        rows, kept = jax.vmap(rows_of)(outputs, *others)
        return inputs, jax.vmap(pull_back, in_axes=1, out_axes=1)(rows)[0], kept

    inputs, gradients, kept = _rewrite.program(of_batch)(x, *others)
    return [
        _form(block, layers[block.leaf], inputs[block.leaf], gradients[block.leaf])
        if block.leaf in layers
        else Whole(gradients[block.leaf])
        for block in blocks
    ], kept


def _form(block: Block, layer: Linear, inputs: jax.Array, gradients: jax.Array) -> Form:
    as_rows = jax.vmap(jax.vmap(lambda each: _layers.as_rows(each, layer.unit_axes)))
    gradients = as_rows(gradients.astype(float))
    if block.is_table:
        return _looked_up(inputs, gradients, block.rows)
    ones = [(0, 0), (0, 0), (0, block.rows - layer.inputs)]
    form = Applied(jnp.pad(inputs.astype(float), ones, constant_values=1), gradients)
    if block.is_applied_once and not form.is_shared:
        return form
    is_smaller = inputs.shape[1] * sum(block.shape) < block.size
    return form if form.is_shared and is_smaller else form.whole()


def _looked_up(tokens: jax.Array, gradients: jax.Array, length: int) -> LookedUp:
    """A token's first position takes the gradients of all its positions."""
    same = tokens[:, :, None] == tokens[:, None, :]
    is_first = same.argmax(axis=2) == jnp.arange(tokens.shape[1])[None]
    wanted = same & (is_first & (tokens >= 0) & (tokens < length))[:, :, None]
    summed = jnp.einsum("its,icsu->ictu", wanted.astype(float), gradients)
    return LookedUp(tokens.clip(0, length - 1), summed, length)
