"""The diagonal of the Gauss-Newton matrix."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxgibbs._core import _elementary
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.gaussian import _accuracy
from jaxgibbs.posterior import _conjugate_gradients, _float32
from jaxgibbs.posterior._expansion import Batch, Expansion, Fit
from jaxgibbs.posterior._float32 import Mean
from jaxgibbs.posterior._linearize._layout import Layout
from jaxgibbs.posterior._prior import TemperedPrior
from jaxgibbs.posterior._sizing import Footprint
from jaxgibbs.posterior._structures._explicit import Explicit

# What solving holds.
_NUMBERS_PER_WEIGHT = 30


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Diagonal:
    curvatures: jax.Array

    is_exact = False

    @staticmethod
    def footprint(layout: Layout, examples: int, rows: int) -> Footprint:
        return Footprint(_NUMBERS_PER_WEIGHT * layout.size, 0)

    @classmethod
    def of(cls, expansion: Expansion) -> tuple[Self, Fit]:
        curvatures, fit = expansion.total(_squares, samples=expansion.samples)
        return cls(curvatures), fit

    def scaled(self, factor: jax.Array) -> Self:
        return dataclasses.replace(self, curvatures=factor * self.curvatures)

    def covariance(self, expansion: Expansion, tempered: TemperedPrior) -> tuple[Any, jax.Array]:
        root, free_energy = solved(self.curvatures, tempered, roundings=0)
        return Explicit(root), free_energy

    def mean(
        self, expansion: Expansion, fit: Fit, tempered: TemperedPrior, covariance: Any
    ) -> Mean:
        return _conjugate_gradients.mean(expansion, fit, tempered, covariance)


def _squares(batch: Batch, *, samples: int | None) -> tuple[jax.Array, Fit]:
    forms, _, outputs = batch.linearized(samples)
    return jnp.hstack([form.squares().ravel() for form in forms]), batch.fit(outputs)


@guarded
def solved(
    require: Require, curvatures: jax.Array, tempered: TemperedPrior, *, roundings: int
) -> tuple[jax.Array, jax.Array]:
    """The root and the free energy. Each weight is by itself, at its scale's total temperature.

    The curvatures' roots may be off by this many roundings of the largest.
    """
    variances = tempered.layout.by_weight(tempered.variances)
    stiffness = tempered.layout.by_weight(tempered.reach) * curvatures
    root = jnp.sqrt((1 + stiffness) / variances)
    # That error tells most in a direction where the data's precision equals the prior's.
    error = roundings * jnp.finfo(root.dtype).eps * jnp.sqrt(stiffness.max())
    _float32.require_accurate(require, error, "its covariance")
    _accuracy.require_in_range(require, root, "This posterior")
    return root, (variances * curvatures * _elementary.log1p_ratio(stiffness)).sum() / 2
