"""Linear dependence: canonical correlations, with their strength judged on held-out examples."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _lapack
from jaxgibbs.information._folds import FOLDS, of_the_others

# Beside variances of 1. The least keeps collinear columns solvable, and the others serve wide data.
_RIDGES = (1e-5, 0.03, 0.3, 3.0)
# A pair of directions is kept if its held-out correlation passes this many standard errors.
SIGNIFICANT = 2.5
_CLOSEST = 1 - 1e-5


class Variates(NamedTuple):
    """For each fold: (examples, pairs) of variance 1 for each side, and the pairs' correlations."""

    u: jax.Array
    v: jax.Array
    correlations: jax.Array


def variates(a: jax.Array, b: jax.Array, weights: jax.Array) -> Variates:
    """`a` and `b` are centred, and each example's products count with its weight."""
    if a.shape[1] > b.shape[1]:
        v, u, correlations = variates(b, a, weights)
        return Variates(u, v, correlations)
    width, size = a.shape[1], len(a) // FOLDS
    joint = (jnp.hstack([a, b]) * jnp.sqrt(weights)[:, None])[: FOLDS * size]
    joint = joint.reshape(FOLDS, size, -1)
    held_out = joint.swapaxes(1, 2) @ joint / size

    def fit(ridge: jax.Array, training: jax.Array, held_out: jax.Array) -> tuple[jax.Array, ...]:
        p, q = _directions(training + ridge * jnp.eye(len(training), dtype=a.dtype), width)
        blocks = held_out[:width, :width], held_out[width:, width:], held_out[:width, width:]
        pairs = (p, p), (q, q), (p, q)
        moments = [
            (x * (block @ y)).sum(axis=0) for block, (x, y) in zip(blocks, pairs, strict=True)
        ]
        return p, q, jnp.stack(moments)

    def of_fold(covariances: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        return jax.lax.map(lambda ridge: fit(ridge, *covariances), jnp.array(_RIDGES, a.dtype))

    p, q, moments = jax.lax.map(of_fold, (of_the_others(held_out), held_out))
    moments = of_the_others(moments)
    scales = jax.lax.rsqrt(jnp.maximum(moments[:, :, :2], 1e-12))
    found = jnp.clip(moments[:, :, 2] * scales[:, :, 0] * scales[:, :, 1], 0, _CLOSEST)
    found = jnp.where(found > SIGNIFICANT / (len(a) - size) ** 0.5, found, 0)
    chosen = jnp.arange(FOLDS), jnp.log1p(-(found**2)).sum(axis=-1).argmin(axis=1)
    scales = scales[chosen] * (found[chosen] > 0)[:, None].astype(a.dtype)
    u, v = a[None] @ (p[chosen] * scales[:, :1]), b[None] @ (q[chosen] * scales[:, 1:])
    return Variates(u, v, found[chosen])


def _directions(covariance: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """The canonical pairs as columns, the strongest first. A has the first `width` coordinates."""
    of_a, of_b = map(_whitener, (covariance[:width, :width], covariance[width:, width:]))
    cross = of_a @ covariance[:width, width:] @ of_b.T
    left = _lapack.eigenvectors(cross @ cross.T)[:, ::-1]
    right = cross.T @ left
    right /= jnp.maximum(jnp.linalg.norm(right, axis=0, keepdims=True), 1e-12)
    return of_a.T @ left, of_b.T @ right


def _whitener(covariance: jax.Array) -> jax.Array:
    identity = jnp.eye(len(covariance), dtype=covariance.dtype)
    return _lapack.solve(_lapack.cholesky(covariance), identity, lower=True, transpose=False)
