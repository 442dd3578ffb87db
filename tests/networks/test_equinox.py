import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxgibbs import flow, networks, posterior
from support import KEY, SMALL, TRAIN

pytestmark = pytest.mark.newest

X, Y = TRAIN


def mlp(key):
    return eqx.nn.MLP(4, 3, width_size=5, depth=2, activation=jnp.tanh, key=key)


def test_an_instance_keeps_its_weights_and_shows_the_inputs_of_its_layers():
    model = mlp(KEY)
    net = networks.from_equinox(model)
    variables = net.init(jax.random.key(9), X)
    layers = net.apply(variables, X)
    assert list(layers) == ["layers/1:in", "layers/2:in", "logits"]
    first = model.layers[0]
    assert_allclose(
        layers["layers/1:in"], np.tanh(X @ first.weight.T + first.bias[None]), atol=1e-6
    )
    assert_allclose(layers["logits"], jax.vmap(model)(X), atol=1e-6)
    curvature = posterior.gauss_newton(net, variables, TRAIN, structure="kronecker")
    assert curvature.sizes == (25, 30, 18)


def test_a_factory_gives_each_seed_its_own_weights_and_they_learn(tmp_path):
    result = flow.sweep(
        KEY, networks.from_equinox(mlp), TRAIN, **SMALL, seeds=2, checkpoint=tmp_path
    )
    assert result.loss[0, 0, 0] != result.loss[1, 0, 0]
    assert (result.loss[:, -1] < 0.9 * result.loss[:, 0]).all()


class Noisy(eqx.Module):
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear
    order: jax.Array

    def __init__(self, key):
        self.norm = eqx.nn.BatchNorm(4, "examples", momentum=0.5, mode="ema")
        self.dropout, self.head = eqx.nn.Dropout(0.5), eqx.nn.Linear(4, 3, key=key)
        self.order = jnp.array([3, 2, 1, 0])

    def __call__(self, x, state, *, key):
        x, state = self.norm(x, state)
        return self.head(self.dropout(x[self.order], key=key)), state


@pytest.mark.parametrize("model", [Noisy, eqx.nn.make_with_state(Noisy), Noisy(KEY)])
def test_training_drops_units_and_updates_statistics_and_measuring_does_neither(model):
    net = networks.from_equinox(model)
    options = {"optimizer": optax.sgd(0.0), "epochs": 2, "batch_size": None}
    variables, _ = flow.run(KEY, net, TRAIN, **options)
    weight, bias = (variables["params"][f"head/{name}"] for name in ("weight", "bias"))
    normed = (X - X.mean(axis=0)) / np.sqrt(X.var(axis=0) + 1e-5)
    expected = normed[:, ::-1] @ weight.T + bias[None]
    assert_allclose(net.apply(variables, X)["logits"], expected, atol=1e-4)
    twins, _ = net.train(KEY, variables, np.repeat(X[:2], 25, axis=0))
    assert len(np.unique(twins[:25, 0])) > 5


class ByToken(eqx.Module):
    first: eqx.nn.Linear
    second: eqx.nn.Linear

    def __call__(self, x):
        return jax.vmap(lambda token: self.second(jnp.tanh(self.first(token))))(x["tokens"])


def test_a_layer_under_the_models_own_vmap_has_its_positions_first():
    model = ByToken(eqx.nn.Linear(4, 5, key=KEY), eqx.nn.Linear(5, 3, key=KEY))
    net, x = networks.from_equinox(model), {"tokens": X.reshape(10, 5, 4)}
    expected = jnp.tanh(jax.vmap(model.first)(X)).reshape(10, 5, 5)
    assert_allclose(net.apply(net.init(KEY, x), x)["second:in"], expected, atol=1e-6)
    assert not flow.run(KEY, net, (x, Y.reshape(10, 5)), **SMALL | {"splits": None})[1].diverged


class AlwaysNoisy(eqx.Module):
    def __call__(self, x, key):
        return x + jax.random.normal(key, x.shape)


def test_what_would_mislead_is_refused():
    with pytest.raises(TypeError, match=r"must be an equinox\.Module"):
        networks.from_equinox(lambda key: 3)
    with pytest.raises(ValueError, match="random numbers in inference mode"):
        networks.from_equinox(AlwaysNoisy()).apply({"params": {}}, X)
    frozen = eqx.nn.inference_mode(Noisy(KEY))
    with pytest.raises(ValueError, match="wholly in evaluation mode"):
        flow.run(KEY, networks.from_equinox(frozen), TRAIN, **SMALL)
    net = networks.from_equinox(frozen, train_kwargs={})
    variables = net.init(KEY, X)
    assert_allclose(net.train(KEY, variables, X)[0], net.apply(variables, X)["logits"], rtol=1e-6)
