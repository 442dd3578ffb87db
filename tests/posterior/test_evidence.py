"""The evidence where its expansion fails, and its derivatives where rounding would spoil them."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import jaxgibbs
from jaxgibbs import gaussian, multiscale, networks, posterior
from jaxgibbs.posterior import _predict
from jaxgibbs.posterior._structures import _dense
from support import KEY, TEST, TRAIN

X, Y = TRAIN
LINEAR = networks.from_linen(nn.Dense(3, use_bias=False))
CONFIDENT = {"params": {"kernel": 8 * np.eye(4, 3, dtype=np.float32)}}


@functools.cache
def confidently_wrong(structure):
    return posterior.gauss_newton(LINEAR, CONFIDENT, TRAIN, structure=structure)


@pytest.mark.parametrize("structure", ["dense", "kernel"])
def test_a_classifiers_evidence_is_below_its_likelihood_or_refused(structure):
    curvature, refused = confidently_wrong(structure), 0
    for variance in np.logspace(-3, 3, 7):
        try:
            post = posterior.gibbs(curvature, prior_mean=CONFIDENT, prior_variance=variance)
        except ValueError as error:
            refused += "expansion of the loss does not hold" in str(error)
            continue
        log_probs = special.log_softmax(X @ np.asarray(post.mean["params"]["kernel"]), axis=1)
        assert posterior.log_evidence(post) < log_probs[np.arange(50), Y].sum() < 0
    assert 0 < refused < 7


def test_tuning_does_not_climb_an_expansion_that_falls_without_end():
    curvature = confidently_wrong("dense")
    tune = functools.partial(
        posterior.tune, curvature, solver=posterior.gibbs, prior_mean=CONFIDENT
    )
    post = tune().posterior
    assert posterior.log_evidence(post) < 0
    before, after = (
        posterior.scores(posterior.predict(each, TEST[0]), TEST[1])
        for each in (posterior.plain(curvature), post)
    )
    assert after.accuracy >= before.accuracy - 0.05
    with pytest.raises(ValueError, match="expansion of the loss does not hold"):
        tune(prior_variances=1e3)
    assert tune(TEST, prior_variances=1e3, temperatures=1).posterior.temperature == 0


def test_evidence_that_still_rises_towards_refused_priors_has_no_best():
    """The network is right with confidence, so the expansion lets a prior pull it to zero."""
    labels = (X @ CONFIDENT["params"]["kernel"]).argmax(axis=1)
    curvature = posterior.gauss_newton(LINEAR, CONFIDENT, (X, labels))
    tune = functools.partial(posterior.tune, curvature, solver=posterior.gibbs)
    assert posterior.log_evidence(tune(prior_variances=100).posterior) < 0
    with pytest.raises(ValueError, match="expansion of the loss does not hold"):
        tune(prior_variances=[0.01, 100])


def test_only_ill_conditioning_is_taken_for_ill_conditioning(monkeypatch):
    def fail(*arguments, **options):
        calls.append(arguments)
        raise ValueError("another fault")

    curvature = confidently_wrong("dense")
    for module, name in [(_predict, "moments"), (_dense, "_solved")]:
        calls = []
        monkeypatch.setattr(module, name, fail)
        with pytest.raises(ValueError, match="another fault"):
            posterior.tune(curvature, TEST)
        assert len(calls) == 1
    energy = gaussian.Quadratic(np.full((2, 2), 1e8, np.float32))
    with pytest.raises(jaxgibbs.IllConditionedError):
        gaussian.gibbs(energy, gaussian.from_covariance(np.zeros(2, np.float32), 1.0))


@pytest.mark.parametrize("scale", [1.0, 1000.0], ids=["by Cholesky", "by QR"])
@pytest.mark.newest
def test_the_gradient_of_the_evidence_survives_jit(scale):
    """Inputs (scale, scale, 0) make a Hessian whose one eigenvalue is 200 scale^2 / noise."""
    net, x = networks.from_linen(nn.Dense(1, use_bias=False)), np.tile([scale, scale, 0], (100, 1))
    variables, y = {"params": {"kernel": np.zeros((3, 1), np.float32)}}, np.linspace(-1, 1, 100)

    def evidence(variance, noise):
        options = {"likelihood": "gaussian", "noise_variance": noise, "batch_size": 50}
        curvature = posterior.gauss_newton(net, variables, (x, y), **options)
        return posterior.log_evidence(posterior.laplace(curvature, prior_variance=variance))

    gain = 2.0 * 200 * scale**2 / 0.5
    share = gain / (1 + gain) / 2
    expected = -share / 2.0, (share - 50) / 0.5 + y @ y / (2 * 0.5**2)
    assert_allclose(jax.jit(jax.grad(evidence, (0, 1)))(2.0, 0.5), expected, rtol=2e-3)


@pytest.mark.slow
def test_second_derivatives_in_alpha_are_right_or_nan():
    hessian, prior = np.array([[3.0, 1], [1, 2]]), gaussian.from_covariance(np.zeros(2), 1.0)

    def free_energy(alpha):
        schedule, scales = multiscale.schedule(1.0, alpha, 2), gaussian.decimation((1, 1))
        energy = gaussian.Quadratic(hessian)
        return multiscale.min_relative_entropy(energy, prior, schedule, scales).free_energy

    # It is a constant plus log(1 + c t) / 2t, for the tilt t and the curvature c that is left.
    c, t = 3 - 1 / 3, 0.5
    second = np.log1p(c * t) / t**3 - c / (t**2 * (1 + c * t)) - c**2 / (2 * t * (1 + c * t) ** 2)
    slopes = jax.jit(jax.value_and_grad(jax.grad(free_energy)))
    assert_allclose(slopes(0.5)[1], second, rtol=1e-4)
    assert_allclose(slopes(1.0), (c**2 / 4, np.nan), rtol=1e-4)

    def relative_entropy(alpha):
        schedule, scales = multiscale.schedule(1.0, alpha, 2), gaussian.decimation((1, 1))
        found = multiscale.min_relative_entropy(
            gaussian.Quadratic(hessian), prior, schedule, scales
        )
        return multiscale.relative_entropy(found.distribution, prior, schedule, scales)

    assert np.isfinite(jax.vmap(jax.grad(relative_entropy))(np.array([0.5, 1]))).tolist() == [1, 0]

    net = networks.mlp((2, 3))
    curvature = posterior.gauss_newton(net, net.init(KEY, X), TRAIN, structure="kernel")

    def evidence(alpha):
        return posterior.log_evidence(posterior.gibbs(curvature, prior_variance=0.01, alpha=alpha))

    first, second = jax.jit(lambda a: jax.jvp(jax.jacfwd(evidence), (a,), (1.0,)))(1.0)
    assert np.isfinite(first)
    assert np.isnan(second)
