"""Completing the square in an energy's trailing coordinates, by Cholesky or by QR."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs.gaussian import _roots
from jaxgibbs.gaussian._energies import Energy, LeastSquares, Quadratic


class Square(NamedTuple):
    """`|coupling y + root z - offset|^2 / 2 + remaining(y)`.

    `gains` is the squared diagonal of the root less the squared ridge. It is found without that
    subtraction, so it is accurate where the ridge is much the larger.
    """

    coupling: jax.Array
    root: jax.Array
    offset: jax.Array
    gains: jax.Array
    remaining: Energy


def complete(energy: Energy, kept: int, scale: jax.Array, ridge: jax.Array) -> Square:
    """Rewrites `energy(y, scale * z) + |ridge * z|^2 / 2`, where y has `kept` coordinates."""
    if isinstance(energy, LeastSquares):
        return _by_qr(energy, kept, scale, ridge)
    return _by_cholesky(energy, kept, scale, ridge)


def _by_cholesky(energy: Quadratic, kept: int, scale: jax.Array, ridge: jax.Array) -> Square:
    hessian, linear, constant = energy
    gains = _roots.diagonal(hessian)[kept:] * scale**2
    if hessian.ndim == 1 and kept == 0:
        block, hessian = gains + ridge**2, jnp.zeros((len(hessian), 0), linear.dtype)
    else:
        hessian = _roots.dense(hessian)
        block = hessian[kept:, kept:] * jnp.outer(scale, scale) + jnp.diag(ridge**2)
    rest = jnp.vstack([hessian[kept:, :kept].T, linear[kept:]])
    root, explained = _roots.cholesky_and_solve(block, _roots.times(scale, rest))
    if root.ndim == 2:
        gains -= _taken_by_later(root)
    coupling, offset = explained[:kept].T, explained[kept]
    remaining = Quadratic(
        hessian[:kept, :kept] - coupling.T @ coupling,
        linear[:kept] - offset @ coupling,
        constant - offset @ offset / 2,
    )
    return Square(coupling, root, offset, gains, remaining)


def _by_qr(energy: LeastSquares, kept: int, scale: jax.Array, ridge: jax.Array) -> Square:
    # Each ridge row leads its own column, so a dominant one never mixes with the data's rows.
    columns = jnp.vstack([jnp.diag(ridge)[::-1], _roots.times(scale, energy.jacobian[:, kept:])])
    rest = jnp.column_stack([energy.jacobian[:, :kept], energy.target])
    rest = jnp.pad(rest, [(len(ridge), 0), (0, 0)])
    basis, root = _roots.orthogonalize(columns)
    explained = basis.T @ rest
    rest = rest - basis @ explained
    # The value comes from what a pivot's column holds outside its ridge row, which cancels
    # nothing. That form's derivative does cancel, so the derivative comes from the plain one.
    others = basis[:, ::-1] * (1 - jnp.eye(len(basis), len(root), dtype=basis.dtype))
    value = (others**2).sum(axis=0)[::-1] * jnp.diagonal(root) ** 2
    plain = (columns[len(ridge) :] ** 2).sum(axis=0) - _taken_by_later(root)
    gains = jax.lax.stop_gradient(value) + (plain - jax.lax.stop_gradient(plain))
    remaining = LeastSquares(rest[:, :kept], rest[:, kept], energy.constant)
    return Square(explained[:, :kept], root, explained[:, kept], gains, remaining)


def _taken_by_later(root: jax.Array) -> jax.Array:
    """How much of each coordinate's curvature the coordinates after it account for."""
    below = jnp.tril(root, -1)
    return jnp.einsum("ij,ij->j", below, below)
