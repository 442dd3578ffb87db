import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxgibbs import datasets, flow, information, networks
from jaxgibbs.information import _class_order
from support import KEY, reference_bits, reference_layers


@given(st.integers(1, 200), st.integers(0, 99))
def test_going_class_by_class_gives_what_the_table_does(classes, seed):
    rng = np.random.default_rng(seed)
    activations, labels = 3 * rng.normal(size=(100, 6)), rng.integers(classes, size=100)
    h_f, given_x, given_y = _class_order.entropies(np.float32(activations), np.int32(labels))
    expected = reference_bits(activations, labels)[:2]
    assert_allclose(np.array([h_f - given_x, h_f - given_y]) / np.log(2), expected, atol=1e-5)


@pytest.mark.slow
def test_thousands_of_classes_are_measured_right_and_can_be_differentiated():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(600, 4)).astype(np.float32), 10 * rng.integers(300, size=600)
    net = networks.mlp((7, 3000), activation=jax.nn.tanh)
    variables = jax.tree.map(lambda leaf: 4 * leaf, net.init(KEY, x))
    found, layers = flow.measure(net, variables, (x, y)), reference_layers(variables, x)
    expected = np.array([reference_bits(each, y) for each in layers])
    assert_allclose(np.hstack([found.i_x, found.i_y]), expected[:, :2], atol=2e-5)
    stream = datasets.batches([(x[:300], y[:300]), (x[300:], y[300:])])
    assert (flow.measure(net, variables, stream).i_y == found.i_y).all()
    logits, direction = np.float32(layers[-1]), rng.normal(size=layers[-1].shape)
    slope = jax.grad(lambda a: information.gibbs(a, y, num_classes=3000).i_y)(logits)
    up, down = (reference_bits(layers[-1] + step * direction, y)[1] for step in (1e-5, -1e-5))
    assert_allclose((slope * direction).sum(), (up - down) / 2e-5, rtol=1e-2)
    logits[5, 7] = np.nan
    with pytest.raises(ValueError, match="example 5 hold NaN"):
        information.gibbs(logits, y, num_classes=3000)


def test_memory_grows_with_the_classes_and_not_with_their_square():
    net, shape = networks.mlp((16, 50_000)), jax.ShapeDtypeStruct
    data = shape((2000, 4), "float32"), shape((2000,), "int32")
    variables = jax.eval_shape(net.init, KEY, data[0])
    program = jax.jit(lambda *a: flow.measure(net, *a)).lower(variables, data).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10**9
