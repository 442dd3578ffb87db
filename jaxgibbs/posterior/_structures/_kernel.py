"""The exact curvature in data space, where nothing grows with the square of the weights.

Scale l has the Gram matrix `K_l = J_l J_l'`, the prior variance `v_l`, and `b_l`, one over its
total temperature. Marginalising scales l to d, with their tilts, leaves those before with a
least-squares problem whose noise has the covariance `G_l = I + sum_(m >= l) b_m v_m K_m`.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxgibbs._core import _sums
from jaxgibbs._core._examples import Examples
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.gaussian import _accuracy, _roots
from jaxgibbs.posterior import _expansion, _float32, _sizing
from jaxgibbs.posterior._expansion import Batch, Expansion, Fit
from jaxgibbs.posterior._float32 import Mean
from jaxgibbs.posterior._linearize import _factors, _forms
from jaxgibbs.posterior._linearize._factors import Factor
from jaxgibbs.posterior._linearize._layout import Layout
from jaxgibbs.posterior._model import Model
from jaxgibbs.posterior._prior import TemperedPrior
from jaxgibbs.posterior._sizing import Footprint
from jaxgibbs.posterior._structures import _data_space
from jaxgibbs.posterior._structures._data_space import DataSpace, Route

# G errs most in directions that the weights barely feel, so the posterior errs by less.
_WORST_TO_TYPICAL = 5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Kernel:
    """`factors` and `grams` have one entry for each scale."""

    residuals: jax.Array
    factors: list[list[Factor]]
    grams: list[jax.Array]

    is_exact = True

    @staticmethod
    def footprint(layout: Layout, examples: int, rows: int) -> Footprint:
        squares = (3 * layout.depth + 4) * (examples * rows) ** 2
        factors = examples * _sizing.numbers_in_factors(layout, rows)
        return Footprint(squares + 2 * factors + 16 * layout.size, 0)

    @classmethod
    def of(cls, expansion: Expansion) -> tuple[Self, Fit]:
        model = expansion.model
        pieces = [_collect(model, examples, rows=rows) for examples, rows in expansion.pieces()]
        *parts, fit = _joined(model.layout, pieces)
        return cls(*parts), fit

    @jax.jit
    def scaled(self, factor: jax.Array) -> Self:
        root = jnp.sqrt(factor)
        factors = [[Factor(a, root * g) for a, g in each] for each in self.factors]
        return type(self)(root * self.residuals, factors, [factor * each for each in self.grams])

    def covariance(self, expansion: Expansion, tempered: TemperedPrior) -> tuple[Any, jax.Array]:
        route = Route.of(tempered)
        roots, free_energy = _factorize(self, tempered, route=route)
        return DataSpace(self.factors, self.grams, roots, route), free_energy

    def mean(
        self, expansion: Expansion, fit: Fit, tempered: TemperedPrior, covariance: Any
    ) -> Mean:
        return _mean(self, expansion.model, fit, tempered, covariance.roots[0])


@guarded
def _collect(require: Require, model: Model, examples: Examples, *, rows: int) -> Any:
    """For each example, its factors and its residuals. Then their fit."""

    def of_batch(x: Any, y: jax.Array) -> Any:
        forms, residuals, outputs = Batch.of(model, x, y).linearized()
        return _forms.factors(forms), residuals, outputs

    factors, residuals, outputs = _sums.map_over_chunks(of_batch, *examples, rows=rows)
    return (
        factors,
        residuals,
        jax.tree.map(lambda a: a[None], Batch.of(model, *examples).fit(outputs)),
    )


@guarded
def _joined(require: Require, layout: Layout, pieces: list[Any]) -> tuple[Any, ...]:
    def row_by_row(factor: Factor) -> Factor:
        inputs, (_, rows, units) = factor.inputs, factor.gradients.shape
        return Factor(jnp.repeat(inputs, rows, axis=0), factor.gradients.reshape(-1, 1, units))

    # Sequences of several lengths have unlike numbers of rows.
    if len({residuals.shape[1] for _, residuals, _ in pieces}) > 1:
        pieces = [(list(map(row_by_row, f)), r.reshape(-1, 1), fit) for f, r, fit in pieces]
    factors, residuals, fits = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *pieces)
    fit = jax.tree.map(lambda terms: terms.sum(axis=0), fits)
    by_scale = _data_space.by_scale(factors, layout)
    grams = [_factors.gram(each, each) for each in by_scale]
    _expansion.require_finite(require, *fit, residuals, *map(jnp.diagonal, grams))
    return residuals.ravel(), by_scale, grams, fit


@guarded
def _factorize(
    require: Require, kernel: Kernel, tempered: TemperedPrior, *, route: Route
) -> tuple[dict[int, jax.Array], jax.Array]:
    scales = [0] if route is Route.EVEN else range(tempered.layout.depth)
    roots = _data_space.factorize(kernel.grams, tempered, scales)
    errors = [_root_error(kernel, tempered, scale, root) for scale, root in roots.items()]
    _float32.require_accurate(require, jnp.stack(errors) / _WORST_TO_TYPICAL, "its covariance")
    return roots, DataSpace(kernel.factors, kernel.grams, roots, route).free_energy(tempered)


@guarded
def _mean(
    require: Require,
    kernel: Kernel,
    model: Model,
    fit: Fit,
    tempered: TemperedPrior,
    root: jax.Array,
) -> Mean:
    factors = [factor for each in kernel.factors for factor in each]
    reach = tempered.layout.by_weight(tempered.reach)
    start = tempered.centered(model.weights)

    def step(state: tuple[jax.Array, jax.Array], _: None) -> tuple[Any, jax.Array]:
        """The first solves, and the second corrects its rounding and shows how large that was."""
        dual, offset = state
        unexplained = kernel.residuals - dual - _factors.times(factors, offset - start)
        correction = _data_space.divide(root, unexplained)
        change = reach * _factors.transposed_times(factors, correction)
        return (dual + correction, offset + change), change

    blank = jnp.zeros_like(kernel.residuals), jnp.zeros_like(start)
    (dual, offset), changes = jax.lax.scan(step, blank, length=2)
    change = _factors.times(factors, offset - start)
    loss = fit.loss(model.likelihood) - (change * (kernel.residuals - change / 2)).sum()
    # The offset's penalty, in a form that does not divide by a reach of 0.
    penalty = offset @ _factors.transposed_times(factors, dual) / 2
    mean = Mean(offset, changes[-1], loss + penalty)
    _float32.require_accurate_mean(require, mean, fit.magnitude(model.likelihood), tempered)
    return mean


def _root_error(kernel: Kernel, tempered: TemperedPrior, first: int, root: jax.Array) -> jax.Array:
    """How far the root is from that of G in the worst direction, by two steps of power iteration.

    G acts through the Jacobian here, so the rounding of the Gram matrices is seen too.
    """
    kernel, tempered, root = jax.lax.stop_gradient((kernel, tempered, root))
    reach = tempered.reach

    def step(white: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        image = dual = _roots.solve(root, white)
        for scale, factors in list(enumerate(kernel.factors))[first:]:
            weights = reach[scale] * _factors.transposed_times(factors, dual)
            image += _factors.times(factors, weights)
        residual = _roots.solve(root, image, transpose=True) - white
        return residual, _accuracy.ratio(_accuracy.norm(residual), _accuracy.norm(white))

    return jax.lax.scan(step, _accuracy.trial_vectors(len(root), root.dtype), length=2)[1].max()
