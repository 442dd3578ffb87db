"""KDE, the noisy channel and matrix Rényi."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import references
from jaxgibbs import information
from support import KEY

pytestmark = [pytest.mark.rounding, pytest.mark.usefixtures("strict_dtypes")]

LAYER, LABELS = references.reference_problem()
# More rows than two tiles, and not a multiple of three.
MANY_LABELS = np.random.default_rng(0).choice(3, 1100, p=[0.6, 0.3, 0.1])


def clusters(norm, variance, spread):
    """Rows near a few points at this distance from their mean, so that distances nearly cancel."""
    rng = np.random.default_rng(1)
    centers = norm * rng.normal(size=(3, 96)) / np.sqrt(96)
    jitter = spread * np.sqrt(variance / 96) * rng.normal(size=(1100, 96))
    return np.float32(centers[np.sort(rng.integers(3, size=1100))] + jitter)


@pytest.mark.parametrize(("x64", "tolerance"), [(False, 2e-6), (True, 1e-9)])
def test_the_values_of_the_reference_programs(x64, tolerance):
    with jax.enable_x64(x64):
        upper = information.kde(LAYER, LABELS, variance=0.1)
        lower = information.kde(LAYER, LABELS, variance=0.1, bound="lower")
        matrix = information.matrix_renyi(LAYER, LABELS, order=1, width=1)
    expected = [4.278806093, 0.961770714, 2.312849775, 0.645996177]
    assert_allclose([*upper[:2], *lower[:2]], expected, atol=tolerance, rtol=0)
    assert_allclose(matrix.i_y, 0.808242966, atol=10 * tolerance, rtol=0)


@pytest.mark.parametrize("spread", [0, 1, 5])
@pytest.mark.parametrize(
    ("norm", "variance"),
    [(1, 0.1), (7, 0.1), (30, 0.1), (100, 0.1), (100, 1e-3), (1e5, 1), (1e25, 1)],
)
def test_kde_is_accurate_in_float32_at_any_scale(norm, variance, spread):
    layer = clusters(norm, variance, spread)
    found = information.kde(layer, MANY_LABELS, variance=variance)
    assert_allclose(found, references.kde(layer, MANY_LABELS, variance), atol=1e-4)


def test_kde_is_accurate_beside_an_outlier_and_in_a_mixed_batch():
    layers = np.stack([clusters(1, 0.1, 1), clusters(1e4, 0.1, 1), clusters(20, 0.1, 2)])
    layers[2, 5] = 1e6
    expected = [references.kde(layer, MANY_LABELS, 0.1) for layer in layers]
    assert_allclose(information.kde(layers[2], MANY_LABELS), expected[2], atol=1e-4)
    batch = jax.vmap(functools.partial(information.kde, labels=MANY_LABELS))(layers)
    assert_allclose(np.transpose(batch), expected, atol=1e-4)


def test_a_wide_layer_gives_h_y_for_meaningless_labels():
    layer = np.random.default_rng(2).normal(size=(1100, 96))
    expected = np.log2(1100), stats.entropy(np.bincount(MANY_LABELS), base=2)
    for estimate in (information.kde, information.binned):
        assert_allclose(estimate(layer, MANY_LABELS)[:2], expected, atol=1e-5)


def test_a_negative_kde_value_is_not_hidden():
    layer = np.random.default_rng(3).normal(size=(1100, 96)) * (MANY_LABELS[:, None] > 0)
    expected = references.kde(layer, MANY_LABELS, 50)
    assert expected[1] < -0.01
    assert_allclose(information.kde(layer, MANY_LABELS, variance=50), expected, atol=1e-5)


def test_kde_on_100_000_rows_takes_under_a_gigabyte():
    shapes = jax.ShapeDtypeStruct((10**5, 96), "float32"), jax.ShapeDtypeStruct((10**5,), "int32")
    program = jax.jit(functools.partial(information.kde, num_classes=10)).lower(*shapes).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10**9


def test_a_wrong_traced_variance_gives_nan():
    by_variance = jax.vmap(lambda v: information.kde(LAYER, LABELS, variance=v).i_x)
    assert_allclose(by_variance(np.array([0.1, -0.1, 0])), [4.278806, np.nan, np.nan], rtol=1e-6)


@pytest.mark.parametrize(("norm", "variance"), [(0.5, 0.1), (1e5, 1e-3)])
def test_the_noisy_channel_lies_between_the_bounds(norm, variance):
    layer = clusters(norm, variance, 1)
    upper, lower = (references.kde(layer, MANY_LABELS, v)[0] for v in (variance, 4 * variance))
    assert (
        lower
        < information.noisy_channel(layer, MANY_LABELS, key=KEY, variance=variance).i_x
        < upper
    )


def test_the_noisy_channel_is_unbiased():
    layer = LAYER[:, :1]
    draws = jax.vmap(lambda key: information.noisy_channel(layer, LABELS, key=key, draws=2))
    found = np.array(draws(jax.random.split(KEY, 200)))
    errors = found.mean(axis=1) - references.noisy_channel(layer, LABELS, 0.1)
    assert (abs(errors) < 4 * stats.sem(found, axis=1)).all()
    assert (stats.sem(found, axis=1) < 0.003).all()


@pytest.mark.parametrize("order", [0.8, 1.01, 2])
def test_matrix_renyi_at_other_orders(order):
    found = information.matrix_renyi(LAYER, LABELS, order=order, width=1)
    assert_allclose(found, references.matrix_renyi(LAYER, LABELS, order, 1), atol=1e-3)


def test_matrix_renyi_refuses_an_order_that_rounding_would_decide():
    with pytest.raises(ValueError, match=r"order 0.2, .* jax_enable_x64"):
        information.matrix_renyi(LAYER * [1, 0, 0], LABELS, order=0.2, width=1)


def test_matrix_renyi_blocks_hold_every_class_even_of_sorted_data():
    labels = np.repeat([0, 1, 2], [100, 50, 50])
    estimate = functools.partial(information.matrix_renyi, width=1, block_size=70)
    apart = estimate(50 * np.arange(200), labels)
    assert_allclose(apart.i_x, np.log2(70), atol=1e-5)
    assert_allclose([apart.i_y, *estimate(50 * labels, labels)[:2]], 1.5, atol=1e-3)


def test_matrix_renyi_blocks_agree_with_the_mean_over_random_subsets():
    subsets = np.random.default_rng(4).permuted(np.tile(np.arange(200), (40, 1)), axis=1)[:, :70]
    expected = np.mean([references.matrix_renyi(LAYER[s], LABELS[s]) for s in subsets], axis=0)
    assert_allclose(information.matrix_renyi(LAYER, LABELS, block_size=70), expected, atol=0.05)


@pytest.mark.parametrize("examples", [64, 128])
def test_matrix_renyi_does_not_jump_with_one_more_example(examples):
    layer, labels = np.random.default_rng(0).normal(size=(129, 64)), np.arange(129) % 4
    before, after = (
        information.matrix_renyi(layer[:n], labels[:n], block_size=64)
        for n in (examples, examples + 1)
    )
    assert_allclose(after, before, atol=0.03)
