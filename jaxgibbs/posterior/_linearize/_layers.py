"""Finding the Dense and Conv layers in a program, each with its bias, and the long embeddings."""

import collections
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core._jaxprs import variables_of
from jaxgibbs.posterior._linearize._operations import Program

_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")
# A shorter table is held whole, which keeps the correlations between its rows.
_LONG_TABLE = 256


class Linear(NamedTuple):
    """A product, convolution or lookup that is the only use of one array of weights, its kernel.

    Attributes:
        position: of its equation in the program.
        side: which of the two operands is the kernel.
        inputs: how many values each unit reads.
        unit_axes: the axes of the result that run over the units.
        units_first: whether the kernel is stored as (units, inputs).
        bias: the leaf that is added to the result and used nowhere else, if any.
    """

    position: int
    side: int
    inputs: int
    unit_axes: tuple[int, ...]
    units_first: bool
    bias: int | None = None
    is_table: bool = False


class _Use(NamedTuple):
    position: int
    side: int
    transposed: bool


def linear_layers(program: Program) -> dict[int, Linear]:
    """By the index of the kernel's leaf."""
    readers = collections.defaultdict(list)
    for position, equation in enumerate(program.equations):
        for var in variables_of(equation.invars):
            readers[var].append((position, equation))
    uses = [_only_use(leaf, readers) for leaf in program.jaxpr.invars[: program.leaves]]
    leaf_at = {use[:2]: leaf for leaf, use in enumerate(uses) if use and not use.transposed}

    layers = {}
    for leaf, use in enumerate(uses):
        if use and (layer := _as_linear(program.equations[use.position], use)):
            (result,) = program.equations[use.position].outvars
            added: Any = None if layer.is_table else _bias_operand(result, layer, readers[result])
            layers[leaf] = layer._replace(bias=leaf_at.get(added))
    return layers


def inputs_by_position(program: Program, layer: Linear, operands: list[Any]) -> jax.Array:
    """What the units read wherever the layer is applied, with shape (positions, inputs).

    Of a table, it is the number of the row at each position.
    """
    equation = program.equations[layer.position]
    values = operands[1 - layer.side]
    if layer.is_table:
        clips = equation.params["mode"] == jax.lax.GatherScatterMode.CLIP
        return values.ravel().astype(int).clip(*(0, layer.inputs - 1) if clips else ())
    if equation.primitive.name == "dot_general":
        summed = equation.params["dimension_numbers"][0]
        pairs = sorted(zip(summed[layer.side], summed[1 - layer.side], strict=True))
        return as_rows(values, tuple(axis for _, axis in pairs))
    return _patches(equation, values).reshape(-1, layer.inputs)


def _patches(equation: Any, x: jax.Array) -> jax.Array:
    """A convolution's result axes but the units, and then its kernel's, each in their own order."""
    options, kernel, result = equation.params, equation.invars[1].aval, equation.outvars[0].aval
    (batch, channels, *places), (_, inputs, *taps), (examples, _, *outputs) = options[
        "dimension_numbers"
    ]
    edges = [
        (*edge, gap - 1)
        for edge, gap in zip(options["padding"], options["lhs_dilation"], strict=True)
    ]
    x = x.transpose(batch, *places, channels)
    x = jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    # One axis at a time, so that most copies are of long runs.
    for axis in reversed(range(len(places))):
        stride, gap = options["window_strides"][axis], options["rhs_dilation"][axis]
        span = (result.shape[outputs[axis]] - 1) * stride + 1
        starts = range(0, kernel.shape[taps[axis]] * gap, gap)
        views = [jax.lax.slice_in_dim(x, at, at + span, stride, axis + 1) for at in starts]
        x = jnp.concatenate(views, axis=-1)
    x = x.reshape(*x.shape[:-1], *(kernel.shape[axis] for axis in [*taps, inputs]))
    order = np.argsort([examples, *outputs, *(result.ndim + axis for axis in [*taps, inputs])])
    return x.transpose(order)


def as_rows(values: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """A matrix whose columns run over these axes."""
    columns = math.prod(values.shape[axis] for axis in axes)
    return jnp.moveaxis(values, axes, range(-len(axes), 0)).reshape(-1, columns)


def _only_use(var: Any, readers: dict[Any, list[Any]]) -> _Use | None:
    """Follows a leaf through changes of shape and dtype, to the one operation that reads it."""
    transposed = False
    while len(readers[var]) == 1:
        position, equation = readers[var][0]
        name, result = equation.primitive.name, equation.outvars[0]
        reshapes = name in _RESHAPES and equation.params.get("dimensions") is None
        casts = name == "convert_element_type" and jnp.issubdtype(result.aval.dtype, jnp.floating)
        if name == "transpose" and tuple(equation.params["permutation"]) == (1, 0):
            if transposed:
                return None
            transposed = True
        elif not casts and not (reshapes and not transposed and result.aval.size == var.aval.size):
            side = next(k for k, atom in enumerate(equation.invars) if atom is var)
            return _Use(position, side, transposed)
        var = result
    return None


def _as_linear(equation: Any, use: _Use) -> Linear | None:
    kernel, options = equation.invars[use.side].aval, equation.params
    if equation.primitive.name == "gather":
        return _as_table(equation, use)
    if equation.primitive.name == "dot_general" and not options["dimension_numbers"][1][0]:
        summed = sorted(options["dimension_numbers"][0][use.side])
        free, rank = kernel.ndim - len(summed), equation.outvars[0].aval.ndim
        unit_axes = tuple(range(rank - free, rank) if use.side else range(free))
    elif equation.primitive.name == "conv_general_dilated" and use.side == 1:
        if options["feature_group_count"] > 1 or options["batch_group_count"] > 1:
            return None
        axes = options["dimension_numbers"]
        summed, unit_axes = sorted(axes.rhs_spec[1:]), (axes.out_spec[1],)
    else:
        return None
    if use.transposed and len(summed) != 1:
        return None
    inputs_first = summed == list(range(len(summed)))
    if not inputs_first and summed != list(range(kernel.ndim - len(summed), kernel.ndim)):
        return None
    inputs = math.prod(kernel.shape[axis] for axis in summed)
    units_first = inputs_first if use.transposed else not inputs_first  # in the leaf itself
    return Linear(use.position, use.side, inputs, unit_axes, units_first)


def _as_table(equation: Any, use: _Use) -> Linear | None:
    shape, last = equation.invars[0].aval.shape, equation.outvars[0].aval.ndim - 1
    takes_rows = jax.lax.GatherDimensionNumbers((last,), (0,), (0,))
    if use.side or use.transposed or len(shape) != 2 or shape[0] <= _LONG_TABLE:
        return None
    options = equation.params
    if options["dimension_numbers"] != takes_rows or options["slice_sizes"] != (1, shape[1]):
        return None
    return Linear(use.position, 0, shape[0], (last,), units_first=False, is_table=True)


def _bias_operand(result: Any, layer: Linear, readers: list[Any]) -> Any:
    """The position and side of what adds one number to each unit, if only that reads the result."""
    if len(readers) != 1 or readers[0][1].primitive.name != "add":
        return None
    position, equation = readers[0]
    side = int(equation.invars[0] is result)
    by_unit = [size if k in layer.unit_axes else 1 for k, size in enumerate(result.aval.shape)]
    shape = equation.invars[side].aval.shape or (1,) * len(by_unit)
    return (position, side) if list(shape) == by_unit else None
