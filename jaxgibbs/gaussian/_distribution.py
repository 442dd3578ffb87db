"""The Gaussian itself: its moments, its density and draws from it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _checks, _memory, _reals
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.gaussian import _roots

LOG_TWO_PI = math.log(2 * math.pi)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gaussian:
    """A Gaussian on vectors of length P. Build one with `from_covariance` or `from_precision`.

    `vmap` returns one with leading axes. Its attributes can be read, and functions take it under
    another `vmap`.

    Attributes:
        mean: of shape (P,).
        precision_root: a lower triangle R with a positive diagonal, for which R (w - mean) is
            standard normal. A diagonal Gaussian holds only the diagonal, of shape (P,).
    """

    mean: jax.Array
    precision_root: jax.Array

    @property
    def is_diagonal(self) -> bool:
        return self.precision_root.ndim == self.mean.ndim

    @property
    def covariance(self) -> jax.Array:
        """The matrix, or the vector of variances if the Gaussian is diagonal."""
        return self._each(_covariance)

    @property
    def precision(self) -> jax.Array:
        """The inverse of the covariance: likewise a matrix or a vector."""
        return self._each(_precision)

    @property
    def variance(self) -> jax.Array:
        """The variance of each coordinate."""
        return self._each(variance_of)

    def _each(self, function: Callable[[jax.Array], jax.Array]) -> jax.Array:
        for _ in self.mean.shape[:-1]:
            function = jax.vmap(function)
        with jax.default_matmul_precision("highest"):
            return function(self.precision_root)


def sample(key: jax.Array, p: Gaussian, shape: Any = ()) -> jax.Array:
    """Independent draws. Gradients pass through them.

    Args:
        key: a JAX random key.
        p: a `Gaussian` with P coordinates.
        shape: the number of draws, or the shape of an array of them. The default is one draw.

    Returns:
        The draws, in an array of shape `(*shape, P)`.

    Examples:
        >>> from jaxgibbs.gaussian import from_covariance
        >>> sample(jax.random.key(0), from_covariance(0.0, [4.0, 1.0]), 5).shape
        (5, 2)
    """
    p = checked(p, "p")
    shape = (*_reals.sample_shape(shape), p.mean.size)
    return _color(p, jax.random.normal(_checks.single_key(key), shape, p.mean.dtype))


def log_density(p: Gaussian, points: Any) -> jax.Array:
    """The log-density at each point.

    Args:
        p: a `Gaussian` with P coordinates.
        points: finite values, of shape `(..., P)`.

    Returns:
        The log-densities in nats, in the shape of `points` without its last axis.

    Examples:
        >>> from jaxgibbs.gaussian import from_covariance
        >>> print(log_density(from_covariance([0.0], [1.0]), [[0.0], [1.0]]).round(3))
        [-0.919 -1.419]
    """
    p, points = checked(p, "p"), _reals.array(points, "points")
    if points.shape[-1:] != p.mean.shape:
        raise ValueError(
            f"points has shape {points.shape}, but its last axis must hold the {p.mean.size} "
            "coordinates of p."
        )
    return _log_density(p, points)


def checked(p: Any, name: str, size: int | None = None, owner: str = "") -> Gaussian:
    """One Gaussian, with as many coordinates as `owner` has."""
    if not isinstance(p, Gaussian):
        raise TypeError(
            f"{name} must be a Gaussian, as from gaussian.from_covariance(mean, covariance), "
            f"but is of type {type(p).__name__}."
        )
    if p.mean.ndim != 1:
        raise ValueError(
            f"{name} holds several Gaussians: its mean has shape {p.mean.shape}. Use jax.vmap."
        )
    if size not in (None, p.mean.size):
        raise ValueError(f"{name} has {p.mean.size} coordinates, but {owner} has {size}.")
    return p


def prepared(require: Require, p: Gaussian, name: str, dtype: Any) -> Gaussian:
    """A Gaussian with valid values, in `dtype`."""
    diagonal = _roots.diagonal(p.precision_root)
    require(
        jnp.isfinite(p.mean) & jnp.isfinite(diagonal) & (diagonal > 0),
        f"{name} is no valid Gaussian. Invalid input under jit or vmap leaves NaN: "
        "repeat that call outside to see the error.",
    )
    return _reals.cast(p, dtype)


def pair(require: Require, p: Gaussian, q: Gaussian) -> tuple[Gaussian, Gaussian]:
    dtype = _reals.dtype_of((p, q))
    return prepared(require, p, "p", dtype), prepared(require, q, "q", dtype)


def require_memory(matrices: float, size: int, dtype: Any, what: str) -> None:
    """Refuses work that holds this many square matrices at once, if they cannot fit."""
    _memory.require_on_device(
        int(matrices * size**2 * jnp.dtype(dtype).itemsize),
        f"{what} over {size:,} coordinates",
        "A diagonal hessian with a diagonal prior under decimation needs no matrix.",
    )


@jax.jit
def variance_of(root: jax.Array) -> jax.Array:
    squares = _roots.inverse(root) ** 2
    return squares if root.ndim == 1 else squares.sum(axis=1)


@jax.jit
def _covariance(root: jax.Array) -> jax.Array:
    return _precision(_roots.inverse(root).T)


@jax.jit
def _precision(root: jax.Array) -> jax.Array:
    return _roots.product(root.T, root)


@guarded
def _color(require: Require, p: Gaussian, noise: jax.Array) -> jax.Array:
    p = prepared(require, p, "p", noise.dtype)
    return _roots.rowwise(p.mean, noise) + _roots.solve(p.precision_root, noise)


@guarded
def _log_density(require: Require, p: Gaussian, points: jax.Array) -> jax.Array:
    p, points = _reals.promote((p, points))
    p = prepared(require, p, "p", points.dtype)
    require(jnp.isfinite(points), "points holds NaN or infinity.")
    noise = _roots.times(p.precision_root, points - _roots.rowwise(p.mean, points))
    squares = (noise**2).sum(axis=-1) + p.mean.size * LOG_TWO_PI
    return _roots.log_determinant(p.precision_root) - squares / 2
