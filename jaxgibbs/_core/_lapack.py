"""Triangular solves, Cholesky, QR and spectra that are safe under `vmap` on a CPU.

There, jaxlib's batched LAPACK kernels hand work to the thread pool that they run on, and wait for
it. With as many of them in flight as there are cores, the program hangs for good. These run a batch
one matrix at a time, each on LAPACK's own threads, and their derivatives use nothing else.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def solve(triangle: jax.Array, columns: jax.Array, *, lower: bool, transpose: bool) -> jax.Array:
    """The triangle's inverse, or the transpose of that, times the columns."""

    def multiply(x: jax.Array) -> jax.Array:
        masked = jnp.tril(triangle) if lower else jnp.triu(triangle)
        return jnp.matmul(masked.T if transpose else masked, x, precision="highest")

    def divide(transpose: bool, _: Any, x: jax.Array) -> jax.Array:
        return _solver(lower, transpose)(triangle, x)

    forward, backward = (functools.partial(divide, flag) for flag in (transpose, not transpose))
    return jax.lax.custom_linear_solve(multiply, columns, forward, backward)


@jax.custom_jvp
def cholesky(symmetric: jax.Array) -> jax.Array:
    """The lower factor, from the lower triangle."""
    factorize = functools.partial(jax.lax.linalg.cholesky, symmetrize_input=False)
    return _one_at_a_time(factorize)(symmetric)


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Any, Any]:
    factor = cholesky(*primals)
    whiten = functools.partial(solve, factor, lower=True, transpose=False)
    relative = whiten(whiten(*tangents).T)
    halved = jnp.tril(relative) - jnp.diag(jnp.diagonal(relative)) / 2
    return factor, jnp.matmul(factor, halved, precision="highest")


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def qr(tall: jax.Array, complete: bool) -> tuple[jax.Array, jax.Array]:
    """Q and a square R, for full column rank. If `complete`, more columns make Q square too."""
    basis, upper = _one_at_a_time(functools.partial(jax.lax.linalg.qr, full_matrices=complete))(
        tall
    )
    return basis, upper[: tall.shape[1]]


@qr.defjvp
def _qr_jvp(complete: bool, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
    basis, upper = qr(*primals, complete)
    spanning, rest = basis[:, : len(upper)], basis[:, len(upper) :]
    with jax.default_matmul_precision("highest"):
        relative = solve(upper, tangents[0].T, lower=False, transpose=True).T
        within = spanning.T @ relative
        stretch = jnp.triu(within) + jnp.tril(within, -1).T
        turn = relative - spanning @ stretch
        if rest.size:
            # The other columns turn only as far as they must to stay orthogonal.
            turn = jnp.hstack([turn, -spanning @ (relative.T @ rest)])
        return (basis, upper), (turn, stretch @ upper)


@jax.custom_jvp
def eigenvalues(symmetric: jax.Array) -> jax.Array:
    """In rising order."""
    return _one_at_a_time(lambda a: jnp.linalg.eigvalsh(a))(symmetric)


@eigenvalues.defjvp
def _eigenvalues_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Any, Any]:
    values, vectors = _one_at_a_time(lambda a: jnp.linalg.eigh(a))(*primals)
    return values, (vectors * jnp.matmul(*tangents, vectors, precision="highest")).sum(axis=0)


def eigenvectors(symmetric: jax.Array) -> jax.Array:
    """As columns. It has no derivative."""
    return _one_at_a_time(lambda a: jnp.linalg.eigh(a)[1])(symmetric)


def singular_axes(square: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The singular values, and the right singular vectors as columns. It has no derivative."""
    _, values, rows = _one_at_a_time(lambda a: tuple(jnp.linalg.svd(a)))(square)
    return values, rows.T


def _solver(lower: bool, transpose: bool) -> Callable[[jax.Array, jax.Array], jax.Array]:
    options = {"left_side": True, "lower": lower, "transpose_a": transpose}
    plain = functools.partial(jax.lax.linalg.triangular_solve, **options)
    kernel = jax.custom_batching.custom_vmap(plain)

    @kernel.def_vmap
    def batch(size: int, batched: list[bool], triangle: jax.Array, columns: jax.Array) -> Any:
        if not batched[0]:  # one triangle serves them all, so they are just more columns
            side_by_side = kernel(triangle, columns.swapaxes(0, 1).reshape(len(triangle), -1))
            return side_by_side.reshape(len(triangle), size, columns.shape[-1]).swapaxes(0, 1), True
        columns = jnp.broadcast_to(columns, (size, *columns.shape[-2:]))
        return jax.lax.map(lambda pair: kernel(*pair), (triangle, columns)), True

    return functools.partial(jax.lax.platform_dependent, cpu=kernel, default=plain)


def _one_at_a_time(kernel: Callable[..., Any]) -> Callable[..., Any]:
    # Chosen when the program is lowered, since only then is its device known.
    in_turn = jax.custom_batching.sequential_vmap(kernel)
    return functools.partial(jax.lax.platform_dependent, cpu=in_turn, default=kernel)
