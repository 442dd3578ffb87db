import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats

from jaxgibbs import discrete
from oracles import assert_gradient_matches_differences, random_log_probabilities
from support import KEY

pytestmark = pytest.mark.usefixtures("strict_dtypes")

CELLS = np.array([2, 0, 0, 1, 2, 2, 0, 2])
rngs = st.integers(0, 2**32).map(np.random.default_rng)
RNG = np.random.default_rng(0)
LOG_P, LOG_Q = random_log_probabilities(RNG, 8, zeros=2), random_log_probabilities(RNG, 8)
P, Q = np.exp(LOG_P), np.exp(LOG_Q)


def assert_distribution(log_found, weights):
    assert_allclose(np.exp(log_found), weights / weights.sum(), rtol=1e-5)


def test_each_verb_is_its_formula():
    energy = np.arange(8.0)
    assert_distribution(discrete.gibbs(energy, temperature=2), np.exp(-energy / 2))
    assert_distribution(discrete.gibbs(energy, LOG_P, temperature=2), P * np.exp(-energy / 2))
    assert_distribution(discrete.marginalize(LOG_P, CELLS), np.bincount(CELLS, P))
    assert_distribution(discrete.marginalize(LOG_P.reshape(2, 4), 1), P.reshape(2, 4).sum(axis=1))
    assert_distribution(discrete.condition(LOG_P, CELLS, 2), P * (CELLS == 2))
    assert_distribution(discrete.temper(LOG_P, 2.5), P**2.5)
    assert_distribution(discrete.temper(LOG_P, 0), 1.0 * (P > 0))
    for weight in (0, 0.3, 1):
        assert_distribution(discrete.tilt(LOG_P, LOG_Q, weight), P**weight * Q ** (1 - weight))
    coarse = np.array([0.5, 0, 0.5])
    joined = discrete.concatenate([0, -np.inf, 0], LOG_Q, CELLS)
    assert_distribution(joined, Q * (coarse / np.bincount(CELLS, Q))[CELLS])
    assert_allclose(discrete.log_density(LOG_P + 3, np.arange(8)), LOG_P, rtol=1e-5)
    assert_allclose(discrete.mean_energy(LOG_P, np.where(P > 0, energy, np.inf)), P @ energy, 1e-6)


def test_entropy_and_divergence_match_scipy():
    assert_allclose(discrete.entropy(LOG_P), stats.entropy(P), rtol=1e-6)
    assert_allclose(discrete.kl(LOG_P, LOG_Q), stats.entropy(P, Q), rtol=1e-6)
    assert discrete.kl(LOG_Q, LOG_P) == np.inf
    assert discrete.kl(LOG_P, LOG_P) == 0


@pytest.mark.parametrize("order", [0, 1e-3, 0.5, 1 - 1e-6, 1, 1.001, 2, 40, np.inf])
def test_renyi_orders_and_their_limits(order):
    p, q = P[P > 0], Q[P > 0]
    if order == 1:
        entropy, divergence = stats.entropy(P), stats.entropy(P, Q)
    elif order == np.inf:
        entropy, divergence = -np.log(p.max()), np.log((p / q).max())
    else:
        entropy = np.log((p**order).sum()) / (1 - order)
        divergence = np.log((p**order * q ** (1 - order)).sum()) / (order - 1)
    assert_allclose(discrete.renyi_entropy(LOG_P, order), entropy, rtol=1e-5)
    assert_allclose(discrete.renyi_divergence(LOG_P, LOG_Q, order), divergence, rtol=1e-5)
    reverse = np.log((q**order * p ** (1 - order)).sum()) / (order - 1) if order < 1 else np.inf
    if order != 1 - 1e-6:  # a pole, which float32 places only to 6%
        assert_allclose(discrete.renyi_divergence(LOG_Q, LOG_P, order), reverse, 1e-5, 1e-6)


def test_a_state_of_almost_no_probability_costs_no_accuracy():
    cold = np.where(P > 0, LOG_P, -1e8)
    assert_allclose(discrete.renyi_divergence(cold, LOG_Q, 1), stats.entropy(P, Q), rtol=1e-5)
    assert_allclose(discrete.renyi_entropy(cold, 0), np.log(8), rtol=1e-6)


@pytest.mark.rounding
def test_a_small_divergence_keeps_its_digits_in_float32():
    nearby = special.log_softmax(LOG_Q + 1e-4 * np.arange(8))
    assert_allclose(discrete.kl(nearby, LOG_Q), stats.entropy(np.exp(nearby), Q), rtol=5e-3)


@given(rngs, st.floats(0, 20))
def test_lemma_4_an_entropy_and_a_divergence_make_a_tempered_divergence(rng, weight):
    p, q = random_log_probabilities(rng, 8, zeros=2), random_log_probabilities(rng, 8)
    power = weight / (1 + weight)
    left = discrete.entropy(p) - weight * discrete.kl(p, q)
    right = discrete.renyi_entropy(q, power) - (1 + weight) * discrete.kl(
        p, discrete.temper(q, power)
    )
    assert_allclose(left, right, atol=1e-5 * (1 + weight))


@given(rngs)
def test_lemma_6_the_chain_rule_through_a_random_channel(rng):
    p, q = random_log_probabilities(rng, 8), random_log_probabilities(rng, 8)
    channel = special.log_softmax(rng.normal(size=(8, 3)), axis=1)
    joints = [(each[:, None] + channel).T for each in (p, q)]
    outputs = [discrete.marginalize(joint, 1) for joint in joints]
    reverse = discrete.kl(joints[0], discrete.concatenate(outputs[0], joints[1], 1))
    assert_allclose(discrete.kl(p, q), discrete.kl(*outputs) + reverse, atol=1e-5)


@given(rngs)
def test_lemma_7_the_chain_rule_through_a_map(rng):
    p, q = random_log_probabilities(rng, 8, zeros=2), random_log_probabilities(rng, 8)
    cells = rng.permutation(CELLS)
    coarse = discrete.marginalize(p, cells)
    within = sum(
        np.exp(coarse[c]) * discrete.kl(*(discrete.condition(each, cells, c) for each in (p, q)))
        for c in np.flatnonzero(coarse > -np.inf)
    )
    total = discrete.kl(coarse, discrete.marginalize(q, cells)) + within
    assert_allclose(discrete.kl(p, q), total, atol=1e-5)
    assert_distribution(discrete.concatenate(coarse, p, cells), np.exp(p))


@given(rngs, st.floats(0.2, 20))
def test_lemma_8_the_objective_is_a_divergence_from_the_gibbs_distribution(rng, temperature):
    p, q = random_log_probabilities(rng, 8, zeros=2), random_log_probabilities(rng, 8)
    energy = rng.normal(size=8)
    left = discrete.mean_energy(p, energy) + temperature * discrete.kl(p, q)
    gibbs = discrete.gibbs(energy, q, temperature=temperature)
    right = temperature * (discrete.kl(p, gibbs) - special.logsumexp(q - energy / temperature))
    assert_allclose(left, right, rtol=1e-5, atol=1e-5)


@given(rngs, st.floats(0, 1))
def test_lemma_9_two_divergences_make_a_tilted_one(rng, weight):
    p, q, r = (random_log_probabilities(rng, 8, zeros) for zeros in (2, 0, 0))
    left = weight * discrete.kl(p, q) + (1 - weight) * discrete.kl(p, r)
    right = discrete.kl(p, discrete.tilt(q, r, weight))
    assert_allclose(left, right + (1 - weight) * discrete.renyi_divergence(q, r, weight), atol=1e-5)


@pytest.mark.parametrize("order", [0.4, 1.0])
@pytest.mark.slow
def test_gradients_pass_states_of_zero_probability(float64, order):
    assert_gradient_matches_differences(every_verb, LOG_P, LOG_Q, order, gradient=every_gradient)


@jax.jit
def every_verb(log_p, log_q, order):
    mixed = discrete.tilt(discrete.temper(log_p, order), log_q, order)
    joined = discrete.concatenate(discrete.marginalize(mixed, CELLS), log_p, CELLS)
    renyi = discrete.renyi_entropy(joined, order) + discrete.renyi_divergence(joined, log_q, order)
    return (
        renyi + discrete.entropy(mixed) + discrete.kl(discrete.condition(joined, CELLS, 2), log_q)
    )


every_gradient = jax.jit(jax.grad(every_verb, (0, 1, 2)))


def test_the_curvature_of_a_divergence_at_equality_is_the_fisher_information():
    direction = np.arange(8.0)
    curvature = jax.hessian(lambda t: discrete.renyi_divergence(LOG_Q + t * direction, LOG_Q, 2))
    assert_allclose(curvature(0.0), 2 * (Q @ direction**2 - (Q @ direction) ** 2), rtol=1e-5)


def test_draws_have_the_right_frequencies():
    log_p = random_log_probabilities(np.random.default_rng(1), 300, zeros=100)
    states = discrete.sample(KEY, log_p.reshape(10, 30), (200, 500))
    assert states.shape == (200, 500)
    counts, possible = np.bincount(states.ravel(), minlength=300), log_p > -np.inf
    assert not counts[~possible].any()
    assert stats.chisquare(counts[possible], 100_000 * np.exp(log_p[possible])).pvalue > 0.001
    assert discrete.sample(KEY, [0.0]) == 0


@pytest.mark.rounding
def test_sums_over_millions_of_states_stay_accurate():
    """A plain float32 segment sum of these is off by whole percents."""
    size = 3_000_000
    log_p, cells = np.full(size, -0.3, np.float32), (np.arange(size) % 1000 == 0).astype(int)
    log_p[:2] = 0
    expected = np.bincount(cells, special.softmax(log_p.astype(float)))
    assert_allclose(np.exp(discrete.marginalize(log_p, cells)), expected, rtol=1e-5)


def test_ordinary_variations_give_the_same_result():
    expected = special.softmax(-np.arange(8.0))
    for energy in (list(range(8)), np.arange(8, dtype=np.uint8), jnp.arange(8, dtype=jnp.bfloat16)):
        found = discrete.gibbs(energy)
        assert found.dtype == np.float32
        assert_distribution(found, expected)
    for energy in (np.arange(8.0) + 1e12, jnp.arange(8) + 10**9 - 3, jnp.arange(8) - 10**9 - 3):
        assert_distribution(discrete.gibbs(energy), expected)
    assert_distribution(discrete.temper(1e12 - np.arange(8.0), 1), expected)
    assert_distribution(discrete.gibbs([0, 1e300]), np.array([1.0, 0]))
    for cells in (CELLS.tolist(), CELLS.astype(float), discrete.coarsening([CELLS]).steps[0]):
        assert_distribution(discrete.marginalize(LOG_P + 7, cells), np.bincount(CELLS, P))


NOTHING = np.full(8, -np.inf)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: discrete.entropy(NOTHING), "no mass"),
        (lambda: discrete.entropy(LOG_P * np.nan), "NaN"),
        (lambda: discrete.entropy(P), "looks like probabilities"),
        (lambda: discrete.entropy([]), "no states"),
        (lambda: discrete.kl(LOG_P.reshape(2, 4), LOG_Q.reshape(4, 2)), r"shape \(4, 2\)"),
        (lambda: discrete.gibbs(LOG_P), "no minimum"),
        (lambda: discrete.gibbs(-NOTHING), "inf in every state"),
        (lambda: discrete.gibbs(Q, NOTHING), "prior has no mass"),
        (lambda: discrete.gibbs(np.where(P > 0, np.inf, 0), LOG_P), "no mass on any state"),
        (lambda: discrete.gibbs(Q, temperature=-2), "positive and finite, but is -2"),
        (lambda: discrete.gibbs(Q, temperature=[1, 2]), "scalar"),
        (lambda: discrete.temper(LOG_P, -1), "at least 0"),
        (lambda: discrete.tilt(LOG_P, LOG_Q, 1.5), r"\[0, 1\], but is 1.5"),
        (lambda: discrete.tilt(LOG_P, np.where(P > 0, -np.inf, 0), 0.5), "share no state"),
        (lambda: discrete.renyi_entropy(LOG_P, -1), "order must not be negative"),
        (lambda: discrete.condition(LOG_P, CELLS, 3), "from 0 to 2, but is 3"),
        (lambda: discrete.condition(np.where(CELLS, 0, -np.inf), CELLS, 0), "no mass in cell 0"),
        (lambda: discrete.concatenate([0, 0, 0], np.where(CELLS, 0, -np.inf), CELLS), "in cell 0"),
        (lambda: discrete.log_density(LOG_P, np.arange(8) - 1), "from 0 to 7"),
        (lambda: discrete.marginalize(LOG_P, CELLS[1:]), "8 states"),
        (lambda: discrete.condition(LOG_P, CELLS, 2**32), "as large as"),
        (lambda: discrete.marginalize(LOG_P, 2), "keeps 2 axes"),
        (lambda: discrete.coarsening([CELLS - 1]), "holds -1"),
        (lambda: discrete.coarsening([CELLS, CELLS]), "makes 3 cells"),
        (lambda: discrete.decimation((2, 0)), "at least 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_job_too_big_for_memory_is_refused_before_it_starts():
    with pytest.raises(MemoryError, match="1,000,000,000,000 states"):
        jax.eval_shape(discrete.gibbs, jax.ShapeDtypeStruct((10**4,) * 3, np.float32))


def test_bad_values_under_a_trace_spoil_only_their_own_result():
    batch = np.stack([LOG_Q, NOTHING])
    values, gradients = jax.vmap(jax.value_and_grad(discrete.entropy))(batch)
    assert np.isnan(values).tolist() == np.isnan(gradients).any(axis=1).tolist() == [False, True]
    assert jax.vmap(discrete.sample, (None, 0))(KEY, batch)[1] == -1
