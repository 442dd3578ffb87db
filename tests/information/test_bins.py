import functools
import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import references
from jaxgibbs import information
from jaxgibbs.information import _equal_rows

pytestmark = [pytest.mark.rounding, pytest.mark.usefixtures("strict_dtypes")]

LAYER, LABELS = references.reference_problem()


@pytest.mark.parametrize(("x64", "tolerance"), [(False, 1e-6), (True, 1e-9)])
def test_the_value_of_the_reference_program(x64, tolerance):
    with jax.enable_x64(x64):
        found = information.binned(LAYER, LABELS, width=0.5)
    assert_allclose(found[:2], [5.297539152, 1.034773121], atol=tolerance, rtol=0)


def test_nothing_is_clipped():
    layer, labels = np.array([1.0, 2, 3, 4]), [0, 0, 1, 1]
    assert_allclose(information.binned(layer, labels), [2, 1, 1], atol=1e-6)
    for scale, width in [(1, 1e-30), (-1e30, 1e-30), (1e12, 1)]:
        assert_allclose(information.binned(scale * layer, labels, width=width).i_x, 2, atol=1e-6)
    narrow = functools.partial(information.binned, labels=labels, range=(-1, 1))
    with pytest.raises(ValueError, match="from 1 to 4, which is beyond the range"):
        narrow(layer)
    assert np.isnan(jax.jit(narrow)(layer)).all()


@pytest.mark.parametrize("offset", [0, 7 * 10**9])
def test_values_on_an_edge_fall_in_the_bin_above(offset):
    values = np.arange(-100, 100)
    layer = np.stack([values] * 3, axis=1) + offset
    for width in (1, 3, 7, 41, 49):
        expected = references.counted(layer // width - offset // width, LABELS)
        assert_allclose(information.binned(layer, LABELS, width=width), expected, atol=1e-5)
    found = information.binned(layer, LABELS, bins=7, range=(offset - 104, offset + 99))
    expected = references.counted(np.minimum((layer - offset + 104) // 29, 6), LABELS)
    assert_allclose(found, expected, atol=1e-5)


def test_both_zeros_share_a_bin():
    layer, labels = np.array([0.0, -0.0, 0.0, -0.0]), [0, 1, 0, 1]
    assert information.binned(layer, labels, width=1).i_x == 0
    assert information.adaptive_binned(layer, labels).i_x == 0


def test_all_rows_of_twelve_bits_stay_apart():
    rows = np.array(list(itertools.product([0, 1], repeat=12)))
    assert_allclose(information.binned(rows, rows[:, 0]), [12, 1, 11], atol=1e-5)


def test_rows_stay_apart_even_if_every_hash_collides(monkeypatch):
    monkeypatch.setattr(_equal_rows, "scramble", lambda words: 0 * words)
    codes = np.random.default_rng(0).integers(3, size=(60, 3), dtype=np.int32)
    expected = [codes.tolist().index(row) for row in codes.tolist()]
    assert _equal_rows.first_equal_row(codes).tolist() == expected


@pytest.mark.parametrize("bins", [3, 1000])
def test_adaptive_bins_count_a_repeated_value_once_and_ignore_scale(bins):
    layer = np.maximum(LAYER, 0).astype(np.float32)
    expected = references.adaptive_binned(layer, LABELS, bins)
    for changed in (layer, np.expm1(20 * layer)):
        assert_allclose(
            information.adaptive_binned(changed, LABELS, bins=bins), expected, atol=1e-5
        )
