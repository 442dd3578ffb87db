"""Class probabilities against quadrature, and against plain Monte Carlo in float64."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import weight_space
from jaxgibbs import networks, posterior
from jaxgibbs.posterior import _softmax_integral
from support import KEY, NET, TEST, TRAIN


def by_monte_carlo(means, covariances):
    """Its standard error is below 0.002."""
    draw = functools.partial(np.random.default_rng(0).multivariate_normal, check_valid="ignore")
    pairs = zip(means, covariances, strict=True)
    return [special.softmax(draw(*pair, 70_000), axis=1).mean(axis=0) for pair in pairs]


@pytest.mark.parametrize("prior_variance", [1.0, 1e5])
@pytest.mark.newest
def test_variance_that_all_logits_share_moves_no_probability(prior_variance):
    x, y = TRAIN[0], TRAIN[1] % 2
    kernel, bias = np.float32([[0, -1], [0, 2], [0, -1], [0, 0]]), np.zeros(2, np.float32)
    variables = {"params": {"kernel": kernel, "bias": bias}}
    curvature = posterior.gauss_newton(networks.from_linen(nn.Dense(2)), variables, (x, y))
    post = posterior.laplace(curvature, prior_variance=prior_variance)

    # Logistic regression on the gap between the two logits, whose prior is twice as wide.
    read, gaps = np.c_[x, np.ones(50)], x @ kernel[:, 1]
    precision = read.T * stats.logistic.pdf(gaps) @ read + np.eye(5) / (2 * prior_variance)
    spreads = np.sqrt((read @ np.linalg.inv(precision) * read).sum(axis=1))
    nodes, weights = special.roots_hermitenorm(100)
    expected = special.expit(gaps[:, None] + spreads[:, None] * nodes) @ weights / weights.sum()
    assert_allclose(posterior.predict(post, x).probabilities[:, 1], expected, atol=1e-3)

    mean, variance, found = posterior.predict(post, x, link="probit")
    formula = special.log_softmax(mean / np.sqrt(1 + variance * np.pi / 8), axis=1)
    assert_allclose(found, formula, atol=1e-5)
    with pytest.raises(ValueError, match="link must be"):
        posterior.predict(post, x, link="mc")


@pytest.mark.parametrize(
    ("structure", "alpha"), [("dense", 0.5), ("kernel", 0.5), ("kernel", 1.0), ("diagonal", 0.0)]
)
def test_probabilities_are_the_integral_over_the_posterior(structure, alpha):
    variables, x = NET.init(KEY, TRAIN[0]), TEST[0]
    curvature = posterior.gauss_newton(NET, variables, TRAIN, structure=structure)
    energy = weight_space.expanded(NET, variables, TRAIN, curvature.groups)
    if structure == "diagonal":
        energy = energy._replace(hessian=np.diag(np.diag(energy.hessian)))
    truth = weight_space.solved(energy, move=False, prior_variance=9.0, alpha=alpha)
    outputs, jacobian = weight_space.linearized(NET, variables, x, curvature.groups)
    expected = by_monte_carlo(outputs, jacobian @ truth.covariance @ jacobian.swapaxes(1, 2))

    post = posterior.laplace(curvature, prior_variance=9.0, alpha=alpha)
    found = posterior.predict(post, x).probabilities
    assert_allclose(found, expected, atol=0.01)
    assert_array_equal(posterior.predict(post, x).probabilities, found)


@pytest.mark.parametrize(("classes", "rank"), [(10, 10), (10, 1), (40, 40)])
def test_the_rule_holds_at_any_variance_and_rank(classes, rank):
    rng, scales = np.random.default_rng(1), np.array([0, 0.1, 1, 3, 30, 1000])[:, None]
    factors = scales[..., None] * rng.normal(size=(6, classes, rank)) / rank**0.5
    means = np.maximum(scales, 1) * rng.normal(size=(6, classes))
    gaps = np.float32(_softmax_integral.gaps(factors))

    @jax.jit
    def rule(means, gaps):
        covariances = gaps @ gaps.mT
        roots, _ = _softmax_integral.roots(covariances, 0 * covariances)
        return _softmax_integral.log_probabilities(
            means, roots, _softmax_integral.points_for(classes)
        )

    found = rule(np.float32(means), gaps)
    assert np.isfinite(found).all()
    assert_allclose(np.exp(found), by_monte_carlo(means, factors @ factors.mT), atol=0.02)


def test_probabilities_have_their_true_gradient(float64):
    curvature = posterior.gauss_newton(NET, NET.init(KEY, TRAIN[0]), TRAIN, structure="diagonal")

    @jax.jit
    @jax.value_and_grad
    def nll(variance):
        post = posterior.laplace(curvature, prior_variance=variance)
        return posterior.scores(posterior.predict(post, TEST[0]), TEST[1]).nll

    assert_allclose(nll(2.0)[1], (nll(2.001)[0] - nll(1.999)[0]) / 0.002, rtol=1e-4)
