"""The exact curvature in data space, where nothing grows with the square of the weights.

Scale l has the Gram matrix `K_l = J_l J_l'`, the prior variance `v_l`, and `b_l`, one over its
total temperature. Marginalising scales l to d, with their tilts, leaves those before with a
least-squares problem whose noise has the covariance `G_l = I + sum_(m >= l) b_m v_m K_m`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _sums
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.gaussian import _accuracy, _roots
from jaxgibbs.posterior import _data_space, _expansion, _jacobian, _refusal
from jaxgibbs.posterior._batches import Footprint
from jaxgibbs.posterior._covariance import Mean, Solved
from jaxgibbs.posterior._data_space import DataSpace, Route
from jaxgibbs.posterior._expansion import Expansion
from jaxgibbs.posterior._jacobian import Factor
from jaxgibbs.posterior._layout import Layout
from jaxgibbs.posterior._prior import TemperedPrior

# G errs most in directions that the weights barely feel, so the posterior errs by less.
_WORST_TO_TYPICAL = 5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Kernel:
    """`factors` and `grams` have one entry for each scale."""

    losses: jax.Array
    residuals: jax.Array
    factors: list[list[Factor]]
    grams: list[jax.Array]

    @property
    def loss(self) -> jax.Array:
        return self.losses.sum()

    @staticmethod
    def footprint(layout: Layout, examples: int, rows: int) -> Footprint:
        factors = sum(block.sides[0] + rows * block.sides[1] for block in layout.blocks)
        squares = (3 * layout.depth + 4) * (examples * rows) ** 2
        return Footprint(squares + 2 * examples * factors + 16 * layout.size, 0)

    @classmethod
    def of(cls, expansion: Expansion) -> "Kernel":
        return _collect(expansion)

    def solve(self, expansion: Expansion, tempered: TemperedPrior, *, with_mean: bool) -> Solved:
        route = Route.of(tempered)
        mean, roots, free_energy = _solve(
            self, expansion, tempered, route=route, with_mean=with_mean
        )
        return Solved(mean, DataSpace(self.factors, self.grams, roots, route), free_energy)


@guarded
def _collect(require: Require, expansion: Expansion) -> Kernel:
    def of_batch(x: jax.Array, y: jax.Array) -> Any:
        blocks, residuals, losses = expansion.batch(x, y)
        return _jacobian.summed(blocks), residuals, losses

    factors, residuals, losses = _sums.map_over_chunks(
        of_batch, *expansion.examples, rows=expansion.batch_size
    )
    _expansion.require_finite(
        require, losses, residuals, _jacobian.paired_rows(factors, _jacobian.same_rows)
    )
    by_scale = _data_space.by_scale(factors, expansion.model.layout)
    grams = [_jacobian.gram(each, each) for each in by_scale]
    return Kernel(losses, residuals.ravel(), by_scale, grams)


@guarded
def _solve(
    require: Require,
    kernel: Kernel,
    expansion: Expansion,
    tempered: TemperedPrior,
    *,
    route: Route,
    with_mean: bool,
) -> tuple[Mean | None, dict[int, jax.Array], jax.Array]:
    scales = [0] if route is Route.EVEN else range(tempered.layout.depth)
    roots = _data_space.factorize(kernel.grams, tempered, scales)
    errors = [_root_error(kernel, tempered, scale, root) for scale, root in roots.items()]
    _refusal.require_accurate(require, jnp.stack(errors) / _WORST_TO_TYPICAL, "its covariance")
    cost = DataSpace(kernel.factors, kernel.grams, roots, route).free_energy(tempered)
    if not with_mean:
        return None, roots, cost

    factors = [factor for each in kernel.factors for factor in each]
    reach = tempered.layout.by_weight(tempered.reach)
    start = tempered.centered(expansion.model.weights)

    def step(state: tuple[jax.Array, jax.Array], _: None) -> tuple[Any, jax.Array]:
        """The first solves, and the second corrects its rounding and shows how large that was."""
        dual, offset = state
        unexplained = kernel.residuals - dual - _jacobian.times(factors, offset - start)
        correction = _data_space.divide(roots[0], unexplained)
        change = reach * _jacobian.transposed_times(factors, correction)
        return (dual + correction, offset + change), change

    blank = jnp.zeros_like(kernel.residuals), jnp.zeros_like(start)
    (dual, offset), changes = jax.lax.scan(step, blank, length=2)
    change = _jacobian.times(factors, offset - start)
    loss = kernel.loss - (change * (kernel.residuals - change / 2)).sum()
    # The offset's penalty, in a form that does not divide by a reach of 0.
    penalty = offset @ _jacobian.transposed_times(factors, dual) / 2
    mean, least = Mean(offset, changes[-1]), loss + penalty
    _refusal.require_accurate_mean(require, mean, tempered)
    _refusal.require_accurate_energy(require, least, abs(kernel.losses).sum(), tempered)
    return mean, roots, cost + least


def _root_error(kernel: Kernel, tempered: TemperedPrior, first: int, root: jax.Array) -> jax.Array:
    """How far the root is from that of G in the worst direction, by two steps of power iteration.

    G acts through the Jacobian here, so the rounding of the Gram matrices is seen too.
    """
    kernel, tempered, root = jax.lax.stop_gradient((kernel, tempered, root))
    reach = tempered.reach

    def step(white: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        image = dual = _roots.solve(root, white)
        for scale, factors in list(enumerate(kernel.factors))[first:]:
            weights = reach[scale] * _jacobian.transposed_times(factors, dual)
            image += _jacobian.times(factors, weights)
        residual = _roots.solve(root, image, transpose=True) - white
        return residual, _accuracy.ratio(_accuracy.norm(residual), _accuracy.norm(white))

    return jax.lax.scan(step, _accuracy.trial_vectors(len(root), root.dtype), length=2)[1].max()
