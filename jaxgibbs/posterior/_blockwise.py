"""The two approximations. Each is a diagonal matrix: along the weights, or along a block's axes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs import gaussian
from jaxgibbs._core import _blas, _lapack
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.gaussian import _accuracy, _energies
from jaxgibbs.posterior import _batches, _covariance, _expansion, _jacobian, _refusal
from jaxgibbs.posterior._batches import Footprint
from jaxgibbs.posterior._covariance import Axes, Explicit, Mean, Solved
from jaxgibbs.posterior._expansion import Batch, Expansion
from jaxgibbs.posterior._layout import Layout
from jaxgibbs.posterior._prior import TemperedPrior

# What solving holds.
_NUMBERS_PER_WEIGHT = 30
# An SVD's error, in roundings of the largest singular value.
_SVD_ROUNDINGS = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Diagonal:
    loss: jax.Array
    gradient: jax.Array
    curvatures: jax.Array

    @staticmethod
    def footprint(layout: Layout, examples: int, rows: int) -> Footprint:
        return Footprint(_NUMBERS_PER_WEIGHT * layout.size, 0)

    @classmethod
    def of(cls, expansion: Expansion) -> "Diagonal":
        return _diagonal(expansion)

    def solve(
        self,
        expansion: Expansion,
        tempered: TemperedPrior,
        *,
        with_mean: bool,
        axes: Axes | None = None,
    ) -> Solved:
        terms = _energy_terms(self, axes, expansion, tempered) if with_mean else ()
        solution = _covariance.solve_explicitly(
            gaussian.Quadratic(self.curvatures, *terms), tempered
        )
        found = solution.distribution
        covariance = Explicit(found.precision_root, axes)
        if not with_mean:
            return Solved(None, covariance, solution.free_energy)
        bend = _bend(self, axes, expansion, tempered, found.mean)
        return Solved(
            Mean(found.mean, jnp.zeros_like(found.mean)), covariance, solution.free_energy, bend
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Kronecker:
    """Each block is the mean outer product of its inputs, times the summed one of its gradients."""

    along_axes: Diagonal
    axes: Axes

    @property
    def loss(self) -> jax.Array:
        return self.along_axes.loss

    @staticmethod
    def footprint(layout: Layout, examples: int, rows: int) -> Footprint:
        squares = sum(block.rows**2 + block.columns**2 for block in layout.blocks)
        return Footprint(8 * squares + _NUMBERS_PER_WEIGHT * layout.size, 0)

    @staticmethod
    def unsupported(layout: Layout, variables: Any) -> list[str]:
        """Vectors, such as a norm's, are not among these: each gets its exact block."""
        leaves = jax.tree.leaves(variables)
        return [
            layout.name(block.leaf)
            for block in layout.blocks
            if not block.positions and block.size not in (1, *leaves[block.leaf].shape)
        ]

    @classmethod
    def of(cls, expansion: Expansion) -> "Kronecker":
        side = max(max(block.rows, block.columns) for block in expansion.model.layout.blocks)
        with _blas.one_thread(side <= _blas.SMALL_SIDE):
            return _kronecker(expansion)

    def solve(self, expansion: Expansion, tempered: TemperedPrior, *, with_mean: bool) -> Solved:
        solved = self.along_axes.solve(expansion, tempered, with_mean=with_mean, axes=self.axes)
        mean, energy = _checked(self, solved.mean, solved.free_energy, tempered)
        return solved._replace(mean=mean, free_energy=energy)


@guarded
def _diagonal(require: Require, expansion: Expansion) -> Diagonal:
    def summarize(batch: Batch) -> list[jax.Array]:
        squares = [(a**2).T @ (g**2).sum(axis=1) for a, g in _jacobian.summed(batch.blocks)]
        return [batch.losses.sum(), batch.gradient(), jnp.hstack([s.ravel() for s in squares])]

    size = expansion.model.layout.size
    sums = expansion.sum(summarize, [(), (size,), (size,)])
    _expansion.require_finite(require, *sums)
    return Diagonal(*sums)


@guarded
def _kronecker(require: Require, expansion: Expansion) -> Kronecker:
    layout = expansion.model.layout

    def add(state: Any, batch: Batch) -> Any:
        sums, roots = state
        sides = [tuple(block) for block in batch.blocks]
        return (
            _batches.added(sums, [batch.losses.sum(), batch.gradient()]),
            jax.tree.map(_expansion.extended_root, roots, _without_derivative(sides)),
        )

    blank = [(jnp.zeros((b.rows,) * 2), jnp.zeros((b.columns,) * 2)) for b in layout.blocks]
    sums, roots = expansion.fold(add, (_batches.zeros([(), (layout.size,)]), blank))
    loss, gradient = _batches.values(sums)
    _expansion.require_finite(require, loss, gradient, *jax.tree.leaves(roots))
    axes, curvatures = [], []
    for block, pair in zip(layout.blocks, roots, strict=True):
        (inputs, left), (units, right) = map(_lapack.singular_axes, pair)
        applications = len(expansion.examples.x) * max(block.positions, 1)
        axes.append((left, right))
        curvatures.append(jnp.outer(inputs**2 / applications, units**2).ravel())
    return Kronecker(
        Diagonal(loss, _covariance.on_axes(gradient, axes), jnp.hstack(curvatures)), axes
    )


@jax.custom_jvp
def _without_derivative(sides: Any) -> Any:
    return sides


@_without_derivative.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "A Kronecker curvature has no derivative in the variables, the data or the noise, since "
        "its axes have none where eigenvalues are equal. Use another structure."
    )


@guarded
def _energy_terms(
    require: Require, diagonal: Diagonal, axes: Any, expansion: Expansion, tempered: TemperedPrior
) -> tuple[jax.Array, jax.Array]:
    """The linear and constant terms of the energy, as a function of the offset along the axes."""
    offset = _covariance.on_axes(tempered.centered(expansion.model.weights), axes)
    energy = gaussian.Quadratic(diagonal.curvatures, -diagonal.gradient, diagonal.loss)
    return _energies.recentered(energy, -offset)[1:]


@guarded
def _bend(
    require: Require,
    diagonal: Diagonal,
    axes: Any,
    expansion: Expansion,
    tempered: TemperedPrior,
    offset: jax.Array,
) -> jax.Array:
    step = offset - _covariance.on_axes(tempered.centered(expansion.model.weights), axes)
    return (diagonal.curvatures * step**2).sum() / 2


@guarded
def _checked(
    require: Require,
    kronecker: Kronecker,
    mean: Mean | None,
    energy: jax.Array,
    tempered: TemperedPrior,
) -> tuple[Mean | None, jax.Array]:
    """The mean along the weights, and the free energy, provided that the axes can bear them."""
    layout, diagonal = tempered.layout, kronecker.along_axes
    reach = layout.by_weight(tempered.reach)
    stiffness = reach * diagonal.curvatures
    # A root's error tells most in a direction where the data's precision equals the prior's.
    error = abs(_refusal.noise(jnp.sqrt(stiffness.max()), _SVD_ROUNDINGS))
    _refusal.require_accurate(require, error, "its covariance")
    if mean is None:
        return None, energy
    # Axes that are slightly off leak a block's gradient into all of its directions.
    slopes = [
        jnp.full(m.size, _accuracy.norm(m) / m.size**0.5)
        for m in layout.matrices(diagonal.gradient)
    ]
    responses = reach / (1 + stiffness)
    error = _refusal.noise(jnp.hstack(slopes) * responses, _SVD_ROUNDINGS)
    mean = Mean(*_covariance.off_axes(jnp.stack([mean.offset, error]), kronecker.axes))
    _refusal.require_accurate_mean(require, mean, tempered)
    return mean, energy
