"""The whole Gauss-Newton matrix."""

import dataclasses
import itertools
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxgibbs import gaussian, multiscale
from jaxgibbs._core import _checks, _compiled, _elementary, _memory
from jaxgibbs._core._batching import batch_max
from jaxgibbs._core._guard import IllConditionedError, Require, guarded
from jaxgibbs.gaussian import _roots
from jaxgibbs.gaussian._energies import Accumulated
from jaxgibbs.posterior import _float32
from jaxgibbs.posterior._expansion import Batch, Expansion, Fit
from jaxgibbs.posterior._float32 import Mean
from jaxgibbs.posterior._linearize import _factors, _forms
from jaxgibbs.posterior._linearize._factors import Factor
from jaxgibbs.posterior._linearize._layout import Layout
from jaxgibbs.posterior._prior import TemperedPrior
from jaxgibbs.posterior._sizing import Footprint
from jaxgibbs.posterior._structures._explicit import Explicit
from jaxgibbs.posterior._totals import Rows

# With more blocks than this, one product for each pair would take too long to compile.
_MOST_BLOCKS = 8
# An outer product of a Jacobian's two sides may be this many times as large as the Jacobian.
_PAIRED_SIZE = 4
_NEWTON_STEPS = 3
_QR_MATRICES = 9


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense:
    hessian: jax.Array

    is_exact = True

    @staticmethod
    def footprint(layout: Layout, examples: int, rows: int) -> Footprint:
        return Footprint(5 * layout.size**2, _PAIRED_SIZE * rows * layout.size)

    @classmethod
    def of(cls, expansion: Expansion) -> tuple[Self, Fit]:
        products, fit = expansion.total(_products)
        return cls(_assembled(products)), fit

    def scaled(self, factor: jax.Array) -> Self:
        return dataclasses.replace(self, hessian=factor * self.hessian)

    def covariance(self, expansion: Expansion, tempered: TemperedPrior) -> tuple[Any, jax.Array]:
        root, free_energy = self._root(expansion, tempered)
        return Explicit(root), free_energy

    def mean(
        self, expansion: Expansion, fit: Fit, tempered: TemperedPrior, covariance: Any
    ) -> Mean:
        """One Newton step would be exact but for rounding.

        Each takes its gradient from the examples anew, which is far more accurate than a product
        with the matrix, so the last one shows the error.
        """
        likelihood = expansion.model.likelihood

        def step(expansion: Expansion, tempered: Any, root: jax.Array, offset: jax.Array) -> Mean:
            sums = expansion.total(_slope, tempered, offset)
            return _newton_step(tempered, root, offset, fit.loss(likelihood), *sums)

        # A step is exact from anywhere, so its derivatives owe nothing to where it starts.
        given = expansion, tempered, covariance.root
        fixed = jax.lax.stop_gradient(given)
        _, offset = _compiled.while_loop(
            lambda state: state[0] < _NEWTON_STEPS,
            lambda state: (state[0] + 1, jax.lax.stop_gradient(step(*fixed, state[1]).offset)),
            (1, jnp.zeros(tempered.layout.size)),
        )
        return _if_accurate(step(*given, offset), fit.magnitude(likelihood), tempered)

    def _root(self, expansion: Expansion, tempered: TemperedPrior) -> tuple[jax.Array, jax.Array]:
        """With its free energy: by Cholesky if that is accurate, and else by QR."""

        def by_qr() -> tuple[jax.Array, jax.Array]:
            what = "Solving by QR, where Cholesky would be inaccurate,"
            way_out = 'Use a higher temperature, a narrower prior or structure="kronecker".'
            _memory.require_on_device(_QR_MATRICES * self.hessian.nbytes, what, way_out)
            return _solved(gaussian.LeastSquares(expansion.total(_rows)), tempered)

        def by_cholesky(hessian: jax.Array, tempered: TemperedPrior) -> tuple[jax.Array, jax.Array]:
            return _solved(Accumulated(hessian), tempered)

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


def _solved(energy: Any, tempered: TemperedPrior) -> tuple[jax.Array, jax.Array]:
    """The root and the free energy that Marginalize-Tilt gives, for an energy with no slope."""
    prior = tempered.centered_prior()
    solution = multiscale.min_relative_entropy(energy, prior, tempered.schedule, tempered.scales)
    return solution.distribution.precision_root, solution.free_energy


def _products(batch: Batch) -> tuple[dict[tuple[int, int], jax.Array], Fit]:
    forms, _, outputs = batch.linearized()
    factors = _forms.factors(forms)
    factors = [_factors.merged(factors)] if len(factors) > _MOST_BLOCKS else factors
    pairs = itertools.combinations_with_replacement(range(len(factors)), 2)
    return {(j, k): _product(factors[j], factors[k]) for j, k in pairs}, batch.fit(outputs)


@jax.jit
def _assembled(products: dict[tuple[int, int], jax.Array]) -> jax.Array:
    upper = {
        pair: product.transpose(0, 2, 1, 3).reshape(product.shape[0] * product.shape[2], -1)
        for pair, product in products.items()
    }
    places = range(max(upper)[0] + 1)
    return jnp.block([[upper[j, k] if j <= k else upper[k, j].T for k in places] for j in places])


def _product(left: Factor, right: Factor) -> jax.Array:
    """A block of J'J, with the two input axes first and then the two unit axes."""
    (a, u), (b, v), rows = left.shape, right.shape, left.gradients.shape[1]
    if rows == 1 or a * b + u * v > _PAIRED_SIZE * rows * max(a * u, b * v):
        block = _factors.explicit([left]).T @ _factors.explicit([right])
        return block.reshape(a, u, b, v).transpose(0, 2, 1, 3)
    # Summing over an example's outputs first divides the work by their number.
    inputs = left.inputs[:, :, None] * right.inputs[:, None, :]
    gradients = jnp.einsum("icu,icv->iuv", left.gradients, right.gradients)
    return jnp.tensordot(inputs, gradients, (0, 0))


def _rows(batch: Batch) -> Rows:
    return Rows(_factors.explicit(_forms.factors(batch.linearized().forms)))


def _slope(batch: Batch, tempered: TemperedPrior, offset: jax.Array) -> tuple[jax.Array, ...]:
    """How far the expanded loss rises up to there, its gradient, and its terms' squares."""
    forms, residuals, _ = batch.linearized()
    factors, residuals = _forms.factors(forms), jnp.ravel(residuals)
    change = _factors.times(factors, offset - tempered.centered(batch.model.weights))
    squared = jax.tree.map(jnp.square, (factors, residuals - change))
    return (
        change @ (change / 2 - residuals),
        _factors.transposed_times(factors, change - residuals),
        _factors.transposed_times(*squared),
    )


@guarded
def _newton_step(
    require: Require,
    tempered: TemperedPrior,
    root: jax.Array,
    offset: jax.Array,
    loss: jax.Array,
    rise: jax.Array,
    gradient: jax.Array,
    squares: jax.Array,
) -> Mean:
    layout = tempered.layout
    betas, variances = layout.by_weight(tempered.betas), layout.by_weight(tempered.variances)
    gradient += offset / jnp.where(betas == 0, 1, betas * variances)
    # Rounding in the Jacobian itself is the same at every step, so it is simulated.
    gradients = jnp.stack([gradient, _float32.noise(jnp.sqrt(squares), 1)])
    change, noise = _roots.solve(root, betas[None] * _roots.solve(root, gradients, transpose=True))
    least = loss + rise + tempered.penalty(offset) - gradient @ change / 2
    return Mean(offset - change, change + noise, least)


@guarded
def _if_accurate(
    require: Require, mean: Mean, magnitude: jax.Array, tempered: TemperedPrior
) -> Mean:
    _float32.require_accurate_mean(require, mean, magnitude, tempered)
    return mean
