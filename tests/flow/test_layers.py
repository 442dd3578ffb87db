"""Temperatures, positions, views and comparisons, against NumPy on the layers themselves."""

import functools
import json
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

from jaxgibbs import datasets, flow, information, networks
from support import KEY, bits, reference_bits

RNG = np.random.default_rng(0)
Y = RNG.integers(3, size=600)  # more than one chunk
X = (RNG.normal(size=(600, 5, 4)) + 2 * np.eye(4)[Y][:, None] * (np.arange(5) < 2)[:, None]).astype(
    "f"
)
NET = networks.Network(
    lambda key, x: {"params": jax.random.normal(key, (4, 3))},
    lambda v, x: OrderedDict(tokens=3 * x, logits=x.mean(axis=1) @ v["params"]),
)
VARIABLES = NET.init(KEY, X)
GIBBS = {
    "gibbs": information.gibbs,
    "scale-free": functools.partial(information.gibbs, temperature="spread"),
}
ROWS = {
    "flatten": (3 * X.reshape(600, 20), Y),
    "mean": (3 * X.mean(axis=1), Y),
    "each": (3 * X.reshape(3000, 4), Y.repeat(5)),
}


def spread(rows):
    return np.sqrt(np.var(rows, axis=1, dtype=float).mean())


def assert_measures(found, rows, labels):
    """`found` has the first layer's values for both of `GIBBS`."""
    truth = [reference_bits(rows / each, labels) for each in (1, spread(rows))]
    np.testing.assert_allclose(np.transpose(found), truth, atol=2e-5)


def first_layer(found):
    return found.i_x[0], found.i_y[0], found.i_xbar[0]


@pytest.mark.parametrize(
    "positions", ["flatten", pytest.param("mean", marks=pytest.mark.slow), "each"]
)
def test_positions_and_the_spread(positions):
    found = flow.measure(NET, VARIABLES, (X, Y), positions=positions, estimators=GIBBS)
    rows, labels = ROWS[positions]
    assert_measures(first_layer(found), rows, labels)
    np.testing.assert_allclose(found.spread[0], spread(rows), rtol=1e-5)
    result = flow.collect(found)
    assert result.positions.values.tolist() == [positions, "none"]
    assert result.width.values.tolist() == [rows.shape[1], 3]
    assert json.loads(result.attrs["settings"])["positions"] == positions


@pytest.mark.slow
def test_whole_layer_estimators_get_each_kept_position_and_its_ceiling():
    labels = np.where(np.arange(600) < 100, -1, Y)
    estimators = {"bins": functools.partial(information.binned, width=1e-3), **GIBBS}
    options = {"positions": "each", "ignore_label": -1, "estimators": estimators}
    found = flow.measure(NET, VARIABLES, (X, labels), **options)
    np.testing.assert_allclose(found.i_x[:, 0], np.log2([2500, 500]), atol=1e-4)
    np.testing.assert_allclose(found.ceilings.i_x_ceiling[:, 0], found.i_x[:, 0], atol=1e-4)
    assert_measures([each[1:] for each in first_layer(found)], *(a[500:] for a in ROWS["each"]))


@pytest.mark.slow
def test_a_stream_is_read_twice_for_the_spread_and_may_vary_in_length():
    parts = [(X[:300], Y[:300]), (4 * X[300:, :3], Y[300:])]
    rows = np.vstack([3 * x.mean(axis=1) for x, _ in parts])
    options = {"positions": "mean", "estimators": GIBBS}
    found = flow.measure(NET, VARIABLES, datasets.batches(parts), **options)
    assert_measures(first_layer(found), rows, Y)
    training = {"optimizer": optax.sgd(0.1), "epochs": 1, "batch_size": None, "seeds": 3}
    splits = {"stream": datasets.batches(parts)}
    result = flow.sweep(KEY, NET, (X, Y), **training, **options, splits=splits, progress=False)
    last = result.isel(seed=2, step=1, split=0, layer=0)
    assert_measures([last.i_x, last.i_y, last.i_xbar], rows, Y)
    np.testing.assert_allclose(last.spread, spread(rows), rtol=1e-5)
    with pytest.raises(flow.BatchError, match="3 positions instead of 5"):
        flow.measure(NET, VARIABLES, datasets.batches(parts), positions="each")


@pytest.mark.slow
def test_views_follow_what_they_read_and_are_traced_anew():
    token = 0
    views = {
        "doubled": lambda layers: 2 * layers["logits"],
        "token": lambda layers: layers["tokens"][:, token],
        "input": lambda layers, inputs: inputs[:, 4],
    }
    for token in (0, 3):
        found = flow.measure(NET, VARIABLES, (X[:50], Y[:50]), views=views)
        assert found.layers == ("input", "tokens", "token", "doubled", "logits")
        for index, rows in [(0, X[:50, 4]), (2, 3 * X[:50, token])]:
            np.testing.assert_allclose(bits(found)[index], reference_bits(rows, Y[:50]), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positions": "max"}, "positions must be one of"),
        ({"views": {"tokens": jnp.sum}}, "has the name of a layer"),
        ({"views": {"v": lambda layers: layers["block"]}}, "reads 'block', but the layers are"),
        ({"views": {"v": lambda layers: layers["tokens"][0]}}, "needs one row for each example"),
        ({"views": {"v": lambda layers: layers["logits"].cumsum(0)}}, "depends on the others"),
        ({"diagnostics": {"d": flow.against("block")}}, "one of the measured layers"),
        ({"diagnostics": {"d": information.ksg}}, "needs a second variable"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        flow.measure(NET, VARIABLES, (X, Y), **options)


def test_against_pairs_each_layer_with_the_right_rows():
    def agreement(a, b):
        return (a[:, 0] * b[:, 0]).mean()

    layers, targets = {"a": X[:, 0], "b": X[:, 1], "tokens": X}, X[:, 2, :2]
    diagnostics = {name: flow.against(name, agreement) for name in ("targets", "a")}
    labels = np.where(np.arange(600) < 100, 0, 1 + Y)
    options = {"targets": targets, "positions": "mean", "ignore_label": 0}
    found = flow.measure_activations(layers, labels, **options, diagnostics=diagnostics)
    rows = [X[100:, 0], X[100:, 1], X[100:].mean(axis=1)]
    truth = [[agreement(each, other) for each in rows] for other in (targets[100:], rows[0])]
    truth[1][0] = np.nan
    np.testing.assert_allclose([found.diagnostics[n] for n in diagnostics], truth, rtol=1e-5)


@pytest.mark.slow
def test_positions_of_one_example_do_not_give_its_label_away():
    """Wide enough for a probe to tell the examples apart, and so to learn their random labels."""
    own = RNG.normal(size=(60, 1, 80)) + 0.01 * RNG.normal(size=(60, 8, 80))
    diagnostics = {"probe": information.linear_probe}
    found = flow.measure_activations(
        {"own": own}, Y[:60], positions="each", diagnostics=diagnostics
    )
    result = flow.collect(found)
    assert result.probe_i_y.item() < 0.1
    assert result.probe_i_y.units == "bits"


@pytest.mark.slow
def test_nor_do_they_where_each_position_has_a_label_but_tokens_may_recur():
    tokens = RNG.integers(150, size=(60, 20))
    own = RNG.normal(size=(60, 1, 160)) + 0.3 * RNG.normal(size=(60, 20, 160))
    options = {"diagnostics": {"probe": information.linear_probe}}
    embedded = {"layer": RNG.normal(size=(150, 160))[tokens]}
    assert flow.measure_activations(embedded, tokens % 2, **options).diagnostics["probe_i_y"] > 0.9
    shared = Y[:60, None].repeat(20, axis=1) % 2
    assert (
        flow.measure_activations({"layer": own}, shared, **options).diagnostics["probe_i_y"] < 0.1
    )


def test_against_draws_one_kept_position_of_each_example():
    def seen(a, b):
        return jnp.hstack([a[:, 0], b[:, 0]])

    places = np.arange(20.0).reshape(4, 5, 1)
    labels = np.where(np.arange(5) <= np.arange(4)[:, None], 0, -1)
    options = {"targets": -places, "diagnostics": {"seen": flow.against("targets", seen)}}
    found = flow.measure_activations({"places": places}, labels, ignore_label=-1, **options)
    rows, targets = np.asarray(found.diagnostics["seen"], int).reshape(2, 4)
    assert (rows // 5).tolist() == [0, 1, 2, 3]
    assert (labels.ravel()[rows] == 0).all()
    np.testing.assert_array_equal(targets, -rows)


@pytest.mark.slow
def test_a_sweep_tracks_the_information_about_a_continuous_target():
    x = X[:, 0]
    y = x[:, :1] - x[:, 1:2] + RNG.normal(size=(600, 1)).astype("f")
    net = networks.Network(
        lambda key, x: {"params": jnp.array([[0.0], [0], [0], [1]])},
        lambda v, x: OrderedDict(logits=x @ v["params"]),
    )
    training = {"optimizer": optax.sgd(0.3), "epochs": 30, "batch_size": None, "seeds": 2}
    options = {"likelihood": "gaussian", "diagnostics": {"i": flow.against("targets")}}
    result = flow.sweep(KEY, net, (x, y), **training, **options, measure_at=[0, 30], progress=False)
    truth = np.log2(1 + (x[:, 0] - x[:, 1]).var()) / 2
    np.testing.assert_allclose(result.i[0, :, 0, 0], [0, truth], atol=0.12)
    assert result.i.long_name == "I(T; targets) by ksg"


def test_activations_reach_a_dataset_and_a_file(tmp_path):
    layers, names = {"z": ROWS["flatten"][0], "a": X[:, 0]}, np.array(["u", "v", "w"])[Y]
    found = flow.measure_activations(layers, names, estimators=GIBBS)
    assert_measures(first_layer(found), *ROWS["flatten"])
    result = flow.collect([{0: found, 10: found}] * 3)
    assert dict(result.i_x.sizes) == {"seed": 3, "step": 2, "split": 1, "layer": 2, "estimator": 2}
    assert result.layer.values.tolist() == ["z", "a"]
    assert set(result) == {"i_x", "i_y", "i_xbar", "spread", "diverged"}
    flow.save(result, tmp_path / "result.nc")
    xr.testing.assert_identical(flow.load(tmp_path / "result.nc"), result)
    with pytest.raises(ValueError, match=r"\['a'\] has 10"):
        flow.measure_activations(layers | {"a": X[:10]}, Y)
    with pytest.raises(TypeError, match="Pass targets="):
        flow.measure_activations(layers, diagnostics={"i": flow.against("targets")})


@pytest.mark.slow
def test_activations_with_a_label_for_each_position():
    labels = RNG.integers(-1, 3, size=(600, 5))
    found = flow.measure_activations({"tokens": X}, labels, ignore_label=-1, estimators=GIBBS)
    assert_measures(first_layer(found), X[labels >= 0], labels[labels >= 0])
    options = {"ignore_label": -1, "estimators": GIBBS, "channels_first": True}
    turned = flow.measure_activations({"tokens": X.swapaxes(1, 2)}, labels, **options)
    np.testing.assert_array_equal(turned.i_y, found.i_y)


@pytest.mark.parametrize("length", [4, 5])
def test_a_tensor_with_a_label_for_each_position_must_say_where_its_channels_are(length):
    class Tensor(np.ndarray):
        requires_grad = False  # as PyTorch's have, which takes seconds to import

    x, labels = X[:40, :length], Y[: 40 * length].reshape(40, length)
    layers = {"conv": x.swapaxes(1, 2).view(Tensor)}
    for given in (labels, labels.tolist()):
        with pytest.raises(ValueError, match="channels_first=True"):
            flow.measure_activations(layers, given)
    found = flow.measure_activations(layers, labels, channels_first=True, estimators=GIBBS)
    assert_measures(first_layer(found), x.reshape(-1, 4), labels.ravel())
    one_hot = flow.measure_activations(layers, np.eye(3)[Y[:40]], estimators=GIBBS)
    assert_measures(first_layer(one_hot), x.reshape(40, -1), Y[:40])


@pytest.mark.slow
def test_pytorch_tensors_must_say_where_their_channels_are():
    torch = pytest.importorskip("torch")
    layers = {"conv": torch.tensor(3 * X.swapaxes(1, 2), requires_grad=True)}
    with pytest.raises(ValueError, match="channels_first=True"):
        flow.measure_activations(layers, Y, positions="mean")
    options = {"positions": "mean", "channels_first": True, "estimators": GIBBS}
    assert_measures(first_layer(flow.measure_activations(layers, Y, **options)), *ROWS["mean"])
