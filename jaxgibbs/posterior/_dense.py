"""The whole Gauss-Newton matrix."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp

from jaxgibbs import _checks, gaussian
from jaxgibbs._guard import Require, guarded
from jaxgibbs.gaussian import _accuracy, _distribution, _roots
from jaxgibbs.posterior import _expansion, _jacobian, _spread
from jaxgibbs.posterior._expansion import Batch, Expansion
from jaxgibbs.posterior._jacobian import Factor
from jaxgibbs.posterior._layout import Layout
from jaxgibbs.posterior._objective import Objective
from jaxgibbs.posterior._spread import Solved

# With more blocks than this, one product for each pair would take too long to compile.
_MOST_BLOCKS = 8
# An outer product of a Jacobian's two sides may be this many times as large as the Jacobian.
_PAIRED_SIZE = 4
_NEWTON_STEPS = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense:
    loss: jax.Array
    gradient: jax.Array
    hessian: jax.Array

    @staticmethod
    def numbers(layout: Layout, examples: int, rows: int) -> tuple[int, int]:
        return 5 * layout.size**2, _PAIRED_SIZE * rows * layout.size

    @classmethod
    def of(cls, expansion: Expansion) -> "Dense":
        return _accumulate(expansion)

    def solve(self, expansion: Expansion, objective: Objective, *, with_mean: bool) -> Solved:
        """By Cholesky where that is accurate, and else by QR, from the examples again."""

        def by_qr() -> Solved:
            return _solve_by_qr(expansion, objective, with_mean=with_mean)

        terms = _energy_terms(self, expansion, objective) if with_mean else ()
        try:
            solved = _spread.solve_explicitly(gaussian.Quadratic(self.hessian, *terms), objective)
        except ValueError:
            solved = None
        if solved is None:
            return by_qr()
        refused = jnp.isnan(solved.free_energy)
        if not _checks.is_traced(refused):
            return solved
        return jax.lax.cond(_anywhere(refused), by_qr, lambda: solved)


@jax.custom_batching.custom_vmap
def _anywhere(flag: jax.Array) -> jax.Array:
    """One flag for a whole vmapped batch, so that a `cond` on it still skips a branch."""
    return flag


_anywhere.def_vmap(lambda size, batched, flag: (_anywhere(flag.any()), False))


@guarded
def _accumulate(require: Require, expansion: Expansion) -> Dense:
    layout = expansion.model.layout
    merged = len(layout.blocks) > _MOST_BLOCKS
    sides = [(1, layout.size)] if merged else [block.sides for block in layout.blocks]
    pairs = list(itertools.combinations_with_replacement(range(len(sides)), 2))

    def summarize(batch: Batch) -> list[jax.Array]:
        factors = _jacobian.summed(batch.blocks)
        factors = [_merged(factors)] if merged else factors
        products = [_product(factors[j], factors[k]) for j, k in pairs]
        return [batch.losses.sum(), batch.gradient(), *products]

    shapes = [(sides[j][0], sides[k][0], sides[j][1], sides[k][1]) for j, k in pairs]
    loss, gradient, *products = expansion.sum(summarize, [(), (layout.size,), *shapes])
    upper = {
        pair: product.transpose(0, 2, 1, 3).reshape(product.shape[0] * product.shape[2], -1)
        for pair, product in zip(pairs, products, strict=True)
    }
    places = range(len(sides))
    hessian = jnp.block(
        [[upper[j, k] if j <= k else upper[k, j].T for k in places] for j in places]
    )
    _expansion.require_finite(require, loss, gradient, jnp.diagonal(hessian))
    return Dense(loss, gradient, hessian)


def _merged(factors: Sequence[Factor]) -> Factor:
    examples, rows, _ = factors[0].gradients.shape
    return Factor(jnp.ones((examples, 1)), _jacobian.explicit(factors).reshape(examples, rows, -1))


def _product(left: Factor, right: Factor) -> jax.Array:
    """A block of J'J, with the two input axes first and then the two unit axes."""
    (a, u), (b, v), rows = left.shape, right.shape, left.gradients.shape[1]
    if rows == 1 or a * b + u * v > _PAIRED_SIZE * rows * max(a * u, b * v):
        block = _jacobian.explicit([left]).T @ _jacobian.explicit([right])
        return block.reshape(a, u, b, v).transpose(0, 2, 1, 3)
    # Summing over an example's outputs first divides the work by their number.
    inputs = left.inputs[:, :, None] * right.inputs[:, None, :]
    gradients = jnp.einsum("icu,icv->iuv", left.gradients, right.gradients)
    return jnp.tensordot(inputs, gradients, (0, 0))


@guarded
def _energy_terms(
    require: Require, dense: Dense, expansion: Expansion, objective: Objective
) -> tuple[jax.Array, jax.Array]:
    offset = objective.centred(expansion.model.weights)
    return _spread.energy_terms(dense.hessian, dense.gradient, dense.loss, offset)


def _solve_by_qr(expansion: Expansion, objective: Objective, *, with_mean: bool) -> Solved:
    _distribution.require_memory(9, objective.layout.size, float, "The square-root form")
    solved = _spread.solve_explicitly(gaussian.LeastSquares(_root(expansion)), objective)
    if not with_mean:
        return solved
    offset, least = _newton(expansion, objective, cast(_spread.Explicit, solved.spread))
    return Solved(offset, solved.spread, solved.free_energy + least)


@guarded
def _root(require: Require, expansion: Expansion) -> jax.Array:
    def add(root: jax.Array, batch: Batch) -> jax.Array:
        return _expansion.extended_root(root, _jacobian.explicit(_jacobian.summed(batch.blocks)))

    return expansion.fold(add, jnp.zeros((expansion.model.layout.size,) * 2))


@guarded
def _newton(
    require: Require, expansion: Expansion, objective: Objective, spread: _spread.Explicit
) -> tuple[jax.Array, jax.Array]:
    """The mean, and the objective's part that depends on it.

    One step would be exact but for rounding. Each further one takes its gradient from the examples
    anew, so the size of the last shows the error.
    """
    layout, start = objective.layout, objective.centred(expansion.model.weights)
    betas, variances = layout.by_weight(objective.betas), layout.by_weight(objective.variances)

    def step(offset: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        def summarize(batch: Batch) -> list[jax.Array]:
            change = _jacobian.times(_jacobian.summed(batch.blocks), offset - start)
            change = change.reshape(batch.residuals.shape)
            moved = batch._replace(residuals=batch.residuals - change)
            gain = (change * (batch.residuals - change / 2)).sum(axis=1)
            return [(batch.losses - gain).sum(), moved.gradient(), abs(batch.losses).sum()]

        loss, gradient, magnitude = expansion.sum(summarize, [(), (layout.size,), ()])
        gradient += offset / jnp.where(betas == 0, 1, betas * variances)
        white = _roots.solve(spread.root, gradient, transpose=True)
        change = _roots.solve(spread.root, betas * white)
        return offset - change, (jnp.stack([loss, magnitude]), _accuracy.norm(change))

    offset, (losses, changes) = jax.lax.scan(step, jnp.zeros_like(start), length=_NEWTON_STEPS)
    least = losses[-1, 0] + objective.penalty(offset)
    _spread.require_accurate_mean(require, changes[-2:].max(), offset, objective)
    _spread.require_accurate_energy(require, least, losses[-1, 1], objective)
    return offset, least
