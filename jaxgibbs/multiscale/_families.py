"""The operations that the algorithms need, and which family's to use."""

from typing import Any, Protocol

import jax

from jaxgibbs import discrete, gaussian
from jaxgibbs._core._guard import Require
from jaxgibbs._core._reals import TwoParts
from jaxgibbs.discrete import _family as discrete_family
from jaxgibbs.gaussian import _family as gaussian_family

Scales = discrete.Scales | gaussian.Scales


class Family(Protocol):
    """A *level* is the energy and the prior at one scale, in whatever form suits the family."""

    def as_distribution(self, value: Any, name: str, scales: Any) -> Any:
        """A user's distribution, with its shapes checked."""

    def as_energy(self, value: Any, scales: Any) -> Any:
        """A user's energy, with its shapes checked."""

    def as_tilts(self, tilts: jax.Array) -> jax.Array:
        """The same values, with NaN for any derivative in them that would be wrong."""

    def stages(self, scales: Any, betas: jax.Array, tilts: jax.Array) -> list[tuple[Any, Any, Any]]:
        """A (step, beta, tilt) for each scale, ending in a point. A faster route merges some."""

    def start(self, require: Require, energy: Any, prior: Any, beta: jax.Array) -> Any:
        """The finest level."""

    def eliminate(
        self, require: Require, level: Any, step: Any, beta: jax.Array, tilt: Any
    ) -> tuple[Any, Any]:
        """The level's Gibbs distribution given the next scale, and the next level."""

    def refine(self, coarse: Any, fine: Any, step: Any, /) -> Any:
        """Concatenates a distribution at one scale with a conditional from `eliminate`."""

    def finish(
        self, require: Require, solved: Any, last: Any, energy: Any, prior: Any, /
    ) -> tuple[Any, jax.Array]:
        """The distribution as users hold it, and the free energy."""

    def affine(self, energy: Any, multiplier: jax.Array, origin: TwoParts) -> Any:
        """`multiplier * (energy - origin)`."""

    def mean_energy(self, p: Any, energy: Any, /) -> jax.Array:
        """The mean of the energy under p."""

    def entropy_by_scale(self, require: Require, p: Any, scales: Any, /) -> jax.Array:
        """The entropy of each marginal."""

    def kl_by_scale(
        self, require: Require, p: Any, q: Any, scales: Any, /
    ) -> tuple[jax.Array, jax.Array]:
        """The divergence of each pair of marginals, and the level of its rounding."""


def family_of(scales: Any) -> Family:
    if isinstance(scales, discrete.Scales):
        return discrete_family
    if isinstance(scales, gaussian.Scales):
        return gaussian_family
    raise TypeError(
        "scales must come from decimation, coarsening or average_pooling in jaxgibbs.discrete or "
        f"jaxgibbs.gaussian, but is of type {type(scales).__name__}."
    )
