import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

import oracles
from jaxgibbs import discrete, multiscale

pytestmark = pytest.mark.usefixtures("strict_dtypes")

RNG = np.random.default_rng(0)
SHAPE = (2, 3, 2)
UNEVEN = [np.array([0, 4, 0, 0, 1, 3, 3, 0, 4, 0, 4, 3]), np.array([1, 0, 0, 1, 1])]  # no cell 2
MAPS = {"decimation": oracles.decimation_maps(SHAPE), "uneven": UNEVEN}
SCALES = {"decimation": discrete.decimation(SHAPE), "uneven": discrete.coarsening(UNEVEN)}
ENERGY, LOG_Q = RNG.normal(size=12), oracles.random_log_probabilities(RNG, 12)
# Under either coarsening these rule out single states, and a whole cell.
FORBIDDING = np.where(np.isin(np.arange(12), [0, 4, 5]), np.inf, ENERGY)
SPARSE_LOG_Q = special.log_softmax(np.where(np.isin(np.arange(12), [1, 8, 9, 10]), -np.inf, LOG_Q))
PROBLEMS = {
    "entropy": (ENERGY, None),
    "entropy, zeros": (FORBIDDING, None),
    "relative": (ENERGY, LOG_Q),
    "relative, zeros": (FORBIDDING, SPARSE_LOG_Q),
}
each_problem = pytest.mark.parametrize(("energy", "log_q"), PROBLEMS.values(), ids=PROBLEMS)


def solve(energy, log_q, temperatures, scales, **options):
    if log_q is None:
        return multiscale.max_entropy(energy, temperatures, scales, **options)
    return multiscale.min_relative_entropy(energy, log_q, temperatures, scales, **options)


def objective(log_p, energy, log_q, temperatures, scales):
    if log_q is None:
        return discrete.mean_energy(log_p, energy) - multiscale.entropy(log_p, temperatures, scales)
    penalty = multiscale.relative_entropy(log_p, log_q, temperatures, scales)
    return discrete.mean_energy(log_p, energy) + penalty


@each_problem
@pytest.mark.parametrize("kind", SCALES)
@pytest.mark.parametrize("temperatures", [(0.7, 0.4, 1.5), (0.7, 0.0, 2.0)])
def test_agrees_with_direct_minimisation(energy, log_q, kind, temperatures):
    q = None if log_q is None else np.exp(log_q)
    p, least = oracles.discrete_direct(energy, q, temperatures, MAPS[kind])
    solution = solve(energy, log_q, temperatures, SCALES[kind])
    assert_allclose(solution.free_energy, least, atol=1e-5)
    expected = oracles.discrete_marginals(p, MAPS[kind])
    for found, marginal in zip(solution.marginals, expected, strict=True):
        assert_allclose(np.exp(found).ravel(), marginal, atol=1e-6)
    reached = objective(solution.distribution, energy, log_q, temperatures, SCALES[kind])
    assert_allclose(reached, least, atol=1e-5)


@each_problem
def test_agrees_with_the_literal_algorithm_for_a_batch_of_alphas(energy, log_q):
    alphas = np.array([[0, 0], [0.6, 0.6], [1, 1], [1, 0.5], [0.5, 1], [0, 1]])

    def at(alpha):
        return solve(energy, log_q, multiscale.schedule(0.3, alpha), SCALES["uneven"])

    for found, alpha in zip(jax.vmap(at)(alphas).distribution, alphas, strict=True):
        expected = oracles.discrete_literal(energy, log_q, 0.3, 1 - alpha, UNEVEN)
        assert_allclose(np.exp(found), np.exp(expected), rtol=1e-5)


def test_the_papers_steps_can_be_spelled_with_the_public_verbs():
    scales, priors = SCALES["uneven"], multiscale.marginals(LOG_Q, SCALES["uneven"])
    stages = [discrete.gibbs(ENERGY, LOG_Q, temperature=0.5)]
    for step, prior in zip(scales.steps, priors[1:], strict=True):
        stages.append(discrete.tilt(discrete.marginalize(stages[-1], step), prior, 0.25))
    log_p = stages.pop()
    for step, fine in zip(scales.steps[::-1], stages[::-1], strict=True):
        log_p = discrete.concatenate(log_p, fine, step)
    assert_allclose(solve(ENERGY, LOG_Q, [0.5, 1.5, 6.0], scales).distribution, log_p, atol=1e-5)


@pytest.mark.parametrize("alpha", [1 - 1e-3, 1 - 1e-6, 1 - 1e-12, 1.0])
@pytest.mark.rounding
def test_near_alpha_1_only_the_last_variable_learns(alpha):
    schedule, scales = multiscale.schedule(0.3, alpha, 3), SCALES["decimation"]
    solution, q = solve(ENERGY, LOG_Q, schedule, scales), np.exp(LOG_Q).reshape(6, 2)
    soft_minima = -0.3 * special.logsumexp(-ENERGY.reshape(6, 2) / 0.3, 1, q / q.sum(1)[:, None])
    close = {"atol": 1e-6 + 2 * (1 - alpha)}
    assert_allclose(np.exp(solution.marginals[1]).ravel(), q.sum(axis=1), **close)
    assert_allclose(solution.free_energy, q.sum(axis=1) @ soft_minima, **close)
    reached = objective(solution.distribution, ENERGY, LOG_Q, schedule, scales)
    assert_allclose(reached, solution.free_energy, atol=1e-5)


def test_infinite_temperatures_give_infinite_values_where_they_must():
    schedule, scales = multiscale.schedule(0.3, 1.0, 3), SCALES["decimation"]
    assert solve(ENERGY, None, schedule, scales).free_energy == -np.inf
    assert solve(FORBIDDING, LOG_Q, schedule, scales).free_energy == np.inf
    assert multiscale.relative_entropy(LOG_Q + 1e-3 * ENERGY, LOG_Q, schedule, scales) == np.inf
    as_array = solve(ENERGY, LOG_Q, [0.3, np.inf, np.inf], scales)
    assert_allclose(as_array.free_energy, solve(ENERGY, LOG_Q, schedule, scales).free_energy, 1e-6)


@pytest.mark.rounding
@pytest.mark.parametrize("unit", [4e-21, 1e25])
def test_the_unit_of_energy_does_not_matter(unit):
    temperatures, scales = np.array([0.7, 0.4, 1.5]), SCALES["uneven"]
    plain, scaled = (solve(u * ENERGY, LOG_Q, u * temperatures, scales) for u in (1.0, unit))
    assert_allclose(scaled.distribution, plain.distribution, atol=1e-5)
    assert_allclose(scaled.free_energy / unit, plain.free_energy, rtol=1e-5)


def test_depth_1_is_the_gibbs_distribution():
    solution = solve(ENERGY, LOG_Q, [0.3], discrete.decimation((12,)))
    assert_allclose(solution.distribution, special.log_softmax(LOG_Q - ENERGY / 0.3), atol=1e-5)
    assert_allclose(solution.free_energy, -0.3 * special.logsumexp(LOG_Q - ENERGY / 0.3), 1e-6)


@pytest.mark.slow
def test_depth_50_where_the_total_temperature_overflows():
    maps = [np.maximum(np.arange(size) - 1, 0) for size in range(51, 2, -1)]
    rng, scales = np.random.default_rng(1), discrete.coarsening(maps)
    energy, log_q = rng.normal(size=51), oracles.random_log_probabilities(rng, 51)
    for alpha in (0.05, 0.99):
        solution = solve(energy, log_q, multiscale.schedule(0.3, alpha, 50), scales)
        log_p = oracles.discrete_literal(energy, log_q, 0.3, [1 - alpha] * 49, maps)
        assert_allclose(solution.distribution, log_p, atol=1e-4)
        # Past the fifth scale, float64's own rounding would outweigh terms below 1e-9.
        counted = np.arange(50) < (50 if alpha < 0.5 else 5)
        temperatures = oracles.totals_to_temperatures(0.3, [alpha] * 49) * counted
        least = oracles.discrete_objective(np.exp(log_p), energy, np.exp(log_q), temperatures, maps)
        assert_allclose(solution.free_energy, least, atol=1e-5)


@pytest.mark.parametrize("log_q", [None, LOG_Q], ids=["entropy", "relative"])
@pytest.mark.parametrize(("offset", "temperature"), [(1e9, 1.0), (0, 1e-7), (0, 1e7)])
@pytest.mark.rounding
def test_float32_survives_offsets_ties_and_extreme_temperatures(log_q, offset, temperature):
    energy = np.array([0, 0, 0, 1, 2, 1, 3, 3, 3, 5, 4, 4.0])
    schedule = multiscale.schedule(temperature, [0, 1 - 1e-7])
    solution = solve(energy + offset, log_q, schedule, SCALES["decimation"])
    log_p = oracles.discrete_literal(energy, log_q, temperature, [1, 1e-7], MAPS["decimation"])
    assert_allclose(np.exp(solution.distribution), np.exp(log_p), atol=1e-5)
    if log_q is not None and temperature > 1:
        assert_allclose(solution.free_energy, np.exp(log_q) @ energy, rtol=1e-5)


@given(
    st.integers(0, 2**32).map(np.random.default_rng),
    st.tuples(st.floats(0.1, 5), st.floats(0, 5), st.floats(0, 5)),
    st.floats(0.01, 3),
    st.booleans(),
)
def test_no_perturbation_improves_a_solution(rng, temperatures, size, relative):
    energy, log_q = rng.normal(size=12), oracles.random_log_probabilities(rng, 12, zeros=3)
    solution = solve(energy, log_q if relative else None, temperatures, SCALES["uneven"])
    log_p = np.array(solution.distribution, float)
    best, other = (
        oracles.discrete_objective(
            special.softmax(each), energy, np.exp(log_q) if relative else None, temperatures, UNEVEN
        )
        for each in (log_p, log_p + size * rng.normal(size=12))
    )
    assert best <= other + 1e-9
    assert_allclose(solution.free_energy, best, atol=2e-5)


@jax.jit
def summary(energy, log_q, temperature, alpha):
    schedule, scales = multiscale.schedule(temperature, alpha, 3), SCALES["uneven"]
    relative = solve(energy, log_q, schedule, scales)
    absolute = solve(energy, None, schedule, scales).distribution
    return (
        relative.free_energy + jnp.exp(jnp.stack([relative.distribution, absolute])).sum(0) @ ENERGY
    )


summary_gradient = jax.jit(jax.grad(summary, range(4)))


@pytest.mark.parametrize(
    "arguments", [(FORBIDDING, SPARSE_LOG_Q, 0.7, 0.4), (ENERGY, SPARSE_LOG_Q, 0.7, 1.0)]
)
@pytest.mark.slow
def test_gradients_match_finite_differences(float64, arguments):
    oracles.assert_gradient_matches_differences(summary, *arguments, gradient=summary_gradient)


@pytest.mark.parametrize("log_q", [None, LOG_Q], ids=["entropy", "relative"])
@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
@pytest.mark.parametrize("target", [-0.65, 0.0, 0.9])
def test_a_mean_energy_is_met_by_a_multiple_of_the_energy(log_q, scale, target):
    temperatures, scales = scale * np.array([0.7, 0.4, 1.5]), SCALES["uneven"]
    solution = solve(FORBIDDING + 1e6, log_q, temperatures, scales, mean_energy=target + 1e6)
    assert_allclose(np.exp(solution.distribution) @ ENERGY, target, atol=1e-5)
    scaled = np.where(np.inf > FORBIDDING, float(solution.multiplier) / scale * ENERGY, np.inf)
    expected = oracles.discrete_literal(scaled, log_q, 0.7, [0.7 / 1.1, 1.1 / 2.6], UNEVEN)
    assert_allclose(np.exp(solution.distribution), np.exp(expected), atol=1e-5)


def test_the_constrained_form_has_gradients(float64):
    @jax.jit
    def summary(energy, target):
        solution = solve(energy, None, [1, 1], discrete.decimation((6, 2)), mean_energy=target)
        return solution.multiplier + solution.free_energy + solution.distribution[3]

    oracles.assert_gradient_matches_differences(summary, ENERGY, -0.3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"temperatures": [1.0, 1.0]}, r"shape \(2,\), but there are 3 scales"),
        ({"temperatures": multiscale.Schedule(1.0, [0.5])}, "there are 3 scales"),
        ({"temperatures": [1.0, -1.0, 1.0]}, r"negative.*\[1, -1, 1\]"),
        ({"temperatures": [0.0, 1.0, 1.0]}, "finest scale must be positive"),
        ({"temperatures": multiscale.Schedule(1.0, [0.5, 2.0])}, "tilt must lie in"),
        ({"energy": ENERGY[1:]}, "11 states"),
        ({"energy": -FORBIDDING}, "no minimum"),
        ({"log_q": LOG_Q - np.inf}, "prior has no mass"),
        ({"mean_energy": 9.0}, "mean energy 9, .* misses it by -7.69"),
    ],
)
def test_bad_input_is_named(changes, message):
    problem = {"energy": ENERGY, "log_q": LOG_Q, "temperatures": [1.0, 1.0, 1.0]}
    with pytest.raises(ValueError, match=message):
        solve(**problem | changes, scales=SCALES["uneven"])
