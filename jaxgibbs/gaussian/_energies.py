"""The two forms of a quadratic energy, and the linear algebra that differs between them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _reals
from jaxgibbs._core._guard import Require
from jaxgibbs.gaussian import _accuracy, _roots


class Quadratic(NamedTuple):
    """The energy `w'Hw / 2 - b'w + c`.

    Attributes:
        hessian: H, a symmetric matrix, or a vector for a diagonal one. It need not be positive
            definite if a prior makes up for that.
        linear: b, a vector or a scalar.
        constant: c.
    """

    hessian: Any
    linear: Any = 0.0
    constant: Any = 0.0


class LeastSquares(NamedTuple):
    """The energy `|Jw - r|^2 / 2 + c`.

    It is solved without forming J'J. That is slower, but stays accurate at far lower temperatures.

    Attributes:
        jacobian: J, of shape (rows, P).
        target: r, of shape (rows,), or a scalar.
        constant: c.
    """

    jacobian: Any
    target: Any = 0.0
    constant: Any = 0.0


class Accumulated(Quadratic):
    """A `Quadratic` whose entries are long sums, and so are off by more than one rounding."""

    __slots__ = ()


Energy = Quadratic | LeastSquares


def rounding(energy: Energy) -> float:
    """The typical relative error of its entries, not the largest."""
    eps = float(jnp.finfo(_reals.dtype_of(energy[0])).eps)
    return eps if isinstance(energy, Accumulated) else eps / 4


def checked(energy: Any) -> Energy:
    """An energy of arrays whose shapes fit each other."""
    if not isinstance(energy, Energy):
        raise TypeError(
            "energy must be a gaussian.Quadratic or a gaussian.LeastSquares, "
            f"but is of type {type(energy).__name__}."
        )
    matrix_name, vector_name, _ = energy._fields
    matrix, vector = _reals.array(energy[0], matrix_name), _reals.array(energy[1], vector_name)
    if isinstance(energy, Quadratic):
        square(matrix, matrix_name)
    elif matrix.ndim != 2 or matrix.size == 0:
        raise ValueError(f"jacobian must have shape (rows, P), but has shape {matrix.shape}.")
    if vector.shape not in [(), matrix.shape[:1]]:
        raise ValueError(
            f"{vector_name} has shape {vector.shape}, but a {matrix_name} of shape {matrix.shape} "
            f"needs shape {matrix.shape[:1]}."
        )
    return type(energy)(matrix, vector, _reals.scalar(energy.constant, "constant"))


def square(matrix: Any, name: str) -> None:
    if matrix.ndim not in (1, 2) or len(set(matrix.shape)) > 1 or matrix.size == 0:
        raise ValueError(
            f"{name} must be a square matrix, or a vector for a diagonal one, but has shape "
            f"{matrix.shape}. Use jax.vmap for several."
        )


def size(energy: Energy) -> int:
    return int(energy[0].shape[-1])


def prepared(require: Require, energy: Energy, dtype: Any) -> Energy:
    """An energy with valid values in `dtype`, and a vector in place of a scalar."""
    energy = _reals.cast(energy, dtype)
    matrix, vector, constant = energy
    if isinstance(energy, Quadratic):
        matrix = _accuracy.require_symmetric(require, matrix, "hessian")
    else:
        require(jnp.isfinite(matrix), "jacobian holds NaN or infinity.")
    require(jnp.isfinite(vector), f"{energy._fields[1]} holds NaN or infinity.")
    require(jnp.isfinite(constant), "constant must be finite, but is {}.", constant)
    return type(energy)(matrix, jnp.broadcast_to(vector, matrix.shape[:1]), constant)


def scaled(energy: Energy, multiplier: jax.Array) -> Energy:
    factor = multiplier if isinstance(energy, Quadratic) else jnp.sqrt(multiplier)
    return type(energy)(factor * energy[0], factor * energy[1], multiplier * energy.constant)


def recentered(energy: Energy, origin: jax.Array) -> Energy:
    """The energy as a function of `w - origin`. Its value at 0 is that of `energy` at `origin`."""
    if isinstance(energy, LeastSquares):
        return energy._replace(target=energy.target - energy.jacobian @ origin)
    curved = _roots.times(energy.hessian, origin)
    constant = energy.constant + origin @ (curved / 2 - energy.linear)
    return Quadratic(energy.hessian, energy.linear - curved, constant)


def whitened(energy: Energy, root: jax.Array) -> Energy:
    """The energy as a function of `root w`."""
    if isinstance(energy, LeastSquares):
        return energy._replace(jacobian=_roots.solve(root, energy.jacobian, transpose=True))
    hessian, linear = energy.hessian, _roots.solve(root, energy.linear, transpose=True)
    if root.ndim == 1:
        # Scaling rows and columns in place spares two transposes of the matrix.
        scale = 1 / root
        outer = scale**2 if hessian.ndim == 1 else jnp.outer(scale, scale)
        return Quadratic(hessian * outer, linear, energy.constant)
    half = _roots.solve(root, _roots.dense(hessian), transpose=True)
    return Quadratic(_roots.solve(root, half.T, transpose=True), linear, energy.constant)


def rotated(energy: Energy, rotation: jax.Array) -> Energy:
    """The energy as a function of `rotation w`, for an orthogonal matrix."""
    if isinstance(energy, LeastSquares):
        return energy._replace(jacobian=energy.jacobian @ rotation.T)
    hessian = _roots.times(energy.hessian, rotation) @ rotation.T
    return Quadratic(hessian, rotation @ energy.linear, energy.constant)


def value_at_zero(energy: Energy) -> jax.Array:
    if isinstance(energy, LeastSquares):
        return energy.constant + energy.target @ energy.target / 2
    return energy.constant


def curvatures(energy: Energy) -> jax.Array:
    """The diagonal of the Hessian."""
    if isinstance(energy, LeastSquares):
        return (energy.jacobian**2).sum(axis=0)
    return _roots.diagonal(energy.hessian)


def slope(energy: Energy) -> jax.Array:
    """The gradient at 0."""
    return -energy.target @ energy.jacobian if isinstance(energy, LeastSquares) else -energy.linear


def mean_curvature(energy: Energy, root: jax.Array) -> jax.Array:
    """The trace of the Hessian times the covariance whose precision has this root."""
    if root.ndim == 1:
        return (curvatures(energy) / root**2).sum()
    return curvatures(whitened(energy, root)).sum()


def value_error(energy: Energy, mean: jax.Array, variances: jax.Array, dtype: Any) -> jax.Array:
    """About how far rounding to `dtype` moves the energy's mean under these moments."""
    energy, mean, variances = jax.lax.stop_gradient((energy, mean, variances))
    eps, second_moments = float(jnp.finfo(dtype).eps), mean**2 + variances
    if isinstance(energy, Quadratic):
        return eps * _accuracy.norm(curvatures(energy) * second_moments)
    errors = eps * jnp.sqrt(energy.jacobian**2 @ second_moments + energy.target**2)
    return _accuracy.norm(errors * (energy.jacobian @ mean - energy.target)) + 2 * errors @ errors


def rounded_gradients(
    energy: Energy, points: jax.Array, with_slope: jax.Array, error: float
) -> jax.Array:
    """The gradient at each point, had every entry of the energy been off by `error`, relatively.

    Where `with_slope` is 0, the linear part is left out, so the result is Hessian times point.
    """
    matrix, vector = energy[0], with_slope[:, None] * energy[1][None, :]
    signs_in = _reals.signs(points.shape, points.dtype, stream=3)
    signs_out = error * _reals.signs(vector.shape, points.dtype, stream=4)
    exact, noise = jnp.split(_roots.times(matrix, jnp.vstack([points, signs_in * points])), 2)
    residual = (exact - vector) + signs_out * noise + signs_out[::-1] * vector
    if isinstance(energy, Quadratic):
        return residual
    exact, noise = jnp.split(jnp.vstack([residual, signs_out * residual]) @ matrix, 2)
    return exact + signs_in * noise
