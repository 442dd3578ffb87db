"""The mean of a softmax over Gaussian logits, by a fixed quasi-Monte Carlo rule.

Only the logits' differences matter, so what is integrated over is their gaps to the first.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _device, _lapack, _sums

# The logits at all points, for as many examples as are taken at once. A CPU's stay in cache.
_CPU_NUMBERS, _ACCELERATOR_NUMBERS = 2**20, 2**26
# Of each entry of a covariance. Together they move an eigenvalue by the root of their number.
_ROUNDINGS = 8


def points_for(classes: int) -> int:
    """Enough for an error of about 0.01 at worst, which is where the variances are huge."""
    return 4096 if classes <= 16 else 8192


def gaps(values: jax.Array) -> jax.Array:
    """Along the second axis, which runs over the classes."""
    return values[:, 1:] - values[:, :1]


def roots(covariances: jax.Array, errors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Those of the gaps' covariances, and each example's worst relative error in a variance.

    A covariance can be singular, so each variance is raised by its error before it is factorised.
    """
    size, eps = covariances.shape[-1], jnp.finfo(covariances.dtype).eps
    covariances = (covariances + covariances.mT) / 2
    padded = jnp.pad(jax.lax.stop_gradient(covariances), [(0, 0), (1, 0), (1, 0)])
    variances = jnp.diagonal(padded, axis1=1, axis2=2)
    ridges = jnp.pad(
        jnp.diagonal(jax.lax.stop_gradient(errors), axis1=1, axis2=2), [(0, 0), (1, 0)]
    )
    ridges = size**0.5 * (ridges + _ROUNDINGS * eps * abs(variances)) + eps**2
    found = jax.vmap(_lapack.cholesky)(covariances + ridges[:, None, 1:] * jnp.eye(size)[None])
    # Between any two logits. A softmax blurs by about 1 anyway, so less than that hardly counts.
    between = variances[:, None] + variances[:, :, None] - 2 * padded
    shares = (ridges[:, None] + ridges[:, :, None]) / (1 + jnp.maximum(between, 0))
    worst = (shares * (1 - jnp.eye(size + 1))[None]).max(axis=(1, 2))
    return found, jnp.where(jnp.isfinite(found).all(axis=(1, 2)), worst, jnp.inf)


def log_probabilities(mean: jax.Array, roots: jax.Array, points: int) -> jax.Array:
    """For logits of shape (examples, classes), whose gaps have these roots."""
    normals = jnp.asarray(_normals(mean.shape[1] - 1, points), mean.dtype)

    @jax.checkpoint
    def of_example(mean: jax.Array, root: jax.Array) -> jax.Array:
        logits = jax.nn.log_softmax(mean)[:, None] + jnp.matmul(
            jnp.pad(root, [(1, 0), (0, 0)]), normals, precision="highest"
        )
        peaks = jax.lax.stop_gradient(logits.max(axis=0, keepdims=True))
        weights = jnp.exp(logits - peaks)
        totals = weights.sum(axis=0)
        found = jnp.matmul(weights, 1 / totals, precision="highest") / points
        # Where that underflows, Jensen's lower bound keeps the logarithm finite.
        bound = jax.nn.log_softmax(mean) - (peaks[0] + jnp.log(totals)).mean()
        lost = found < jnp.finfo(found.dtype).tiny ** 0.5
        return jax.nn.log_softmax(jnp.where(lost, bound, jnp.log(jnp.where(lost, 1, found))))

    numbers = _CPU_NUMBERS if _device.is_cpu() else _ACCELERATOR_NUMBERS
    rows = max(numbers // (points * mean.shape[1]), 1)
    return _sums.map_over_chunks(jax.vmap(of_example), mean, roots, rows=rows)


@functools.lru_cache(maxsize=4)
def _normals(dimensions: int, points: int) -> np.ndarray:
    from scipy import special, stats  # they take most of a second to import

    cells = stats.qmc.Sobol(dimensions, bits=30, seed=0).random(points)
    normals = special.ndtri(cells + 2.0**-31).T
    return normals - normals.mean(axis=1, keepdims=True)
