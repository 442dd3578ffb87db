"""Accurate totals over batches: of arrays by their sum, and of rows by a root of their squares."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _lapack, _sums
from jaxgibbs._core._reals import TwoParts


class Rows(NamedTuple):
    """Their total is a square root R of the sum of `rows' rows`.

    Forming that sum would lose its small eigenvalues.
    """

    values: jax.Array


def over(of_batch: Callable[[jax.Array], Any], batches: int) -> Any:
    """The running totals of a pytree of arrays and `Rows`, over the batches' numbers."""

    def blank(term: Any) -> Any:
        if isinstance(term, Rows):
            return Rows(jnp.zeros((term.values.shape[-1],) * 2))
        return TwoParts.of(jnp.zeros_like(term))

    def add(totals: Any, number: jax.Array) -> tuple[Any, None]:
        terms = _map(lambda t: t if isinstance(t, Rows) else TwoParts.of(t), of_batch(number))
        return _map(_added, totals, terms), None

    numbers = jnp.arange(batches)
    totals = _map(blank, jax.eval_shape(of_batch, numbers[0]))
    return add(totals, numbers[0])[0] if batches == 1 else jax.lax.scan(add, totals, numbers)[0]


@jax.jit
def merged(first: Any, second: Any) -> Any:
    return _map(_added, first, second)


def values(totals: Any) -> Any:
    return _map(lambda total: total.values if isinstance(total, Rows) else total.value, totals)


def _map(function: Callable[..., Any], *trees: Any) -> Any:
    return jax.tree.map(function, *trees, is_leaf=lambda node: isinstance(node, Rows | TwoParts))


def _added(total: Any, term: Any) -> Any:
    if not isinstance(total, Rows):
        return _sums.add_totals(total, term)
    tall = jnp.vstack([total.values, term.values.reshape(-1, len(total.values))])
    return Rows(_basis_and_root(tall)[1])


@jax.custom_jvp
def _basis_and_root(tall: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As QR. The root's derivative is not kept triangular, and so exists at any rank."""
    return _lapack.qr(tall, False)


@_basis_and_root.defjvp
def _basis_and_root_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
    basis, root = _basis_and_root(*primals)
    within = jnp.matmul(basis.T, *tangents, precision="highest")
    beyond = tangents[0] - jnp.matmul(basis, within, precision="highest")
    turn = _lapack.solve(root, beyond.T, lower=False, transpose=True).T
    return (basis, root), (turn, within)
