"""The weights that have a posterior, as one vector: scale by scale, and block by block."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _checks, _fingerprint, _jaxprs, _reals, _rows
from jaxgibbs.networks import Network, Variables
from jaxgibbs.networks._network import ModuleNetwork, layer_shapes, leaves_by_path
from jaxgibbs.posterior._linearize import _layers, _operations, _scales
from jaxgibbs.posterior._linearize._inputs import InputForm
from jaxgibbs.posterior._linearize._layers import Linear
from jaxgibbs.posterior._linearize._operations import Program


class Block(NamedTuple):
    """A matrix of weights. A linear layer has a row for each input, and one more for its bias.

    Any other leaf has its last axis as the columns, and 0 positions.

    Attributes:
        positions: how often the layer is applied to one example, as a convolution is at each pixel.
    """

    scale: int
    leaf: int
    rows: int
    columns: int
    positions: int = 0
    units_first: bool = False
    bias: int | None = None
    is_table: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def is_applied_once(self) -> bool:
        return self.positions == 1 and not self.is_table

    @property
    def sides(self) -> tuple[int, int]:
        """The lengths of the two vectors whose outer product is one output's gradient."""
        return self.shape if self.is_applied_once else (1, self.size)

    def is_read_by(self, layers: Mapping[int, Linear]) -> bool:
        """For inputs of another shape, the network may use a weight in another way."""
        layer, has_bias = layers.get(self.leaf), self.bias is not None
        return bool(
            layer
            and self.positions
            and self.bias in (None, layer.bias)
            and (layer.inputs + has_bias, layer.units_first, layer.is_table)
            == (self.rows, self.units_first, self.is_table)
        )

    def as_leaves(self, matrix: jax.Array, like: Sequence[Any]) -> dict[int, jax.Array]:
        parts = {} if self.bias is None else {self.bias: matrix[-1]}
        kernel = matrix[: self.rows - len(parts)]
        parts[self.leaf] = kernel.T if self.units_first else kernel
        return {leaf: part.reshape(like[leaf].shape) for leaf, part in parts.items()}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """All that is static about a network under a posterior.

    Attributes:
        paths: of the variables' leaves.
        fixed: what else the output depends on. It is part of the prior.
        output_shape: for one example. All its axes but the last run over positions.
        activations: how many numbers the network computes for one example.
        trace: a hash of what a plain network computes now, so that `jit` reuses no stale program.
    """

    net: Network
    blocks: tuple[Block, ...]
    paths: tuple[str, ...]
    fixed: tuple[str, ...]
    inputs: InputForm
    output_shape: tuple[int, ...]
    activations: int
    trace: str

    @property
    def outputs(self) -> int:
        return math.prod(self.output_shape)

    @property
    def positions(self) -> int:
        return math.prod(self.output_shape[:-1])

    @property
    def depth(self) -> int:
        return self.blocks[-1].scale + 1

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of weights in each scale, input side first."""
        return tuple(sum(block.size for block in self.of(scale)) for scale in range(self.depth))

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def groups(self) -> tuple[tuple[str, ...], ...]:
        return tuple(
            tuple(self.name(leaf) for block in self.of(scale) for leaf in _leaves(block))
            for scale in range(self.depth)
        )

    def of(self, scale: int) -> list[Block]:
        return [block for block in self.blocks if block.scale == scale]

    def name(self, leaf: int) -> str:
        return self.paths[leaf].removeprefix("params/")

    def flatten(self, leaves: Sequence[Any] | Mapping[int, Any]) -> jax.Array:
        pieces = []
        for block in self.blocks:
            kernel = leaves[block.leaf]
            pieces.append(kernel.reshape(block.columns, -1).T if block.units_first else kernel)
            pieces += [] if block.bias is None else [leaves[block.bias]]
        return jnp.concatenate([piece.ravel() for piece in pieces])

    def unflatten(self, weights: jax.Array, like: Variables) -> Variables:
        """The variables `like`, with these weights in place of their own."""
        leaves, tree = jax.tree.flatten(like)
        for block, matrix in zip(self.blocks, self.matrices(weights), strict=True):
            for leaf, values in block.as_leaves(matrix, leaves).items():
                leaves[leaf] = values
        return jax.tree.unflatten(tree, leaves)

    def matrices(self, weights: jax.Array) -> list[jax.Array]:
        return split(weights, [block.shape for block in self.blocks])

    def by_weight(self, by_scale: jax.Array) -> jax.Array:
        return _reals.repeat(by_scale, self.sizes)

    def sum_by_scale(self, by_weight: jax.Array) -> jax.Array:
        pieces = split(by_weight, [(size,) for size in self.sizes])
        return jnp.stack([piece.sum() for piece in pieces])


def split(weights: jax.Array, shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    """Cuts the last axis into arrays of these shapes."""
    pieces = jnp.split(weights, np.cumsum([math.prod(shape) for shape in shapes])[:-1], axis=-1)
    pairs = zip(pieces, shapes, strict=True)
    return [piece.reshape(*weights.shape[:-1], *shape) for piece, shape in pairs]


def widened(tree: Any) -> Any:
    """Arrays on the device, with every float in JAX's default precision."""

    def widen(leaf: Any) -> jax.Array:
        leaf = jnp.asarray(_checks.as_array(leaf))
        return leaf.astype(float) if _is_float(leaf) else leaf

    return jax.tree.map(widen, tree)


def make_layout(
    net: Network, variables: Variables, x: Any, inputs: InputForm, groups: Any
) -> Layout:
    shape = layer_shapes(net, variables, x)["logits"]
    if shape[:1] != (_rows.count(x),):
        raise ValueError(
            f"The network's output has shape {shape} for {_rows.count(x)} examples, "
            "but needs one row for each, as in (examples, outputs)."
        )
    leaves = leaves_by_path(variables)
    weights = {
        index: path.removeprefix("params/")
        for index, (path, leaf) in enumerate(leaves.items())
        if path.split("/")[0] == "params" and _is_float(leaf) and leaf.size
    }
    if not weights:
        raise ValueError('variables["params"] holds no floating-point weights.')
    program = _operations.trace(net, variables, x)
    if groups is not None:
        scales = _scales.named(groups, weights)
    elif isinstance(net, ModuleNetwork):
        scales = _scales.in_call_order(program, weights)
    else:
        raise ValueError(
            "A plain-JAX Network must name its groups: one path, or a tuple of them, for each "
            f"scale, input side first. Its weights are {list(weights.values())}."
        )
    return Layout(
        net=net,
        blocks=tuple(_blocks(program, scales)),
        paths=tuple(leaves),
        fixed=tuple(_fixed(program, list(leaves), scales)),
        inputs=inputs,
        output_shape=program.jaxpr.outvars[0].aval.shape,
        activations=_activations(program),
        trace=trace_of(net, variables, x),
    )


def for_inputs(layout: Layout, variables: Variables, x: Any, name: str) -> Layout:
    """The same weights, with the sizes for these inputs, such as sequences of another length."""
    inputs = InputForm.of(x)._replace(columns=layout.inputs.columns)
    if [each.shape for each in inputs.arrays] == [each.shape for each in layout.inputs.arrays]:
        return layout
    try:
        program = _operations.trace(layout.net, variables, x)
    except Exception as error:
        raise layout.inputs.mismatch(x, name) from error
    layers = _layers.linear_layers(program)
    blocks = tuple(
        block._replace(positions=_positions(program, layers[block.leaf], block.columns))
        if block.is_read_by(layers)
        else block._replace(positions=0)
        for block in layout.blocks
    )
    return dataclasses.replace(
        layout,
        blocks=blocks,
        inputs=inputs,
        output_shape=program.jaxpr.outvars[0].aval.shape,
        activations=_activations(program),
    )


def trace_of(net: Network, variables: Variables, x: Any) -> str:
    if isinstance(net, ModuleNetwork):
        return ""
    return _fingerprint.of_trace(net.apply, variables, _rows.shaped(x, 1))


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _leaves(block: Block) -> list[int]:
    return [block.leaf] if block.bias is None else [block.leaf, block.bias]


def _blocks(program: Program, scales: _scales.Groups) -> Iterator[Block]:
    layers = _layers.linear_layers(program)
    for scale, group in enumerate(scales):
        biases = {layers[leaf].bias for leaf in group if leaf in layers}
        for leaf in (leaf for leaf in group if leaf not in biases):
            shape = program.jaxpr.invars[leaf].aval.shape
            size = math.prod(shape)
            if leaf not in layers:
                columns = next((side for side in shape[::-1] if side > 1), 1)
                yield Block(scale, leaf, size // columns, columns)
                continue
            layer = layers[leaf]
            units, bias = size // layer.inputs, layer.bias if layer.bias in group else None
            rows, positions = layer.inputs + (bias is not None), _positions(program, layer, units)
            yield Block(
                scale, leaf, rows, units, positions, layer.units_first, bias, layer.is_table
            )


def _positions(program: Program, layer: Linear, units: int) -> int:
    return program.equations[layer.position].outvars[0].aval.size // units


def _fixed(program: Program, paths: list[str], scales: _scales.Groups) -> Iterator[str]:
    read = {var for each in program.equations for var in _jaxprs.variables_of(each.invars)}
    free = {leaf for group in scales for leaf in group}
    for leaf, path in enumerate(paths):
        if leaf not in free and program.jaxpr.invars[leaf] in read:
            yield path
    for shape in dict.fromkeys(_operations.captured_shapes(program.jaxpr)):
        yield f"an array of shape {shape} inside the network"


def _activations(program: Program) -> int:
    reached = _jaxprs.dependents(program.equations, program.jaxpr.invars[program.leaves :])
    return sum(var.aval.size for var in reached)
