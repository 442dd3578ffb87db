"""A drawn network's outputs, with each dense layer's noise drawn where it arrives.

A layer that is applied once adds Gaussian noise to its units, whose variance follows from its
inputs (Kingma et al., 2015). So each example can have a draw of its own, for one number per unit.
Any other weight is drawn itself, once for the batch. Each example's outputs have their exact law.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _jaxprs, _rewrite, _rows
from jaxgibbs.posterior._linearize import _layers, _operations
from jaxgibbs.posterior._linearize._forms import turned
from jaxgibbs.posterior._linearize._layers import Linear
from jaxgibbs.posterior._linearize._layout import Block, split
from jaxgibbs.posterior._linearize._operations import Program
from jaxgibbs.posterior._model import Model
from jaxgibbs.posterior._structures._explicit import Explicit


class Run(NamedTuple):
    outputs: jax.Array
    inputs: dict[int, jax.Array]  # of each layer, by its kernel's leaf: (examples, positions, rows)


class Noisy(NamedTuple):
    """A network at its mean, for inputs of one shape, with a covariance whose root is a vector."""

    model: Model
    covariance: Explicit
    program: Program
    layers: dict[Block, Linear]  # the Dense and Conv layers
    local: tuple[Block, ...]  # those whose noise is drawn at their units

    @classmethod
    def of(cls, model: Model, covariance: Explicit, x: Any) -> "Noisy":
        program = _operations.trace(model.layout.net, model.variables, x)
        found = _layers.linear_layers(program)
        layers = {
            block: found[block.leaf]
            for block in model.layout.blocks
            if block.is_read_by(found) and not block.is_table
        }

        # A narrower dtype may round the weights, and then their noise is not Gaussian. Complex
        # inputs would need complex noise.
        dtypes = {var.aval.dtype for equation in program.equations for var in equation.outvars}
        is_plain = not any(
            jnp.issubdtype(each, jnp.inexact) for each in dtypes - {jnp.result_type(float)}
        )
        # Where two arrays of weights meet, one must be drawn to give the other its inputs.
        by_position = {layer.position: block for block, layer in layers.items()}
        local = tuple(
            block
            for position, block in by_position.items()
            if is_plain and program.equations[position].outvars[0].aval.size == block.columns
        )
        return cls(model, covariance, program, layers, local)

    @property
    def is_all_local(self) -> bool:
        """Whether the examples of a batch have independent draws."""
        return len(self.local) == len(self.model.layout.blocks)

    def normals(self, examples: int) -> int:
        """How many random numbers one batch takes."""
        return sum(map(math.prod, self._shapes(examples)))

    def _shapes(self, examples: int) -> list[tuple[int, ...]]:
        return [
            (examples, 1, block.columns) if block in self.local else block.shape
            for block in self.model.layout.blocks
        ]

    def drawn(self, key: jax.Array, x: Any) -> Run:
        return self.run(jax.random.normal(key, (self.normals(_rows.count(x)),)), x)

    def run(self, normals: jax.Array, x: Any) -> Run:
        """With one vector of standard normal numbers."""
        layout, leaves = self.model.layout, jax.tree.leaves(self.model.variables)
        deviations = dict(
            zip(layout.blocks, layout.matrices(1 / self.covariance.root), strict=True)
        )
        unturned = [(None, None)] * len(layout.blocks)
        axes = dict(zip(layout.blocks, self.covariance.axes or unturned, strict=True))

        of_units = {}
        for block, normal in zip(axes, split(normals, self._shapes(_rows.count(x))), strict=True):
            if block in self.local:
                of_units[block.leaf] = normal
                continue
            noise = turned(deviations[block] * normal, jax.tree.map(jnp.transpose, axes[block]))
            for leaf, change in block.as_leaves(noise, leaves).items():
                leaves[leaf] += change

        def at_units(block: Block, inputs: jax.Array, normal: jax.Array) -> jax.Array:
            left, right = axes[block]
            variance = (inputs if left is None else inputs @ left) ** 2 @ deviations[block] ** 2
            # The root has no derivative at 0, where a layer without a bias reads only zeros.
            noise = normal * jnp.where(variance == 0, 0, jnp.sqrt(variance + (variance == 0)))
            return noise if right is None else noise @ right.T

        def forward(example: Any, normals: dict[int, jax.Array]) -> tuple[jax.Array, Any]:
            inputs = {}

            def step(position: int, equation: Any, operands: list[Any]) -> list[Any]:
                results = _jaxprs.operate(self.program.jaxpr, equation, operands)
                for block, layer in self.layers.items():
                    if layer.position != position:
                        continue
                    read = _layers.inputs_by_position(self.program, layer, operands)
                    for_bias = [(0, 0), (0, block.rows - layer.inputs)]
                    inputs[block.leaf] = jnp.pad(
                        read.real.astype(float), for_bias, constant_values=1
                    )
                    if block in self.local:
                        noise = at_units(block, inputs[block.leaf], normals[block.leaf])
                        results = [results[0] + noise.reshape(results[0].shape)]
                return results

            return self.program.run([*leaves, *jax.tree.leaves(example)], step), inputs

        with jax.default_matmul_precision("highest"):
            return Run(*_rewrite.model(jax.vmap(forward))(x, of_units))
