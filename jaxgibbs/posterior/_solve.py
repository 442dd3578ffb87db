"""From a curvature and a prior to a posterior."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs import multiscale
from jaxgibbs._core._guard import nan_where
from jaxgibbs.posterior import _curvature, _overshoot
from jaxgibbs.posterior._curvature import Curvature
from jaxgibbs.posterior._expansion import Fit
from jaxgibbs.posterior._float32 import Mean
from jaxgibbs.posterior._model import Model
from jaxgibbs.posterior._posterior import Posterior
from jaxgibbs.posterior._prior import TemperedPrior, tempered_prior


def gibbs(
    curvature: Curvature,
    *,
    prior_mean: Any = None,
    prior_variance: Any = 1.0,
    temperature: Any = 1.0,
    alpha: Any = 0.0,
    noise_variance: Any = None,
) -> Posterior:
    """The multiscale Gibbs posterior of the expanded loss, which minimises `E loss + sum s_i KL_i`.

    The temperatures `s_i` are `multiscale.schedule(temperature, alpha)`, and `KL_i` is the
    divergence of the first `d - i + 1` scales from the prior. The gradient counts, so the mean
    moves away from the given weights. It is exact for every structure: with "kronecker" or
    "diagonal", conjugate gradients find it, and each of their steps reads the examples once.

    Args:
        curvature: from `gauss_newton`.
        prior_mean: variables, or their `"params"`. None is zero.
        prior_variance: a scalar, or one value for each scale, input side first.
        temperature: on the summed loss, so that 1 is Bayes' rule.
        alpha: 0 is the ordinary Gibbs posterior. Towards 1, the earlier scales stay nearer to the
            prior. A scalar, or one value for each scale but the last, output side first.
        noise_variance: replaces that of a regression's curvature.

    Returns:
        A `Posterior`.

    Raises:
        IllConditionedError: if rounding could put the result off by 1%, or if conjugate gradients
            do not converge.
        ValueError: if a classifier's mean overshoots, so that the linearised network's loss
            there is well above both what the expansion expects and that at the given weights.

    Examples:
        >>> from jaxgibbs import networks, posterior
        >>> net, train = networks.mlp((1,)), ([[-1.0], [1.0]], [-3.0, 3.0])
        >>> variables = net.init(jax.random.key(0), jnp.ones((1, 1)))
        >>> curvature = posterior.gauss_newton(net, variables, train, likelihood="gaussian")
        >>> mean = gibbs(curvature).mean
        >>> print(f"{mean['params']['Dense_0']['kernel'][0, 0]:.3f}")  # ridge: 6 / (2 + 1)
        2.000

    References:
        Asadi & Abbe, *Maximum multiscale entropy and neural network regularization* (2020).
    """
    settings = prior_mean, prior_variance, temperature, alpha
    return solved(*_prepared(curvature, noise_variance, *settings), with_mean=True)[0]


def laplace(
    curvature: Curvature,
    *,
    prior_mean: Any = None,
    prior_variance: Any = 1.0,
    temperature: Any = 1.0,
    alpha: Any = 0.0,
    noise_variance: Any = None,
) -> Posterior:
    """The covariance of `gibbs`, around the given weights.

    At alpha 0 its precision is `H / temperature + 1 / prior_variance`, and at temperature 1 that is
    the Laplace approximation. These settings are rarely good by chance: `tune` chooses them.

    Args:
        curvature: from `gauss_newton`.
        prior_mean: variables, or their `"params"`. None is zero.
        prior_variance: a scalar, or one value for each scale, input side first.
        temperature: on the summed loss, so that 1 is Bayes' rule.
        alpha: as in `gibbs`.
        noise_variance: replaces that of a regression's curvature.

    Returns:
        A `Posterior`.

    Raises:
        IllConditionedError: if rounding could put the result off by 1%.

    Examples:
        >>> from jaxgibbs import networks, posterior
        >>> net, train = networks.mlp((1,)), ([[-1.0], [1.0]], [-3.0, 3.0])
        >>> variables = net.init(jax.random.key(0), jnp.ones((1, 1)))
        >>> curvature = posterior.gauss_newton(net, variables, train, likelihood="gaussian")
        >>> variance = posterior.predict(laplace(curvature), [[0.0]]).variance
        >>> print(f"{variance[0, 0]:.3f}")  # the bias's: 1 / (2 + 1)
        0.333

    References:
        MacKay, *A practical Bayesian framework for backpropagation networks* (1992).
    """
    settings = prior_mean, prior_variance, temperature, alpha
    return solved(*_prepared(curvature, noise_variance, *settings), with_mean=False)[0]


def plain(curvature: Curvature, *, noise_variance: Any = None) -> Posterior:
    """The network as it is: the limit of `laplace` at temperature 0, with no spread at all.

    Its predictions are the baseline for a posterior's. Its divergence is infinite.

    Args:
        curvature: from `gauss_newton`.
        noise_variance: replaces that of a regression's curvature.

    Returns:
        A `Posterior`.

    Examples:
        >>> from jaxgibbs import networks, posterior
        >>> net, train = networks.mlp((1,)), ([[-1.0], [1.0]], [-3.0, 3.0])
        >>> variables = net.init(jax.random.key(0), jnp.ones((1, 1)))
        >>> curvature = posterior.gauss_newton(net, variables, train, likelihood="gaussian")
        >>> print(posterior.predict(plain(curvature), [[1.0]]).variance)
        [[0.]]

    References:
        Daxberger et al., *Laplace redux* (2021), who call this baseline the MAP network.
    """
    model = _curvature.checked(curvature).expansion.model
    model = model if noise_variance is None else model.with_noise(noise_variance)
    tempered = tempered_prior(model, prior_mean=None, prior_variance=1, temperature=1, alpha=0.0)
    frozen = multiscale.Schedule(jnp.zeros(()), tempered.schedule.tilts)
    tempered = dataclasses.replace(tempered, schedule=frozen)
    return Posterior(model, tempered, model.weights, None, None, jnp.array(-jnp.inf))


def solved(
    curvature: Curvature, tempered: TemperedPrior, *, with_mean: bool
) -> tuple[Posterior, jax.Array]:
    """The posterior, and its mean's part of the free energy."""
    expansion, structure, fit = curvature.expansion, curvature.structure, curvature.fit
    covariance, of_spread = structure.covariance(expansion, tempered)
    mean = structure.mean(expansion, fit, tempered, covariance) if with_mean else None
    if mean is not None and expansion.model.noise is None:
        mean = mean._replace(least=_overshoot.true_least(expansion, tempered, mean, of_spread))
    weights, least, evidence = _finish(expansion.model, fit, tempered, mean, of_spread)
    error = None if mean is None else mean.error
    return Posterior(expansion.model, tempered, weights, error, covariance, evidence), least


def _prepared(
    curvature: Any, noise: Any, mean: Any, variance: Any, temperature: Any, alpha: Any
) -> tuple[Curvature, TemperedPrior]:
    model = _curvature.checked(curvature).expansion.model
    tempered = tempered_prior(
        model, prior_mean=mean, prior_variance=variance, temperature=temperature, alpha=alpha
    )
    return _curvature.with_noise(curvature, noise), tempered


@jax.jit
def _finish(
    model: Model, fit: Fit, tempered: TemperedPrior, mean: Mean | None, of_spread: jax.Array
) -> tuple[jax.Array, ...]:
    loss = fit.loss(model.likelihood)
    if mean is None:
        weights = model.weights
        least = loss + tempered.penalty(tempered.centered(weights))
    else:
        weights, least = tempered.uncentered(mean.offset), mean.least
    # A refusal under a trace shows in the free energy, and must show in all that follows from it.
    factor = nan_where(jnp.isnan(of_spread + least + loss))
    return factor * weights, least, -factor * (of_spread + least) / tempered.schedule.temperature
