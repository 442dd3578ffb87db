"""What a run or a sweep can be told to measure, and to train on."""

import functools
import json
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import references
from jaxgibbs import flow, information, networks
from support import EVERYTHING, KEY, NET, SMALL, TRAIN, blobs, reference_bits, reference_layers

X, Y = TRAIN
RELU = networks.mlp((7, 5, 3))
LINEAR = networks.Network(
    init=lambda key, x: {"params": jax.random.normal(key, (4, 3))},
    apply=lambda variables, x: OrderedDict(logits=x @ variables["params"]),
)


def test_chosen_layers_keep_their_order_and_their_values(result, full_result):
    assert full_result.layer.values.tolist() == ["hidden_1", "logits"]
    same = {"split": "train", "estimator": "gibbs", "layer": ["hidden_1", "logits"]}
    assert_allclose(full_result.i_y.sel(same), result.i_y.sel(same), atol=1e-5)


def test_a_result_carries_its_ceilings(result, full_result):
    h_y = stats.entropy(np.bincount(Y), base=2)
    assert_allclose(result.log_examples, np.log2([50, 21]), rtol=1e-6)
    assert_allclose(result.log_units, np.log2([7, 5, 3]), rtol=1e-6)
    assert_allclose(result.h_y.sel(split="train"), h_y, rtol=1e-6)
    assert full_result.i_x_ceiling.dims == ("split", "layer", "estimator")
    assert_allclose(2 ** full_result.i_x_ceiling[0], [[7, 50], [3, 50]], rtol=1e-6)
    assert_allclose(full_result.i_y_ceiling, np.full((1, 2, 2), h_y), rtol=1e-6)


def test_the_baseline_exposes_bins_that_only_count_rows(result, full_result):
    assert "i_y_shuffled" not in result
    bins, gibbs = (full_result.sel(estimator=name, layer="hidden_1") for name in ("bins", "gibbs"))
    assert_allclose(bins.i_y_shuffled, full_result.h_y.item(), rtol=1e-6)
    assert (gibbs.i_y_shuffled < gibbs.i_y / 2).all()
    assert len(np.unique(gibbs.i_y_shuffled)) == gibbs.i_y_shuffled.size


def test_the_baseline_is_each_estimator_on_one_permutation_of_the_labels():
    seen = []

    def on_host(activations, labels, *, num_classes):
        def note(labels):
            seen.append(np.array(labels))
            return np.float32(0)

        zero = jax.pure_callback(note, jnp.float32(0), labels)
        return information.Information(zero, zero, zero)

    (x, y), variables = blobs(600), LINEAR.init(KEY, X)
    estimators = {"gibbs": information.gibbs, "kde": information.kde, "host": on_host}
    found = jax.block_until_ready(flow.measure(LINEAR, variables, (x, y), estimators=estimators))
    (shuffled,) = [labels for labels in seen if (labels != y).any()]
    assert sorted(shuffled) == sorted(y)
    logits = np.float64(x @ variables["params"])
    for values, labels in [(found.i_y, y), (found.i_y_shuffled, shuffled)]:
        expected = reference_bits(logits, labels)[1], references.kde(logits, labels, 0.1)[1], 0
        assert_allclose(values[0], expected, atol=1e-4)


def test_diagnostics_and_probes_are_tracked(full_result):
    variables, _ = flow.run(jax.random.fold_in(KEY, 3), NET, TRAIN, **SMALL)
    last = full_result.sel(seed=3, step=12, split="train")
    hidden, _, logits = reference_layers(variables, X)
    expected = [references.correlations(layer, Y) for layer in (hidden, logits)]
    assert_allclose(np.transpose([last.r_same, last.r_different]), expected, atol=1e-4)
    kernel = np.array(variables["params"]["Dense_1"]["kernel"])
    overlap = abs(kernel.T @ kernel)[np.triu_indices(5, 1)].mean()
    assert_allclose(
        [last.second_overlap, last.second_required_slope], [overlap, -hidden.mean()], atol=1e-4
    )
    settings = json.loads(full_result.attrs["settings"])
    assert (settings["diagnostics"], settings["probes"]) == (
        {"r": "correlations"},
        {"second": "second_layer"},
    )
    assert list(settings["estimators"]) == list(EVERYTHING["estimators"])


def squared_errors(logits, labels):
    return (logits - jax.nn.one_hot(labels, 3)) ** 2


@pytest.mark.parametrize("loss", [squared_errors, lambda *batch: squared_errors(*batch).mean()])
def test_a_loss_is_trained_on_and_reported_and_a_penalty_only_trained_on(loss):
    def penalty(variables, layers, labels):
        return 0.2 * (variables["params"] ** 2).sum() + 0.1 * layers["logits"].mean()

    options = {"optimizer": optax.sgd(0.1), "batch_size": None, "loss": loss, "penalty": penalty}
    net = LINEAR._replace(init=lambda key, x: {"params": jnp.ones((4, 3))})
    variables, history = flow.run(KEY, net, TRAIN, epochs=3, **options)
    weights, targets = np.ones((4, 3)), np.eye(3)[Y]
    for _ in range(3):
        weights -= 0.1 * (X.T @ (2 * (X @ weights - targets) + 0.1) / 150 + 0.4 * weights)
    assert_allclose(variables["params"], weights, atol=1e-5)
    assert_allclose(history.loss[-1], ((X @ weights - targets) ** 2).mean(), rtol=1e-5)
    assert flow.collect(history).loss.attrs == {"long_name": "loss"}


def test_a_loss_that_weighs_the_classes_is_reported_for_the_whole_split():
    def weighted(logits, labels):
        weights = 1.0 + 9 * (labels == 2)
        return weights @ squared_errors(logits, labels).sum(axis=1) / weights.sum()

    (x, y), variables = blobs(600), LINEAR.init(KEY, X)
    found = flow.measure(LINEAR, variables, (x, y), loss=weighted)
    errors = ((x @ np.array(variables["params"]) - np.eye(3)[y]) ** 2).sum(axis=1)
    assert_allclose(found.loss, np.average(errors, weights=np.where(y == 2, 10, 1)), rtol=1e-5)


def test_a_penalty_on_i_xbar_moves_it_either_way():
    def final_i_xbar(weight):
        def penalty(variables, layers, labels):
            return weight * information.gibbs(layers["logits"], labels, num_classes=3).i_xbar

        options = {"optimizer": optax.sgd(0.3), "epochs": 30, "batch_size": None}
        return flow.run(KEY, LINEAR, TRAIN, penalty=penalty, **options)[1].i_xbar[-1].squeeze()

    assert (np.diff(jax.vmap(final_i_xbar)(jnp.array([-1.0, 0, 1]))) < -0.03).all()


def test_an_estimator_that_refuses_a_layer_is_named():
    narrow = {"narrow": functools.partial(information.binned, range=(-1, 1))}
    found = flow.measure(LINEAR, LINEAR.init(KEY, X), TRAIN, estimators=narrow, baseline=False)
    with pytest.warns(RuntimeWarning, match=r"'narrow' refused the layers \['logits'\]"):
        assert flow.collect({0: found}).i_x.isnull().all()


def test_an_estimator_with_a_baseline_is_right_on_every_layer_of_a_sweep():
    options = {"estimators": {"kde": information.kde}, "splits": None, "return_variables": True}
    result, variables = flow.sweep(KEY, RELU, TRAIN, **SMALL | options, seeds=4, group_size=2)
    layers = reference_layers(jax.tree.map(lambda a: a[1], variables), X, lambda a: a.clip(0))
    expected = [references.kde(layer, Y, 0.1)[1] for layer in layers]
    assert_allclose(result.i_y[1, -1, 0, :, 0], expected, atol=1e-4)
