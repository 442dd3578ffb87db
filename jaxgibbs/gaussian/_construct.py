"""Gaussians from their moments, or from an energy."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _reals
from jaxgibbs._core._guard import IllConditionedError, Require, guarded
from jaxgibbs.gaussian import _accuracy, _distribution, _energies, _family, _residual, _roots
from jaxgibbs.gaussian._conditional import Conditional
from jaxgibbs.gaussian._distribution import Gaussian
from jaxgibbs.gaussian._energies import Energy, Quadratic
from jaxgibbs.gaussian._scales import Leading


def from_covariance(mean: Any, covariance: Any) -> Gaussian:
    """The Gaussian with these moments.

    Args:
        mean: a vector, or one scalar for every coordinate. It and `covariance` cannot both be
            scalars.
        covariance: a symmetric positive definite matrix. A vector of variances, or one scalar for
            every coordinate, gives a diagonal Gaussian.

    Returns:
        A `Gaussian`, which is diagonal unless `covariance` is a matrix.

    Examples:
        >>> print(from_covariance(0.0, [4.0, 0.25]).covariance)
        [4.   0.25]
    """
    return _from_covariance(*_moments(mean, covariance, "covariance"))


def from_precision(mean: Any, precision: Any) -> Gaussian:
    """The Gaussian whose covariance is the inverse of `precision`.

    Args:
        mean: a vector, or one scalar for every coordinate. It and `precision` cannot both be
            scalars.
        precision: a symmetric positive definite matrix. A vector of inverse variances, or one
            scalar for every coordinate, gives a diagonal Gaussian.

    Returns:
        A `Gaussian`, which is diagonal unless `precision` is a matrix.

    Examples:
        >>> print((3 * from_precision(0.0, [[2.0, 1.0], [1.0, 2.0]]).covariance).round(4))
        [[ 2. -1.]
         [-1.  2.]]
    """
    return _from_precision(*_moments(mean, precision, "precision"))


def gibbs(energy: Energy, prior: Gaussian | None = None, *, temperature: Any = 1.0) -> Gaussian:
    """The distribution proportional to `prior * exp(-energy / temperature)`.

    It minimises `E[energy] + temperature * KL(p, prior)`. Without a prior, it minimises
    `E[energy] - temperature * entropy(p)`, and the Hessian must be positive definite.

    Args:
        energy: a `Quadratic` or a `LeastSquares`.
        prior: a `Gaussian` with as many coordinates as the energy, or None for no prior.
        temperature: a positive, finite scalar.

    Returns:
        The Gibbs distribution, as a `Gaussian`.

    Examples:
        >>> p = gibbs(Quadratic(hessian=[3.0], linear=[2.0]), from_covariance([0.0], [1.0]))
        >>> print(p.mean.round(4), p.covariance.round(4))
        [0.5] [0.25]
    """
    energy = _energies.checked(energy)
    if prior is not None:
        prior = _distribution.checked(prior, "prior", _energies.size(energy), "energy")
    return _gibbs(energy, prior, _reals.scalar(temperature, "temperature"))


def _moments(mean: Any, matrix: Any, name: str) -> tuple[Any, Any]:
    mean, matrix = _reals.array(mean, "mean"), _reals.array(matrix, name)
    if matrix.ndim:
        _energies.square(matrix, name)
    shape = matrix.shape[:1] or mean.shape
    if len(shape) != 1 or shape == (0,) or mean.shape not in [(), shape]:
        raise ValueError(
            f"mean has shape {mean.shape} and {name} has shape {matrix.shape}. For P coordinates, "
            "give (P,) with (P, P) or (P,). One of the two may be a scalar."
        )
    return mean, matrix


@guarded
def _from_covariance(require: Require, mean: jax.Array, covariance: jax.Array) -> Gaussian:
    # The root of the reversed covariance, reversed and transposed, is its Cholesky factor.
    mean, root = _factor(require, mean, jnp.flip(covariance), "covariance")
    return Gaussian(mean, _roots.inverse(jnp.flip(root).T))


@guarded
def _from_precision(require: Require, mean: jax.Array, precision: jax.Array) -> Gaussian:
    return Gaussian(*_factor(require, mean, precision, "precision"))


def _factor(
    require: Require, mean: jax.Array, given: jax.Array, name: str
) -> tuple[jax.Array, jax.Array]:
    mean, matrix = _reals.promote((mean, given))
    if matrix.ndim < 2:
        mean, matrix = jnp.broadcast_arrays(mean, matrix)
    require(jnp.isfinite(mean), "mean holds NaN or infinity.")
    root = _roots.cholesky(_accuracy.require_symmetric(require, matrix, name))
    if matrix.ndim == 1:
        message = f"{name} is not positive definite: its least entry is {{}}."
        require(matrix > 0, message, matrix.min())
        return mean, root

    _distribution.require_memory(3, len(root), root.dtype, f"Factorising a {name}")
    zeros, ones = jnp.zeros_like(root[0]), jnp.ones_like(root[0])
    solved, white = Conditional(root[:, :0], root, zeros, ones), Gaussian(zeros, ones)
    dtype = _reals.dtype_of(given)
    require(
        _residual.errors(solved, Quadratic(given), white, has_prior=False).covariance
        <= _accuracy.TOLERANCE,
        f"{name} is not positive definite, or is too nearly singular for {dtype}. "
        f"If it should be positive definite: {_accuracy.way_out(dtype)}",
        error=IllConditionedError,
    )
    return jnp.broadcast_to(mean, len(root)), root


@guarded
def _gibbs(
    require: Require, energy: Energy, prior: Gaussian | None, temperature: jax.Array
) -> Gaussian:
    beta = 1 / _reals.temperature(require, temperature, _reals.dtype_of((energy, prior)))
    level = _family.start(require, energy, prior, beta)
    solved, _ = _family.eliminate(require, level, Leading(_energies.size(energy), 0), beta, None)
    return _family.as_gaussian(require, solved, energy, prior)
