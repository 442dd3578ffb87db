"""Choosing the prior, the noise and the temperature: by evidence, or on validation data."""

import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _checks, _compiled, _reals
from jaxgibbs.posterior import (
    _ascent,
    _curvature,
    _data,
    _grid_search,
    _predict,
    _solve,
    _validation,
)
from jaxgibbs.posterior._curvature import Curvature
from jaxgibbs.posterior._grid_search import Grids, Trial
from jaxgibbs.posterior._posterior import Posterior, log_evidence
from jaxgibbs.posterior._prior import TemperedPrior, tempered_prior
from jaxgibbs.posterior._scores import Scores

PRIOR_VARIANCES = 10 ** np.linspace(-6, 3, 19)
TEMPERATURES = 10 ** np.linspace(-4, 2, 13)


class Tuned(NamedTuple):
    """What `tune` found.

    Attributes:
        posterior: the best. Its properties give the settings.
        trials: every setting of a grid that was solved for, best first. Empty without a grid.
        scores: the posterior's on the validation data, or None if it was chosen by evidence.
        plain_scores: likewise, those of the network as it is.
        at_edge: whether a better setting may lie beyond those that were tried. Outside a trace,
            a warning then says which.
    """

    posterior: Posterior
    trials: list[Trial]
    scores: Scores | None
    plain_scores: Scores | None
    at_edge: Any


def tune(
    curvature: Curvature,
    validation: Any = None,
    *,
    solver: Callable[..., Posterior] = _solve.laplace,
    prior_mean: Any = None,
    prior_variances: Any = None,
    temperatures: Any = None,
    alphas: Any = None,
    noise: Literal["shared", "each"] | None = None,
    link: _predict.Link = "integral",
) -> Tuned:
    """Chooses a posterior's settings for the most evidence, or else for the least validation NLL.

    Without validation data, it climbs the gradient of `log_evidence` in one prior variance for each
    scale, and in the noise. At the peak, a scale's variance is `|mean|^2 / determined`, where
    `determined` sums `1 - posterior variance / prior variance` over its weights. This is a pure
    function, so it runs under `jit` and `vmap`. Evidence cannot choose the temperature or alpha.

    With validation data, it searches grids of one prior variance for all scales and of the
    temperature, in Python. The result is then never worse there than the plain network: if no
    setting beats that, it is `plain(curvature)`. Evidence gives no such promise.

    Args:
        curvature: from `gauss_newton`.
        validation: inputs and targets that the network was not trained on, or a stream of them.
        solver: `laplace` or `gibbs`.
        prior_mean: as in those.
        prior_variances: a grid. With validation data, it runs from 1e-6 to 1e3 by default, in half
            decades. Without, giving one replaces the climb in the prior.
        temperatures: a grid; by default from 1e-4 to 100 in half decades, or 1 for evidence.
        alphas: a grid; by default only 0. Evidence takes the least.
        noise: in a regression, "shared" chooses one noise variance, and "each" one for each output,
            which reads the examples again at every step. By default it is "shared", unless
            `gauss_newton` was given a noise variance, which is then kept.
        link: as in `predict`, for the validation NLL.

    Returns:
        A `Tuned`, whose `.posterior` is the best.

    Raises:
        IllConditionedError: if the best setting may be one that is too ill-conditioned to solve.

    Examples:
        >>> from jaxgibbs import networks, posterior
        >>> net, train = networks.mlp((1,)), ([[-1.0], [1.0]], [-3.0, 3.0])
        >>> variables = net.init(jax.random.key(0), jnp.ones((1, 1)))
        >>> options = {"likelihood": "gaussian", "noise_variance": 1.0}
        >>> curvature = posterior.gauss_newton(net, variables, train, **options)
        >>> post = tune(curvature, solver=posterior.gibbs).posterior
        >>> print(f"{post.prior_variance[0]:.0f}")
        4

    References:
        MacKay, *Bayesian interpolation* (1992).
    """
    model = _curvature.checked(curvature).expansion.model
    if solver not in (_solve.laplace, _solve.gibbs):
        raise TypeError(f"solver must be posterior.laplace or posterior.gibbs, but is {solver!r}.")
    by_evidence, with_mean = validation is None, solver is _solve.gibbs
    free = by_evidence and prior_variances is None
    if not free and _compiled.under_trace():
        raise TypeError(
            "tune searches a grid in Python, which cannot run under jit, vmap or grad. Without "
            "validation data or prior_variances, it can."
        )
    grids = Grids(
        _grid(prior_variances, 1.0 if free else PRIOR_VARIANCES, "prior_variances"),
        _grid(temperatures, 1.0 if by_evidence else TEMPERATURES, "temperatures"),
        _grid(alphas, 0.0, "alphas"),
    )
    noises = _noises(curvature, noise)
    dear = with_mean and not curvature.structure.is_exact
    _predict.require_link(link)

    def prior(trial: Trial) -> TemperedPrior:
        settings = dict(zip(["prior_variance", "temperature", "alpha"], trial, strict=False))
        return tempered_prior(model, prior_mean=prior_mean, **settings)

    # A wrong grid is refused before any work.
    for end in (0, -1):
        prior(grids.corner(end))
    if not by_evidence:
        examples = _data.in_memory(model, validation, "validation")
        search = _validation.Search(curvature, prior, with_mean, grids, examples, link)
        post, trials, scores, plain_scores = _validation.best(search, noises, dear=dear)
        edges = [] if post.covariance is None else grids.edges(trials[0]) + _unsolved(trials)
        return Tuned(post, trials, scores, plain_scores, _warned(edges))

    if len(grids.temperatures) > 1:
        raise ValueError(
            "Evidence cannot choose among temperatures, since it tends to 0 as they grow. "
            "Give one temperature, or give validation data."
        )
    if grids.alphas[0] == 1 and model.layout.depth > 1 and not with_mean:
        raise ValueError(
            "At alpha 1, laplace has no evidence to compare: it is -inf for any prior."
        )

    def climb(trial: Trial) -> _ascent.Found:
        if not free and not noises:
            post = _solve.solved(curvature, prior(trial), with_mean=with_mean)[0]
            return _ascent.Found(post, jnp.zeros(0, bool))
        return _ascent.climb(curvature, prior(trial), noises=noises, free=free, with_mean=with_mean)

    grids = grids._replace(alphas=grids.alphas[:1])
    trials = [] if free else _by_evidence(climb, grids, dear)
    best = trials[0] if trials else grids.corner(0)
    post, at_edge = climb(best)
    if _checks.is_traced(at_edge):
        return Tuned(post, trials, None, None, at_edge.any())
    edges = grids.edges(best) + _unsolved(trials) + _without_peak(post, at_edge)
    return Tuned(post, trials, None, None, _warned(edges))


def _grid(given: Any, default: Any, name: str) -> list[float]:
    values = _reals.array(default if given is None else given, name)
    if _checks.is_traced(values):
        raise TypeError(f"{name} must be known outside the trace. Give Python numbers.")
    if values.ndim > 1 or values.size == 0:
        raise ValueError(
            f"{name} must be a number or a list of them, but has shape {values.shape}."
        )
    return np.unique(np.asarray(values, float)).tolist()


def _noises(curvature: Curvature, noise: Any) -> int:
    """How many noise variances to choose."""
    model = curvature.expansion.model
    if noise is None:
        return int(model.noise is not None and not curvature.has_own_noise)
    if not isinstance(noise, str) or noise not in ("shared", "each"):
        raise ValueError(
            f'noise must be "shared" or "each", but is {noise!r}. To fix the noise, give '
            "noise_variance to gauss_newton."
        )
    if model.noise is None:
        raise ValueError('noise needs likelihood="gaussian".')
    return model.layout.output_shape[-1] if noise == "each" else 1


def _by_evidence(climb: Callable[[Trial], _ascent.Found], grids: Grids, dear: bool) -> list[Trial]:
    def scored(trials: list[Trial]) -> Trial:
        try:
            return trials[0]._replace(loss=-float(log_evidence(climb(trials[0]).posterior)))
        except _ascent.REFUSALS:
            return trials[0]

    trials = _grid_search.search(scored, grids, dear=dear)
    # If the next narrower prior was refused, the evidence may peak there: this raises its error.
    for trial in _grid_search.refused_beside(trials):
        if trial.prior_variance < trials[0].prior_variance:
            climb(trial)
    return trials


def _unsolved(trials: list[Trial]) -> list[str]:
    return [
        f"the next setting, of prior variance {each.prior_variance:.3g} and temperature "
        f"{each.temperature:.3g}, was refused, and solving it by itself tells why"
        for each in (_grid_search.refused_beside(trials) if trials else ())
    ]


def _without_peak(post: Posterior, at_edge: jax.Array) -> list[str]:
    noises: Any = [] if post.noise_variance is None else np.ravel(post.noise_variance)
    names = [f"the prior variance of {group[0]}" for group in post.groups]
    names += [f"the noise variance of output {output}" for output in range(len(noises))]
    values = np.hstack([post.prior_variance, noises])
    return [
        f"the evidence has no peak in {names[place]}, which was left at {values[place]:.3g}"
        for place in np.flatnonzero(at_edge)
    ]


def _warned(edges: list[str]) -> bool:
    if edges:
        message = f"tune stopped at the edge of its range: {'; '.join(edges)}."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return bool(edges)
