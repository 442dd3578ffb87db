"""Likelihoods, pytrees and strings, against float64 by hand."""

import functools
import json
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special, stats

from jaxgibbs import flow, information, networks, plot
from support import (
    KEY,
    NAMES,
    NET,
    ONE_STEP,
    SMALL,
    TEST,
    TRAIN,
    bits,
    blobs,
    linear,
    reference_bits,
    reference_layers,
)

X, Y = TRAIN
VARIABLES = NET.init(KEY, X)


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
        "spread",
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
@pytest.mark.slow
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
        (NET, (X, 0 * Y), {"ignore_label": 0}, ValueError, "nothing is measured"),
    ],
)
def test_data_that_does_not_fit_the_task_is_named(net, data, options, error, message):
    with pytest.raises(error, match=message):
        flow.sweep(KEY, net, data, **ONE_STEP, **options)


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
