"""float64 and integer arrays that float32 cannot hold as they are, and pandas's dtypes."""

import functools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxgibbs
import references
from jaxgibbs import flow, information
from support import KEY, NET, TRAIN, reference_bits

X, Y = TRAIN[0].astype(float), TRAIN[1]
ONE_COLUMN = np.array([0, 1.7e9, 0, 0])


@pytest.mark.parametrize(
    "estimate",
    [
        information.kde,
        functools.partial(information.noisy_channel, key=KEY, draws=1),
        information.matrix_renyi,
        functools.partial(information.binned, width=2.0),
    ],
)
def test_an_offset_in_one_column_changes_nothing(estimate):
    assert_allclose(estimate(X + ONE_COLUMN, Y), estimate(X, Y), atol=1e-4)
    whole = np.round(3 * X)
    shifted = (whole + ONE_COLUMN).astype(np.int32)
    assert_allclose(estimate(shifted, Y), estimate(whole, Y), atol=1e-4)


def test_gibbs_and_adaptive_bins_match_float64_beside_offsets():
    for layer in (X + 1.7e9 * np.array([1, 1, 0, 0]), X + 1e9 * Y[:, None]):
        assert_allclose(information.gibbs(layer, Y), reference_bits(layer, Y), atol=1e-5)
    # No increasing map changes them, and this one closes the gap between the columns.
    found = information.adaptive_binned(X + ONE_COLUMN, Y, bins=8)
    assert_allclose(found, information.adaptive_binned(X + ONE_COLUMN / 1e7, Y, bins=8), atol=1e-6)
    expected = references.correlations(X, Y)
    assert_allclose(information.correlations(X + 1e9 * Y[:, None], Y), expected, atol=1e-5)


def test_an_outlier_costs_the_others_nothing_and_remote_clusters_are_refused():
    layer = X + ONE_COLUMN
    layer[3, 1] = 0
    assert_allclose(information.kde(layer, Y), references.kde(layer, Y, 0.1), atol=1e-4)
    with pytest.raises(jaxgibbs.IllConditionedError, match=r"unit 1 spans.*jax_enable_x64"):
        information.kde(X + ONE_COLUMN * Y[:, None], Y)


def test_a_networks_inputs_are_refused_only_where_float32_loses_a_column():
    variables = NET.init(KEY, X)
    for x in (X + ONE_COLUMN, (3 * X + ONE_COLUMN).astype(int)):
        with pytest.raises(jaxgibbs.IllConditionedError, match=r"column 1 varies.*Subtract"):
            flow.measure(NET, variables, (x, Y))
    for scale, offset in [(1e7, 1.7e9), (0, 1.7e9), (1e-10, 0.4)]:
        x = np.column_stack([X[:, 1:], scale * X[:, 0] + offset])
        assert not flow.measure(NET, variables, (x, Y)).diverged


@pytest.mark.parametrize("backend", [None, "numpy_nullable", "pyarrow"])
def test_a_numeric_frame_is_its_numbers(backend):
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1] > 0, "c": Y, "d": TRAIN[0][:, 3]})
    numbers = frame.to_numpy(float)
    frame = frame.convert_dtypes(dtype_backend=backend) if backend else frame
    assert_allclose(information.gibbs(frame, frame.c), reference_bits(numbers, Y), atol=1e-5)
    variables = NET.init(KEY, X)
    found, expected = (flow.measure(NET, variables, (x, frame.c)) for x in (frame, numbers))
    assert found.loss == expected.loss

    with pytest.raises(ValueError, match="example 7 hold NaN"):
        information.kde(frame.assign(c=frame.c.mask(frame.index == 7)), Y)
    with pytest.raises(TypeError, match="column 'name' is"):
        information.gibbs(frame.assign(name="a"), Y)
