"""A detour for large gradients on a CPU, which changes no value.

XLA computes a dense layer's gradient transposed, and has the optimiser read it down its columns.
Once the matrix outgrows the cache, that costs more than the products do. A loop over strips
transposes it once, within the cache, and is not fused away.
"""

import jax

_STRIP_ROWS = 16  # one cache line of float32
_LEAST_SIZE = 2**17


def in_row_order(gradient: jax.Array) -> jax.Array:
    large = gradient.ndim == 2 and gradient.size >= _LEAST_SIZE
    if jax.default_backend() != "cpu" or not large or len(gradient) % _STRIP_ROWS:
        return gradient
    strips = gradient.T.reshape(gradient.shape[1], -1, _STRIP_ROWS).swapaxes(0, 1)
    return jax.lax.map(lambda strip: strip.T, strips).reshape(gradient.shape)
