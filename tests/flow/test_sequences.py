"""Outputs with positions, and padding, against float64 by hand."""

import functools
from collections import OrderedDict

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import special, stats

import references
from jaxgibbs import flow, information, networks
from support import (
    KEY,
    NAMES,
    NET,
    ONE_STEP,
    TRAIN,
    bits,
    blobs,
    compact,
    linear,
    reference_bits,
    reference_layers,
)

X, Y = TRAIN
VARIABLES = NET.init(KEY, X)


def sequences(examples, length=5, ignored=-100):
    x, y = blobs(examples * length)
    kept = np.arange(length) < np.random.default_rng(0).integers(length + 1, size=(examples, 1))
    return x.reshape(examples, length, 4), np.where(kept, y.reshape(kept.shape), ignored), kept


# Has a layer that belongs to no position, and is as wide as the sequences are long.
BY_POSITION = NET._replace(
    apply=lambda v, x: OrderedDict(
        pooled=x.mean(axis=2),
        **{n: a.reshape(*x.shape[:2], -1) for n, a in NET.apply(v, x.reshape(-1, 4)).items()},
    ),
    init=lambda key, x: NET.init(key, x[0]),
)


@pytest.mark.parametrize(("examples", "ignored"), [(20, -1), (600, -100)])
def test_a_position_is_an_example_and_padding_is_none(examples, ignored):
    x, y, kept = sequences(examples, ignored=ignored)
    options = {"estimators": {"gibbs": information.gibbs, "kde": information.kde}}
    options |= {"ignore_label": ignored, "diagnostics": {"r": information.correlations}}
    found = flow.measure(BY_POSITION, VARIABLES, (x, y), **options)
    layers, labels = reference_layers(VARIABLES, x[kept]), y[kept]
    assert (found.layers, found.widths) == (("hidden_1", "hidden_2", "logits"), (7, 5, 3))
    assert_allclose(bits(found), [reference_bits(each, labels) for each in layers], atol=1e-5)
    assert_allclose(found.i_y[0, 1], references.kde(layers[0], labels, 0.1)[1], atol=1e-4)
    assert_allclose(
        found.diagnostics["r_same"][0], references.correlations(layers[0], labels)[0], 1e-4
    )
    log_p = special.log_softmax(layers[-1], axis=1)
    assert_allclose(found.loss, -log_p[range(len(labels)), labels].mean(), rtol=1e-5)
    assert_allclose(found.accuracy, (log_p.argmax(axis=1) == labels).mean(), rtol=1e-6)
    assert_allclose(2**found.ceilings.log_examples, kept.sum(), rtol=1e-5)
    assert_allclose(found.ceilings.h_y, stats.entropy(np.bincount(labels), base=2), rtol=1e-5)
    assert (found.i_y_shuffled[:, 0] < found.i_y[:, 0] / 2).all()


@pytest.mark.parametrize("loss", [None, optax.softmax_cross_entropy_with_integer_labels])
@pytest.mark.parametrize("ignored", [-100, 2])
def test_padding_is_not_trained_on(loss, ignored):
    x, y, _ = sequences(20, ignored=ignored)
    kept = y != ignored
    variables, history = flow.run(
        KEY, linear(3), (x, y), ignore_label=ignored, loss=loss, **ONE_STEP
    )
    weights = x[kept].T @ (np.eye(3)[y[kept]] - 1 / 3) / kept.sum()
    assert_allclose(variables["params"], weights, atol=1e-5)
    log_p = special.log_softmax(x[kept] @ weights, axis=1)
    assert_allclose(history.loss[-1, 0], -log_p[range(kept.sum()), y[kept]].mean(), rtol=1e-5)


def test_a_batch_of_nothing_but_padding_does_no_harm():
    x, y, kept = sequences(20)
    assert not kept.any(axis=1).all()
    _, history = flow.run(KEY, linear(3), (x, y), ignore_label=-100, **ONE_STEP | {"batch_size": 1})
    assert not history.diverged


def test_a_third_array_chooses_between_examples_and_positions():
    x, y, kept = sequences(20, ignored=0)
    kept, tags = y != 0, np.arange(100).reshape(20, 5) % 2
    measure = functools.partial(flow.measure, BY_POSITION, VARIABLES, ignore_label=0)
    hidden = reference_layers(VARIABLES, x.reshape(-1, 4))[0].reshape(20, 5, 7)
    expected = reference_bits(hidden[kept], tags[kept])
    assert_allclose(bits(measure((x, y, tags)))[0], expected, atol=1e-5)
    whole = kept.any(axis=1)
    expected = reference_bits(hidden.reshape(20, -1)[whole], tags[whole, 0])
    assert_allclose(bits(measure((x, y, tags[:, 0])))[1], expected, atol=1e-5)


def test_splits_may_have_other_lengths_and_traced_labels():
    (x, y, _), (longer, labels, _) = sequences(20), sequences(8, length=9)
    options = {"ignore_label": -100, **ONE_STEP}

    def run(y):
        return flow.run(
            KEY, linear(3), (x, y), splits={"a": (x, y), "b": (longer, labels)}, **options
        )[1]

    assert_allclose(jax.jit(run)(y).i_y, run(y).i_y, atol=1e-6)
    assert jax.jit(run)(np.where(y == 2, -1, y)).diverged


class Masked(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.head = nnx.Embed(6, 4, rngs=rngs), nnx.Linear(4, 6, rngs=rngs)

    def __call__(self, x):
        return self.head(self.embed(x["tokens"]) * x["mask"][..., None])


def masked(self, x):
    return nn.Dense(6)(nn.Embed(6, 4)(x["tokens"]) * x["mask"][..., None])


@pytest.mark.newest
@pytest.mark.parametrize(
    "adapt", [lambda: networks.from_nnx(Masked), lambda: networks.from_linen(compact(masked))]
)
def test_the_adapters_take_a_dict_of_tokens(adapt):
    tokens = np.random.default_rng(0).integers(6, size=(520, 3))
    x, y, net = {"tokens": tokens, "mask": tokens < 5}, (tokens + 1) % 6, adapt()
    options = {"optimizer": optax.adam(0.2), "epochs": 2, "batch_size": 52, "seeds": 2}
    assert (flow.sweep(KEY, net, (x, y), **options).accuracy[:, -1] == 1).all()
    with pytest.raises(ValueError, match="looks up row 6"):
        flow.sweep(KEY, net, (x | {"tokens": tokens + 1}, y), **options)


def test_a_string_may_be_the_ignored_label():
    x, y, kept = sequences(20)
    text = np.where(kept, NAMES[y * kept], "<pad>")
    found = flow.measure(BY_POSITION, VARIABLES, (x, text), ignore_label="<pad>")
    assert_allclose(
        bits(found), bits(flow.measure(BY_POSITION, VARIABLES, (x, y), ignore_label=-100))
    )


SEQUENCES = sequences(20)[:2]


@pytest.mark.parametrize("ignored", [-100, 0])
def test_padding_stays_out_without_a_likelihood_and_after_one_hot(ignored):
    data = sequences(20, ignored=ignored)[:2]
    run = functools.partial(flow.run, KEY, linear(3), data, ignore_label=ignored, **ONE_STEP)
    expected, _ = run()
    own = {"likelihood": None, "loss": optax.softmax_cross_entropy_with_integer_labels}
    for options in (own, {"augment": lambda key, x, y: (x, jax.nn.one_hot(y, 3))}):
        assert_allclose(run(**options)[0]["params"], expected["params"], atol=1e-6)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


@pytest.mark.parametrize(
    ("loss", "ignored", "message"),
    [
        (lambda z, y: cross_entropy(z, y).mean(axis=1), 0, "counts the outputs at labels"),
        (lambda z, y: cross_entropy(z, y).mean(), 0, "counts the outputs at labels"),
        (lambda z, y: cross_entropy(z, y).mean(), -100, "is NaN for labels"),
    ],
)
def test_a_loss_that_counts_the_padding_is_refused(loss, ignored, message):
    data = sequences(20, ignored=ignored)[:2]
    run = functools.partial(flow.run, KEY, linear(3), data, ignore_label=ignored, **ONE_STEP)
    with pytest.raises(ValueError, match=message):
        run(loss=loss)
    _, masked = run(loss=lambda z, y: cross_entropy(z, y).mean(where=y != ignored))
    assert_allclose(masked.loss, run()[1].loss, rtol=1e-5)


@pytest.mark.parametrize(
    ("net", "data", "options", "error", "message"),
    [
        (linear(3), SEQUENCES, {}, ValueError, "pass ignore_label=-100"),
        (linear(3), (SEQUENCES[0], Y[:20]), {}, ValueError, "one label for each position"),
        (BY_POSITION, SEQUENCES, {"ignore_label": -100, "layers": "pooled"}, ValueError, "third"),
    ],
)
def test_sequences_that_do_not_fit_are_named(net, data, options, error, message):
    with pytest.raises(error, match=message):
        flow.sweep(KEY, net, data, **ONE_STEP, **options)
