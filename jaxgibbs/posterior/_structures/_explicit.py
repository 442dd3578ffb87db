"""The covariances that live in weight space."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs import gaussian, multiscale
from jaxgibbs.gaussian import _roots
from jaxgibbs.posterior._linearize import _factors
from jaxgibbs.posterior._linearize._forms import Form, Sides, turned
from jaxgibbs.posterior._linearize._layout import Layout
from jaxgibbs.posterior._linearize._products import Products
from jaxgibbs.posterior._prior import TemperedPrior

# For each block, orthonormal columns on its input side and on its unit side.
Axes = Sequence[Sides]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Explicit:
    """A Gaussian over the weights, or over their coordinates along the blocks' axes.

    Attributes:
        root: of its precision. A vector stands for a diagonal.
    """

    root: jax.Array
    axes: Axes | None = None

    kl_error = 1e-4

    def numbers_per_row(self, layout: Layout) -> int:
        if self.root.ndim == 2:
            return 3 * len(self.root)
        return 2 * max(block.sides[1] * (not block.is_table) for block in layout.blocks)

    @property
    def _gaussian(self) -> gaussian.Gaussian:
        return gaussian.Gaussian(jnp.zeros(len(self.root), self.root.dtype), self.root)

    def draw(self, key: jax.Array, tempered: TemperedPrior, count: int) -> jax.Array:
        return off_axes(tempered.layout, gaussian.sample(key, self._gaussian, count), self.axes)

    def eased(self, tempered: TemperedPrior, weights: jax.Array) -> jax.Array:
        """A vector times a power of the covariance over the prior's, for a diagonal root.

        The whole power would also scatter the many eigenvalues that the data leave at 1. On an
        MLP's MNIST problem, conjugate gradients then took 2 to 6 times as many steps.
        """
        layout, power = tempered.layout, 0.25 if self.axes is None else 0.5
        shrinking = (self.root**2 * layout.by_weight(tempered.variances)) ** -power
        return off_axes(layout, shrinking * on_axes(layout, weights, self.axes), self.axes)

    def moments(
        self, tempered: TemperedPrior, forms: Sequence[Form], products: Products
    ) -> tuple[jax.Array, jax.Array]:
        if self.axes is not None:
            forms = [form.turned(axes) for form, axes in zip(forms, self.axes, strict=True)]
        if self.root.ndim == 2:
            rows = _factors.merged([form.factor() for form in forms]).gradients
            white = _roots.solve(self.root, rows, transpose=True)
            found = products.of_rows(white, white)
        else:
            terms = list(map(products.of_block, forms, tempered.layout.matrices(self.root**-2)))
            found = sum(terms[1:], terms[0])
        return found, jnp.zeros_like(found)  # a sum of squares cancels nothing

    def kl_by_scale(self, tempered: TemperedPrior) -> tuple[jax.Array, Any]:
        # The prior is the same along any axes within a block.
        prior = tempered.centered_prior()
        return multiscale.kl_by_scale(self._gaussian, prior, tempered.scales), 0

    def determined(self, tempered: TemperedPrior) -> jax.Array:
        variances = (_roots.inverse(self.root) ** 2).reshape(len(self.root), -1).sum(axis=1)
        layout = tempered.layout
        return layout.sum_by_scale(1 - variances / layout.by_weight(tempered.variances))


def on_axes(layout: Layout, weights: jax.Array, axes: Axes | None) -> jax.Array:
    """The coordinates of each vector of weights along the axes."""
    if axes is None:
        return weights
    matrices = map(turned, layout.matrices(weights), axes)
    return jnp.concatenate([each.reshape(*weights.shape[:-1], -1) for each in matrices], axis=-1)


def off_axes(layout: Layout, coordinates: jax.Array, axes: Axes | None) -> jax.Array:
    """The weights that have these coordinates."""
    return on_axes(layout, coordinates, jax.tree.map(jnp.transpose, axes))
