import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import special

from jaxgibbs import flow, information, networks
from support import KEY, NET, TRAIN, blobs, reference_bits, reference_layers

pytestmark = pytest.mark.usefixtures("strict_dtypes")

VARIABLES = NET.init(KEY, TRAIN[0])


@pytest.mark.parametrize("examples", [1, 1024, 2500])
def test_streamed_and_whole_layers_match_float64(examples):
    x, y = blobs(examples)
    estimators = {"whole": functools.partial(information.gibbs), "streamed": information.gibbs}
    found = flow.measure(NET, VARIABLES, (x, y), estimators=estimators)
    assert found.estimators == ("whole", "streamed")
    layers = reference_layers(VARIABLES, x)
    expected = np.transpose([reference_bits(layer, y) for layer in layers])
    for column in range(2):
        bits = np.array([found.i_x, found.i_y, found.i_xbar])[..., column]
        assert_allclose(bits, expected, atol=1e-5)
    log_probs = special.log_softmax(layers[-1], axis=1)
    assert_allclose(found.loss, -log_probs[np.arange(examples), y].mean(), rtol=1e-5)
    assert_allclose(found.accuracy, (log_probs.argmax(axis=1) == y).mean(), rtol=1e-6)
    assert not found.diverged


def test_memory_does_not_grow_with_the_examples():
    def scratch(examples):
        data = (
            jax.ShapeDtypeStruct((examples, 4), "float32"),
            jax.ShapeDtypeStruct((examples,), "int32"),
        )
        program = jax.jit(functools.partial(flow.measure, NET)).lower(VARIABLES, data).compile()
        # Traced labels are checked into one int32 each.
        return program.memory_analysis().temp_size_in_bytes - 4 * examples

    # An accelerator takes up to 128 chunks at once.
    assert scratch(10**7) < (10**6 if jax.default_backend() == "cpu" else 5 * 10**7)


def test_wrong_traced_values_give_nan():
    measure = jax.jit(functools.partial(flow.measure, NET))
    x, y = TRAIN
    for arguments in [
        (VARIABLES, (x, y + 1)),
        (VARIABLES, (x * np.nan, y)),
        (jax.tree.map(lambda leaf: leaf + jnp.inf, VARIABLES), TRAIN),
    ]:
        found = measure(*arguments)
        assert found.diverged
        assert np.isnan([found.loss, found.accuracy, *found.i_x.ravel(), *found.i_y.ravel()]).all()


def test_wrong_estimators_are_named():
    with pytest.raises(TypeError, match="'noisy' is random"):
        flow.measure(NET, VARIABLES, TRAIN, estimators={"noisy": lambda a, y, num_classes, key: 0})
    with pytest.raises(TypeError, match=r"must return an information\.Information"):
        flow.measure(NET, VARIABLES, TRAIN, estimators={"odd": lambda a, y, num_classes: 0})


@pytest.mark.parametrize("mix", [lambda h: h - h.mean(0), lambda h: (h - h.mean(0)) / h.std(0)])
def test_a_network_that_mixes_examples_is_refused_where_chunks_would_change_it(mix):
    def apply(variables, x):
        hidden = jax.vmap(mix, 1, 1)(x)
        return networks.Layers(hidden=hidden, logits=hidden @ variables["params"])

    variables = {"params": jnp.zeros((3, 2))}  # so that the logits alone would hide it
    net = networks.Network(lambda key, x: variables, apply)
    x, y = np.random.default_rng(0).normal(size=(600, 3)), np.arange(600) % 2
    training = {"optimizer": optax.sgd(0.1), "epochs": 1, "batch_size": None}
    with pytest.raises(ValueError, match="depends on the others in its batch"):
        flow.measure(net, variables, (x, y))
    with pytest.raises(ValueError, match="depends on the others in its batch"):
        flow.sweep(jax.random.key(0), net, (x[:9], y[:9]), **training, splits={"test": (x, y)})
    assert np.isnan(jax.jit(lambda x: flow.measure(net, variables, (x, y)))(x).i_x).all()

    whole = information.gibbs(apply(variables, x[:512])["hidden"], y[:512]).i_x
    found = flow.measure(net, variables, (x[:512], y[:512])).i_x[0, 0]
    np.testing.assert_allclose(found, whole, atol=1e-5)


def test_mixing_is_found_behind_weights_that_start_at_zero():
    def apply(variables, x):
        gate = variables["params"]["gate"]
        return networks.Layers(logits=x + gate * (x - x.mean(0, keepdims=True)))

    net = networks.Network(lambda key, x: {"params": {"gate": jnp.zeros(())}}, apply)
    with pytest.raises(ValueError, match="depends on the others in its batch"):
        flow.run(KEY, net, blobs(600), optimizer=optax.sgd(0.1), epochs=1, batch_size=None)


def test_a_split_that_is_nan_from_the_start_is_not_blamed_on_the_learning_rate():
    def apply(variables, tokens):
        return networks.Layers(logits=jnp.take(variables["params"], tokens, axis=0))

    net, tokens = networks.Network(None, apply), np.arange(3)
    found = {
        name: flow.measure(net, {"params": jnp.eye(3)}, (tokens + shift, tokens))
        for name, shift in [("train", 0), ("test", 1)]
    }
    with pytest.warns(flow.DivergenceWarning, match=r"\['test'\] give NaN before any training"):
        flow.collect({0: found})
