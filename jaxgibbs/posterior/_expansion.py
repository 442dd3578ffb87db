"""The summed loss to second order in the weights, visited one batch of examples at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxgibbs._core import _lapack
from jaxgibbs._core._examples import Examples
from jaxgibbs._core._guard import Require
from jaxgibbs.posterior import _batches, _jacobian
from jaxgibbs.posterior._jacobian import Applications
from jaxgibbs.posterior._model import Model

State = TypeVar("State")


class Batch(NamedTuple):
    """These examples' loss is `losses.sum() - residuals'(J d) + |J d|^2 / 2` after a step d."""

    blocks: list[Applications]
    residuals: jax.Array
    losses: jax.Array

    def gradient(self) -> jax.Array:
        pieces = [
            jnp.einsum("ita,itu->au", inputs, jnp.einsum("ic,ictu->itu", self.residuals, gradients))
            for inputs, gradients in self.blocks
        ]
        return -jnp.concatenate([piece.ravel() for piece in pieces])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Expansion:
    model: Model
    examples: Examples
    batch_size: int = dataclasses.field(metadata={"static": True})

    def batch(self, x: jax.Array, y: jax.Array) -> Batch:
        def rows_of(outputs: jax.Array, target: jax.Array) -> tuple[jax.Array, Any]:
            loss, root, residual = self.model.likelihood.expand(outputs, target)
            return root, (residual, loss)

        blocks, kept = _jacobian.linearize(self.model, rows_of, x, y)
        return Batch(blocks, *kept)

    def fold(self, add: Callable[[State, Batch], State], state: State) -> State:
        """Adds each batch to the state in turn."""
        length, rows = len(self.examples.x), self.batch_size
        if length <= rows:
            return add(state, self.batch(*self.examples))

        def step(index: jax.Array, state: State) -> State:
            # The last batch overlaps the one before, with zeros for the examples that it repeats.
            start = jnp.minimum(index * rows, length - rows)
            fresh = start + jnp.arange(rows) >= index * rows
            chunk = (jax.lax.dynamic_slice_in_dim(each, start, rows) for each in self.examples)
            keep = jax.vmap(lambda value, is_fresh: jnp.where(is_fresh, value, 0))
            return add(state, jax.tree.map(lambda leaf: keep(leaf, fresh), self.batch(*chunk)))

        return jax.lax.fori_loop(0, -(-length // rows), step, state)

    def sum(self, summarize: Callable[[Batch], Any], shapes: Any) -> Any:
        """The sum over batches of a pytree of arrays with these shapes."""
        blank = _batches.zeros(shapes)
        return _batches.values(self.fold(lambda sums, b: _batches.added(sums, summarize(b)), blank))


def extended_root(root: jax.Array, rows: jax.Array) -> jax.Array:
    """A root of `root'root + rows'rows`. Forming that sum would lose its small eigenvalues."""
    return _basis_and_root(jnp.vstack([root, rows.reshape(-1, len(root))]))[1]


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


def require_finite(require: Require, *arrays: jax.Array) -> None:
    require(
        jnp.array([jnp.isfinite(array).all() for array in arrays]),
        "The network's loss or its gradients hold NaN or infinity on these examples. "
        "Check that the variables are finite, and that training did not diverge.",
    )
