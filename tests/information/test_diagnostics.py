import functools
import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import references
from jaxgibbs import information

pytestmark = [pytest.mark.rounding, pytest.mark.usefixtures("strict_dtypes")]

RNG = np.random.default_rng(0)
LABELS = RNG.choice(3, 601, p=[0.6, 0.3, 0.1])
LAYER = np.float32(RNG.normal(size=(601, 5)) + 2 * np.eye(5)[LABELS])


@pytest.mark.parametrize("change", [lambda a: a, lambda a: a + 1000, lambda a: a * 1e-30])
def test_the_matrix_is_numpys(change):
    layer = change(LAYER)
    assert_allclose(
        information.correlation_matrix(layer), np.corrcoef(np.float64(layer)), atol=1e-5
    )


@pytest.mark.parametrize(("absolute", "transform"), [(False, np.positive), (True, np.abs)])
def test_the_means_are_those_of_the_matrix_less_constant_rows(absolute, transform):
    means = functools.partial(information.correlations, absolute=absolute, num_classes=4)
    assert_allclose(
        means(LAYER, LABELS), references.correlations(LAYER, LABELS, transform), atol=1e-6
    )
    dead = np.where(np.arange(601)[:, None] < 100, np.float32(0.1), LAYER)
    expected = references.correlations(LAYER[100:], LABELS[100:], transform)
    assert_allclose(means(dead, LABELS), expected, atol=1e-6)
    assert np.isnan(information.correlation_matrix(dead)[:100]).all()
    assert np.isnan(means(LAYER, 0 * LABELS)).tolist() == [False, True]


@pytest.mark.parametrize("absolute", [False, True])
def test_the_means_need_no_matrix_of_pairs(absolute):
    shapes = jax.ShapeDtypeStruct((10**5, 8), "float32"), jax.ShapeDtypeStruct((10**5,), "int32")
    means = functools.partial(information.correlations, num_classes=10, absolute=absolute)
    # The matrix would take 4e10 bytes. An accelerator's tiles have 64 times a CPU's area.
    most = 3e7 if jax.default_backend() == "cpu" else 3e8
    assert jax.jit(means).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < most


def test_a_matrix_too_large_for_memory_is_refused():
    with pytest.raises(MemoryError, match=r"information\.correlations"):
        information.correlation_matrix(np.zeros((10**6, 2), np.float32))


def test_weight_conditions_match_a_loop_over_pairs():
    kernel, bias = RNG.normal(size=(5, 7)), RNG.normal(size=7)
    pairs = list(itertools.permutations(range(7), 2))
    overlaps = np.array([abs(kernel[:, k] @ kernel[:, j]) for k, j in pairs])
    lengths = [np.linalg.norm(kernel[:, k]) * np.linalg.norm(kernel[:, j]) for k, j in pairs]
    sums = np.array([(kernel[:, k] - kernel[:, j]).sum() for k, j in pairs])
    biases = np.array([bias[k] - bias[j] for k, j in pairs])
    expected = [
        overlaps.mean(),
        (overlaps / lengths).mean(),
        np.polyfit(sums, biases, 1)[0],
        -LAYER.mean(),
        np.sqrt(np.mean((-LAYER.mean() * sums - biases) ** 2)),
    ]
    assert_allclose(information.weight_conditions(LAYER, kernel, bias), expected, rtol=1e-5)
    with pytest.raises(ValueError, match=r"kernel must have shape \(inputs, units\)"):
        information.weight_conditions(LAYER, kernel.T)
