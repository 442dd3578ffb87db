import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxgibbs import multiscale


@given(st.floats(1e-6, 1e6), st.lists(st.floats(0, 0.999), min_size=3, max_size=3))
def test_each_scale_takes_its_share_of_the_total(temperature, alphas):
    temperatures = np.array(multiscale.schedule(temperature, alphas).temperatures, float)
    assert_allclose(temperatures[0], temperature, rtol=1e-6)
    assert_allclose((temperatures / temperatures.cumsum())[1:], alphas, atol=1e-6)


@pytest.mark.rounding
def test_temperatures_are_finite_for_as_long_as_float32_allows():
    temperatures = jax.jit(lambda each: each.temperatures)(multiscale.schedule(1, 0.9, 45))
    assert_allclose(temperatures[1:38], 0.9 * 10.0 ** np.arange(1, 38), rtol=1e-5)
    assert np.isinf(temperatures[39:]).all()


def test_the_ends_of_the_range():
    batch = jax.vmap(lambda alpha: multiscale.schedule(2, alpha, 3))(np.array([0, 1, 1.5]))
    assert_allclose(batch.temperatures[:2], [[2, 0, 0], [2, np.inf, np.inf]])
    assert np.isnan(batch.temperatures[2]).all()
    assert multiscale.schedule(2, 0.5, 1).temperatures.tolist() == [2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1.0, -0.1, 3), r"alpha must lie in \[0, 1\], but is -0.1"),
        ((1.0, 1.1, 3), "alpha must lie"),
        ((1.0, 1 + 1e-9, 3), "alpha must lie"),
        ((1.0, np.nan, 3), "alpha must lie"),
        ((-1.0, 0.5, 3), "positive"),
        ((1.0, [0.5, 0.5, 0.5], 3), "the finest has none"),
        ((1.0, 0.5), "number of scales"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        multiscale.schedule(*arguments)
