"""Convolutions and pooling in their faster forms compute what JAX's own do."""

import functools
from unittest import mock

import flax.linen as nn
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxgibbs import flow, networks
from jaxgibbs._core import _jaxprs, _rewrite, _windows
from support import KEY, ONE_STEP, TRAIN

pytestmark = pytest.mark.newest


@pytest.fixture(autouse=True, scope="module")
def on_a_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(autouse=True, scope="module")
def bands_for_any_batch():
    with mock.patch.object(_windows, "_LEAST_ROWS", 1):
        yield


def whole_numbers(*shape, seed=0):
    """Their products and sums are exact in any order, and they are often equal."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


def operations(function, *arguments):
    equations = _jaxprs.all_equations(jax.make_jaxpr(function)(*arguments).jaxpr)
    return [each.primitive.name for each in equations]


def assert_same_with_gradients(function, *arguments):
    def weighed(arguments):
        found = function(*arguments)
        return (found * whole_numbers(*found.shape, seed=1)).sum(), found

    expected = jax.jit(jax.value_and_grad(weighed, has_aux=True))(arguments)
    found = jax.jit(_rewrite.program(jax.value_and_grad(_rewrite.model(weighed), has_aux=True)))(
        arguments
    )
    jax.tree.map(assert_array_equal, found, expected)


@st.composite
def convolutions(draw):
    axes = draw(st.integers(1, 3))

    def for_each_axis(values):
        return draw(st.tuples(*[values] * axes))

    groups, inputs, outputs = draw(st.tuples(*[st.sampled_from([1, 2, 3])] * 3))
    space = "DHW"[-axes:]
    sizes = {"N": 2, "C": groups * inputs} | dict(
        zip(space, for_each_axis(st.integers(7, 9)), strict=True)
    )
    taps = {"I": inputs, "O": groups * outputs * draw(st.sampled_from([1, 25]))}
    taps |= dict(zip(space, for_each_axis(st.integers(1, 3)), strict=True))
    orders = ["".join(draw(st.permutations(list(names)))) for names in (sizes, taps, sizes)]
    convolve = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=for_each_axis(st.integers(1, 3)),
        padding=for_each_axis(st.tuples(st.integers(-1, 3), st.integers(-1, 3))),
        lhs_dilation=draw(st.sampled_from([None, None, (2,) * axes])),
        rhs_dilation=for_each_axis(st.integers(1, 2)),
        dimension_numbers=tuple(orders),
        feature_group_count=groups,
    )
    x = whole_numbers(*[sizes[name] for name in orders[0]])
    return convolve, x, whole_numbers(*[taps[name] for name in orders[1]], seed=2)


@pytest.mark.slow
@hypothesis.given(convolutions(), st.booleans())
def test_any_convolution(case, by_seed):
    convolve, x, kernel = case
    if by_seed:
        convolve, x, kernel = jax.vmap(convolve), np.stack([x, -x]), np.stack([kernel, kernel + 1])
    assert_same_with_gradients(convolve, x, kernel)


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((2, 2), (2, 2), "VALID"),
        ((3, 2), (3, 2), "VALID"),
        ((2, 2), (2, 2), "SAME"),
        ((3, 3), (2, 2), "VALID"),
    ],
)
def test_pooling_gives_a_tie_to_the_same_place(window, strides, padding):
    pool = functools.partial(nn.max_pool, window_shape=window, strides=strides, padding=padding)
    assert_same_with_gradients(pool, whole_numbers(3, 7, 9, 2))


def test_a_depthwise_convolution():
    def convolve(x, kernel):
        options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 4}
        return jax.lax.conv_general_dilated(x, kernel, (2, 1), "SAME", None, (1, 2), **options)

    arguments = whole_numbers(2, 7, 6, 4), whole_numbers(3, 2, 1, 4)
    assert_same_with_gradients(convolve, *arguments)
    assert "conv_general_dilated" not in operations(_rewrite.model(convolve), *arguments)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_only_the_windows_that_read_it(value):
    x, kernel = whole_numbers(2, 1, 1, 6), np.ones((1, 1, 1, 2), np.float32)
    x[0, 0, 0, -1] = value
    convolve = _rewrite.model(lambda x: jax.lax.conv(x, kernel, (1, 1), "VALID"))
    assert "dot_general" in operations(convolve, x)
    assert_array_equal(jax.vmap(convolve)(x[:, None])[:, 0], x[..., 1:] + x[..., :-1])


def test_a_custom_gradient_may_close_over_a_traced_array():
    def apply(variables, x):
        half = jnp.full((1, 3), 0.5)
        halve_gradient = jax.custom_gradient(lambda h: (h, lambda slope: slope * half))
        return networks.Layers(logits=halve_gradient(x @ variables["params"]))

    net = networks.Network(lambda key, x: {"params": jnp.zeros((4, 3))}, apply)
    found, _ = flow.run(KEY, net, TRAIN, **ONE_STEP)
    expected = TRAIN[0].T @ (np.eye(3)[TRAIN[1]] - 1 / 3) / len(TRAIN[0]) / 2
    assert_allclose(found["params"], expected, atol=1e-6)


def test_pooling_passes_on_nan():
    x = jnp.array([1, jnp.nan, -jnp.inf, -jnp.inf]).reshape(1, 4, 1)
    found = _rewrite.model(lambda x: nn.max_pool(x, (2,), (2,)))(x)
    assert_array_equal(found.ravel(), [np.nan, -np.inf])


def test_loops_branches_and_calls_are_entered():
    def convolve(x):
        return jax.lax.conv(x, whole_numbers(2, 2, 3, 3), (1, 1), "SAME")

    def model(x):
        x = jax.lax.fori_loop(0, 2, lambda _, x: jax.jit(convolve)(x), x)
        return jax.lax.cond(x.sum() > 0, jax.checkpoint(convolve), lambda x: -convolve(x), x)

    x = whole_numbers(2, 2, 5, 5)
    assert_same_with_gradients(model, x)
    # Each of the three has become two products.
    assert operations(_rewrite.model(model), x).count("dot_general") == 6


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.Conv(12, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(3)(nn.relu(nn.Conv(16, (2, 2))(x)).reshape(len(x), -1))


def test_a_sweep_takes_the_steps_of_the_users_own_loop(full_precision):
    rng, model = np.random.default_rng(0), Convolutional()
    x, y = rng.normal(size=(20, 6, 6, 2)).astype(np.float32), np.arange(20) % 3
    sweep = functools.partial(flow.sweep, KEY, networks.from_linen(model), (x, y))
    how = {"optimizer": optax.sgd(0.1), "batch_size": None, "seeds": 2, "group_size": 2}
    (_, before), (result, after) = (
        sweep(**how, epochs=n, layers=["logits"], return_variables=True, progress=False)
        for n in (0, 2)
    )

    @jax.jit
    @jax.vmap
    @jax.value_and_grad
    def loss(variables):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(variables, x), y).mean()

    for step in range(2):
        values, gradients = loss(before)
        assert_allclose(result.loss[:, step, 0], values, rtol=1e-5)
        before = jax.tree.map(lambda weight, slope: weight - 0.1 * slope, before, gradients)
    jax.tree.map(functools.partial(assert_allclose, atol=1e-6), after, before)
