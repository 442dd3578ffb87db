"""The exact mean at any size, from products with the Gauss-Newton matrix H.

The multiscale mean is the ordinary one under a prior whose variances are each scale's reach. With
`offset = sqrt(reach) z`, it solves `A z = b` for `A = I + sqrt(reach) H sqrt(reach)`. An
approximate structure's covariance stands for the inverse of A, and preconditions it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _compiled, _rewrite
from jaxgibbs._core._guard import IllConditionedError, Require, guarded
from jaxgibbs.gaussian import _accuracy
from jaxgibbs.posterior import _float32
from jaxgibbs.posterior._expansion import Batch, Expansion, Fit
from jaxgibbs.posterior._float32 import Mean
from jaxgibbs.posterior._prior import TemperedPrior

MOST_STEPS = 3000
# Each round starts from a gradient that is taken anew, and so corrects the rounding of the last.
_MOST_ROUNDS = 4
# The error is estimated by how far the last fifth of the steps went, or this many.
_LEAST_WINDOW = 10

Operator = Callable[[jax.Array], jax.Array]


class _State(NamedTuple):
    """`gains` holds each step's squared length in the norm of A."""

    solution: jax.Array
    residual: jax.Array
    direction: jax.Array
    product: jax.Array
    gains: jax.Array
    steps: jax.Array
    error: jax.Array


class _Round(NamedTuple):
    number: jax.Array
    z: jax.Array
    change: jax.Array
    error: jax.Array


def mean(expansion: Expansion, fit: Fit, tempered: TemperedPrior, covariance: Any) -> Mean:
    fixed = jax.lax.stop_gradient((expansion, tempered, covariance))

    def solve(right: jax.Array, near: Any = 0) -> _State:
        return _solve(functools.partial(_times, *fixed[:2]), right, near, *fixed[1:])

    def refine(last: _Round) -> _Round:
        found = solve(_residual(*fixed[:2], last.z)[0], last.z)
        return _Round(last.number + 1, last.z + found.solution, found.solution, found.error)

    zeros = jnp.zeros(tempered.layout.size)
    last = _compiled.while_loop(
        _needs_another, refine, _Round(jnp.zeros((), int), zeros, zeros, jnp.zeros(()))
    )
    z, (residual, rise) = last.z, _residual(expansion, tempered, last.z)
    if _compiled.under_trace():
        # This step is zero, and costs nothing, but carries the derivatives of an exact solve.
        residual -= jax.lax.stop_gradient(residual)
        step = jax.lax.custom_linear_solve(
            functools.partial(_times, expansion, tempered),
            residual,
            lambda _, right: solve(right).solution,
            symmetric=True,
        )
        z, rise = z + step, rise - jnp.vdot(residual, step, precision="highest") / 2
    return _finished(expansion.model.likelihood, fit, tempered, z, rise, last)


@jax.jit
def _roots(tempered: TemperedPrior) -> jax.Array:
    """Of each weight's reach. Taken apart, so that a share of 0 spoils no other derivative."""
    each = jnp.sqrt(tempered.variances / tempered.schedule.temperature)
    return tempered.layout.by_weight(jnp.sqrt(tempered.shares) * each)


def _slope(batch: Batch, step: jax.Array, own: float) -> tuple[jax.Array, jax.Array]:
    """`own * gradient + H step`, and how far the expanded loss rises over that step."""
    model = batch.model

    def of_step(step: jax.Array) -> tuple[jax.Array, jax.Array]:
        outputs, forward = jax.linearize(lambda w: model.at(w).outputs(batch.x), model.weights)
        _, slope, bend = batch.expanded(outputs, change := forward(step))
        (gradient,) = jax.linear_transpose(forward, step)(own * slope + bend)
        return gradient, (change * (slope + bend / 2)).sum()

    return _rewrite.program(of_step)(step)


def _times(expansion: Expansion, tempered: TemperedPrior, z: jax.Array) -> jax.Array:
    roots = _roots(tempered)
    return z + roots * expansion.total(_slope, roots * z, 0.0)[0]


def _residual(
    expansion: Expansion, tempered: TemperedPrior, z: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`b - A z`, and how far the objective at z lies above the loss at the given weights."""
    roots = _roots(tempered)
    step = roots * z - tempered.centered(expansion.model.weights)
    gradient, rise = expansion.total(_slope, step, 1.0)
    return -z - roots * gradient, rise + (z**2).sum() / 2


def _tolerance() -> float:
    """About 3e-4 in float32, and 1e-10 in float64."""
    return 50 * float(jnp.finfo(jnp.result_type(float)).eps) ** 0.75


def _size(z: jax.Array) -> jax.Array:
    return _accuracy.norm(z) + jnp.finfo(jnp.result_type(float)).tiny ** 0.5


@jax.jit
def _needs_another(last: _Round) -> jax.Array:
    moved = _accuracy.norm(last.change) > _accuracy.TOLERANCE / 4 * _size(last.z)
    converged = last.error <= _accuracy.TOLERANCE
    return (last.number == 0) | (moved & converged & (last.number < _MOST_ROUNDS))


def _solve(
    times: Operator, right: jax.Array, near: Any, tempered: TemperedPrior, covariance: Any
) -> _State:
    """To within a small share of `near + solution`."""

    def step(state: _State) -> _State:
        return _step(state, times(state.direction), near, tempered, covariance)

    zeros, zero = jnp.zeros_like(right), jnp.zeros(())
    blank = _State(zeros, right, zeros, zero, jnp.zeros(MOST_STEPS + 1), jnp.zeros((), int), zero)
    return _compiled.while_loop(_goes_on, step, _step(blank, zeros, near, tempered, covariance))


@jax.jit
def _goes_on(state: _State) -> jax.Array:
    return (state.error > _tolerance()) & (state.steps < len(state.gains))


@guarded
def _step(
    require: Require,
    state: _State,
    image: jax.Array,
    near: Any,
    tempered: TemperedPrior,
    covariance: Any,
) -> _State:
    """`image` is A times the direction. From a direction of zero, it only finds the first one."""
    length = _accuracy.ratio(state.product, state.direction @ image)
    solution, residual = state.solution + length * state.direction, state.residual - length * image
    eased = covariance.eased(tempered, residual)
    product = residual @ eased
    direction = eased + jnp.where(state.steps > 0, product / state.product, 0) * state.direction

    gains = state.gains.at[state.steps].set(length * state.product)
    since = state.steps - jnp.maximum(state.steps // 5, _LEAST_WINDOW)
    lately = jnp.sqrt(jnp.where(jnp.arange(len(gains)) > since, gains, 0).sum())
    # No eigenvalue of A is below 1, so the residual bounds the error too, but far more loosely.
    error = jnp.minimum(_accuracy.norm(residual), jnp.where(since > 0, lately, jnp.inf))
    error /= _size(near + solution)
    return _State(solution, residual, direction, product, gains, state.steps + 1, error)


@guarded
def _finished(
    require: Require,
    likelihood: Any,
    fit: Fit,
    tempered: TemperedPrior,
    z: jax.Array,
    rise: jax.Array,
    last: _Round,
) -> Mean:
    require(
        last.error <= _accuracy.TOLERANCE,
        f"Conjugate gradients did not converge to the posterior's mean in {MOST_STEPS:,} steps: "
        'the relative error is still about {}. Use structure="kronecker" or an exact structure, a '
        "narrower prior or a higher temperature, or posterior.laplace, which needs no such solve. "
        "A stream must give the same examples on every pass.",
        last.error,
        error=IllConditionedError,
    )
    moved = _accuracy.norm(last.change) / (_size(z) + _float32.NEGLIGIBLE_MEAN)
    require(
        ~(moved > _accuracy.TOLERANCE),
        "Conjugate gradients did not converge: each time they start anew, the mean moves by {} of "
        "its size. A stream must give the same examples on every pass, with no drop_last or random "
        "augmentation, and a network must not compute in half precision. If neither is the cause, "
        f"the problem is too ill-conditioned for {z.dtype}: enable jax_enable_x64, or use a "
        "narrower prior. posterior.laplace needs no such solve.",
        moved,
        error=IllConditionedError,
    )
    roots = _roots(tempered)
    found = Mean(roots * z, jax.lax.stop_gradient(roots) * last.change, fit.loss(likelihood) + rise)
    _float32.require_accurate_mean(require, found, fit.magnitude(likelihood), tempered)
    return found
