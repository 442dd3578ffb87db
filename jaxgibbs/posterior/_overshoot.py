"""A classifier's true loss at a posterior's mean, where the expanded one may be far too low.

Where a network is confident, the cross-entropy has no curvature. If it is wrong there, the
expansion falls without end, and if it is right, the expansion sees no harm in any step.
"""

import functools

import jax
import jax.numpy as jnp

from jaxgibbs._core import _elementary, _sums
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs._core._reals import TwoParts
from jaxgibbs._training._likelihood import Categorical
from jaxgibbs.posterior._covariance import Solved
from jaxgibbs.posterior._expansion import Expansion
from jaxgibbs.posterior._prior import TemperedPrior

# An unforeseen rise in the loss may be this share of the free energy, and one nat more.
_LEEWAY = 0.1


class OvershootError(ValueError):
    """The mean lies beyond where the expansion holds. Another prior may do."""


@guarded
def true_free_energy(
    require: Require, expansion: Expansion, tempered: TemperedPrior, solved: Solved
) -> jax.Array:
    """The free energy, with the linearised network's own loss at the mean for the expanded one."""
    assert solved.mean is not None
    model = expansion.model
    step = tempered.uncentered(solved.mean.offset) - model.weights

    def summarize(x: jax.Array, y: jax.Array) -> list[TwoParts]:
        outputs, change = jax.jvp(lambda w: model.at(w).outputs(x), (model.weights,), (step,))
        loss = functools.partial(model.likelihood.loss, y=y)
        before, slope = jax.jvp(loss, (outputs,), (change,))
        if isinstance(model.likelihood, Categorical):
            p = jax.nn.softmax(outputs)
            bend = p * (change - (p * change).sum(axis=1, keepdims=True)) ** 2 / 2
        else:
            bend = jax.nn.sigmoid(outputs) * jax.nn.sigmoid(-outputs) * change**2 / 2
        return [TwoParts.of(each.sum()) for each in (before, loss(outputs + change), slope, bend)]

    sums = _sums.sum_over_chunks(summarize, *expansion.examples, made=2 * model.layout.activations)
    before, after, slope, bend = (each.value for each in sums)
    expanded = before + slope + (bend if solved.bend is None else solved.bend)
    free_energy = _elementary.nonnegative(solved.free_energy + (after - expanded))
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
