"""In float32 a result is within 1% or refused, and what is well within reach is not refused."""

import contextlib

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgibbs import gaussian, multiscale
from oracles import gaussian_literal, gaussian_objective, relative_error, selection_matrices

pytestmark = pytest.mark.rounding

SIZE, BLOCKS = 12, (4, 4, 4)
COLLINEAR = np.full((100, 2), 1000.0)


def jacobians(rng):
    noise = rng.normal(size=(2 * SIZE, SIZE))
    rotation = np.linalg.qr(rng.normal(size=(SIZE, SIZE)))[0]
    yield noise * (np.arange(2 * SIZE) < 3)[:, None]
    yield 1 + 0.01 * noise
    yield (noise * np.logspace(0, -5, SIZE)) @ rotation
    yield np.tile(noise[:, :4], 3)


@pytest.mark.parametrize(
    ("route", "form", "reach"),
    [
        ("decimation", "quadratic", 1e4),
        ("pooling", "quadratic", 1e4),
        ("decimation", "least squares", 1e6),
        ("pooling", "least squares", 1e5),  # at alpha 1 the true error is 1% by 1e6
    ],
)
def test_accurate_or_refused(route, form, reach):
    rng, scales, matrices = np.random.default_rng(0), gaussian.decimation(BLOCKS), None
    if route == "pooling":
        scales = gaussian.average_pooling((SIZE,), depth=3)
        matrices = [np.array(step.matrix, float) for step in scales.steps]
    moments = rng.normal(size=SIZE), np.eye(SIZE)
    prior, refusals = gaussian.from_covariance(moments[0], 1.0), []
    for jacobian in jacobians(rng):
        jacobian = jacobian / np.linalg.norm(jacobian, 2)
        target = jacobian @ rng.normal(size=SIZE) + 0.01 * rng.normal(size=2 * SIZE)
        hessian, linear = jacobian.T @ jacobian, jacobian.T @ target
        energy = gaussian.Quadratic(hessian, linear)
        if form == "least squares":
            energy = gaussian.LeastSquares(jacobian, target)
        for kappa in np.logspace(2, 10, 17):
            for alpha in (0, 0.6, 1):
                schedule = multiscale.schedule(1 / kappa, alpha, 3)
                try:
                    found = multiscale.min_relative_entropy(energy, prior, schedule, scales)
                except ValueError as error:
                    refusals.append((kappa, str(error)))
                    continue
                steps = matrices or selection_matrices(BLOCKS)
                truth = gaussian_literal(
                    hessian, linear, moments, 1 / kappa, [1 - alpha] * 2, steps
                )
                assert relative_error(found.distribution.mean, truth[0]) < 0.01
                assert relative_error(found.distribution.covariance, truth[1]) < 0.01
    assert refusals
    assert all(kappa > reach and "jax_enable_x64" in message for kappa, message in refusals)


def test_collinear_inputs_need_the_square_root_form():
    prior = gaussian.from_covariance(np.zeros(2), 1.0)
    with pytest.raises(ValueError, match=r"jax_enable_x64.*LeastSquares"):
        gaussian.gibbs(gaussian.Quadratic(COLLINEAR.T @ COLLINEAR), prior)
    found = gaussian.gibbs(gaussian.LeastSquares(COLLINEAR), prior)
    assert_allclose(found.covariance, [[0.5, -0.5], [-0.5, 0.5]], atol=1e-3)


def test_widening_a_float32_hessian_does_not_hide_its_rounding():
    jacobian = COLLINEAR + np.random.default_rng(0).normal(size=(100, 2)) / 100
    hessian = jacobian.T @ jacobian
    with jax.enable_x64():
        prior = gaussian.from_covariance(np.zeros(2), 1.0)
        found = gaussian.gibbs(gaussian.Quadratic(hessian), prior)
        assert_allclose(found.covariance, np.linalg.inv(hessian + np.eye(2)), rtol=1e-6)
        with pytest.raises(ValueError, match="float32"):
            gaussian.gibbs(gaussian.Quadratic(hessian.astype(np.float32)), prior)
        problem = gaussian.Quadratic(hessian.astype(np.float32)), prior, [1.0]
        with pytest.raises(ValueError, match="float32"):
            multiscale.min_relative_entropy(*problem, gaussian.decimation((2,)), mean_energy=1.0)


def test_a_free_energy_lost_to_rounding_is_refused():
    """The last coordinate explains away the first, whose curvature is then rounding alone."""
    jacobian, prior = np.array([[1.1e4, 0.7e4]]), gaussian.from_covariance(np.zeros(2), 1.0)
    problem = prior, multiscale.schedule(1.0, 1.0, 2), gaussian.decimation((1, 1))
    with pytest.raises(ValueError, match="free energy"):
        multiscale.min_relative_entropy(gaussian.Quadratic(jacobian.T @ jacobian), *problem)
    found = multiscale.min_relative_entropy(gaussian.LeastSquares(jacobian), *problem)
    expected = (np.log1p(0.7e4**2) + 1.1e4**2 / (1 + 0.7e4**2)) / 2
    assert_allclose(found.free_energy, expected, rtol=1e-3)


@pytest.mark.parametrize("temperature", [1e-3, 3e-6, 1e-6, 3e-7])
def test_a_distant_prior_mean_gives_an_accurate_answer_or_none(temperature):
    centre, curvature = np.array([1234.5, -987.6]), np.array([1.3, 0.7])
    problem = gaussian.Quadratic(np.diag(curvature)), gaussian.from_covariance(centre, 1.0)
    schedule, share = (
        multiscale.schedule(temperature, 0.0, 2),
        temperature / (curvature + temperature),
    )
    with contextlib.suppress(ValueError) if temperature < 1e-3 else contextlib.nullcontext():
        found = multiscale.min_relative_entropy(*problem, schedule, gaussian.decimation((1, 1)))
        expected = (share * curvature * centre**2 - temperature * np.log(share)).sum() / 2
        assert_allclose(found.free_energy, expected, rtol=0.01)
        assert relative_error(found.distribution.mean, share * centre) < 0.01


def test_units_of_very_different_size_are_no_reason_to_refuse():
    units, correlation = np.logspace(-8, 8, SIZE), 0.5 + 0.5 * np.eye(SIZE)
    prior = gaussian.from_covariance(units, correlation * np.outer(units, units))
    found = gaussian.gibbs(gaussian.Quadratic(units**-2), prior)
    expected = np.linalg.inv(np.linalg.inv(correlation) + np.eye(SIZE))
    assert_allclose(found.covariance / np.outer(units, units), expected, atol=1e-5)


@pytest.mark.parametrize("temperature", [1e-3, 1e3, 1e9])
def test_the_free_energy_keeps_its_digits_at_any_temperature(temperature):
    rng = np.random.default_rng(1)
    jacobian, linear = rng.normal(size=(20, SIZE)), rng.normal(size=SIZE)
    hessian, moments = jacobian.T @ jacobian, (np.zeros(SIZE), np.eye(SIZE))
    steps, temperatures = selection_matrices(BLOCKS), temperature * np.array([1, 1, 2])
    truth = gaussian_literal(hessian, linear, moments, temperature, [0.5, 0.5], steps)
    found = multiscale.min_relative_entropy(
        gaussian.Quadratic(hessian, linear),
        gaussian.from_covariance(moments[0], 1.0),
        multiscale.schedule(temperature, 0.5, 3),
        gaussian.decimation(BLOCKS),
    )
    expected = gaussian_objective(*truth, hessian, linear, moments, temperatures, steps)
    assert_allclose(found.free_energy, expected, rtol=1e-4)


@pytest.mark.parametrize("form", ["quadratic", "least squares"])
def test_large_weights_and_small_residuals_give_accurate_energies_or_none(form):
    rng, outcomes = np.random.default_rng(2), []
    for size in np.logspace(0, 6, 60):
        jacobian = rng.normal(size=(2 * SIZE, SIZE))
        target = jacobian @ (size * rng.normal(size=SIZE)) + rng.normal(size=2 * SIZE)
        hessian, weights = jacobian.T @ jacobian, np.linalg.lstsq(jacobian, target)[0]
        least = ((jacobian @ weights - target) ** 2).sum() / 2
        energy = gaussian.Quadratic(hessian, target @ jacobian, target @ target / 2)
        if form == "least squares":
            energy = gaussian.LeastSquares(jacobian, target)
        with contextlib.suppress(ValueError):
            found = multiscale.max_entropy(energy, [0.1], gaussian.decimation((SIZE,))).free_energy
            outcomes.append(found / (least + np.linalg.slogdet(hessian / (0.2 * np.pi))[1] / 20))
        with contextlib.suppress(ValueError):
            found = gaussian.mean_energy(gaussian.from_covariance(weights, 0.01), energy)
            outcomes.append(found / (least + np.trace(hessian) / 200))
    assert 20 < len(outcomes) < 120
    assert_allclose(outcomes, 1, rtol=0.01)


def test_a_diagonal_hessian_that_nearly_cancels_the_prior_is_refused():
    prior = gaussian.from_covariance(np.zeros(2), 1.0)
    found = gaussian.gibbs(gaussian.Quadratic(np.array([1e12, -0.999]), 1.0), prior)
    assert_allclose([found.mean, found.covariance], [[1e-12, 1000]] * 2, rtol=1e-2)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        gaussian.gibbs(gaussian.Quadratic(np.array([1e12, -0.999999]), 1.0), prior)
