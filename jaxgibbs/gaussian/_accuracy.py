"""Estimates of what rounding did to a result, each at the price of a few products with vectors."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core._guard import IllConditionedError, Require
from jaxgibbs._core._reals import signs
from jaxgibbs.gaussian import _roots

# Results are promised to 1%. The estimates are random and can fall short, hence the margin.
TOLERANCE = 4e-3
TRIALS = 4
# Relative asymmetry up to this is taken for the rounding of whatever computed the matrix.
_ASYMMETRY = 1e-4


def trial_vectors(size: int, dtype: Any) -> jax.Array:
    """Vectors of unequal entries, which a matrix of small integers does not map exactly."""
    first, second, third = (signs((TRIALS, size), dtype, stream=stream) for stream in range(3))
    return 0.8191 * first + 0.4733 * second + 0.2971 * third


def norm(values: jax.Array) -> jax.Array:
    """The Euclidean norm of all entries, for any scale that the dtype can hold."""
    largest = abs(values).max()
    return largest * jnp.linalg.norm(values.ravel() / jnp.where(largest == 0, 1, largest))


def ratio(top: jax.Array, bottom: jax.Array) -> jax.Array:
    return jnp.where(top == 0, 0, top / bottom)


def way_out(dtype: Any) -> str:
    if dtype == jnp.float64:
        return "Rescale the problem, or use a higher temperature or a narrower prior."
    return (
        'Call jax.config.update("jax_enable_x64", True) at the start of the program, '
        "and compute the inputs in float64 too."
    )


def root_error(root: jax.Array) -> jax.Array:
    """The relative error, in the worst direction, from rounding each column of a root."""
    root = jax.lax.stop_gradient(root)
    balanced = root / abs(root).max(axis=0, keepdims=True)
    lengths = jnp.linalg.norm(balanced, axis=0, keepdims=True)
    first = _roots.solve(balanced, lengths * trial_vectors(len(root), root.dtype), transpose=True)
    return jnp.finfo(root.dtype).eps * norm(lengths * _roots.solve(balanced, first)) / norm(first)


def require_sound_root(require: Require, root: jax.Array, what: str) -> None:
    if root.ndim == 2:
        message = f"{what} is too nearly singular for {root.dtype}. {way_out(root.dtype)}"
        require(root_error(root) <= TOLERANCE, message, error=IllConditionedError)


def require_in_range(require: Require, root: jax.Array, what: str) -> None:
    precisions = _roots.diagonal(root) ** 2
    require(
        jnp.isfinite(precisions) & jnp.isfinite(1 / precisions),
        f"{what} has variances outside the range of {root.dtype}. {way_out(root.dtype)}",
        error=IllConditionedError,
    )


def require_symmetric(require: Require, matrix: jax.Array, name: str) -> jax.Array:
    """`matrix`, whose derivatives are those of its symmetric part."""
    if matrix.ndim == 1:
        require(jnp.isfinite(matrix), f"{name} holds NaN or infinity.")
        return matrix
    # Products with vectors read the matrix in order, which comparing it with its transpose cannot.
    fixed = jax.lax.stop_gradient(matrix)
    scale = jnp.sqrt(abs(jnp.diagonal(fixed)))
    scale = jnp.where(scale > 0, scale, jnp.where(scale.max() > 0, scale.max(), 1))[None, :]
    vectors = trial_vectors(len(matrix), matrix.dtype) / scale
    left, right = (vectors @ fixed) / scale, jnp.inner(vectors, fixed) / scale
    require(jnp.isfinite(left), f"{name} holds NaN or infinity.")
    require(
        abs(left - right).max() <= _ASYMMETRY * abs(left).max(),
        f"{name} is not symmetric. If that is only rounding, pass (A + A.T) / 2.",
    )
    return _symmetric(matrix)


@jax.custom_jvp
def _symmetric(matrix: jax.Array) -> jax.Array:
    return matrix


_symmetric.defjvps(lambda tangent, *_: (tangent + tangent.T) / 2)
