"""`ksg` and `mutual`, against closed forms and brute force. One shape serves nearly all cases."""

import jax
import numpy as np
import pytest
from scipy import spatial, special, stats

from jaxgibbs import information
from jaxgibbs.information import _nearest
from jaxgibbs.information._mutual import _estimate
from support import KEY, optimizing

N = 1000
A, NOISE, OTHER = np.random.default_rng(0).normal(size=(3, N, 1))
B = 0.8 * A + 0.6 * NOISE
TRUTH = -np.log2(1 - 0.8**2) / 2
DICE = np.random.default_rng(1).integers(4, size=(N, 1))
RESAMPLED = np.random.default_rng(2).integers(N, size=N)
CODES, RARE = np.arange(N)[:, None] % 71, OTHER > 2


def entropy(values):
    return stats.entropy(np.unique(values, return_counts=True)[1], base=2)


def mutual(a, b):
    """Its loops run long, so it is quicker with the compiler's optimisations."""
    with optimizing():
        return information.mutual(KEY, a, b)


def mutual_bits(a, b):
    return mutual(a, b).bits


BOTH = pytest.mark.parametrize(
    "estimate", [information.ksg, pytest.param(mutual_bits, marks=pytest.mark.slow)]
)


def distances(points):
    return spatial.distance.cdist(points, points, "chebyshev")


def test_ksg_is_the_papers_formula():
    of_a, of_b = distances(A / A.std()), distances(B / B.std())
    radii = np.sort(np.maximum(of_a, of_b), axis=1)[:, 3:4]
    within = sum(special.digamma((each < radii).sum(axis=1)).mean() for each in (of_a, of_b))
    nats = special.digamma(3) + special.digamma(N) - within
    np.testing.assert_allclose(information.ksg(A, B), nats / np.log(2), atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "width", "neighbours"), [(900, 3, 5), (300, 35, 130)])
def test_the_search_finds_what_brute_force_does(count, width, neighbours):
    rng = np.random.default_rng(0)
    points, kept = rng.standard_cauchy((count, width)).astype(np.float32), rng.random(count) < 0.9

    @jax.jit
    def search(points):
        tiles = _nearest.tiled(points, kept)
        radii = _nearest.radii(tiles, neighbours)
        return radii[:count], _nearest.counts(tiles, 1.37 * radii)[:count]

    radii, counts = (np.asarray(each)[kept] for each in search(points))
    truth = abs(points[kept][:, None] - points[kept][None]).max(axis=2)
    np.testing.assert_array_equal(radii, np.sort(truth, axis=1)[:, neighbours])
    np.testing.assert_array_equal(counts, (truth < 1.37 * radii[:, None]).sum(axis=1))


@BOTH
def test_units_offsets_and_an_outlier_do_not_matter(estimate):
    plain = estimate(A, B)
    assert abs(plain - TRUTH) < 0.1
    np.testing.assert_allclose(estimate(1e-70 * A, 1e3 * B + 1e12), plain, atol=1e-3)
    np.testing.assert_allclose(estimate(np.vstack([A[:-1], [1e9]]), B), plain, atol=0.02)


@BOTH
@pytest.mark.parametrize(
    ("a", "b", "bits", "within"),
    [
        (A, 0 * B + 0.1, 0, 1e-5),
        (0 * A, 0 * B, 0, 1e-5),
        (DICE, DICE, entropy(DICE), 0.01),
        (DICE, DICE[::-1], 0, 0.02),
        (A, A > 0, 1, 0.02),
        (A.round(1), OTHER.round(1), 0, 0.06),
        (np.maximum(A, 0), np.maximum(OTHER, 0), 0, 0.06),
        (A[RESAMPLED], OTHER[RESAMPLED], 0, 0.06),
        (A[:250].repeat(4, 0), OTHER[:250].repeat(4, 0), 0, 0.1),
        (A[RESAMPLED], B[RESAMPLED], TRUTH, 0.1),
        (*(np.maximum(each, 0)[:250].repeat(4, 0) for each in (A, OTHER)), 0, 0.1),
        (A.round(3)[RESAMPLED], OTHER.round(3)[RESAMPLED], 0, 0.06),
        (CODES, CODES % 2, 1, 0.01),
        (CODES, CODES * 37 % 71, np.log2(71), 0.06),
        (A.round(2), A.round(2) > 1, entropy(A.round(2) > 1), 0.02),
        (np.where(RARE, 0, A), RARE, entropy(RARE), 0.02),
    ],
    ids=range(16),
)
def test_constants_ties_and_copies(estimate, a, b, bits, within):
    assert abs(estimate(a, b) - bits) < within


@BOTH
def test_bad_input_is_named(estimate):
    with pytest.raises(ValueError, match="differ in length: 1000 and 999"):
        estimate(A, B[1:])
    with pytest.raises(ValueError, match=r"needs at least \d+ examples, but there are 3"):
        estimate(A[:3], B[:3])
    with pytest.raises(ValueError, match="b holds NaN or an infinity in example 5"):
        estimate(A, np.where(np.arange(N)[:, None] == 5, np.nan, B))
    with pytest.raises(TypeError, match="real numbers"):
        estimate(A, B.astype(str))


@pytest.mark.slow
def test_ksg_under_vmap_gives_nan_only_where_it_is_due():
    found = jax.vmap(information.ksg, (None, 0))(A, np.stack([B, B * np.nan]))
    np.testing.assert_allclose(found, [information.ksg(A, B), np.nan], atol=1e-3)


@pytest.mark.slow
def test_the_standard_error_covers_the_truth_and_zero():
    rng, scores = np.random.default_rng(3), []
    for a, noise in rng.normal(size=(8, 2, N, 1)):
        found = mutual(a, 0.8 * a + 0.6 * noise)
        scores.append((found.bits - TRUTH) / found.standard_error)
        independent = mutual(a, noise**3)
        assert independent.bits <= min(2 * independent.standard_error, 0.05)
        assert not found.near_ceiling
    assert 0.4 < np.sqrt(np.mean(np.square(scores))) < 1.8


@pytest.mark.slow
def test_a_function_is_marked_as_near_the_ceiling():
    found = mutual(A, np.exp(A))
    assert found.near_ceiling
    np.testing.assert_allclose(found.ceiling, np.log2(N), rtol=1e-6)
    assert found.ceiling - 1 < found.bits <= found.ceiling


@pytest.mark.slow
@pytest.mark.rounding
def test_each_kind_of_dependence_gets_its_method():
    a, noise = np.random.default_rng(4).normal(size=(2, 2000, 13))
    first = np.arange(13) < 1
    scales = np.random.default_rng(5).chisquare(3, (2000, 1)) ** -0.5
    half = special.gammaln([1.5, 8, 14.5]) - [1.5, 8, 14.5] * special.digamma([1.5, 8, 14.5])
    rng = np.random.default_rng(6)
    squares = rng.normal(size=10**5) ** 2 + 0.5 * rng.normal(size=10**5)
    of_squares = stats.differential_entropy(squares) - stats.norm(scale=0.5).entropy()
    for pair, nats, within, method in [
        ((a, 0.6 * a * first + noise), np.log(1.36) / 2, 0.04, "gaussian"),
        ((a * scales, noise * scales), half @ [1, -2, 1], 0.1, "student"),
        ((a, a**2 * first + 0.5 * noise), of_squares, 0.2, "neural"),
    ]:
        found = information.mutual(KEY, *pair)
        assert found.method == method
        assert abs(found.bits * np.log(2) - nats) < within


def test_the_neighbours_small_bias_cannot_win_however_many_examples_show_it():
    terms = np.random.default_rng(0).normal(1, size=(1, 5, 1000)).repeat(4, axis=0)
    for gain, method in [(0.01, 0), (0.05, 3)]:
        ahead = terms + gain * (np.arange(4) == 3)[:, None, None]
        assert jax.jit(_estimate._chosen)(ahead, 5000.0).tolist() == [method] * 5
