"""Convolutions and pooling in forms that XLA runs faster on a CPU. Only the rounding changes.

Each rule takes an equation, and returns a function of its operands, or None to leave it alone.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core._batching import batch_max

Replacement = Callable[..., jax.Array] | None

# Few channels leave most of a vector unit idle, which a band makes up for by multiplying zeros too.
# It wins up to these: the pairs of channels, its work over the convolution's own, and that ratio
# times the lesser number of channels.
_MOST_CHANNEL_PAIRS, _MOST_WASTE, _MOST_WASTED_CHANNELS = 128, 8, 20
# A band is built anew for each batch, so it must be small, and serve enough rows.
_WIDEST_ROW, _LEAST_ROWS = 64, 256
# Each place in a depthwise kernel is compiled by itself.
_MOST_TAPS = 9


class _Window(NamedTuple):
    """For each axis: how many places it reads, its step, their spacing, and the padding."""

    taps: Sequence[int]
    strides: Sequence[int]
    gaps: Sequence[int]
    padding: Sequence[tuple[int, int]]

    def fits(self, x: jax.Array) -> list[int]:
        """How many times, along each axis after the first."""
        return [
            (size + sum(edges) - (taps - 1) * gap - 1) // stride + 1
            for size, taps, stride, gap, edges in zip(x.shape[1:-1], *self, strict=True)
        ]

    def views(self, x: jax.Array) -> list[jax.Array]:
        """For each tap, in row order, all that it reads as the window slides."""
        counts, edges = self.fits(x), [(0, 0), *self.padding, (0, 0)]
        x = jax.lax.pad(x, jnp.zeros((), x.dtype), [(low, high, 0) for low, high in edges])

        def view(tap: tuple[int, ...]) -> jax.Array:
            steps = zip(np.multiply(tap, self.gaps), counts, self.strides, strict=True)
            return x[:, *(slice(at, at + (n - 1) * stride + 1, stride) for at, n, stride in steps)]

        return [view(tap) for tap in np.ndindex(*self.taps)]


def plain_convolution(equation: Any) -> Replacement:
    """With the channels last, and one group at a time.

    Inside a loop, XLA takes any other order of axes, which every gradient has, through code that is
    20 times slower. Under `vmap`, the seeds become groups, which are 5 times slower.
    """
    x, kernel, result = _shapes(equation)
    if len(x) < 3 or 0 in x + kernel + result:
        return None
    params, last = dict(equation.params), len(x) - 1
    # In a depthwise convolution, a group is too little work to take alone.
    groups = params["feature_group_count"] if kernel[-2] > 1 else 1
    params["feature_group_count"] //= groups
    images, weights = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    params["dimension_numbers"] = jax.lax.ConvDimensionNumbers(images, weights, images)
    of_group = functools.partial(equation.primitive.bind, **params)

    def in_turn(*operands: jax.Array) -> jax.Array:
        by_group = [jnp.moveaxis(a.reshape(*a.shape[:-1], groups, -1), -2, 0) for a in operands]
        found = jax.lax.map(lambda pair: of_group(*pair), by_group)
        return jnp.moveaxis(found, 0, -2).reshape(result)

    if params == equation.params:
        return None
    return _with_channels_last(equation, in_turn if groups > 1 else of_group)


def narrow_convolution(equation: Any) -> Replacement:
    """One with few channels in each group, as a banded product or as a sum of shifted images."""
    params, (x, kernel, result) = equation.params, _shapes(equation)
    if (
        len(x) not in (3, 4)
        or 0 in x + kernel + result
        or {params["batch_group_count"], *params["lhs_dilation"]} != {1}
        or equation.invars[0].aval.dtype != equation.outvars[0].aval.dtype
    ):
        return None
    (*taps, inputs, outputs), width = kernel, x[-2]
    window = _Window(taps, params["window_strides"], params["rhs_dilation"], params["padding"])
    if params["feature_group_count"] > 1:
        suits = inputs == 1 and outputs == x[-1] and math.prod(taps) <= _MOST_TAPS
        return (
            _with_channels_last(equation, functools.partial(_depthwise, window)) if suits else None
        )
    waste = width / taps[-1]
    if (
        inputs * outputs > _MOST_CHANNEL_PAIRS
        or waste > min(_MOST_WASTE, _MOST_WASTED_CHANNELS / min(inputs, outputs))
        or width > _WIDEST_ROW
        or math.prod(result[:-2]) < _LEAST_ROWS
    ):
        return None
    banded = _with_channels_last(equation, functools.partial(_banded, window, params["precision"]))
    own = functools.partial(equation.primitive.bind, **params)

    def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
        # The band's zeros would carry a NaN or an infinity along its whole row.
        return jax.lax.cond(batch_max(~jnp.isfinite(x).all()), own, banded, x, kernel)

    return convolve


def max_pooling(equation: Any) -> Replacement:
    """By a reshape, where the windows tile the array. JAX's own gradient is a slow scatter."""
    params, result = equation.params, equation.outvars[0].aval
    if (
        params["window_strides"] != params["window_dimensions"]
        or {*params["base_dilation"], *params["window_dilation"]} != {1}
        or np.any(params["padding"])
        or not result.size
    ):
        return None

    def pool(x: jax.Array) -> jax.Array:
        sizes = np.column_stack([result.shape, params["window_dimensions"]])
        tiles = x[*map(slice, sizes.prod(axis=1))].reshape(sizes.ravel())
        return _first_max(tiles, tuple(range(1, tiles.ndim, 2)))

    return pool


def _orders(equation: Any) -> list[list[int]]:
    """Of the images', the kernel's and the result's axes, to put their channels last."""
    x, (outputs, inputs, *taps), result = equation.params["dimension_numbers"]
    return [[x[0], *x[2:], x[1]], [*taps, inputs, outputs], [result[0], *result[2:], result[1]]]


def _shapes(equation: Any) -> list[list[int]]:
    arrays = zip([*equation.invars, *equation.outvars], _orders(equation), strict=True)
    return [[var.aval.shape[axis] for axis in order] for var, order in arrays]


def _with_channels_last(equation: Any, convolve: Callable[..., jax.Array]) -> Any:
    first, second, result = _orders(equation)
    back = np.argsort(result)
    return lambda x, kernel: convolve(x.transpose(first), kernel.transpose(second)).transpose(back)


def _banded(window: _Window, precision: Any, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """One product of whole rows of the image, side by side, with a banded matrix of the weights."""
    *heights, width = window.fits(x)
    tap, place = jnp.indices((window.taps[-1], width))
    read = tap * window.gaps[-1] + place * window.strides[-1] - window.padding[-1][0]
    picks = jax.nn.one_hot(read, x.shape[-2], dtype=x.dtype)
    band = jnp.einsum("tpw,...tio->...wipo", picks, kernel, precision="highest")
    downwards = _Window._make(each[:-1] for each in window)
    rows = jnp.concatenate(downwards.views(x.reshape(*x.shape[:-2], -1)), axis=-1)
    rows, band = rows.reshape(-1, rows.shape[-1]), band.reshape(rows.shape[-1], -1)
    return jnp.matmul(rows, band, precision=precision).reshape(len(x), *heights, width, -1)


def _depthwise(window: _Window, x: jax.Array, kernel: jax.Array) -> jax.Array:
    # XLA's own adds half-precision terms in float32 too.
    wide = [each.astype(jnp.promote_types(x.dtype, "float32")) for each in (x, kernel)]
    weights = wide[1].reshape(-1, *[1] * (x.ndim - 1), x.shape[-1])
    terms = map(jnp.multiply, window.views(wide[0]), weights)
    return functools.reduce(jnp.add, terms).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _first_max(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Among equal values, the first takes the whole gradient, as in JAX's pooling."""
    return x.max(axes)


@_first_max.defjvp
def _first_max_jvp(axes: tuple[int, ...], primals: Any, tangents: Any) -> Any:
    (x,), largest = primals, _first_max(*primals, axes)
    window = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    place = jnp.arange(math.prod(window), dtype=jnp.int32).reshape(window)
    first = jnp.where(x == jnp.expand_dims(largest, axes), place, place.size).min(
        axes, keepdims=True
    )
    return largest, jnp.where(place == first, tangents[0], 0).sum(axes)
