"""A classifier's true loss at a posterior's mean, where the expanded one may be far too low.

Where a network is confident, the cross-entropy has no curvature. If it is wrong there, the
expansion falls without end, and if it is right, the expansion sees no harm in any step.
"""

import jax
import jax.numpy as jnp

from jaxgibbs._core import _elementary
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.posterior._expansion import Batch, Expansion
from jaxgibbs.posterior._float32 import Mean
from jaxgibbs.posterior._prior import TemperedPrior

# An unforeseen rise in the loss may be this share of the free energy, and one nat more.
_LEEWAY = 0.1


class OvershootError(ValueError):
    """The mean lies beyond where the expansion holds. Another prior may do."""


def true_least(
    expansion: Expansion, tempered: TemperedPrior, mean: Mean, of_spread: jax.Array
) -> jax.Array:
    """`mean.least`, with the linearised network's own loss in place of the expanded one."""
    losses = expansion.total(_losses, tempered, mean.offset)
    return _checked(tempered, of_spread + mean.least, *losses) - of_spread


def _losses(batch: Batch, tempered: TemperedPrior, offset: jax.Array) -> tuple[jax.Array, ...]:
    """At the given weights, and at the mean: as expanded, and as it is."""
    step = tempered.uncentered(offset) - batch.model.weights
    outputs, change = batch.model.changes(batch.x, step)
    before, slope, bend = batch.expanded(outputs, change)
    return before, before + (change * (slope + bend / 2)).sum(), batch.loss(outputs + change)


@guarded
def _checked(
    require: Require,
    tempered: TemperedPrior,
    free_energy: jax.Array,
    before: jax.Array,
    expanded: jax.Array,
    after: jax.Array,
) -> jax.Array:
    free_energy = _elementary.nonnegative(free_energy + (after - expanded))
    leeway = _LEEWAY * free_energy + tempered.schedule.temperature
    require(
        ~(after > jnp.maximum(before, expanded) + leeway),
        "The expansion of the loss does not hold as far as this posterior's mean: it expects a "
        "summed loss of {} there, but the loss rises from {} to {}. Use posterior.laplace, or a "
        "narrow prior with prior_mean=variables, or weights that are trained nearer to the mode.",
        expanded,
        before,
        after,
        error=OvershootError,
    )
    return free_energy
