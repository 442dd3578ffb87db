import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from jaxgibbs import bounds
from oracles import assert_gradient_matches_differences


def inverted(error, budget):
    def excess(risk):
        return special.kl_div(error, risk) + special.kl_div(1 - error, 1 - risk) - budget

    top = 1 - 1e-13
    return (
        optimize.brentq(excess, error + 1e-300, top, xtol=1e-30)
        if error < top and excess(top) > 0
        else 1
    )


def reference(error, kl, n, delta):
    return inverted(error, (kl + np.log(2 * np.sqrt(n) / delta)) / n)


@pytest.mark.rounding
@given(st.floats(0, 1), st.floats(0, 1e5), st.integers(1, 10**8), st.floats(1e-9, 0.99))
@example(0.0, 0.0, 10**8, 0.05)
@example(0.5, 0.0, 10**8, 0.5)
@example(1.0, 0.0, 10, 0.05)
def test_it_is_the_inversion_rounded_upward(error, kl, n, delta):
    exact, found = (
        reference(error, kl, n, delta),
        float(bounds.pac_bayes_kl(error, kl, n, delta=delta)),
    )
    assert exact <= found <= min(exact * (1 + 5e-5), 1)


def test_draws_cost_a_second_inversion_and_half_of_delta():
    exact = reference(inverted(0.1, np.log(2 / 0.025) / 300), 50.0, 10_000, 0.025)
    assert exact <= bounds.pac_bayes_kl(0.1, 50.0, 10_000, draws=300) <= exact + 1e-5
    assert bounds.pac_bayes_kl(0.1, np.inf, 10_000) == 1


@pytest.mark.parametrize("risk", [0.02, 0.3, 0.9])
def test_for_one_classifier_it_fails_no_more_often_than_delta(risk):
    mistakes = np.arange(101)
    found = jax.vmap(lambda error: bounds.pac_bayes_kl(error, 0.0, 100, delta=0.5))(mistakes / 100)
    assert stats.binom.pmf(mistakes, 100, risk)[found < risk].sum() <= 0.5


@pytest.mark.usefixtures("float64")
def test_gradients():
    assert_gradient_matches_differences(
        lambda error, kl: bounds.pac_bayes_kl(error, kl, 500, draws=100), 0.2, 30.0
    )
    assert_allclose(jax.grad(bounds.pac_bayes_kl, (0, 1))(0.2, 1e9, 500), 0)


@pytest.mark.parametrize(
    "wrong", [{"empirical_error": 1.1}, {"kl": -1.0}, {"n": 0}, {"delta": 1.0}, {"kl": np.nan}]
)
def test_wrong_values(wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))}"):
        bounds.pac_bayes_kl(**{"empirical_error": 0.1, "kl": 1.0, "n": 10} | wrong)
