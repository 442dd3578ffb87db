"""The bounds, on a network of width 1 whose weights and training sets can all be listed."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from jaxgibbs import bounds, discrete, multiscale, networks

DEPTH, NORMS = 3, {"input_norm": 1.0, "target_norm": 2.0}
WEIGHTS = np.array(list(itertools.product([-1 / DEPTH, 0, 1 / DEPTH], repeat=DEPTH)))
X, Y = np.array([1.0, 0.5]), np.array([1.9, 0.1])  # two equally likely examples
SCALES, LOG_Q = discrete.decimation((3,) * DEPTH), np.full(len(WEIGHTS), -np.log(len(WEIGHTS)))
C = 2 * np.sqrt(2) * np.e * (np.e + 2)


def hidden_values():
    """Over (depth + 1, weights, example)."""
    values = [np.tile(X, (len(WEIGHTS), 1))]
    for layer in WEIGHTS.T:
        values.append(values[-1] + np.tanh(layer[:, None] * values[-1]))
    return np.array(values)


LOSSES = (hidden_values()[-1] - Y) ** 2
RISKS = LOSSES.mean(axis=1)


@jax.jit
def posteriors(training_risks, temperatures):
    def one(energy):
        log_p = multiscale.min_relative_entropy(energy, LOG_Q, temperatures, SCALES).distribution
        return log_p, multiscale.kl_by_scale(log_p, LOG_Q, SCALES)

    return jax.vmap(one)(training_risks)


def learn(n, temperatures):
    """The mean training risk, population risk and divergences, over every training set of n."""
    counts = np.arange(n + 1)
    chances = stats.binom.pmf(counts, n, 0.5)
    training_risks = np.stack([counts, n - counts], axis=1) @ LOSSES.T / n
    log_p, kls = map(np.asarray, posteriors(training_risks, np.asarray(temperatures, float)))
    p = np.exp(log_p)
    return chances @ (p * training_risks).sum(axis=1), chances @ p @ RISKS, chances @ kls


@given(st.integers(0, 2**32).map(np.random.default_rng), st.floats(0.01, 10))
def test_lemma_1_on_the_residual_network(rng, size):
    kernels = [np.linalg.qr(rng.normal(size=(4, 4)))[0] / 6 for _ in range(6)]
    params = {f"Dense_{i}": {"kernel": kernel} for i, kernel in enumerate(kernels)}
    x = size * rng.normal(size=(1, 4))
    layers = np.vstack([x, *networks.residual(6).apply({"params": params}, x).values()])
    changes = np.linalg.norm(np.diff(layers, axis=0), axis=1)
    assert 0 < changes.max() <= bounds.layer_change(np.linalg.norm(x), 6)


def test_lemma_1_is_nearly_reached():
    params = {f"Dense_{i}": {"kernel": np.eye(1) / 50} for i in range(50)}
    *_, before, last = networks.residual(50).apply({"params": params}, np.array([[0.01]])).values()
    assert 0.96 < (last - before).item() / bounds.layer_change(0.01, 50) < 1


def test_the_constant_covers_each_layers_change_in_the_loss():
    """The step of the proof that sets C: that change lies within C / (sqrt(2) d)."""
    changes = np.diff((hidden_values() - Y) ** 2, axis=0)
    rate = bounds.generalization_gap([1.0] * DEPTH, 1, **NORMS)
    assert_allclose(rate, C, rtol=1e-6)
    assert abs(changes).max() < rate / (np.sqrt(2) * DEPTH)


@pytest.mark.parametrize("n", [1, 2000])
@pytest.mark.parametrize("temperatures", [(1e-3, 0, 0), (0.1, 0.1, 0.1), (1e-3, 1, 10)])
def test_theorem_4(n, temperatures):
    training_risk, risk, kls = learn(n, temperatures)
    bound = bounds.generalization_gap(kls, n, **NORMS)
    assert 0 < risk - training_risk < bound
    assert bound <= bounds.generalization_gap(kls, n, **NORMS, temperatures=temperatures)
    assert risk - training_risk < bounds.hoeffding(kls[0], n, **NORMS)


@pytest.mark.parametrize("slack", [0.0, 0.05, 0.3])
def test_theorems_5_and_6(slack):
    n, nearly_best = 2000, RISKS - RISKS.min() <= slack
    comparator = special.log_softmax(np.where(nearly_best, 0, -np.inf))
    kls = multiscale.kl_by_scale(comparator, LOG_Q, SCALES)
    _, risk, _ = learn(n, bounds.optimal_temperatures(kls, n, **NORMS))
    bound = bounds.excess_risk(kls, n, **NORMS)
    assert risk - RISKS[nearly_best].mean() < bound
    assert risk - RISKS.min() < bounds.excess_risk(kls, n, **NORMS, slack=slack) == bound + slack
    gain = bounds.excess_risk_gain(kls, n, **NORMS)
    assert gain > 0
    assert_allclose(bounds.single_scale(kls[0], n, **NORMS) - bound, gain, rtol=1e-4)


def test_the_optimal_temperatures_minimise_the_bound():
    kls, n = np.array([9.0, 2.0, 0.5]), 100

    def bound(log_temperatures):
        s = np.exp(log_temperatures)
        return (s * kls + C**2 / (4 * DEPTH**2 * n * s)).sum()

    best = optimize.minimize(bound, np.zeros(3), options={"gtol": 1e-9})
    temperatures = bounds.optimal_temperatures(kls, n, **NORMS)
    assert_allclose(temperatures, np.exp(best.x), rtol=1e-5)
    assert_allclose(bounds.excess_risk(kls, n, **NORMS), best.fun, rtol=1e-6)
    kls[2] = 0
    temperatures = bounds.optimal_temperatures(kls, n, **NORMS)
    assert temperatures[2] == np.inf
    at_best = bounds.generalization_gap(kls, n, **NORMS, temperatures=temperatures)
    assert_allclose(at_best, bounds.excess_risk(kls, n, **NORMS), rtol=1e-6)


def test_a_scale_without_divergence_spoils_no_gradient():
    def bound(size):
        return bounds.excess_risk(size * np.array([2.0, 1.0, 0.0]), 100, **NORMS)

    assert_allclose(jax.grad(bound)(1.0), bound(1.0) / 2, rtol=1e-6)


def test_hoeffding_is_the_tighter_until_the_targets_are_three_times_the_outputs():
    norms = {"input_norm": 1.0, "target_norm": 3 * np.e}
    assert_allclose(bounds.hoeffding(2, 10, **norms), bounds.single_scale(2, 10, **norms), 1e-6)
    assert bounds.hoeffding(2, 10, **NORMS) < bounds.single_scale(2, 10, **NORMS)


@pytest.mark.parametrize(("depth", "teacher_depth"), [(4, 2), (1000, 100)])
def test_the_teacher_student_gain_approaches_the_exact_sum(depth, teacher_depth):
    exact = bounds.data_processing_gain(7.0 * np.maximum(teacher_depth - np.arange(depth), 0)).sum()
    limit = bounds.teacher_student_gain(7.0, depth=depth, teacher_depth=teacher_depth)
    ratio = depth / teacher_depth
    assert_allclose(limit, np.sqrt(7) * depth**1.5 * (ratio - 2 / 3) / ratio**1.5, rtol=1e-6)
    assert 0 < limit - exact < np.sqrt(7 * teacher_depth) / 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bounds.data_processing_gain([1.0, 2.0, 3.0]), "finest scale to the coarsest"),
        (lambda: bounds.data_processing_gain([1.0, -2.0, 3.0]), "must not be negative"),
        (lambda: bounds.data_processing_gain(1.0), "one divergence per layer"),
        (lambda: bounds.single_scale(1.0, 0, **NORMS), "at least 1"),
        (lambda: bounds.layer_change(-1.0, 3), "input_norm must not be negative"),
        (lambda: bounds.generalization_gap([1.0], 9, **NORMS, temperatures=[1, 1]), "shape"),
        (lambda: bounds.teacher_student_gain(1.0, depth=2, teacher_depth=3), "more than"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
