"""What a structure of the curvature, and the covariance that it gives, must do."""

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol, Self

import jax

from jaxgibbs.posterior._expansion import Expansion, Fit
from jaxgibbs.posterior._float32 import Mean
from jaxgibbs.posterior._linearize._forms import Form
from jaxgibbs.posterior._linearize._layout import Layout
from jaxgibbs.posterior._linearize._products import Products
from jaxgibbs.posterior._prior import TemperedPrior
from jaxgibbs.posterior._sizing import Footprint


class Covariance(Protocol):
    """A posterior less its mean."""

    @property
    def kl_error(self) -> float:
        """The most by which `kl_by_scale` may fall short, relatively."""

    def numbers_per_row(self, layout: Layout) -> int:
        """What `moments` holds for each output of each example."""

    def draw(self, key: jax.Array, tempered: TemperedPrior, count: int) -> jax.Array:
        """Weights, of shape (count, weights)."""

    def moments(
        self, tempered: TemperedPrior, forms: Sequence[Form], products: Products
    ) -> tuple[jax.Array, jax.Array]:
        """The covariances of `J w` that `products` picks, and their absolute errors."""

    def kl_by_scale(self, tempered: TemperedPrior) -> tuple[jax.Array, Any]:
        """From the centred prior, finest first, and the error of finding them, in nats."""

    def determined(self, tempered: TemperedPrior) -> jax.Array:
        """How many of each scale's weights the data determine: the sum of `1 - C_ii / v`."""


class Structure(Protocol):
    """The Gauss-Newton matrix H of an expansion, or an approximation to it."""

    is_exact: ClassVar[bool]

    @staticmethod
    def footprint(layout: Layout, examples: int, rows: int) -> Footprint:
        """For a Jacobian with this many rows for each example."""

    @classmethod
    def of(cls, expansion: Expansion) -> tuple[Self, Fit]: ...

    def scaled(self, factor: jax.Array) -> Self:
        """That of a regression whose noise variance is smaller by this factor."""

    def covariance(self, expansion: Expansion, tempered: TemperedPrior) -> tuple[Any, jax.Array]:
        """A `Covariance`, and its part of the free energy."""

    def mean(
        self, expansion: Expansion, fit: Fit, tempered: TemperedPrior, covariance: Any
    ) -> Mean:
        """That of the exact H, whatever the structure."""
