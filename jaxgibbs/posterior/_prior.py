"""The prior over the weights, and the temperature of each scale."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs import gaussian, multiscale
from jaxgibbs._core import _reals
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.gaussian._family import as_tilts
from jaxgibbs.networks._network import leaves_by_path
from jaxgibbs.posterior._linearize import _layout
from jaxgibbs.posterior._linearize._layout import Layout
from jaxgibbs.posterior._model import Model


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TemperedPrior:
    """All of `E loss + sum_i s_i KL_i` but the loss. Scales run from the input side here.

    Attributes:
        prior_mean: a vector, or None for zero.
        variances: the prior's, one for each scale.
        alpha: as it was given, and so concrete under `jit` unless it is an argument.
    """

    layout: Layout
    prior_mean: jax.Array | None
    variances: jax.Array
    schedule: multiscale.Schedule
    alpha: jax.Array

    @property
    def shares(self) -> jax.Array:
        """The finest temperature over each scale's total: 1 for the last, and less before it."""
        return jnp.hstack([1.0, as_tilts(self.schedule.tilts)]).cumprod()[::-1]

    @property
    def betas(self) -> jax.Array:
        """One over each scale's total temperature."""
        return self.shares / self.schedule.temperature

    @property
    def reach(self) -> jax.Array:
        """Each scale's prior variance over its total temperature: how far the loss can move it."""
        return self.betas * self.variances

    @property
    def scales(self) -> gaussian.Scales:
        return gaussian.decimation(self.layout.sizes)

    def centered(self, weights: jax.Array) -> jax.Array:
        return weights if self.prior_mean is None else weights - self.prior_mean

    def uncentered(self, offset: jax.Array) -> jax.Array:
        return offset if self.prior_mean is None else offset + self.prior_mean

    @jax.jit
    def centered_prior(self) -> gaussian.Gaussian:
        roots = self.layout.by_weight(jax.lax.rsqrt(self.variances))
        return gaussian.Gaussian(jnp.zeros_like(roots), roots)

    def distances(self, offset: jax.Array) -> jax.Array:
        """What a mean this far from the prior's adds to each scale's divergence."""
        return self.layout.sum_by_scale(offset**2) / (2 * self.variances)

    def penalty(self, offset: jax.Array) -> jax.Array:
        """What it adds to the objective."""
        distances = self.distances(offset)
        return (distances / jnp.where(distances == 0, 1, self.betas)).sum()


def tempered_prior(
    model: Model, *, prior_mean: Any, prior_variance: Any, temperature: Any, alpha: Any
) -> TemperedPrior:
    layout, variances = model.layout, _reals.array(prior_variance, "prior_variance")
    if variances.shape not in [(), (layout.depth,)]:
        raise ValueError(
            f"prior_variance has shape {variances.shape}, but must be a scalar, or hold one value "
            f"for each of the {layout.depth} scales. Use jax.vmap for several priors."
        )
    schedule = multiscale.schedule(temperature, alpha, layout.depth)
    leaves = None if prior_mean is None else _prior_leaves(prior_mean, model)
    mean, variances = _checked(layout, leaves, variances)
    return TemperedPrior(layout, mean, variances, schedule, _reals.array(alpha, "alpha"))


def _prior_leaves(prior_mean: Any, model: Model) -> dict[int, jax.Array]:
    """Those that have a posterior, from variables or from their "params" alone."""
    is_whole = isinstance(prior_mean, Mapping) and "params" in prior_mean
    given = leaves_by_path(prior_mean if is_whole else {"params": prior_mean})
    free = {name for group in model.layout.groups for name in group}
    leaves = {}
    for leaf, (path, own) in enumerate(leaves_by_path(model.variables).items()):
        if model.layout.name(leaf) in free:
            if path not in given or np.shape(given[path]) != own.shape:
                found = f"has shape {np.shape(given[path])}" if path in given else "is missing"
                raise ValueError(
                    f"prior_mean must be laid out as the variables are, but {path!r} {found}, "
                    f"where they have shape {own.shape}. None stands for zero."
                )
            leaves[leaf] = given[path]
    return _layout.widened(leaves)


@guarded
def _checked(
    require: Require, layout: Layout, leaves: Any, variances: jax.Array
) -> tuple[jax.Array | None, jax.Array]:
    variances = _reals.cast(variances, float)
    require(
        (variances > 0) & jnp.isfinite(variances) & jnp.isfinite(1 / variances),
        "prior_variance must be positive and finite, but is {}.",
        variances,
    )
    mean = None if leaves is None else layout.flatten(_reals.cast(leaves, float))
    if mean is not None:
        require(jnp.isfinite(mean), "prior_mean holds NaN or infinity.")
    return mean, jnp.broadcast_to(variances, layout.depth)
