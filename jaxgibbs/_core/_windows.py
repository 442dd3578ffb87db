"""Convolutions and pooling in forms that XLA runs faster, which change only the rounding."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# A convolution with no more pairs of channels than this leaves most of a vector unit idle.
_FEW_CHANNEL_PAIRS = 128
# A band multiplies by zeros too, so a row of the image may be only this many kernels wide.
_MOST_WASTE, _WIDEST_ROW = 8, 64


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
    banded = (
        {params["feature_group_count"], params["batch_group_count"], *params["lhs_dilation"]} == {1}
        and avals[0].dtype == avals[2].dtype
        and _suits_a_band(x[1:-1], kernel[:-2], result[1:-1], math.prod(kernel[-2:]) // groups)
    )
    if not banded and params == equation.params:
        return None
    of_group: Any = functools.partial(_banded if banded else equation.primitive.bind, **params)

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


def _suits_a_band(image: list[int], taps: list[int], result: list[int], channel_pairs: int) -> bool:
    # A kernel that is larger than the result is that of a weight's gradient.
    return (
        len(image) <= 2
        and channel_pairs <= _FEW_CHANNEL_PAIRS
        and image[-1] <= min(_MOST_WASTE * taps[-1], _WIDEST_ROW)
        and math.prod(taps) <= math.prod(result)
    )


def _banded(
    x: jax.Array,
    kernel: jax.Array,
    *,
    window_strides: Any,
    padding: Any,
    rhs_dilation: Any,
    precision: Any,
    **_: Any,
) -> jax.Array:
    """One product of whole rows of the image, side by side, with a banded matrix of the weights."""
    *taps, across = kernel.shape[:-2]
    *heights, width = (
        (size + sum(edges) - (count - 1) * gap - 1) // stride + 1
        for size, edges, count, gap, stride in zip(
            x.shape[1:-1], padding, kernel.shape, rhs_dilation, window_strides, strict=False
        )
    )
    tap, place = jnp.indices((across, width))
    read = tap * rhs_dilation[-1] + place * window_strides[-1] - padding[-1][0]
    picks = jax.nn.one_hot(read, x.shape[-2], dtype=x.dtype)
    band = jnp.einsum("tpw,...tio->...wipo", picks, kernel, precision="highest")
    rows = x.reshape(*x.shape[:-2], -1)
    edges = [(low, high, 0) for low, high in [(0, 0), *padding[:-1], (0, 0)]]
    rows = jax.lax.pad(rows, jnp.zeros((), x.dtype), edges)

    def shifted(by: tuple[int, ...]) -> jax.Array:
        steps = zip(by, rhs_dilation, heights, window_strides, strict=False)
        return rows[:, *(slice(n * gap, n * gap + (h - 1) * s + 1, s) for n, gap, h, s in steps)]

    rows = jnp.concatenate([shifted(by) for by in np.ndindex(*taps)], axis=-1)
    rows, band = rows.reshape(-1, rows.shape[-1]), band.reshape(rows.shape[-1], -1)
    return jnp.matmul(rows, band, precision=precision).reshape(len(x), *heights, width, -1)


def max_pooling(equation: Any) -> Callable[..., jax.Array] | None:
    """By a reshape, where the windows tile the array. JAX's own gradient is a slow scatter."""
    params = equation.params
    window = params["window_dimensions"]
    if (
        params["window_strides"] != window
        or np.any(params["padding"])
        or {*params["base_dilation"], *params["window_dilation"]} != {1}
        or not equation.outvars[0].aval.size
    ):
        return None

    def pool(x: jax.Array) -> jax.Array:
        counts = np.array(x.shape) // window
        tiles = x[*map(slice, counts * window)].reshape(np.column_stack([counts, window]).ravel())
        return _first_max(tiles, tuple(range(1, tiles.ndim, 2)))

    return pool


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _first_max(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Among equals, the first takes the whole gradient, as in JAX's pooling."""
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
