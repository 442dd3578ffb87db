"""Lower-triangular roots R of positive definite matrices R'R. A vector stands for a diagonal.

With R'R a precision, row i of R gives coordinate i conditional on those before it. So the leading
block of R is the root of the leading coordinates' marginal, and decimation is a slice.

Vectors that a root acts on lie along the last axis.
"""

import jax
import jax.numpy as jnp

from jaxgibbs._core import _lapack


def dense(root: jax.Array) -> jax.Array:
    return jnp.diag(root) if root.ndim == 1 else root


def diagonal(root: jax.Array) -> jax.Array:
    return root if root.ndim == 1 else jnp.diagonal(root)


def log_determinant(root: jax.Array) -> jax.Array:
    return jnp.log(diagonal(root)).sum()


def leading(root: jax.Array, size: int) -> jax.Array:
    return root[(slice(size),) * root.ndim]


def rowwise(vector: jax.Array, like: jax.Array) -> jax.Array:
    """`vector`, shaped to broadcast along the last axis of `like`."""
    return jnp.expand_dims(vector, range(like.ndim - 1))


def times(root: jax.Array, vectors: jax.Array, *, transpose: bool = False) -> jax.Array:
    """R x, or R' x, for each vector x."""
    if root.ndim == 1:
        return rowwise(root, vectors) * vectors
    return vectors @ root if transpose else jnp.inner(vectors, root)


def solve(root: jax.Array, vectors: jax.Array, *, transpose: bool = False) -> jax.Array:
    """R^-1 x, or R^-T x, for each vector x."""
    if root.ndim == 1:
        return vectors / rowwise(root, vectors)
    if vectors.size == 0:
        return vectors
    # LAPACK reads by columns, so the transposes spare it a copy of each matrix.
    columns = vectors.reshape(-1, len(root)).T
    solved = _lapack.solve(root.T, columns, lower=False, transpose=not transpose)
    return solved.T.reshape(vectors.shape)


def inverse(root: jax.Array) -> jax.Array:
    if root.ndim == 1:
        return 1 / root
    return solve(root, jnp.eye(len(root), dtype=root.dtype), transpose=True)


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    if left.ndim < right.ndim:
        return left[:, None] * right
    return times(right, left, transpose=True)


def cholesky(symmetric: jax.Array) -> jax.Array:
    """The root of a symmetric matrix, or NaN if it is not positive definite."""
    return cholesky_and_solve(symmetric, symmetric[:0])[0]


def cholesky_and_solve(symmetric: jax.Array, vectors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """That root R, and R^-T x for each vector x."""
    if symmetric.ndim == 1:
        root = jnp.sqrt(jnp.where(symmetric > 0, symmetric, jnp.nan))
        return root, (solve(root, vectors) if vectors.size else vectors)
    # R is LAPACK's factor of the reversed matrix, reversed. Solving first spares a copy of it.
    lower = _lapack.cholesky(jnp.flip(symmetric).T)
    solved = _lapack.solve(lower, vectors[:, ::-1].T, lower=True, transpose=False)
    return jnp.flip(lower.T), solved.T[:, ::-1]


def orthogonalize(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Orthonormal columns Q and a root R with `rows = Q R`, without forming `rows' rows`."""
    lower, axes = align(rows[:, ::-1].T, complete=False)
    return axes.T[:, ::-1], jnp.flip(lower.T)


def align(rows: jax.Array, *, complete: bool) -> tuple[jax.Array, jax.Array]:
    """A lower triangle L and orthonormal rows U with `rows = L U[:len(L)]`."""
    basis, upper = _lapack.qr(rows.T, complete)
    signs = jnp.where(jnp.diagonal(upper) < 0, -1, 1).astype(rows.dtype)
    all_signs = jnp.pad(signs, (0, basis.shape[1] - len(signs)), constant_values=1)
    return (upper * signs[:, None]).T, (basis * all_signs[None, :]).T
