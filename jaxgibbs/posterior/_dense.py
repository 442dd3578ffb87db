"""The whole Gauss-Newton matrix."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs import gaussian
from jaxgibbs._core import _checks, _elementary, _memory
from jaxgibbs._core._batching import batch_max
from jaxgibbs._core._guard import IllConditionedError, Require, guarded
from jaxgibbs.gaussian import _roots
from jaxgibbs.gaussian._energies import Accumulated
from jaxgibbs.posterior import _covariance, _expansion, _jacobian, _refusal
from jaxgibbs.posterior._batches import Footprint
from jaxgibbs.posterior._covariance import Explicit, Mean, Solved
from jaxgibbs.posterior._expansion import Batch, Expansion
from jaxgibbs.posterior._jacobian import Factor
from jaxgibbs.posterior._layout import Layout
from jaxgibbs.posterior._prior import TemperedPrior

# With more blocks than this, one product for each pair would take too long to compile.
_MOST_BLOCKS = 8
# An outer product of a Jacobian's two sides may be this many times as large as the Jacobian.
_PAIRED_SIZE = 4
_NEWTON_STEPS = 3
_QR_MATRICES = 9


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense:
    loss: jax.Array
    hessian: jax.Array

    @staticmethod
    def footprint(layout: Layout, examples: int, rows: int) -> Footprint:
        return Footprint(5 * layout.size**2, _PAIRED_SIZE * rows * layout.size)

    @classmethod
    def of(cls, expansion: Expansion) -> "Dense":
        return _accumulate(expansion)

    def solve(self, expansion: Expansion, tempered: TemperedPrior, *, with_mean: bool) -> Solved:
        root, free_energy = self._covariance(expansion, tempered)
        if not with_mean:
            return Solved(None, Explicit(root), free_energy)
        mean, least = _newton(expansion, tempered, root)
        return Solved(mean, Explicit(root), free_energy + least)

    def _covariance(
        self, expansion: Expansion, tempered: TemperedPrior
    ) -> tuple[jax.Array, jax.Array]:
        """Its root and its free energy: by Cholesky if that is accurate, and else by QR."""

        def by_qr() -> tuple[jax.Array, jax.Array]:
            what = "Solving by QR, where Cholesky would be inaccurate,"
            way_out = 'Use a higher temperature, a narrower prior or structure="kronecker".'
            _memory.require_on_device(_QR_MATRICES * self.hessian.nbytes, what, way_out)
            return _root_and_energy(gaussian.LeastSquares(_jacobian_root(expansion)), tempered)

        def by_cholesky(hessian: jax.Array, tempered: TemperedPrior) -> tuple[jax.Array, jax.Array]:
            return _root_and_energy(Accumulated(hessian), tempered)

        try:
            found = by_cholesky(self.hessian, tempered)
        except IllConditionedError:
            return by_qr()
        if not _checks.is_traced(refused := jnp.isnan(found[1])):
            return found
        # A failed factorisation would send NaN back to the arguments, even if it is not chosen.
        # These have the same values as before, so the compiler factorises only once.
        refused = batch_max(refused)
        hessian, variances, schedule = jax.tree.map(
            lambda leaf: _elementary.stop_gradient_if(leaf, refused),
            (self.hessian, tempered.variances, tempered.schedule),
        )
        found = by_cholesky(
            hessian, dataclasses.replace(tempered, variances=variances, schedule=schedule)
        )
        return jax.lax.cond(refused, by_qr, lambda: found)


def _root_and_energy(energy: Any, tempered: TemperedPrior) -> tuple[jax.Array, jax.Array]:
    solution = _covariance.solve_explicitly(energy, tempered)
    return solution.distribution.precision_root, solution.free_energy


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
        return [batch.losses.sum(), *products]

    shapes = [(sides[j][0], sides[k][0], sides[j][1], sides[k][1]) for j, k in pairs]
    loss, *products = expansion.sum(summarize, [(), *shapes])
    upper = {
        pair: product.transpose(0, 2, 1, 3).reshape(product.shape[0] * product.shape[2], -1)
        for pair, product in zip(pairs, products, strict=True)
    }
    places = range(len(sides))
    hessian = jnp.block(
        [[upper[j, k] if j <= k else upper[k, j].T for k in places] for j in places]
    )
    _expansion.require_finite(require, loss, jnp.diagonal(hessian))
    return Dense(loss, hessian)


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
def _jacobian_root(require: Require, expansion: Expansion) -> jax.Array:
    def add(root: jax.Array, batch: Batch) -> jax.Array:
        return _expansion.extended_root(root, _jacobian.explicit(_jacobian.summed(batch.blocks)))

    return expansion.fold(add, jnp.zeros((expansion.model.layout.size,) * 2))


@guarded
def _newton(
    require: Require, expansion: Expansion, tempered: TemperedPrior, root: jax.Array
) -> tuple[Mean, jax.Array]:
    """The mean, and the objective's part that depends on it.

    One step would be exact but for rounding. Each takes its gradient from the examples anew, which
    is far more accurate than a product with the matrix, so the last one shows the error.
    """
    layout, start = tempered.layout, tempered.centered(expansion.model.weights)
    betas, variances = layout.by_weight(tempered.betas), layout.by_weight(tempered.variances)

    def step(offset: jax.Array, _: None) -> tuple[jax.Array, Any]:
        # A step is exact from anywhere, so its derivatives owe nothing to where it starts.
        offset = jax.lax.stop_gradient(offset)

        def summarize(batch: Batch) -> list[jax.Array]:
            factors, residuals = _jacobian.summed(batch.blocks), batch.residuals.ravel()
            change = _jacobian.times(factors, offset - start)
            squared = jax.tree.map(jnp.square, (factors, residuals - change))
            return [
                batch.losses.sum() - change @ (residuals - change / 2),
                abs(batch.losses).sum(),
                _jacobian.transposed_times(factors, change - residuals),
                _jacobian.transposed_times(*squared),
            ]

        loss, magnitude, gradient, squares = expansion.sum(summarize, [(), (), *[start.shape] * 2])
        gradient += offset / jnp.where(betas == 0, 1, betas * variances)
        # Rounding in the Jacobian itself is the same at every step, so it is simulated.
        gradients = jnp.stack([gradient, _refusal.noise(jnp.sqrt(squares), 1)])
        change, noise = _roots.solve(
            root, betas[None] * _roots.solve(root, gradients, transpose=True)
        )
        least = loss + tempered.penalty(offset) - gradient @ change / 2
        return offset - change, (least, magnitude, change + noise)

    offset, found = jax.lax.scan(step, jnp.zeros_like(start), length=_NEWTON_STEPS)
    least, magnitude, error = (each[-1] for each in found)
    _refusal.require_accurate_mean(require, Mean(offset, error), tempered)
    _refusal.require_accurate_energy(require, least, magnitude, tempered)
    return Mean(offset, error), least
