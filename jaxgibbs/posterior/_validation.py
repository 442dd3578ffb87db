"""Searching for the posterior with the least NLL on validation data."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core._examples import Examples
from jaxgibbs.posterior import (
    _curvature,
    _grid_search,
    _predict,
    _scores,
    _softmax_integral,
    _solve,
)
from jaxgibbs.posterior._ascent import REFUSALS
from jaxgibbs.posterior._curvature import Curvature
from jaxgibbs.posterior._grid_search import Grids, Trial
from jaxgibbs.posterior._overshoot import OvershootError
from jaxgibbs.posterior._posterior import Posterior
from jaxgibbs.posterior._predictions import Prediction
from jaxgibbs.posterior._prior import TemperedPrior
from jaxgibbs.posterior._scores import Scores

# A mean over many examples needs fewer points for each, so the search shares out this many.
_POINTS_IN_ALL, _LEAST_POINTS = 2**21, 512
# The noise and the grids take turns, until a turn gains less than this in NLL.
_MOST_TURNS, _LEAST_GAIN = 6, 1e-3
_NOISE_STEPS = 50


class Search(NamedTuple):
    curvature: Curvature
    prior: Callable[[Trial], TemperedPrior]
    with_mean: bool
    grids: Grids
    examples: Examples
    link: _predict.Link

    def solved(self, trial: Trial) -> Posterior:
        return _solve.solved(self.curvature, self.prior(trial), with_mean=self.with_mean)[0]

    def predicted(self, post: Posterior) -> Prediction:
        return _predict.predict(post, self.examples.x, link=self.link)

    def scored(self, post: Posterior) -> Scores:
        ignore_label = post.model.likelihood.ignore_label
        return _scores.scores(self.predicted(post), self.examples.y, ignore_label=ignore_label)

    def first_solved(self, trials: list[Trial]) -> tuple[Posterior, Scores, list[Trial]] | None:
        """The best that can be solved at its own temperature, which rounds a little otherwise.

        If none can, an error of rounding is raised, and a mean that overshoots gives None.
        """
        while True:
            try:
                return (post := self.solved(trials[0])), self.scored(post), trials
            except REFUSALS as error:
                trials = sorted(
                    [*trials[1:], trials[0]._replace(loss=math.nan)], key=_grid_search.rank
                )
                if math.isnan(trials[0].loss):
                    if isinstance(error, OvershootError):
                        return None
                    raise

    def best_of(self, trials: list[Trial]) -> Trial:
        """Of settings that share alpha and the ratio of prior variance to temperature.

        They have one mean, and covariances in proportion to the temperature, so one solve serves.
        """
        try:
            post = self.solved(trials[0])
            joint = _predict.is_joint(post, self.link)
            moments = _predict.moments(post, self.examples.x, 0, joint=joint)
        except REFUSALS:
            return trials[0]

        @functools.cache
        def scored(place: int) -> Trial:
            factor = trials[place].temperature / trials[0].temperature
            loss = _nll(post.model.likelihood, moments, factor, self.examples.y)
            return trials[place]._replace(loss=float(loss))

        best = _grid_search.least(lambda place: _grid_search.rank(scored(place)), len(trials))
        return scored(best)


def best(
    search: Search, noises: int, *, dear: bool
) -> tuple[Posterior, list[Trial], Scores, Scores]:
    """The posterior, the trials, its scores and the plain network's. It chooses so many noises."""
    curvature, y = search.curvature, search.examples.y

    def best_noise(post: Posterior) -> jax.Array | None:
        if not noises:
            return None
        return _best_noise(post.model.likelihood, search.predicted(post), y, each=noises > 1)

    plain = _solve.plain(curvature, noise_variance=best_noise(_solve.plain(curvature)))
    baseline, noise = search.scored(plain), plain.noise_variance if noises else None
    found, last = None, math.inf
    for _ in range(_MOST_TURNS if noises else 1):
        search = search._replace(curvature=_curvature.with_noise(curvature, noise))
        trials = _grid_search.search(search.best_of, search.grids, dear=dear)
        found = found or (plain, trials, baseline)
        if last < math.inf and not trials[0].loss < last - _LEAST_GAIN:
            break
        if (first := search.first_solved(trials)) is None:
            break
        post, scores, trials = first
        found = (post, trials, scores) if scores.nll < found[2].nll else found
        noise, last = best_noise(post), trials[0].loss
    assert found is not None
    return *found, baseline


@jax.jit
def _nll(likelihood: Any, moments: _predict.Moments, factor: float, y: jax.Array) -> jax.Array:
    points = _softmax_integral.points_for(moments.mean.shape[-1])
    while points > _LEAST_POINTS and points * math.prod(moments.mean.shape[:-1]) > _POINTS_IN_ALL:
        points //= 2
    moments = moments.scaled(jnp.asarray(factor, moments.variance.dtype))
    return _scores.mean_nll(_predict.from_moments(likelihood, moments, points), y, likelihood)


@functools.partial(jax.jit, static_argnames="each")
def _best_noise(likelihood: Any, prediction: Any, y: jax.Array, *, each: bool) -> jax.Array:
    """The noise variance with the least NLL, beside the prediction's own variances."""
    errors, axes = (prediction.mean - y) ** 2, tuple(range(y.ndim - each))

    def mean(terms: jax.Array) -> jax.Array:
        return terms.mean(axes, where=likelihood.kept(y), keepdims=True)

    def step(_: jax.Array, noise: jax.Array) -> jax.Array:
        total = prediction.variance + noise
        return jnp.maximum(noise * mean(errors / total / total) / mean(1 / total), least)

    # Where the posterior's spread explains all, a noise of 0 would leave nothing to solve.
    start = jnp.maximum(mean(errors), mean(y**2) * jnp.finfo(y.dtype).eps ** 2)
    least = start / 100
    return jax.lax.fori_loop(0, _NOISE_STEPS, step, start).squeeze()
