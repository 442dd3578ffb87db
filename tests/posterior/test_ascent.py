"""Tuning by evidence, against a general optimiser on the closed form of a linear model."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxgibbs
from jaxgibbs import networks, posterior
from support import KEY, NET, TRAIN

RNG = np.random.default_rng(0)
X = np.float32(RNG.normal(size=(120, 6)))
KERNEL = np.float32(RNG.normal(size=(6, 2)) * np.repeat([3, 0.3], 3)[:, None])
Y = X @ KERNEL + RNG.normal(size=(120, 2)) * [0.1, 0.5]


class Halves(nn.Module):
    """A linear model in two scales."""

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, use_bias=False)(x[:, :3]) + nn.Dense(2, use_bias=False)(x[:, 3:])


LINEAR = networks.from_linen(Halves())
TRUE = {"params": {"Dense_0": {"kernel": KERNEL[:3]}, "Dense_1": {"kernel": KERNEL[3:]}}}
STRUCTURES = ["dense", "kernel", "kronecker", "diagonal"]


@functools.cache
def curvature(structure="dense", **options):
    return posterior.gauss_newton(
        LINEAR, TRUE, (X[:60], Y[:60]), likelihood="gaussian", structure=structure, **options
    )


def peak(evidence, size):
    found = optimize.minimize(
        lambda logs: -evidence(np.exp(logs)),
        np.zeros(size),
        method="Powell",
        bounds=[(-8, 5)] * size,
    )
    return np.exp(found.x), -found.fun


def marginal_likelihood(settings):
    variances, noises = np.repeat(settings[:2], 3), np.broadcast_to(settings[2:], 2)
    kernel = (X[:60] * variances) @ X[:60].T
    each = [
        stats.multivariate_normal(
            cov=stats.Covariance.from_cholesky(np.linalg.cholesky(kernel + noise * np.eye(60)))
        )
        for noise in noises
    ]
    return each[0].logpdf(Y[:60, 0]) + each[1].logpdf(Y[:60, 1])


def settings_of(post):
    return np.hstack([post.prior_variance, post.noise_variance])


@pytest.mark.parametrize(
    ("structure", "noise"), [("dense", None), ("dense", "each"), ("kernel", None)]
)
def test_gibbs_reaches_the_peak_of_the_marginal_likelihood(structure, noise):
    tuned = posterior.tune(curvature(structure), solver=posterior.gibbs, noise=noise)
    settings, evidence = peak(marginal_likelihood, 3 + bool(noise))
    assert_allclose(settings_of(tuned.posterior), settings, rtol=0.03)
    assert_allclose(posterior.log_evidence(tuned.posterior), evidence, atol=0.01)
    assert tuned[1:] == ([], None, None, False)


@pytest.mark.parametrize(
    ("structure", "noise", "options"),
    [
        ("kronecker", None, {}),
        ("diagonal", "each", {}),
        ("dense", None, {"temperature": 0.3, "alpha": 0.5}),
        pytest.param("kronecker", "each", {}, marks=pytest.mark.slow),
        pytest.param("kernel", "each", {"alpha": 0.5}, marks=pytest.mark.slow),
    ],
)
def test_no_nearby_setting_has_more_evidence(structure, noise, options):
    grids = {f"{name}s": value for name, value in options.items()}
    post = posterior.tune(curvature(structure), noise=noise, **grids).posterior

    def evidence(settings):
        named = {"prior_variance": settings[:2], "noise_variance": settings[2:].squeeze()}
        return posterior.log_evidence(posterior.laplace(curvature(structure), **named, **options))

    best = settings_of(post)
    assert_allclose(evidence(best), posterior.log_evidence(post), rtol=1e-5)
    for step in np.vstack([np.eye(len(best)), -np.eye(len(best))]):
        assert evidence(best * 1.15**step) < evidence(best)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_another_noise_is_that_of_another_curvature(structure):
    found = [
        posterior.laplace(curvature(structure), noise_variance=0.2),
        posterior.laplace(curvature(structure, noise_variance=0.2)),
    ]
    assert_allclose(*map(posterior.log_evidence, found), rtol=1e-5)
    assert_allclose(*(posterior.predict(post, X).variance for post in found), rtol=1e-4)


def test_a_noise_that_was_given_is_kept():
    given = curvature(noise_variance=0.2)
    assert posterior.tune(given).posterior.noise_variance == np.float32(0.2)
    found = posterior.tune(given, noise="shared"), posterior.tune(curvature())
    assert_allclose(*(each.posterior.noise_variance for each in found), rtol=1e-2)


@pytest.mark.slow
def test_on_a_grid_of_priors_the_noise_is_still_chosen():
    post = posterior.tune(curvature(), solver=posterior.gibbs, prior_variances=2).posterior
    noise, _ = peak(lambda noise: marginal_likelihood(np.hstack([2, 2, noise])), 1)
    assert_allclose(settings_of(post), [2, 2, *noise], rtol=0.02)


@pytest.mark.filterwarnings("ignore:tune stopped")
@pytest.mark.parametrize("noise", [None, "each"])
@pytest.mark.slow
def test_validation_data_choose_the_noise_too(noise):
    tuned = posterior.tune(curvature("diagonal"), (X[60:], Y[60:]), noise=noise)
    errors = ((X @ KERNEL - Y)[60:] ** 2).mean(axis=0 if noise else None)
    assert_allclose(tuned.plain_scores.nll, np.log(2 * np.pi * np.e * errors).mean(), atol=1e-4)
    assert tuned.scores.nll <= tuned.plain_scores.nll
    assert_allclose(tuned.posterior.noise_variance, errors, rtol=0.5)


@pytest.mark.parametrize("structure", ["kronecker", "dense"])
@pytest.mark.slow
def test_under_vmap_each_split_gets_its_own_settings(structure):
    def tuned(x, y):
        fitted = posterior.gauss_newton(
            LINEAR, TRUE, (x, y), likelihood="gaussian", structure=structure
        )
        return posterior.tune(fitted)

    x, y = X.reshape(2, 60, 6), np.stack([Y[:60], 3 * Y[60:]])
    together = jax.jit(jax.vmap(tuned))(x, y)
    assert not together.at_edge.any()
    for split in range(2):
        post = jax.tree.map(lambda leaf, split=split: leaf[split], together.posterior)
        assert_allclose(settings_of(post), settings_of(tuned(x[split], y[split]).posterior), 0.02)


@pytest.mark.slow
def test_a_classifier_gets_a_variance_for_each_scale():
    fitted = posterior.gauss_newton(NET, NET.init(KEY, TRAIN[0]), TRAIN, structure="diagonal")
    post = posterior.tune(fitted).posterior

    def evidence(logs):
        return posterior.log_evidence(posterior.laplace(fitted, prior_variance=jax.numpy.exp(logs)))

    assert abs(jax.grad(evidence)(np.log(post.prior_variance))).max() < 0.05
    assert len(set(post.prior_variance.tolist())) == 3
    assert post.noise_variance is None


def test_an_edge_is_never_silent():
    with pytest.warns(RuntimeWarning, match="no peak in the prior variance of Dense_0/kernel"):
        assert posterior.tune(curvature(), prior_mean=TRUE).at_edge
    with pytest.warns(RuntimeWarning, match="0.01 is the greatest of prior_variances"):
        assert posterior.tune(curvature(), prior_variances=[1e-3, 1e-2]).at_edge


@pytest.mark.rounding
@pytest.mark.slow
def test_a_peak_that_float32_cannot_reach_is_refused():
    x = np.float32(np.repeat(X[:, :1], 6, axis=1))
    options = {"likelihood": "gaussian", "structure": "kernel"}
    fitted = posterior.gauss_newton(LINEAR, TRUE, (x, x @ KERNEL + 1e-5 * Y[::-1]), **options)
    with pytest.raises(jaxgibbs.IllConditionedError, match="jax_enable_x64"):
        posterior.tune(fitted)
    assert np.isnan(settings_of(jax.jit(posterior.tune)(fitted).posterior)).all()


def test_wrong_noises():
    with pytest.raises(ValueError, match='noise must be "shared" or "each"'):
        posterior.tune(curvature(), noise=0.1)
    with pytest.raises(ValueError, match="each of the 2 outputs"):
        posterior.laplace(curvature(), noise_variance=[1, 2, 3])
    with pytest.raises(ValueError, match="must be positive"):
        posterior.laplace(curvature(), noise_variance=[1, 0])
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lambda each: posterior.tune(each, (X, Y)))(curvature())
