"""What every structure's covariance can do, and the covariances that live in weight space."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxgibbs import gaussian, multiscale
from jaxgibbs.gaussian import _roots
from jaxgibbs.posterior import _jacobian, _layout
from jaxgibbs.posterior._jacobian import Applications, Pair
from jaxgibbs.posterior._prior import TemperedPrior

# For each block, orthonormal columns on its input side and on its unit side.
Axes = Sequence[tuple[jax.Array, jax.Array]]


class Covariance(Protocol):
    """A posterior less its mean."""

    @property
    def numbers_per_row(self) -> int:
        """What `moments` holds for each output of each example."""

    @property
    def kl_error(self) -> float:
        """The most by which `kl_by_scale` may fall short, relatively."""

    def draw(self, key: jax.Array, tempered: TemperedPrior, count: int) -> jax.Array:
        """Weights, of shape (count, weights)."""

    def moments(
        self, tempered: TemperedPrior, blocks: Sequence[Applications], pair: Pair
    ) -> tuple[jax.Array, jax.Array]:
        """The covariances of each example's `J w` that `pair` picks, and their absolute errors."""

    def kl_by_scale(self, tempered: TemperedPrior) -> tuple[jax.Array, Any]:
        """From the centred prior, finest first, and the error of finding them, in nats."""


class Mean(NamedTuple):
    """The mean less the prior's, and a vector that is like its error in size and direction."""

    offset: jax.Array
    error: jax.Array


class Solved(NamedTuple):
    """A structure's answer.

    Attributes:
        mean: None if it was not asked for.
        free_energy: the objective's least value. Without a mean, only the covariance's part of it.
        bend: the expanded loss's second-order term at the mean, if it is not the exact one.
    """

    mean: Mean | None
    covariance: Covariance
    free_energy: jax.Array
    bend: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Explicit:
    """A Gaussian over the weights, or over their coordinates along the blocks' axes."""

    root: jax.Array
    axes: Axes | None = None

    kl_error = 1e-4

    @property
    def numbers_per_row(self) -> int:
        return 3 * len(self.root) if self.root.ndim == 2 else 0

    @property
    def _gaussian(self) -> gaussian.Gaussian:
        return gaussian.Gaussian(jnp.zeros(len(self.root), self.root.dtype), self.root)

    def draw(self, key: jax.Array, tempered: TemperedPrior, count: int) -> jax.Array:
        return off_axes(gaussian.sample(key, self._gaussian, count), self.axes)

    def moments(
        self, tempered: TemperedPrior, blocks: Sequence[Applications], pair: Pair
    ) -> tuple[jax.Array, jax.Array]:
        if self.axes is not None:
            pairs = zip(blocks, self.axes, strict=True)
            blocks = [Applications(a @ left, g @ right) for (a, g), (left, right) in pairs]
        factors = _jacobian.summed(blocks)
        if self.root.ndim == 2:
            white = _roots.solve(self.root, _jacobian.explicit(factors), transpose=True)
            white = white.reshape(*factors[0].gradients.shape[:2], -1)
            found = pair(white, white)
        else:
            found = _jacobian.paired_rows(factors, pair, self.root**-2)
        return found, jnp.zeros_like(found)  # a sum of squares cancels nothing

    def kl_by_scale(self, tempered: TemperedPrior) -> tuple[jax.Array, Any]:
        # The prior is the same along any axes within a block.
        prior = tempered.centered_prior()
        return multiscale.kl_by_scale(self._gaussian, prior, tempered.scales), 0


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Point:
    """No spread at all."""

    numbers_per_row = 0
    kl_error = 0.0

    def draw(self, key: jax.Array, tempered: TemperedPrior, count: int) -> jax.Array:
        return jnp.zeros((count, tempered.layout.size))

    def moments(
        self, tempered: TemperedPrior, blocks: Sequence[Applications], pair: Pair
    ) -> tuple[jax.Array, jax.Array]:
        nothing = jnp.zeros((*blocks[0].gradients.shape[:2], 0))
        zeros = pair(nothing, nothing)
        return zeros, zeros

    def kl_by_scale(self, tempered: TemperedPrior) -> tuple[jax.Array, Any]:
        return jnp.full(tempered.layout.depth, jnp.inf), 0


def on_axes(weights: jax.Array, axes: Axes | None) -> jax.Array:
    """The coordinates of each vector of weights along the axes."""
    if axes is None:
        return weights
    matrices = _layout.split(weights, [(len(left), len(right)) for left, right in axes])
    turned = [
        jnp.einsum("ab,...au,uv->...bv", left, matrix, right).reshape(*weights.shape[:-1], -1)
        for (left, right), matrix in zip(axes, matrices, strict=True)
    ]
    return jnp.concatenate(turned, axis=-1)


def off_axes(coordinates: jax.Array, axes: Axes | None) -> jax.Array:
    return on_axes(coordinates, jax.tree.map(jnp.transpose, axes))


def solve_explicitly(energy: Any, tempered: TemperedPrior) -> multiscale.Solution:
    """Marginalize-Tilt, for an energy in the weights less the prior's mean."""
    prior = tempered.centered_prior()
    return multiscale.min_relative_entropy(energy, prior, tempered.schedule, tempered.scales)
