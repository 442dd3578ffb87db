"""Choosing the prior variance, the temperature and alpha: on validation data, or by evidence."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _checks, _reals
from jaxgibbs._core._examples import Examples
from jaxgibbs._core._guard import IllConditionedError
from jaxgibbs.posterior import (
    _curvature,
    _grid_search,
    _posterior,
    _predict,
    _scores,
    _softmax_integral,
)
from jaxgibbs.posterior._curvature import Curvature
from jaxgibbs.posterior._grid_search import Trial
from jaxgibbs.posterior._overshoot import OvershootError
from jaxgibbs.posterior._posterior import Posterior
from jaxgibbs.posterior._prior import tempered_prior
from jaxgibbs.posterior._scores import Scores

PRIOR_VARIANCES = 10 ** np.linspace(-6, 3, 19)
TEMPERATURES = 10 ** np.linspace(-4, 2, 13)
ALPHAS = (0.0, 0.25, 0.5, 0.75, 0.9, 1.0)
# A mean over many examples needs fewer points for each, so the search shares out this many.
_POINTS_IN_ALL, _LEAST_POINTS = 2**21, 512

Solver = Callable[..., Posterior]


class Tuned(NamedTuple):
    """What `tune` found.

    Attributes:
        posterior: the best. Its properties give the settings.
        trials: every setting that was solved for, best first.
        scores: the posterior's on the validation data, or None if it was chosen by evidence.
        plain_scores: likewise, those of the network as it is.
    """

    posterior: Posterior
    trials: list[Trial]
    scores: Scores | None
    plain_scores: Scores | None


def tune(
    curvature: Curvature,
    validation: tuple[Any, Any] | None = None,
    *,
    solver: Solver = _posterior.laplace,
    prior_mean: Any = None,
    prior_variances: Any = None,
    temperatures: Any = None,
    alphas: Any = None,
    link: _predict.Link = "integral",
) -> Tuned:
    """Searches grids of settings for the least validation NLL, or else for the most evidence.

    On validation data the result is never worse than the plain network: if no setting beats that,
    it is `plain(curvature)`. Evidence gives no such promise. It cannot choose the temperature, and
    always prefers the least alpha, so by default it varies only the prior variance.

    Short grids are tried in full. Long ones are tried coarsely, and then around the best so far.
    The search runs in Python, so it cannot be traced.

    Args:
        validation: inputs and targets that the network was not trained on.
        solver: `laplace` or `gibbs`.
        prior_variances: by default from 1e-6 to 1e3, in half decades.
        temperatures: by default from 1e-4 to 100, in half decades; for evidence, 1.
        alphas: by default 0, 0.25, 0.5, 0.75, 0.9 and 1; for evidence, 0.
        link: as in `predict`, for the validation NLL.
    """
    model = _curvature.checked(curvature).expansion.model
    if solver not in (_posterior.laplace, _posterior.gibbs):
        raise TypeError(f"solver must be posterior.laplace or posterior.gibbs, but is {solver!r}.")
    if _checks.holds_traced((curvature, validation, prior_mean)):
        raise TypeError("tune searches in Python, so it cannot run under jit, vmap or grad.")
    by_evidence = validation is None
    variances = _grid(prior_variances, PRIOR_VARIANCES, "prior_variances")
    temperatures = _grid(temperatures, 1.0 if by_evidence else TEMPERATURES, "temperatures")
    alphas = _grid(alphas, 0.0 if by_evidence or model.layout.depth == 1 else ALPHAS, "alphas")
    if by_evidence and len(temperatures) > 1:
        raise ValueError(
            "Evidence cannot choose among temperatures, since it tends to 0 as they grow. "
            "Give one temperature, or give validation data."
        )
    _predict.require_link(link)
    # A wrong grid is refused before any work.
    for end in (0, -1):
        ends = {"prior_variance": variances[end], "temperature": temperatures[end]}
        tempered_prior(model, prior_mean=prior_mean, alpha=alphas[end], **ends)

    solve = functools.partial(_solve, solver, curvature, prior_mean)
    examples = None if validation is None else model.checked_examples(validation, "validation")
    trials = _grid_search.search(
        functools.partial(_try, solve, examples, link), variances, temperatures, alphas
    )
    if by_evidence and trials[0].loss == math.inf:
        raise ValueError(
            "At alpha 1, laplace has no evidence to compare: it is -inf for any prior."
        )
    if examples is None:
        _require_peak(solve, trials, variances)
        return Tuned(solve(trials[0]), trials, None, None)

    def scored(post: Posterior) -> Scores:
        return _scores.scores(_predict.predict(post, examples.x, link=link), examples.y)

    plain = _posterior.plain(curvature)
    baseline = scored(plain)
    # If even the best was refused for its rounding, solving it again raises that error.
    with contextlib.suppress(OvershootError):
        found = scored(post := solve(trials[0]))
        if found.nll < baseline.nll:
            return Tuned(post, trials, found, baseline)
    return Tuned(plain, trials, baseline, baseline)


def _require_peak(
    solve: Callable[[Trial], Posterior], trials: list[Trial], variances: list[float]
) -> None:
    """If the next narrower prior was refused, the evidence may peak there: raises its error."""
    narrower = [each for each in variances if each < trials[0].prior_variance][-1:]
    for trial in trials:
        if (
            [trial.prior_variance] == narrower
            and trial.alpha == trials[0].alpha
            and math.isnan(trial.loss)
        ):
            solve(trial)


def _grid(given: Any, default: Any, name: str) -> list[float]:
    values = np.asarray(_reals.array(default if given is None else given, name), float)
    if values.ndim > 1 or values.size == 0:
        raise ValueError(
            f"{name} must be a number or a list of them, but has shape {values.shape}."
        )
    return np.unique(values).tolist()


def _solve(solver: Solver, curvature: Curvature, prior_mean: Any, trial: Trial) -> Posterior:
    variance, temperature, alpha, _ = trial
    return solver(
        curvature,
        prior_mean=prior_mean,
        prior_variance=variance,
        temperature=temperature,
        alpha=alpha,
    )


def _try(
    solve: Callable[[Trial], Posterior], examples: Examples | None, link: Any, trials: list[Trial]
) -> Trial:
    """The best of settings that share alpha and the ratio of prior variance to temperature.

    They have one mean, and covariances in proportion to the temperature, so one solve serves all.
    """
    try:
        post = solve(trials[0])
        if examples is None:
            return trials[0]._replace(loss=-float(_posterior.log_evidence(post)))
        moments = _predict.moments(post, examples.x, 0, joint=_predict.is_joint(post, link))
    # QR is needed only where Cholesky is too ill-conditioned, and may not fit in memory.
    except (IllConditionedError, OvershootError, MemoryError):
        return trials[0]

    @functools.cache
    def scored(place: int) -> Trial:
        factor = trials[place].temperature / trials[0].temperature
        loss = _nll(post.model.likelihood, moments, factor, examples.y)
        return trials[place]._replace(loss=float(loss))

    return scored(_grid_search.least(lambda place: _grid_search.rank(scored(place)), len(trials)))


@jax.jit
def _nll(likelihood: Any, moments: _predict.Moments, factor: float, y: jax.Array) -> jax.Array:
    points = _softmax_integral.points_for(moments.mean.shape[1])
    while points > _LEAST_POINTS and points * len(y) > _POINTS_IN_ALL:
        points //= 2
    moments = moments.scaled(jnp.asarray(factor, moments.variance.dtype))
    return _scores.mean_nll(_predict.from_moments(likelihood, moments, points), y)
