"""Logistic regression on several labels, for which all is known in float64."""

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from jaxgibbs import networks, plot, posterior
from support import KEY, TRAIN, linear

X, Y = TRAIN[0], np.eye(3)[TRAIN[1]][:, :2]
NET, OPTIONS = linear(2), {"likelihood": "bernoulli", "groups": [""]}


def newton(weights):
    """For each label, the posterior's mean after one step, and its covariance."""
    p = special.expit(X @ weights)
    covariances = [np.linalg.inv((X.T * (q * (1 - q))) @ X + np.eye(4)) for q in p.T]
    slopes = X.T @ (Y - p) - weights
    return weights + np.einsum("lab,bl->al", covariances, slopes), np.array(covariances)


@pytest.fixture(scope="module")
def near_mode():
    weights = np.zeros((4, 2))
    for _ in range(3):
        weights, _ = newton(weights)
    return weights


@pytest.mark.parametrize("structure", ["dense", "kernel"])
def test_the_posterior_and_its_predictions(structure, near_mode):
    variables = {"params": np.float32(near_mode)}
    curvature = posterior.gauss_newton(NET, variables, (X, Y), structure=structure, **OPTIONS)
    post, (mean, covariances) = posterior.gibbs(curvature), newton(near_mode)
    assert_allclose(post.mean["params"], mean, atol=1e-4)
    found, variance = posterior.predict(post, X), np.einsum("ia,lab,ib->il", X, covariances, X)
    assert_allclose(found.variance, variance, rtol=1e-3)
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    logits = (X @ mean)[..., None] + np.sqrt(variance)[..., None] * nodes
    expected = special.expit(logits) @ weights / weights.sum()
    assert_allclose(found.probabilities, expected, atol=1e-3)
    probit = special.expit(X @ mean / np.sqrt(1 + np.pi / 8 * variance))
    assert_allclose(posterior.predict(post, X, link="probit").probabilities, probit, atol=1e-4)
    drawn = posterior.predict_by_sampling(KEY, post, X, draws=4000)
    assert_allclose(drawn.probabilities, expected, atol=0.02)

    loss = -stats.bernoulli.logpmf(Y, special.expit(X @ near_mode)).sum()
    volume = np.linalg.slogdet(covariances)[1].sum() / 2
    evidence = volume - loss - (near_mode**2).sum() / 2
    assert_allclose(posterior.log_evidence(posterior.laplace(curvature)), evidence, rtol=1e-4)
    assert_allclose(posterior.log_evidence(post), evidence, rtol=1e-2)


def test_scores_count_each_label():
    p = np.random.default_rng(0).uniform(size=(50, 2))
    prediction = posterior.LabelPrediction(*np.float32([0 * p, 0 * p, special.logit(p)]))
    found = posterior.scores(prediction, Y)
    assert_allclose(found.nll, -stats.bernoulli.logpmf(Y, p).sum(axis=1).mean(), rtol=1e-5)
    assert_allclose(found.brier, 2 * ((p - Y) ** 2).mean(), rtol=1e-5)
    assert_allclose(found.accuracy, ((p > 0.5) == Y).mean(), rtol=1e-6)
    assert plot.reliability(prediction, Y).axes[0].get_ylabel() == "accuracy"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:tune stopped")
def test_one_logit_is_tuned_and_trained_as_two_classes_are():
    net, data = networks.mlp((5, 1)), (X, Y[:, 0])
    variables = net.init(KEY, X)
    two = net._replace(
        apply=lambda v, x: networks.Layers(logits=net.apply(v, x)["logits"] * np.float32([[0, 1]]))
    )
    scores = []
    for each, likelihood in [(net, "bernoulli"), (two, "categorical")]:
        curvature = posterior.gauss_newton(each, variables, data, likelihood=likelihood)
        options = {"optimizer": optax.adam(0.05), "epochs": 20, "batch_size": 25}
        fitted = posterior.variational(KEY, each, variables, data, likelihood=likelihood, **options)
        posts = posterior.tune(curvature, data, alphas=0).posterior, fitted
        scores.append([posterior.scores(posterior.predict(post, X), data[1]) for post in posts])
    assert_allclose(*scores, atol=1e-3)
