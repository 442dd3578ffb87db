"""The diagonal of the Gauss-Newton matrix."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxgibbs import gaussian
from jaxgibbs.posterior import _conjugate_gradients
from jaxgibbs.posterior._expansion import Batch, Expansion, Fit
from jaxgibbs.posterior._float32 import Mean
from jaxgibbs.posterior._linearize._layout import Layout
from jaxgibbs.posterior._prior import TemperedPrior
from jaxgibbs.posterior._sizing import Footprint
from jaxgibbs.posterior._structures import _explicit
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
        root, free_energy = _explicit.solved(gaussian.Quadratic(self.curvatures), tempered)
        return Explicit(root), free_energy

    def mean(
        self, expansion: Expansion, fit: Fit, tempered: TemperedPrior, covariance: Any
    ) -> Mean:
        return _conjugate_gradients.mean(expansion, fit, tempered, covariance)


def _squares(batch: Batch, *, samples: int | None) -> tuple[jax.Array, Fit]:
    forms, _, outputs = batch.linearized(samples)
    return jnp.hstack([form.squares().ravel() for form in forms]), batch.fit(outputs)
