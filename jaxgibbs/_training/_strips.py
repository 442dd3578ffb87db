"""A detour for some large gradients on a CPU, which changes only rounding.

XLA computes a dense layer's gradient transposed, and has the optimiser read it down its columns.
Where their stride is a multiple of a large power of two, those reads are slow. A loop over strips
transposes it once, and is not fused away. For other shapes it gains nothing.
"""

import jax

from jaxgibbs._core import _device

_STRIP_ROWS = 16  # one cache line of float32
_SLOW_STRIDE, _LEAST_SIZE = 512, 2**19


def in_row_order(gradient: jax.Array) -> jax.Array:
    large = gradient.ndim == 2 and gradient.size >= _LEAST_SIZE
    if not _device.is_cpu() or not large or len(gradient) % _SLOW_STRIDE:
        return gradient
    strips = gradient.T.reshape(gradient.shape[1], -1, _STRIP_ROWS).swapaxes(0, 1)
    return jax.lax.map(lambda strip: strip.T, strips).reshape(gradient.shape)
