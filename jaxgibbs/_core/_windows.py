"""Convolutions and pooling in forms that XLA runs faster, which change only the rounding."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# A convolution with no more pairs of channels than this leaves most of a vector unit idle.
_FEW_CHANNEL_PAIRS = 128
# A band multiplies by zeros too, so a row of the image may be only this many kernels wide.
_MOST_WASTE, _WIDEST_ROW = 8, 64
# Each place in a window is compiled by itself.
_MOST_TAPS = 9


class _Window(NamedTuple):
    """For each axis: how many places it reads, its step, their spacing, and the padding."""

    taps: Sequence[int]
    strides: Sequence[int]
    gaps: Sequence[int]
    padding: Sequence[tuple[int, int]]

    def fits(self, sizes: Sequence[int]) -> list[int]:
        """How many times, along each axis."""
        return [
            (size + sum(edges) - (taps - 1) * gap - 1) // stride + 1
            for size, taps, stride, gap, edges in zip(sizes, *self, strict=False)
        ]

    def views(self, x: jax.Array, fill: float, *, first_axis: int) -> list[jax.Array]:
        """For each tap, in row order, all that it reads as the window slides."""
        edges, counts = [(0, 0, 0)] * x.ndim, self.fits(x.shape[first_axis:])
        edges[first_axis : first_axis + len(counts)] = [
            (low, high, 0) for low, high in self.padding
        ]
        x = jax.lax.pad(x, jnp.asarray(fill, x.dtype), edges)

        def view(tap: tuple[int, ...]) -> jax.Array:
            steps = zip(np.multiply(tap, self.gaps), counts, self.strides, strict=True)
            along = [
                slice(at, at + (count - 1) * stride + 1, stride) for at, count, stride in steps
            ]
            return x[*[slice(None)] * first_axis, *along]

        return [view(tap) for tap in np.ndindex(*self.taps)]


def convolution(equation: Any) -> Callable[..., jax.Array] | None:
    """The same convolution with its channels last, and one group at a time.

    Inside a loop, XLA on a CPU takes any other order of axes, which every gradient has, through
    code that is 20 times slower. Under `vmap`, the seeds become groups, which are 5 times slower.
    """
    params, avals = dict(equation.params), [v.aval for v in (*equation.invars, *equation.outvars)]
    of_x, of_kernel, of_result = params["dimension_numbers"]
    orders = _channels_last(of_x), (*of_kernel[2:], *of_kernel[1::-1]), _channels_last(of_result)
    x, kernel, result = (
        [a.shape[i] for i in order] for a, order in zip(avals, orders, strict=True)
    )
    if len(x) < 3 or 0 in x + kernel + result:
        return None
    # In a depthwise convolution, a group is too little work to take alone.
    groups = params["feature_group_count"] if kernel[-2] > 1 else 1
    params["feature_group_count"] //= groups
    last = len(x) - 1
    images = (0, last, *range(1, last))
    params["dimension_numbers"] = jax.lax.ConvDimensionNumbers(
        images, (last, last - 1, *range(last - 1)), images
    )
    window = _Window(
        kernel[:-2], *(params[n] for n in ("window_strides", "rhs_dilation", "padding"))
    )
    of_group = functools.partial(equation.primitive.bind, **params)
    plain = {params["batch_group_count"], *params["lhs_dilation"]} == {1}
    if form := plain and avals[0].dtype == avals[2].dtype and _form(x, kernel, result, groups):
        of_group = functools.partial(form, window=window, precision=params["precision"])
    elif params == equation.params:
        return None

    def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
        x, kernel = x.transpose(orders[0]), kernel.transpose(orders[1])
        if groups == 1:
            return of_group(x, kernel).transpose(np.argsort(orders[2]))
        by_group = [jnp.moveaxis(a.reshape(*a.shape[:-1], groups, -1), -2, 0) for a in (x, kernel)]
        found = jnp.moveaxis(jax.lax.map(lambda pair: of_group(*pair), by_group), 0, -2)
        return found.reshape(result).transpose(np.argsort(orders[2]))

    return convolve


def _channels_last(axes: Sequence[int]) -> tuple[int, ...]:
    return (axes[0], *axes[2:], axes[1])


def _form(x: list[int], kernel: list[int], result: list[int], groups: int) -> Any:
    """For these shapes, a faster way than XLA's own to convolve one group, or None."""
    *taps, inputs, outputs = kernel
    # A kernel that is larger than the result is that of a weight's gradient.
    if len(taps) > 2 or math.prod(taps) > math.prod(result[1:-1]):
        return None
    if inputs * groups < x[-1]:
        return _depthwise if outputs == x[-1] and math.prod(taps) <= _MOST_TAPS else None
    narrow = x[-2] <= min(_MOST_WASTE * taps[-1], _WIDEST_ROW)
    return _banded if narrow and inputs * outputs <= _FEW_CHANNEL_PAIRS * groups else None


def _banded(x: jax.Array, kernel: jax.Array, window: _Window, precision: Any) -> jax.Array:
    """One product of whole rows of the image, side by side, with a banded matrix of the weights."""
    *heights, width = window.fits(x.shape[1:-1])
    tap, place = jnp.indices((window.taps[-1], width))
    read = tap * window.gaps[-1] + place * window.strides[-1] - window.padding[-1][0]
    picks = jax.nn.one_hot(read, x.shape[-2], dtype=x.dtype)
    band = jnp.einsum("tpw,...tio->...wipo", picks, kernel, precision="highest")
    downwards = _Window._make(each[:-1] for each in window)
    rows = jnp.concatenate(downwards.views(x.reshape(*x.shape[:-2], -1), 0, first_axis=1), axis=-1)
    rows, band = rows.reshape(-1, rows.shape[-1]), band.reshape(rows.shape[-1], -1)
    return jnp.matmul(rows, band, precision=precision).reshape(len(x), *heights, width, -1)


def _depthwise(x: jax.Array, kernel: jax.Array, window: _Window, precision: Any) -> jax.Array:
    weights = kernel.reshape(-1, *[1] * (x.ndim - 1), x.shape[-1])
    terms = map(jnp.multiply, window.views(x, 0, first_axis=1), weights)
    return functools.reduce(jnp.add, terms)


def max_pooling(equation: Any) -> Callable[..., jax.Array] | None:
    """Without the slow scatter of JAX's own gradient. As there, the first of equals gets it all."""
    params, result = equation.params, equation.outvars[0].aval
    names = "window_dimensions", "window_strides", "window_dilation", "padding"
    window = _Window(*(params[name] for name in names))
    if set(params["base_dilation"]) != {1} or not result.size:
        return None

    def of_tiles(x: jax.Array) -> jax.Array:
        sizes = np.column_stack([result.shape, window.taps])
        tiles = x[*map(slice, sizes.prod(axis=1))].reshape(sizes.ravel())
        return _first_max(tiles, tuple(range(1, tiles.ndim, 2)))

    def by_comparisons(x: jax.Array) -> jax.Array:
        views = window.views(x, -np.inf, first_axis=0)
        return functools.reduce(lambda a, b: jnp.where((b > a) | jnp.isnan(b), b, a), views)

    if window.strides == window.taps and set(window.gaps) == {1} and not np.any(window.padding):
        return of_tiles
    few = math.prod(window.taps) <= _MOST_TAPS
    return by_comparisons if few and jnp.issubdtype(result.dtype, jnp.floating) else None


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _first_max(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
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
