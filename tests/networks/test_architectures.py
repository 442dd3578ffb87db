import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgibbs import networks
from support import KEY, reference_layers

IMAGES = np.random.default_rng(0).normal(size=(6, 20, 20, 1))


@pytest.mark.usefixtures("full_precision")
def test_a_deep_mlp_matches_numpy_and_keeps_its_order_under_jit():
    net = networks.mlp([4] * 11 + [3], activation=jax.nn.tanh)
    variables = net.init(KEY, IMAGES)
    layers = jax.jit(net.apply)(variables, IMAGES)
    assert list(layers) == [f"hidden_{depth}" for depth in range(1, 12)] + ["logits"]
    for found, expected in zip(layers.values(), reference_layers(variables, IMAGES), strict=True):
        assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "variance"),
    [({}, 1 / 400), ({"initializer": jax.nn.initializers.glorot_uniform()}, 2 / 500)],
)
def test_initial_weights_have_the_initializers_variance(options, variance):
    layer = networks.mlp((100,), **options).init(KEY, IMAGES)["params"]["Dense_0"]
    assert_allclose(layer["kernel"].var(), variance, rtol=0.03)
    assert not layer["bias"].any()


@pytest.mark.parametrize(
    ("widths", "options", "error", "message"),
    [
        ((), {}, ValueError, "empty"),
        ((4, 0), {}, ValueError, "at least 1"),
        ((4.5, 2), {}, TypeError, "integer"),
        (10, {}, TypeError, "sequence"),
        ((4, 2), {"activation": "relu"}, TypeError, "activation must be a function"),
    ],
)
def test_wrong_options_are_named(widths, options, error, message):
    with pytest.raises(error, match=message):
        networks.mlp(widths, **options)


@pytest.mark.usefixtures("full_precision")
def test_a_deep_residual_network_matches_numpy():
    net, x = networks.residual(12, weight_variance=0.02), IMAGES[:, :5, :5]
    variables = net.init(KEY, x)
    kernels = [variables["params"][f"Dense_{layer}"]["kernel"] for layer in range(12)]
    assert len(jax.tree.leaves(variables)) == 12
    assert_allclose(np.var(kernels), 0.02, rtol=0.05)
    layers, hidden = jax.jit(net.apply)(variables, x), x.reshape(6, 25)
    assert list(layers) == [f"hidden_{depth}" for depth in range(1, 12)] + ["logits"]
    for found, kernel in zip(layers.values(), kernels, strict=True):
        hidden = hidden + np.tanh(hidden @ np.array(kernel))
        assert_allclose(found, hidden, atol=1e-4)
    with pytest.raises(ValueError, match="weight_variance"):
        networks.residual(2, weight_variance=-1)


def test_a_dict_of_inputs_goes_side_by_side():
    net, x = networks.mlp((3, 2)), np.arange(12.0).reshape(2, 6)
    parts = {"b": x[:, 2:].reshape(2, 2, 2), "a": x[:, :2]}
    variables = net.init(jax.random.key(0), parts)
    assert (net.apply(variables, parts)["logits"] == net.apply(variables, x)["logits"]).all()
