"""Climbing the evidence in each scale's prior variance, and in the noise.

The gradient has a closed form. In the logarithm of a scale's variance v it is half of
`|mean|^2 / v - determined`, over the scale's share of the temperature. Each step goes along it, by
the logarithm of those terms' ratio, which is MacKay's update. Multiplying all variances and the
noise by one factor changes neither the mean nor what is determined, so the best factor is exact.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _compiled
from jaxgibbs._core._guard import IllConditionedError, Require, guarded, nan_where
from jaxgibbs.posterior import _curvature, _predict, _solve
from jaxgibbs.posterior._curvature import Curvature
from jaxgibbs.posterior._expansion import Batch, Expansion, Fit
from jaxgibbs.posterior._overshoot import OvershootError
from jaxgibbs.posterior._posterior import Posterior
from jaxgibbs.posterior._prior import TemperedPrior

# QR is needed only where Cholesky is too ill-conditioned, and may not fit in memory.
REFUSALS = IllConditionedError, OvershootError, MemoryError

_MOST_STEPS, _LEAST_CAUTION = 100, 1 / 40
# In nats: a step that promises less is not taken, and a refusal that hides less is not raised.
_LEAST_GAIN, _HIDDEN_GAIN = 1e-4, 0.5
# In the logarithm of a variance.
_LONGEST_STEP, _STILL_MOVING = 3.0, 0.5
# Under this many weights determined, and as little pull from its mean, a scale no longer matters.
_NEGLIGIBLE = 0.01
# MacKay's own rate is 1, at which a scale that the data barely determine swings back and forth.
_FIRST_RATE = 2 / 3


class Found(NamedTuple):
    """`at_edge` says for each scale, and then for each noise, whether it has no peak in reach."""

    posterior: Posterior
    at_edge: jax.Array


class _Point(NamedTuple):
    """All but the evidence and `common` run over the scales' variances and then the noises.

    Attributes:
        logs: their logarithms.
        pulls: where each one's step would take it, from there.
        slopes: the size of the evidence's gradient. It is 0 for one that no longer matters.
        common: the logarithm of the best common factor, and what it gains.
    """

    logs: jax.Array
    evidence: Any
    pulls: Any
    slopes: Any
    common: Any


class _State(NamedTuple):
    """`caution` shortens the steps after one that failed. `refused` is a point to remember."""

    best: _Point
    trial: jax.Array
    rates: Any
    caution: Any
    refused: Any
    gain: Any
    steps: Any


def climb(
    curvature: Curvature, tempered: TemperedPrior, *, noises: int, free: bool, with_mean: bool
) -> Found:
    """Chooses this many noise variances and, if `free`, the prior's variances too."""
    fixed = jax.lax.stop_gradient((curvature, tempered))

    def solved(both: Any, logs: jax.Array, with_mean: bool) -> tuple[Posterior, jax.Array]:
        curvature, tempered = both
        variances, noise = _settings(tempered, logs)
        tempered = dataclasses.replace(tempered, variances=variances) if free else tempered
        return _solve.solved(_curvature.with_noise(curvature, noise), tempered, with_mean=with_mean)

    def from_start(start: jax.Array, with_mean: bool) -> _State:
        def step(state: _State) -> _State:
            try:
                post, least = solved(fixed, state.trial, with_mean)
                by_output = _by_output(fixed[0].expansion, post) if noises > 1 else None
                point = _point(post, least, fixed[0].fit, state.trial, by_output, free=free)
            except REFUSALS:
                point = _nowhere(state.trial)
            return _advanced(state, point, free * depth)

        one, rates = np.ones((), start.dtype), np.full(len(start), _FIRST_RATE, start.dtype)
        blank = _State(
            _nowhere(start), start, rates, one, np.nan * start, np.inf * one, np.int32(0)
        )
        return _compiled.while_loop(_goes_on, step, blank)

    depth = tempered.layout.depth
    start = _start(fixed[0].expansion.model, fixed[0].fit, fixed[1], noises=noises)
    if with_mean and free and curvature.expansion.model.noise is None:
        # A classifier's mean overshoots unless the prior already suits the given weights.
        near = from_start(start, with_mean=False)
        start = jnp.where(_at_edge(near) | jnp.isnan(near.best.evidence), start, near.best.logs)
    state = from_start(start, with_mean)
    logs, at_edge = _outcome(state)
    post = solved((curvature, tempered), logs, with_mean)[0]
    if _compiled.under_trace():
        # Settings that were refused must not pass for the best.
        factor = nan_where(jnp.isnan(post.weights[0]), float)
        likelihood = jax.tree.map(lambda noise: factor * noise, post.model.likelihood)
        post = dataclasses.replace(
            post,
            model=dataclasses.replace(post.model, likelihood=likelihood),
            tempered=dataclasses.replace(post.tempered, variances=factor * post.prior_variance),
        )
    return Found(post, at_edge)


@jax.jit
def _settings(tempered: TemperedPrior, logs: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    variances, noises = jnp.split(jnp.exp(logs), [tempered.layout.depth])
    return variances, noises.squeeze() if noises.size else None


@guarded
def _start(
    require: Require, model: Any, fit: Fit, tempered: TemperedPrior, *, noises: int
) -> jax.Array:
    """A narrow prior, which is easy to solve, and the noise of the given weights' residuals."""
    layout, weights = tempered.layout, model.weights
    squares = layout.sum_by_scale(tempered.centered(weights) ** 2) / np.array(layout.sizes, float)
    variances = jnp.where(squares > 0, squares, (weights**2).mean() / 100)
    errors, targets = (each.reshape(noises, -1).sum(axis=1) if noises else each for each in fit)
    values = jnp.hstack([variances, (errors / targets).ravel()[:noises]])
    return jnp.log(jnp.where(values > 0, values, _NEGLIGIBLE))


def _nowhere(logs: jax.Array) -> _Point:
    nan = np.full(len(logs), np.nan, logs.dtype)
    return _Point(logs, nan[0], nan, nan, nan[[0, 0]])


def _by_output(expansion: Expansion, post: Posterior) -> Any:
    """Each output's summed squared errors at the mean, and its summed variances."""
    total: Any = 0
    for (x, y), _ in expansion.pieces():
        mean, variance, _ = _predict.moments(post, x, 0, joint=False, rough=True)
        by_output = Batch.of(post.model, x, y).by_output
        total += jnp.stack([by_output((mean - y) ** 2), by_output(variance)])
    return total


@guarded
def _point(
    require: Require,
    post: Posterior,
    least: jax.Array,
    fit: Fit,
    logs: jax.Array,
    by_output: jax.Array | None,
    *,
    free: bool,
) -> _Point:
    assert post.covariance is not None
    tempered, noise = post.tempered, post.model.noise
    offset, temperature = tempered.centered(post.weights), tempered.schedule.temperature
    determined, distances = post.covariance.determined(tempered), 2 * tempered.distances(offset)
    weights = jnp.where(tempered.shares > 0, 1 / tempered.shares, 0)
    # Each setting is at its best where its `found` equals its `expected`.
    found, expected, common = distances, determined, jnp.zeros(2)
    if len(logs) > len(found):
        count, both = fit.targets.sum(), 2 * (least - fit.constant(post.model.likelihood))
        errors, spread = both - 2 * tempered.penalty(offset), temperature * weights @ determined
        factor = both / count if free else 1
        common = _log_ratio(factor, 1) * jnp.stack([1, (factor - 1) * count / temperature / 2])
        if by_output is not None:
            errors, variances = by_output / noise[None]
            spread *= variances / variances.sum()
        targets = count[None] if by_output is None else fit.targets
        found = jnp.hstack([found / factor, errors / factor + spread])
        expected = jnp.hstack([expected, targets])
        # One noise alone has nothing to do that the common factor does not.
        weights = jnp.hstack([weights, jnp.full(len(targets), len(targets) > free) / temperature])
    weights *= jnp.array([free or place >= len(distances) for place in range(len(logs))], float)
    pulls = jnp.where(weights > 0, _log_ratio(found, expected), 0)
    matters = jnp.maximum(found, abs(expected)) > _NEGLIGIBLE
    slopes = jnp.where(matters, weights * abs(found - expected) / 2, 0)
    return _Point(logs, post.evidence, pulls, slopes, common)


def _log_ratio(top: Any, bottom: Any) -> jax.Array:
    tiny = jnp.finfo(jnp.result_type(float)).tiny
    ratio = jnp.log(jnp.maximum(top, tiny)) - jnp.log(jnp.maximum(bottom, tiny))
    return ratio.clip(-_LONGEST_STEP, _LONGEST_STEP)


@jax.jit
def _advanced(state: _State, point: _Point, variances: int) -> _State:
    """Keeps the better point, and says which to try next. So many prior variances are free."""
    before, refused = state.best, jnp.isnan(point.evidence + point.pulls.sum())
    rounding = 16 * jnp.finfo(jnp.result_type(float)).eps * abs(before.evidence)
    better = ~refused & ~(point.evidence < before.evidence - rounding)
    best = jax.tree.map(lambda a, b: jnp.where(better, a, b), point, before)
    # A pull that has hardly lessened needs longer steps, and one that has turned needs shorter.
    lasting = jnp.nan_to_num(point.pulls / before.pulls)
    change = jnp.where(lasting > 0.5, 1.5, jnp.where(lasting < -0.5, 0.5, 1))
    rates = (state.rates * jnp.where(better, change, 1)).clip(max=100)
    caution = jnp.where(better, jnp.minimum(2 * state.caution, 1), state.caution / 3)
    steps = jnp.where(best.slopes > 0, rates * best.pulls, 0).clip(-_LONGEST_STEP, _LONGEST_STEP)
    trial = best.logs + caution * (steps + best.common[0])

    # Until some point is accepted, the prior narrows or, if it is fixed, the noise grows.
    lost, is_variance = jnp.isnan(best.evidence), jnp.arange(len(trial)) < variances
    easier = point.logs + _LONGEST_STEP * jnp.where(variances > 0, -1.0 * is_variance, 1)
    # A refusal hides no peak once a whole step has succeeded, or a shorter one has gone downhill.
    clear = ~better | (state.caution == 1)
    return _State(
        best,
        jnp.where(lost, easier, trial),
        rates,
        caution,
        jnp.where(refused, point.logs, jnp.where(clear, jnp.nan, state.refused)),
        jnp.where(lost, jnp.inf, best.slopes @ abs(steps) + best.common[1]),
        state.steps + 1,
    )


@jax.jit
def _goes_on(state: _State) -> jax.Array:
    return (
        (state.gain > _LEAST_GAIN) & (state.caution > _LEAST_CAUTION) & (state.steps < _MOST_STEPS)
    )


def _at_edge(state: _State) -> jax.Array:
    best, unfinished = state.best, state.steps == _MOST_STEPS
    moving = abs(best.pulls) > _STILL_MOVING
    return (moving & (best.slopes == 0)) | (
        unfinished & (best.slopes * abs(best.pulls) > _NEGLIGIBLE)
    )


@jax.jit
def _outcome(state: _State) -> tuple[jax.Array, jax.Array]:
    """If the peak may lie among refused settings, it gives one of those, which raises its error."""
    blocked = (state.gain > _HIDDEN_GAIN) & ~jnp.isnan(state.refused).any()
    return jnp.where(blocked, state.refused, state.best.logs), _at_edge(state)
