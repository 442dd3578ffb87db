"""Choosing the prior variance, the temperature and alpha: on validation data, or by evidence."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs import _checks, _reals
from jaxgibbs._examples import Examples
from jaxgibbs.posterior import _curvature, _grid_search, _posterior, _predict, _scores
from jaxgibbs.posterior._curvature import Curvature
from jaxgibbs.posterior._grid_search import Trial
from jaxgibbs.posterior._objective import make_objective
from jaxgibbs.posterior._posterior import Posterior
from jaxgibbs.posterior._scores import Scores

PRIOR_VARIANCES = 10 ** np.linspace(-6, 3, 19)
TEMPERATURES = 10 ** np.linspace(-4, 2, 13)
ALPHAS = (0.0, 0.25, 0.5, 0.75, 0.9, 1.0)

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
    # Both ends of each grid are checked now, so that any later refusal is one of accuracy.
    for end in (0, -1):
        ends = {"prior_variance": variances[end], "temperature": temperatures[end]}
        make_objective(model, prior_mean=prior_mean, alpha=alphas[end], **ends)

    solve = functools.partial(_solve, solver, curvature, prior_mean)
    examples = None if validation is None else model.checked_examples(validation, "validation")
    trials = _grid_search.search(
        functools.partial(_try, solve, examples), variances, temperatures, alphas
    )
    if by_evidence and trials[0].loss == math.inf:
        raise ValueError(
            "At alpha 1, laplace has no evidence to compare: it is -inf for any prior."
        )
    # If even the best was refused, solving it again raises the error, with its way out.
    post = solve(trials[0])
    if examples is None:
        return Tuned(post, trials, None, None)
    plain = _posterior.plain(curvature)
    found, baseline = (
        _scores.scores(_predict.predict(each, examples.x), examples.y) for each in (post, plain)
    )
    if found.nll < baseline.nll:
        return Tuned(post, trials, found, baseline)
    return Tuned(plain, trials, baseline, baseline)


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
    solve: Callable[[Trial], Posterior], examples: Examples | None, trials: list[Trial]
) -> Trial:
    """The best of settings that share alpha and the ratio of prior variance to temperature.

    They have one mean, and covariances in proportion to the temperature, so one solve serves all.
    """
    try:
        post = solve(trials[0])
        if examples is None:
            return trials[0]._replace(loss=-float(_posterior.log_evidence(post)))
        prediction = _predict.predict(post, examples.x)
    except (ValueError, MemoryError):  # too ill-conditioned, or so nearly that QR would not fit
        return trials[0]

    def scored(trial: Trial) -> Trial:
        factor = trial.temperature / trials[0].temperature
        return trial._replace(
            loss=float(_nll(post.model.likelihood, prediction, factor, examples.y))
        )

    return min(map(scored, trials), key=_grid_search.rank)


@jax.jit
def _nll(likelihood: Any, prediction: Any, factor: float, y: jax.Array) -> jax.Array:
    variance = jnp.asarray(factor, prediction.variance.dtype) * prediction.variance
    return _scores.mean_nll(_predict.from_moments(likelihood, prediction.mean, variance), y)
