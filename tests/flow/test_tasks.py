"""Likelihoods, sequences, pytrees and strings, against float64 by hand."""

import functools
import json
from collections import OrderedDict, namedtuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import xarray as xr
from flax import nnx
from numpy.testing import assert_allclose
from scipy import special, stats

import references
from jaxgibbs import flow, information, networks, plot
from support import KEY, NET, SMALL, TEST, TRAIN, blobs, compact, reference_bits, reference_layers

X, Y = TRAIN
VARIABLES = NET.init(KEY, X)
ONE_STEP = {"optimizer": optax.sgd(1.0), "epochs": 1, "batch_size": None}
NAMES = np.array(["cat", "dog", "émeu"])


def linear(*shape):
    """It starts at zero, so one step of descent gives the gradient."""
    return networks.Network(
        lambda key, x: {"params": jnp.zeros((4, np.prod(shape, dtype=int)))},
        lambda v, x: OrderedDict(logits=(x @ v["params"]).reshape(*x.shape[:-1], *shape)),
    )


def bits(found):
    return np.transpose([found.i_x, found.i_y, found.i_xbar])[0]


def test_a_regression_reports_its_likelihood_and_measures_against_a_third_array():
    x, classes = blobs(600)
    y = 1000 + x[:, :3]
    layers = reference_layers(VARIABLES, x)
    found = flow.measure(NET, VARIABLES, (x, y, NAMES[classes]), likelihood="gaussian")
    assert_allclose(found.loss, -stats.norm.logpdf(y, layers[-1]).sum(axis=1).mean(), rtol=1e-5)
    assert_allclose(found.rmse, np.sqrt(np.mean((layers[-1] - y) ** 2)), rtol=1e-5)
    assert_allclose(found.chance["rmse"], np.sqrt(y.var(axis=0, dtype=float).mean()), rtol=1e-5)
    assert_allclose(bits(found), [reference_bits(each, classes) for each in layers], atol=1e-5)
    assert found.accuracy is None


def test_without_classes_only_the_input_is_measured():
    options = SMALL | {"splits": {"bare": (X, X[:, :3]), "classed": (X, X[:, :3], Y)}, "seeds": 2}
    result = flow.sweep(KEY, NET, (X, X[:, :3]), likelihood="gaussian", **options)
    bare, classed = (result.sel(split=name) for name in ("bare", "classed"))
    assert_allclose(bare.i_x, classed.i_x, atol=1e-5)
    assert all(bare[name].isnull().all() for name in ("i_y", "i_xbar", "h_y", "i_y_ceiling"))
    assert classed.i_y.notnull().all()
    assert [ax.get_ylabel() for ax in plot.overview(result).axes][1:] == [
        "negative log-likelihood (nats)",
        "rmse",
    ]
    assert plot.estimator_comparison(result).axes
    with pytest.raises(ValueError, match="without classes"):
        plot.information_plane(result)
    with pytest.raises(ValueError, match="no accuracy"):
        plot.accuracy_curves(result)


@pytest.mark.parametrize(
    ("shape", "y"), [((), X[:, :1]), ((1,), X[:, 0]), ((4,), X.reshape(50, 2, 2))]
)
def test_regression_targets_never_broadcast(shape, y):
    variables, _ = flow.run(KEY, linear(*shape), (X, y), likelihood="gaussian", **ONE_STEP)
    assert_allclose(variables["params"], X.T @ y.reshape(50, -1) / 50, atol=1e-5)


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("y", [Y == 1, (Y == 1)[:, None] * 1.0, np.where(Y == 1, "yes", "no")])
def test_one_logit_is_a_classifier_of_two_classes(shape, y):
    weights, labels = np.float32([[1], [-2], [0.5], [0]]), (Y == 1).astype(int)
    found = flow.measure(linear(*shape), {"params": weights}, (X, y), likelihood="bernoulli")
    logits = np.hstack([0 * X[:, :1], X @ weights])
    assert_allclose(found.loss, -special.log_softmax(logits, 1)[range(50), labels].mean(), 1e-5)
    assert_allclose(found.accuracy, (logits.argmax(axis=1) == labels).mean(), rtol=1e-6)
    assert_allclose(bits(found)[0], reference_bits(logits, labels), atol=1e-5)
    assert_allclose(found.chance["loss"], stats.entropy(np.bincount(labels)), rtol=1e-5)


def test_several_labels_may_have_gaps():
    y = (X[:, :3] > 0.5) * 1.0
    y[::3, 1], y[7] = -1, -1
    kept, options = y >= 0, {"likelihood": "bernoulli", "ignore_label": -1}
    variables, history = flow.run(KEY, linear(3), (X, y), **options, **ONE_STEP)
    weights = X.T @ (kept * (y - 0.5)) / 49
    assert_allclose(variables["params"], weights, atol=1e-5)
    losses = -stats.bernoulli.logpmf(y[kept], special.expit(X @ weights)[kept])
    assert_allclose(history.loss[-1, 0], losses.sum() / 49, rtol=1e-5)
    assert_allclose(history.accuracy[-1, 0], ((X @ weights > 0) == y)[kept].mean(), rtol=1e-6)
    assert np.isnan(history.i_y).all()


def test_without_a_likelihood_the_targets_reach_the_loss_untouched():
    y = {"value": np.where(Y == 0, np.nan, X[:, 0]), "count": 7 * Y - 3}

    def loss(outputs, y):
        assert y["count"].dtype == np.int32
        return y["count"] * (outputs - jnp.nan_to_num(y["value"])) ** 2

    variables, history = flow.run(KEY, linear(), (X, y), likelihood=None, loss=loss, **ONE_STEP)
    expected = 2 * X.T @ (y["count"] * np.nan_to_num(y["value"])) / 50
    assert_allclose(variables["params"][:, 0], expected, rtol=1e-4)
    assert "accuracy" not in flow.collect(history)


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


Pair = namedtuple("Pair", "left right")


@pytest.mark.parametrize(
    "pack",
    [
        lambda a, b: (a, b),
        lambda a, b: [a, b],
        Pair,
        lambda a, b: {"a": pd.DataFrame(a), "b": {"inner": b.tolist()}},
    ],
)
def test_any_pytree_of_inputs_gives_what_the_joined_array_does(pack):
    def joined(x):
        return jnp.hstack(jax.tree.leaves(x))

    net = networks.Network(
        lambda k, x: NET.init(k, joined(x)), lambda v, x: NET.apply(v, joined(x))
    )
    x, y = blobs(600)
    options = SMALL | {"splits": None, "epochs": 1, "batch_size": 200}
    _, found = flow.run(KEY, net, (pack(x[:, :1], x[:, 1:]), y), **options)
    assert_allclose(found.i_y, flow.run(KEY, NET, (x, y), **options)[1].i_y, atol=1e-5)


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


@pytest.mark.parametrize("form", [np.asarray, list, pd.Categorical, np.char.encode])
def test_strings_are_numbered_alike_in_all_splits(form):
    rows = TEST[1] > 0
    numbers = {"train": TRAIN, "test": (TEST[0][rows], TEST[1][rows])}
    strings = {name: (x, form(NAMES[y])) for name, (x, y) in numbers.items()}
    found, expected = (
        flow.sweep(KEY, NET, each["train"], **SMALL | {"splits": each, "seeds": 2})
        for each in (strings, numbers)
    )
    xr.testing.assert_equal(found, expected)
    assert json.loads(found.attrs["settings"])["classes"] == NAMES.tolist()
    with pytest.raises(ValueError, match="2 distinct strings, but the network has 3 classes"):
        flow.measure(NET, VARIABLES, strings["test"])


def test_a_string_may_be_the_ignored_label():
    x, y, kept = sequences(20)
    text = np.where(kept, NAMES[y * kept], "<pad>")
    found = flow.measure(BY_POSITION, VARIABLES, (x, text), ignore_label="<pad>")
    assert_allclose(
        bits(found), bits(flow.measure(BY_POSITION, VARIABLES, (x, y), ignore_label=-100))
    )


SEQUENCES = sequences(20)[:2]


@pytest.mark.parametrize(
    ("net", "data", "options", "error", "message"),
    [
        (NET, TRAIN, {"likelihood": "poisson"}, ValueError, "likelihood must be one of"),
        (NET, TRAIN, {"likelihood": None}, TypeError, "there is no loss"),
        (NET, TRAIN, {"likelihood": "gaussian"}, ValueError, r"need shape \(examples, 3\)"),
        (NET, (X, X[:, 0]), {}, ValueError, "must name classes"),
        (linear(), TRAIN, {}, ValueError, 'likelihood="bernoulli"'),
        (linear(), TRAIN, {"likelihood": "bernoulli"}, ValueError, "from 0 to 1, but train"),
        (linear(), (X, np.nan * Y), {"likelihood": "gaussian"}, ValueError, "targets hold NaN"),
        (
            linear(2, 3),
            (X, X[:, :3, None] + [0, 1]),
            {"likelihood": "gaussian"},
            ValueError,
            "need",
        ),
        (NET, ({"a": X, "b": X[1:]}, Y), {}, ValueError, r"\['a'\] has 50, \['b'\] has 49"),
        (NET, ((X, X[1:]), Y), {}, ValueError, r"\[0\] has 50, \[1\] has 49"),
        (NET, ({"a": X * np.nan}, Y), {}, ValueError, r"inputs\['a'\] hold NaN"),
        (NET, (X, Y, Y[1:]), {}, ValueError, "50 rows and 49 labels"),
        (NET, (X, Y, X[:, 0]), {}, ValueError, "must name classes"),
        (linear(3), SEQUENCES, {}, ValueError, "pass ignore_label=-100"),
        (linear(3), (SEQUENCES[0], Y[:20]), {}, ValueError, "one label for each position"),
        (NET, (X, 0 * Y), {"ignore_label": 0}, ValueError, "nothing is measured"),
        (BY_POSITION, SEQUENCES, {"ignore_label": -100, "layers": "pooled"}, ValueError, "third"),
    ],
)
def test_data_that_does_not_fit_the_task_is_named(net, data, options, error, message):
    with pytest.raises(error, match=message):
        flow.sweep(KEY, net, data, **ONE_STEP, **options)


@pytest.mark.parametrize("ignored", [-100, 0])
def test_padding_stays_out_without_a_likelihood_and_after_one_hot(ignored):
    data = sequences(20, ignored=ignored)[:2]
    run = functools.partial(flow.run, KEY, linear(3), data, ignore_label=ignored, **ONE_STEP)
    expected, _ = run()
    own = {"likelihood": None, "loss": optax.softmax_cross_entropy_with_integer_labels}
    for options in (own, {"augment": lambda key, x, y: (x, jax.nn.one_hot(y, 3))}):
        assert_allclose(run(**options)[0]["params"], expected["params"], atol=1e-6)


def test_none_may_name_a_class():
    found = flow.measure(NET, VARIABLES, (X, np.array(["Mild", "None", "Severe"])[Y]))
    assert found.loss == flow.measure(NET, VARIABLES, TRAIN).loss


def test_closed_over_targets_stay_concrete_and_their_padding_compiles_nothing(caplog):
    y, options = jnp.where(Y == 2, -1, Y), {"likelihood": "bernoulli", "ignore_label": -1}
    measure = functools.partial(flow.measure, linear(), **options)
    with_kde = functools.partial(measure, data=(X, y), estimators={"kde": information.kde})
    variables = {"params": jnp.ones((4, 1))}
    assert_allclose(jax.jit(with_kde)(variables).i_y, with_kde(variables).i_y, atol=1e-6)
    measure(variables, (X, y))
    with jax.log_compiles():
        measure(variables, (X, np.where(Y == 2, 0, Y - 1)))
    assert "XLA compilation" not in caplog.text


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


@pytest.mark.newest
@pytest.mark.parametrize(
    ("likelihood", "crossing"),
    [("gaussian", lambda z, y: z[:, 0] - y), (None, lambda z, y: z - y)],
)
def test_a_loss_that_broadcasts_all_against_all_is_refused_and_a_ranking_is_not(
    likelihood, crossing
):
    def ranking(z, y):
        z, y = z.ravel(), y.ravel()
        return (jax.nn.softplus(z[:, None] - z[None]) * (y[:, None] < y[None])).mean()

    run = functools.partial(
        flow.run, KEY, linear(1), (X, X[:, 0]), likelihood=likelihood, **ONE_STEP
    )
    with jax.numpy_rank_promotion("allow"), pytest.raises(ValueError, match="pairs every output"):
        run(loss=lambda z, y: (crossing(z, y) ** 2).mean())
    assert np.diff(run(loss=ranking)[1].loss[:, 0]) < 0
