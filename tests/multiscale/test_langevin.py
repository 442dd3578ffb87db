"""The sampler against the Gaussian solver, quadrature and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal

from jaxgibbs import gaussian, multiscale
from jaxgibbs.multiscale._langevin import _mixing
from support import KEY

pytestmark = pytest.mark.filterwarnings("ignore:The chains have not mixed")
PAIR = gaussian.from_covariance(0.0, np.ones(2)), gaussian.decimation((1, 1))
RNG = np.random.default_rng(0)
JACOBIAN, TARGET, MIXING = RNG.normal(size=(8, 6)), 2 * RNG.normal(size=8), RNG.normal(size=(6, 6))


def curved(w):
    return (w[1] * jnp.tanh(w[0]) - 1.5) ** 2 / 2


def quadratic(w):
    return jnp.square(JACOBIAN @ w - TARGET).sum() / 2


def of_pair(alpha, temperature=0.25, **options):
    schedule = multiscale.schedule(temperature, alpha, 2)
    options = {"chains": 256, "steps": 12_000, "draws": 200, "check_bias": True} | options
    return multiscale.langevin(KEY, curved, PAIR[0], schedule, PAIR[1], **options)


def quadrature(alpha):
    """The means of both squares and of the energy."""
    first, second = np.meshgrid(*[np.linspace(-8, 8, 801)] * 2, indexing="ij")
    energy = (second * np.tanh(first) - 1.5) ** 2 / 2
    given_first = np.exp(-(second**2) / 2 - energy / 0.25)
    joint = np.exp(-(first**2) / 2) * given_first / given_first.sum(axis=1, keepdims=True) ** alpha
    return [np.average(each, weights=joint) for each in (first**2, second**2, energy)]


def test_the_quadrature_is_the_known_one():
    np.testing.assert_allclose(quadrature(0.5), [1.3689, 2.1671, 0.3104], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [0, 0.5, 0.9, 1])
def test_a_curved_energy_agrees_with_quadrature(alpha):
    found = of_pair(alpha)
    moments = [*np.square(found.draws).mean(axis=(0, 1)), found.energies.mean()]
    np.testing.assert_allclose(moments, quadrature(alpha), rtol=0.06)
    assert not found.diverged.any()
    assert (found.ratio == 1) == (alpha == 0)


@pytest.mark.slow
def test_too_high_a_ratio_shows_in_the_temperatures_and_in_the_bias():
    with pytest.warns(multiscale.MixingWarning, match="temperature was off"):
        found = of_pair(0.9, ratio=0.3, step_size=0.3)
    assert found.temperature_errors[0] < -0.1 < 0.1 < found.temperature_errors[1]
    assert found.bias.mean[0] > 5 * found.bias.standard_error[0]
    exact = of_pair(0, ratio=1.0, step_size=0.1)
    assert abs(exact.bias.mean[0]) < 3 * exact.bias.standard_error[0]


@pytest.mark.slow
def test_failures_are_marked():
    with pytest.warns(multiscale.MixingWarning, match="256 of 256 chains diverged"):
        found = of_pair(0, ratio=1.0, step_size=50.0)
    assert np.isnan(found.draws).all()
    # At this temperature no chain crosses between the two modes.
    with pytest.warns(multiscale.MixingWarning, match="have not mixed"):
        found = of_pair(0, temperature=0.01)
    assert not found.mixed
    assert found.r_hat[0] < 1.05 < 2 < found.r_hat[1]
    groups = found.to_arviz()
    assert groups["posterior"]["w"].shape == (256, 200, 2)
    assert {each.shape for each in groups["sample_stats"].values()} == {(256, 200)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scales", "cases"),
    [
        (gaussian.decimation((2, 2, 2)), [(1, 0), (1e-4, 0), (1, 0.5), (1, 1), (1, [0, 0.7])]),
        (gaussian.average_pooling((6,), depth=3), [(1, 0.5)]),
    ],
    ids=["decimation", "pooling"],
)
def test_quadratic_energies_agree_with_the_solver_at_three_scales(scales, cases):
    prior = gaussian.from_covariance(np.ones(6), MIXING @ MIXING.T / 12 + np.eye(6) / 2)
    for temperature, alpha in cases:
        problem = prior, multiscale.schedule(temperature, alpha, 3), scales
        found = multiscale.langevin(KEY, quadratic, *problem, chains=128, steps=10_000, draws=200)
        exact = multiscale.min_relative_entropy(gaussian.LeastSquares(JACOBIAN, TARGET), *problem)
        offsets = np.asarray(found.draws).reshape(-1, 6) - np.asarray(exact.distribution.mean)
        white = offsets @ np.asarray(exact.distribution.precision_root).T
        np.testing.assert_allclose(white.mean(axis=0), 0, atol=0.08)
        np.testing.assert_allclose(np.cov(white.T), np.eye(6), atol=0.1)


def test_the_diagnostics_of_an_autoregression():
    values = signal.lfilter([1], [1, -0.8], np.random.default_rng(1).normal(size=(8, 50_100)))[
        :, 100:
    ]
    size, r_hat = jax.jit(_mixing.effective_size), jax.jit(_mixing.r_hat)
    np.testing.assert_allclose(size(values), 400_000 * 0.2 / 1.8, rtol=0.1)
    assert r_hat(values) < 1.01
    apart = values / values.std() + (-1.0) ** np.arange(8)[:, None]
    np.testing.assert_allclose(r_hat(apart), np.sqrt(1 + 16 / 15), rtol=0.03)
    assert r_hat(values * (1 + 3 * (np.arange(8)[:, None] % 2))) > 1.1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"energy": jnp.square}, "must return a scalar"),
        ({"energy": gaussian.Quadratic(np.eye(2), np.ones(2))}, "exact answer"),
        ({"steps": 66}, "at least 67 steps"),
        ({"start": np.zeros(3)}, "start must have shape"),
        ({"step_size": -1}, "step_size must be positive"),
        ({"draws": 10**12, "steps": 10**13}, "Keep fewer with draws="),
    ],
)
def test_bad_input_is_named(changes, message):
    arguments = {"energy": curved, "prior": PAIR[0], "temperatures": [1, 1], "scales": PAIR[1]}
    with pytest.raises((TypeError, ValueError, MemoryError), match=message):
        multiscale.langevin(KEY, **arguments | changes)


@pytest.mark.parametrize("alpha", [0.3, 0.8])
def test_alpha_moves_the_mean_as_a_narrower_prior_would(alpha):
    scales, shares = gaussian.decimation((2, 2, 2)), (1 - alpha) ** np.repeat([2, 1, 0], 2)
    prior, schedule = (
        gaussian.from_covariance(0.0, np.full(6, 0.7)),
        multiscale.schedule(2, alpha, 3),
    )
    energy = gaussian.LeastSquares(JACOBIAN, TARGET)
    found = multiscale.min_relative_entropy(energy, prior, schedule, scales).distribution
    precision = JACOBIAN.T @ JACOBIAN / 2 + np.diag(1 / (0.7 * shares))
    np.testing.assert_allclose(
        found.mean, np.linalg.solve(precision, JACOBIAN.T @ TARGET / 2), atol=1e-5
    )
    assert (found.variance[:2] > 1.2 * np.diag(np.linalg.inv(precision))[:2]).all()
