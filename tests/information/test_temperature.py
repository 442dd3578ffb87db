import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxgibbs import information
from support import TRAIN, reference_bits

X, Y = TRAIN
SPREAD = np.sqrt(X.astype(float).var(axis=1).mean())


def scale_free(x):
    return information.gibbs(x, Y, num_classes=3, temperature="spread")


@pytest.mark.parametrize(("temperature", "divisor"), [(0.3, 0.3), (4, 4), ("spread", SPREAD)])
def test_a_temperature_divides_the_activations(temperature, divisor):
    found = information.gibbs(X, Y, temperature=temperature)
    np.testing.assert_allclose(found, reference_bits(X / divisor, Y), atol=1e-5)
    log_probs = information.gibbs_log_probs(X, temperature=temperature)
    np.testing.assert_allclose(log_probs, jax.nn.log_softmax(X / divisor), atol=1e-5)


@given(st.floats(-30, 30), st.floats(-1e3, 1e3))
def test_the_spread_takes_out_any_scale_and_offset(exponent, offset):
    moved = 10**exponent * (X.astype(float) + offset)
    np.testing.assert_allclose(information.spread(moved), 10**exponent * SPREAD, rtol=1e-5)
    np.testing.assert_allclose(scale_free(moved), reference_bits(X / SPREAD, Y), atol=1e-5)


def test_batches_share_the_spread_of_a_first_pass():
    parts = [(X[:20], Y[:20]), (X[20:], Y[20:])]
    squares = [information.spread(x) ** 2 for x, _ in parts]
    spread = np.sqrt(np.average(squares, weights=[20, 30]))
    first, second = (information.gibbs_state(*p, num_classes=3, temperature=spread) for p in parts)
    np.testing.assert_allclose(first.merge(second).information(), scale_free(X), atol=1e-5)
    with pytest.raises(ValueError, match="One batch cannot know the spread"):
        information.gibbs_state(X, Y, num_classes=3, temperature="spread")


def test_gradients_pass_through_the_spread_and_stay_finite():
    gradient = jax.jit(jax.grad(lambda x: scale_free(x).i_y))
    direction = np.random.default_rng(0).normal(size=X.shape)
    ends = [X + step * direction for step in (1e-5, -1e-5)]
    after, before = (reference_bits(x / np.sqrt(x.var(axis=1).mean()), Y)[1] for x in ends)
    np.testing.assert_allclose((gradient(X) * direction).sum(), (after - before) / 2e-5, rtol=1e-3)
    masked = np.where(np.arange(4) == 3, -np.inf, X).astype(np.float32)
    assert all(np.isfinite(gradient(x)).all() for x in (masked, np.full_like(X, 0.1)))
    np.testing.assert_allclose(scale_free(masked), scale_free(X[:, :3]), atol=1e-5)
    np.testing.assert_allclose(scale_free(np.full_like(X, 0.1)), 0, atol=1e-6)


def test_a_wrong_temperature_is_an_error_or_under_a_trace_nan():
    for wrong in (0, -1, np.inf, "scale"):
        with pytest.raises(ValueError, match="temperature must be"):
            information.gibbs(X, Y, temperature=wrong)
    with pytest.raises(ValueError, match="example 7 hold NaN"):
        scale_free(np.where(np.arange(50)[:, None] == 7, np.nan, X))
    found = jax.vmap(lambda t: information.gibbs(X, Y, temperature=t).i_x)(jnp.array([2.0, -2, 0]))
    np.testing.assert_allclose(found, [reference_bits(X / 2, Y)[0], np.nan, np.nan], atol=1e-5)
