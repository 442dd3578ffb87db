import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, stats

from jaxgibbs import gaussian
from oracles import assert_gradient_matches_differences, dense, gaussian_kl, random_covariance
from support import KEY

pytestmark = pytest.mark.usefixtures("strict_dtypes")

rngs = st.integers(0, 2**32).map(np.random.default_rng)
RNG = np.random.default_rng(0)
MATRIX = RNG.normal(size=(2, 4))
STEPS = {"leading": (2, np.eye(2, 4)), "listed": ([3, 1], np.eye(4)[[3, 1]])}
STEPS["matrix"] = (MATRIX, MATRIX)


def draw(rng, diagonal=False, size=4):
    """A Gaussian, with its mean and dense covariance."""
    mean, covariance = rng.normal(size=size), random_covariance(rng, size)
    covariance = np.diag(covariance) if diagonal else covariance
    return gaussian.from_covariance(mean, covariance), mean, dense(covariance)


def assert_moments(found, mean, covariance):
    assert_allclose(found.mean, mean, atol=1e-5)
    assert_allclose(dense(found.covariance), covariance, atol=1e-5)


@pytest.mark.parametrize("diagonal", [False, True])
def test_moments_density_and_entropy_match_scipy(diagonal):
    p, mean, covariance = draw(np.random.default_rng(1), diagonal)
    assert p.is_diagonal == diagonal
    assert_moments(p, mean, covariance)
    assert_allclose(p.variance, np.diag(covariance), rtol=1e-5)
    assert_allclose(dense(p.precision), np.linalg.inv(covariance), atol=1e-5)
    assert_moments(gaussian.from_precision(mean, p.precision), mean, covariance)
    assert_moments(gaussian.temper(p, 4), mean, covariance / 4)
    points, truth = (
        np.arange(24.0).reshape(2, 3, 4) / 9,
        stats.multivariate_normal(mean, covariance),
    )
    assert_allclose(gaussian.log_density(p, points), truth.logpdf(points), rtol=1e-5)
    assert_allclose(gaussian.entropy(p), truth.entropy(), rtol=1e-6)
    assert_allclose(gaussian.renyi_entropy(p, np.inf), -truth.logpdf(mean), rtol=1e-6)


def test_draws_have_the_covariance_and_not_its_transpose():
    p = gaussian.from_precision([1, -2], [[2, 1], [1, 2]])
    draws = np.asarray(gaussian.sample(KEY, p, 200_000))
    assert_allclose(draws.mean(axis=0), [1, -2], atol=0.01)
    assert_allclose(np.cov(draws.T), np.array([[2, -1], [-1, 2]]) / 3, atol=0.01)


@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize("kind", STEPS)
def test_marginals_conditionals_and_concatenation(kind, diagonal):
    rng, (step, matrix) = np.random.default_rng(2), STEPS[kind]
    p, mean, covariance = draw(rng, diagonal)
    coarse, coarse_mean, coarse_covariance = draw(rng, diagonal, size=2)
    seen = matrix @ covariance @ matrix.T
    gain = covariance @ matrix.T @ np.linalg.inv(seen)
    given_mean = mean + gain @ (coarse_mean - matrix @ mean)
    given_covariance = covariance - gain @ seen @ gain.T

    marginal, joined = gaussian.marginalize(p, step), gaussian.concatenate(coarse, p, step)
    assert_moments(marginal, matrix @ mean, seen)
    assert_moments(joined, given_mean, given_covariance + gain @ coarse_covariance @ gain.T)
    if kind != "matrix":
        rest, conditional = matrix.sum(axis=0) == 0, gaussian.condition(p, step, coarse_mean)
        assert_moments(conditional, given_mean[rest], given_covariance[rest][:, rest])
        assert marginal.is_diagonal == joined.is_diagonal == conditional.is_diagonal == diagonal


@pytest.mark.parametrize("diagonal", [(False, False), (False, True), (True, False), (True, True)])
def test_tilt_and_divergences_of_any_two_kinds(diagonal):
    rng = np.random.default_rng(3)
    (p, mean, covariance), (q, other_mean, other) = (draw(rng, each) for each in diagonal)
    for weight in (0.0, 0.3, 1.0):
        first, second = weight * np.linalg.inv(covariance), (1 - weight) * np.linalg.inv(other)
        mixed = np.linalg.inv(first + second)
        tilted = gaussian.tilt(p, q, weight)
        assert_moments(tilted, mixed @ (first @ mean + second @ other_mean), mixed)
        assert tilted.is_diagonal == all(diagonal)
    expected = gaussian_kl(mean, covariance, other_mean, other)
    assert_allclose(gaussian.kl(p, q), expected, rtol=1e-5)
    assert_allclose(gaussian.renyi_divergence(p, q, 1.0), expected, rtol=1e-5)
    assert gaussian.kl(p, p) == 0


@pytest.mark.parametrize("order", [0.01, 0.5, 0.999, 2.0, 9.0])
def test_renyi_values_match_quadrature(order):
    narrow, wide = stats.norm(0.3, 0.8), stats.norm(-0.2, 1.1)
    p, q = (gaussian.from_covariance([each.mean()], [each.var()]) for each in (narrow, wide))

    def log_integral(other):
        def integrand(x):
            return np.exp(order * narrow.logpdf(x) + (1 - order) * other(x))

        return np.log(integrate.quad(integrand, -80, 80, points=[0], epsabs=0)[0])

    assert_allclose(gaussian.renyi_entropy(p, order), log_integral(lambda x: 0) / (1 - order), 1e-5)
    divergence = log_integral(wide.logpdf) / (order - 1)
    assert_allclose(gaussian.renyi_divergence(p, q, order), divergence, rtol=1e-5, atol=1e-7)
    assert np.isinf(gaussian.renyi_divergence(q, p, order)) == (order == 9)
    grid = np.linspace(-5, 5, 10_001)
    largest = (narrow.logpdf(grid) - wide.logpdf(grid)).max()
    assert_allclose(gaussian.renyi_divergence(p, q, np.inf), largest, rtol=1e-5)


@given(rngs, st.floats(0.05, 20))
def test_lemma_5_an_entropy_and_a_divergence_make_a_tempered_divergence(rng, weight):
    p, q, power = draw(rng)[0], draw(rng)[0], weight / (1 + weight)
    left = gaussian.entropy(p) - weight * gaussian.kl(p, q)
    tempered = gaussian.kl(p, gaussian.temper(q, power))
    assert_allclose(left, gaussian.renyi_entropy(q, power) - (1 + weight) * tempered, 1e-5, 1e-4)


@given(rngs)
def test_lemma_7_the_chain_rule_through_a_map(rng):
    p, q, matrix = draw(rng)[0], draw(rng)[0], rng.normal(size=(2, 4))
    coarse = gaussian.marginalize(p, matrix)
    within = gaussian.kl(p, gaussian.concatenate(coarse, q, matrix))
    total = gaussian.kl(coarse, gaussian.marginalize(q, matrix)) + within
    assert_allclose(gaussian.kl(p, q), total, rtol=1e-4)


@given(rngs, st.floats(0.2, 20))
def test_lemma_8_the_objective_is_a_divergence_from_the_gibbs_distribution(rng, temperature):
    prior = draw(rng)[0]
    energy = gaussian.Quadratic(random_covariance(rng, 4), rng.normal(size=4))
    gibbs = gaussian.gibbs(energy, prior, temperature=temperature)

    def objective(p):
        return gaussian.mean_energy(p, energy) + temperature * gaussian.kl(p, prior)

    p = draw(rng)[0]
    assert_allclose(objective(p) - objective(gibbs), temperature * gaussian.kl(p, gibbs), 1e-4)


@given(rngs, st.floats(0, 1))
def test_lemma_9_two_divergences_make_a_tilted_one(rng, weight):
    p, q, r = (draw(rng)[0] for _ in range(3))
    left = weight * gaussian.kl(p, q) + (1 - weight) * gaussian.kl(p, r)
    right = gaussian.kl(p, gaussian.tilt(q, r, weight))
    assert_allclose(left, right + (1 - weight) * gaussian.renyi_divergence(q, r, weight), 1e-4)


@jax.jit
def every_verb(mean, factor, matrix, weight):
    p = gaussian.from_covariance(mean, factor @ factor.T)
    q = gaussian.from_covariance(0.0, np.ones(4))
    coarse = gaussian.temper(gaussian.marginalize(gaussian.tilt(p, q, weight), matrix), 0.7)
    joined = gaussian.concatenate(coarse, p, matrix)
    draws = gaussian.sample(KEY, gaussian.condition(joined, 2, mean[:2]), 3)
    return gaussian.renyi_divergence(p, q, weight) + gaussian.kl(joined, p) + draws.sum()


every_gradient = jax.jit(jax.grad(every_verb, range(4)))


@pytest.mark.parametrize(("spread", "weight"), [(0.3, 0.4), (0.0, 1.0)])
@pytest.mark.slow
def test_gradients_hold_at_tied_variances_and_at_the_end_of_a_tilt(float64, spread, weight):
    rng = np.random.default_rng(4)
    arguments = rng.normal(size=4), np.eye(4) + spread * rng.normal(size=(4, 4)), MATRIX, weight
    assert_gradient_matches_differences(every_verb, *arguments, gradient=every_gradient)


def test_a_diagonal_gaussian_never_holds_a_matrix():
    size = 1_000_000

    def everything(variances):
        prior = gaussian.from_covariance(0.0, variances)
        p = gaussian.tilt(gaussian.gibbs(gaussian.Quadratic(variances, 1.0), prior), prior, 0.5)
        p = gaussian.concatenate(gaussian.marginalize(gaussian.temper(p, 2), 10), prior, 10)
        numbers = gaussian.kl(p, prior), gaussian.renyi_divergence(p, prior, 0.5), p.covariance
        return numbers, gaussian.sample(KEY, p), gaussian.marginalize(p, variances[None, :])

    program = jax.jit(everything).lower(jax.ShapeDtypeStruct((size,), np.float32)).as_text()
    assert f"{size}x" in program
    assert f"{size}x{size}" not in program


def test_average_pooling_takes_means_of_windows_even_at_a_ragged_edge():
    image = np.random.default_rng(5).normal(size=(3, 4, 2))
    scales = gaussian.average_pooling(image.shape, depth=3, window=(2, 2, 1))
    assert scales.sizes == (24, 8, 2)
    expected = [[image[r : r + 2, c : c + 2].mean(axis=(0, 1)) for c in (0, 2)] for r in (0, 2)]
    assert_allclose(np.array(scales.steps[0].matrix) @ image.ravel(), np.ravel(expected), atol=1e-6)


def standard(size=4):
    return gaussian.from_covariance(np.zeros(size), np.ones(size))


LOPSIDED = np.eye(4) + 0.01 * np.eye(4, k=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gaussian.from_covariance(np.zeros(4), LOPSIDED), "covariance is not symmetric"),
        (lambda: gaussian.from_covariance(np.zeros(4), 1 - np.eye(4)), "not positive definite"),
        (lambda: gaussian.from_covariance(np.zeros(4), np.ones((4, 4))), "not positive definite"),
        (lambda: gaussian.from_covariance(np.zeros(4), np.arange(4.0)), "least entry is 0"),
        (lambda: gaussian.from_covariance(np.zeros(4), np.eye(4) * np.nan), "holds NaN"),
        (lambda: gaussian.from_covariance(np.zeros(3), np.eye(4)), r"mean has shape \(3,\)"),
        (lambda: gaussian.from_covariance(np.zeros(4), MATRIX), "square"),
        (lambda: gaussian.gibbs(gaussian.Quadratic(LOPSIDED)), "hessian is not symmetric"),
        (lambda: gaussian.gibbs(gaussian.Quadratic(np.ones((4, 4)))), "no minimum"),
        (lambda: gaussian.gibbs(gaussian.Quadratic(-2 * np.ones(4)), standard()), "no minimum"),
        (lambda: gaussian.gibbs(gaussian.LeastSquares(MATRIX)), "no minimum"),
        (lambda: gaussian.gibbs(gaussian.Quadratic(np.eye(4), np.ones((4, 1)))), "needs shape"),
        (lambda: gaussian.coarsening([np.ones((2, 4))]), "full row rank"),
        (lambda: gaussian.coarsening([MATRIX.T]), "transposed"),
        (lambda: gaussian.coarsening([MATRIX, MATRIX]), "2 rows"),
        (lambda: gaussian.marginalize(standard(), [1, 1]), "distinct"),
        (lambda: gaussian.marginalize(standard(), 5), "from 1 to 4"),
        (lambda: gaussian.temper(standard(), 0), "positive"),
        (lambda: gaussian.kl(standard(), standard(2)), "q has 2 coordinates"),
        (lambda: gaussian.log_density(standard(), np.ones((4, 1))), "last axis"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_job_too_big_for_memory_is_refused_before_it_starts():
    size = 1_000_000
    with pytest.raises(MemoryError, match="1,000,000 coordinates"):
        gaussian.gibbs(gaussian.LeastSquares(np.ones((2, size))), standard(size))
    with pytest.raises(MemoryError, match="Pooling"):
        gaussian.average_pooling((1000, 1000), depth=2)
