"""Heavy tails: a Student t copula, in which both sides share one random scale."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from jaxgibbs._core import _lapack
from jaxgibbs.information._mutual._critic import Critic

_DEGREES = (1.0, 1.4, 2.0, 3.0, 4.5, 7.0, 12.0, 24.0)
# Any few columns of a t copula have its degrees of freedom.
_COLUMNS_TO_CHOOSE_BY = 8
_ROUNDS = 6
_NORMAL_GRID = np.linspace(-6, 6, 481)


class Tails(NamedTuple):
    """Both sides as Student's quantiles, with each row's squared Mahalanobis length in each."""

    a: jax.Array
    b: jax.Array
    squares_a: jax.Array
    squares_b: jax.Array
    degrees: jax.Array

    @property
    def width(self) -> int:
        return self.a.shape[1] + self.b.shape[1]

    @property
    def weights(self) -> jax.Array:
        """Each example's expected precision, with which its products estimate the dispersion."""
        return (self.degrees + self.width) / (self.degrees + self.squares_a + self.squares_b)

    def critic(self, gaussian: Critic) -> Critic:
        """That of the t distribution with the Gaussian's dispersion."""
        beyond_the_variates = jnp.maximum(self.squares_b - 2 * gaussian.offset, 0)
        return gaussian._replace(
            own_a=gaussian.own_a + self.squares_a,
            own_b=gaussian.own_b + beyond_the_variates,
            offset=(self.degrees + self.b.shape[1]) / 2 * jnp.log1p(self.squares_b / self.degrees),
            degrees=self.degrees,
            width=jnp.full_like(self.degrees, self.width),
        )


def fit(a: jax.Array, b: jax.Array) -> Tails:
    """From normal scores, at the likeliest degrees of freedom."""
    few = jnp.hstack([a[:, :_COLUMNS_TO_CHOOSE_BY], b[:, :_COLUMNS_TO_CHOOSE_BY]])
    options = jnp.array(_DEGREES, a.dtype), jnp.asarray(_quantiles(), a.dtype)

    def log_likelihood(option: tuple[jax.Array, jax.Array]) -> jax.Array:
        degrees, x = option[0], _scores(few, option[1])
        squares, log_determinant = _distances(x, degrees)
        joint = _log_density(squares, degrees, x.shape[1]).mean() - log_determinant / 2
        return joint - _log_density(x**2, degrees, 1).sum(axis=1).mean()

    best = jax.lax.map(log_likelihood, options).argmax()
    degrees, (a, b) = options[0][best], (_scores(each, options[1][best]) for each in (a, b))
    return Tails(a, b, _distances(a, degrees)[0], _distances(b, degrees)[0], degrees)


def _scores(normal: jax.Array, table: jax.Array) -> jax.Array:
    """Student's quantiles, at the levels of the normal scores."""
    place = (normal - float(_NORMAL_GRID[0])) / float(_NORMAL_GRID[1] - _NORMAL_GRID[0])
    below = jnp.clip(jnp.floor(place), 0, len(table) - 2)
    low, high = table[below.astype(int)], table[below.astype(int) + 1]
    return low + (place - below) * (high - low)


def _distances(x: jax.Array, degrees: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's squared Mahalanobis length, and the log determinant of the fitted dispersion."""
    count, width = x.shape
    identity, shrinkage = jnp.eye(width, dtype=x.dtype), width / (width + count)

    def improve(_: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        weights = 1 / (degrees + state[0])
        scatter = (x * weights[:, None]).T @ x / weights.sum()
        root = _lapack.cholesky((1 - shrinkage) * scatter + shrinkage * identity)
        whitened = x @ _lapack.solve(root, identity, lower=True, transpose=True)
        return jnp.square(whitened).sum(axis=1), 2 * jnp.log(jnp.diagonal(root)).sum()

    start = jnp.square(x).sum(axis=1), jnp.zeros((), x.dtype)
    return jax.lax.fori_loop(0, _ROUNDS, improve, start)


def _log_density(squares: jax.Array, degrees: jax.Array, width: int) -> jax.Array:
    half = (degrees + width) / 2
    constant = gammaln(half) - gammaln(degrees / 2) - width / 2 * jnp.log(degrees * np.pi)
    return constant - half * jnp.log1p(squares / degrees)


@functools.cache
def _quantiles() -> np.ndarray:
    from scipy import special

    return special.stdtrit(np.array(_DEGREES)[:, None], special.ndtr(_NORMAL_GRID))
