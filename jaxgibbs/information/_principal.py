"""The directions in which the rows of a matrix vary most."""

import jax
import jax.numpy as jnp

from jaxgibbs._core import _lapack, _reals

_POWER_STEPS = 2


def principal_axes(centered: jax.Array, most: int) -> tuple[jax.Array, jax.Array]:
    """Up to `most` variances in rising order, and their directions as columns.

    For more columns than that, they are approximate, and come from a subspace iteration.
    """
    count, width = centered.shape
    basis = None
    if width > most:

        def sharpened(_: jax.Array, basis: jax.Array) -> jax.Array:
            return _lapack.qr(centered.T @ (centered @ basis), False)[0]

        basis = jax.lax.fori_loop(
            0, _POWER_STEPS, sharpened, _reals.signs((width, most), centered.dtype)
        )
        centered = centered @ basis
    covariance = centered.T @ centered / count
    axes = _lapack.eigenvectors(covariance)
    variances = jnp.maximum((axes * (covariance @ axes)).sum(axis=0), 0)
    return variances, axes if basis is None else basis @ axes
