import functools

import jax
import jax.numpy as jnp
import numpy as np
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


def test_a_split_that_is_nan_from_the_start_is_not_blamed_on_the_learning_rate():
    net = networks.Network(None, lambda variables, x: networks.Layers(logits=jnp.log(x)))
    found = {
        name: flow.measure(net, {"params": {}}, (sign * (1 + 5 * np.eye(3)), np.arange(3)))
        for name, sign in [("train", 1), ("test", -1)]
    }
    with pytest.warns(flow.DivergenceWarning, match=r"\['test'\] give NaN before any training"):
        flow.collect({0: found})


def test_a_key_that_is_bound_to_an_estimator_is_the_one_that_it_gets():
    mine = jax.random.key(7)
    bound = {"noisy": functools.partial(information.noisy_channel, key=mine, draws=1)}
    options = {"estimators": bound, "layers": ["logits"], "baseline": False}
    expected = bound["noisy"](reference_layers(VARIABLES, TRAIN[0])[-1], TRAIN[1]).i_x
    for key in (None, KEY):
        found = flow.measure(NET, VARIABLES, TRAIN, **options, key=key)
        assert_allclose(found.i_x[0, 0], expected, atol=1e-4)
