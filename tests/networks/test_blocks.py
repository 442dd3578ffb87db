"""`blocks=` takes the outputs of a model's own submodules, in each library."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxgibbs import flow, networks
from support import KEY, TRAIN, bits, compact, reference_bits

X, Y = TRAIN


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return x + jnp.tanh(nn.Dense(4, kernel_init=nn.initializers.ones)(x)), None


class Nnx(nnx.Module):
    def __init__(self):
        self.dense = nnx.Linear(4, 4, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return x + jnp.tanh(self.dense(x))


class Equinox(eqx.Module):
    weights: jax.Array

    def __call__(self, x, key=None):
        return x + jnp.tanh(self.weights @ x)


def in_linen(block):
    return networks.from_linen(compact(lambda _, x: block()(block()(x)[0])[0]), blocks=Linen)


NETS = {
    "linen": lambda: in_linen(Linen),
    "remat": lambda: in_linen(nn.remat(Linen)),
    "nnx": lambda: networks.from_nnx(nnx.Sequential(Nnx(), Nnx()), blocks=[Nnx]),
    "equinox": lambda: networks.from_equinox(
        eqx.nn.Sequential([Equinox(jnp.ones((4, 4)))] * 2), blocks=Equinox
    ),
}


@pytest.mark.newest
@pytest.mark.parametrize("library", NETS)
def test_the_layers_are_the_blocks_outputs(library):
    net = NETS[library]()
    layers = net.apply(net.init(KEY, X), X)
    first = X + np.tanh(X.sum(axis=1, keepdims=True))
    second = first + np.tanh(first.sum(axis=1, keepdims=True))
    assert [name.rpartition(":")[2] for name in layers] == ["out", "out", "logits"]
    np.testing.assert_allclose(list(layers.values()), [first, second, second], atol=1e-5)


def test_blocks_that_cannot_be_read_are_refused():
    scanned = nn.scan(Linen, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
    for model, message in [
        (lambda _, x: scanned()(x, None)[0], "sow"),
        (lambda _, x: nn.Dense(3)(x), "no module"),
    ]:
        net = networks.from_linen(compact(model), blocks=Linen)
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(lambda net=net: net.apply(net.init(KEY, X), X))
    with pytest.raises(TypeError, match="a class of module"):
        networks.from_linen(Linen(), blocks="Linen")


@pytest.mark.slow
def test_equinox_convolutions_are_pooled_over_their_positions_and_not_their_channels():
    first, second = eqx.nn.Conv1d(1, 6, 2, key=KEY), eqx.nn.Conv1d(6, 3, 3, key=KEY)
    net = networks.from_equinox(eqx.nn.Sequential([first, second, eqx.nn.Lambda(jnp.ravel)]))
    options = {"positions": "mean", "views": {"same": lambda layers: layers["layers/1:in"]}}
    found = flow.measure(net, net.init(KEY, X[:, None]), (X[:, None], Y), **options)
    pooled = jax.vmap(first)(X[:, None]).mean(axis=2)
    np.testing.assert_allclose(bits(found)[:2], [reference_bits(pooled, Y)] * 2, atol=1e-5)


def test_an_equinox_block_of_tokens_keeps_its_units_last_although_it_holds_a_convolution():
    class Mixer(eqx.Module):
        conv: eqx.nn.Conv1d

        def __call__(self, x, key=None):
            return x + self.conv(x.T).T

    layers = [Mixer(eqx.nn.Conv1d(4, 4, 1, key=KEY)), eqx.nn.Lambda(lambda x: x[0])]
    net, x = networks.from_equinox(eqx.nn.Sequential(layers), blocks=Mixer), X[:, None].repeat(6, 1)
    found = jax.eval_shape(lambda: flow.measure(net, net.init(KEY, x), (x, Y), positions="mean"))
    assert found.widths == (4, 4)
