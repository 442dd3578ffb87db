"""Training and measuring on batches from a loader."""

import itertools
import json

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special

from jaxgibbs import datasets, flow, information, networks
from jaxgibbs.flow import _streams
from support import ADAM, KEY, NET, TRAIN, assert_same_steps, compact, small_sweep

X, Y = TRAIN
IN_ORDER = [(X[at : at + 16], Y[at : at + 16]) for at in range(0, 50, 16)]


def shuffled(epoch):
    order = np.random.default_rng(epoch).permutation(50)
    for at in range(0, 50, 16):
        yield X[order[at : at + 16]], Y[order[at : at + 16]]


def sweep(loader, net=NET, **changes):
    options = {"optimizer": ADAM, "epochs": 3, "seeds": 3, "group_size": 1, "progress": False}
    return flow.sweep(KEY, net, datasets.batches(loader), **options | changes)


@pytest.fixture(scope="module")
def streamed():
    return sweep(shuffled)


def test_every_seed_descends_on_each_batch_in_turn(capsys):
    net, options = networks.mlp((3,)), {"optimizer": optax.sgd(0.1), "return_variables": True}
    result, trained = sweep(shuffled, net, **options, measure_at=[0, 5], progress=True)
    _, drawn = sweep(shuffled, net, **options, epochs=0)
    for seed in range(3):
        kernel, bias = np.float64(drawn["params"]["Dense_0"]["kernel"][seed]), np.zeros(3)
        for x, y in itertools.chain(*map(shuffled, range(3))):
            errors = (special.softmax(x @ kernel + bias, axis=1) - np.eye(3)[y]) / len(x)
            kernel, bias = kernel - 0.1 * x.T @ errors, bias - 0.1 * errors.sum(axis=0)
        assert_allclose(trained["params"]["Dense_0"]["kernel"][seed], kernel, atol=1e-5)
    assert result.epoch.values.tolist() == [0, 1.25]
    assert json.loads(result.attrs["settings"])["seeds_share_batches"]
    assert "sharing the stream's batches" in capsys.readouterr().err


@pytest.mark.parametrize("estimators", [None, {"kde": information.kde}])
@pytest.mark.slow
def test_a_stream_measures_as_its_arrays_do(estimators):
    options = {"estimators": estimators, "baseline": False}
    splits = {"stream": datasets.batches(shuffled), "arrays": TRAIN}
    result = small_sweep(splits=splits, **options)
    stream, arrays = (result.sel(split=name, drop=True) for name in splits)
    xr.testing.assert_allclose(stream, arrays, atol=1e-5)
    variables = NET.init(KEY, X)
    found, expected = (flow.measure(NET, variables, each, **options) for each in splits.values())
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), found, expected)


@pytest.mark.slow
def test_batches_may_differ_in_length_and_bring_strings_and_classes():
    rng, names = np.random.default_rng(0), np.array(["a", "b", "c"])
    tokens = [rng.integers(3, size=(4, length)) for length in (2, 2, 5, 2)]
    net = networks.from_linen(compact(lambda self, x: nn.Dense(3)(nn.Embed(3, 4)(x["tokens"]))))
    variables = net.init(KEY, {"tokens": tokens[0]})
    stream = datasets.batches([({"tokens": t}, names[t], 10 * (t > 0)) for t in tokens])
    flat = np.concatenate([each.ravel() for each in tokens])[:, None]
    expected = flow.measure(net, variables, ({"tokens": flat}, flat, flat > 0))
    net = net._replace(init=lambda key, x: variables)
    found = sweep(stream, net, epochs=5, optimizer=optax.adam(0.1))
    for name in ("i_x", "i_y", "loss", "accuracy"):
        assert_allclose(found[name][0, 0, 0], getattr(expected, name), atol=1e-5)
    assert (found.accuracy[:, -1] == 1).all()


def test_a_loader_may_reuse_its_buffers(streamed):
    def reusing(epoch):
        inputs, labels = np.zeros((16, 4), np.float32), np.zeros(16, np.int32)
        for x, y in shuffled(epoch):
            inputs[: len(x)], labels[: len(x)] = x, y
            yield inputs[: len(x)], labels[: len(x)]

    xr.testing.assert_identical(sweep(reusing), streamed)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["torch", "grain"])
def test_other_libraries_loaders(library):
    module = pytest.importorskip(library)
    if library == "torch":
        tensors = module.utils.data.TensorDataset(module.tensor(X), module.tensor(Y))
        loader = module.utils.data.DataLoader(tensors, batch_size=16)
    else:
        loader = module.MapDataset.source(list(zip(X, Y, strict=True))).to_iter_dataset().batch(16)
    xr.testing.assert_identical(sweep(loader), sweep(IN_ORDER))


def test_only_two_blocks_are_ever_read_ahead(monkeypatch):
    monkeypatch.setattr(_streams, "_BLOCK_BYTES", 1000)
    read, leads = [], []

    def long():
        read.clear()
        for _ in range(200):
            read.append(None)
            yield IN_ORDER[0]

    take = _streams.Blocks.take
    monkeypatch.setattr(_streams.Blocks, "take", lambda *a: leads.append(len(read)) or take(*a))
    sweep(long, epochs=1, splits={"few": IN_ORDER[0]})
    # A block holds three batches, and each but the first is read before it is taken.
    assert leads[-1] == 200
    assert np.diff(leads[1:]).max() == 3


@pytest.mark.parametrize("stop", [2, 4, 7])
def test_it_goes_on_exactly_from_any_step(stop, tmp_path):
    sweep(shuffled, checkpoint=tmp_path, measure_at=[stop])
    found = sweep(shuffled, checkpoint=tmp_path, measure_at=[stop, 12])
    xr.testing.assert_identical(found, sweep(shuffled, measure_at=[stop, 12]))
    with pytest.raises(ValueError, match="the training inputs: 4 batches with checksum"):
        sweep(IN_ORDER, checkpoint=tmp_path, measure_at=[stop, 12])


def test_a_stream_that_cannot_repeat_itself_trains_but_takes_no_checkpoint(tmp_path):
    passes = itertools.count()
    assert sweep(lambda: shuffled(next(passes))).step.size == 4
    with pytest.raises(ValueError, match=r"other batches each time.*checkpoint"):
        sweep(lambda: shuffled(next(passes)), checkpoint=tmp_path / "new")
    splits = {"held": datasets.batches(lambda: shuffled(next(passes)))}
    with pytest.raises(ValueError, match="held stream gives other batches"):
        small_sweep(splits=splits, baseline=True, checkpoint=tmp_path / "new")
    assert not (tmp_path / "new").exists()


def lost_disk(x, y):
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x, y: (x * np.nan, y), "inputs hold NaN"),
        (lambda x, y: (x, y + 3), "do not fit the output layer"),
        (lambda x, y: (x, y[1:]), "16 rows and 15 labels"),
        (lambda x, y: (x[:, 1:], y), r"has shape \(3,\)"),
        (lambda x, y: x, "must be a pair"),
        (lost_disk, "the disk is gone"),
    ],
)
def test_a_bad_batch_names_itself_and_costs_nothing_that_was_measured(
    spoil, cause, streamed, tmp_path
):
    def loader(epoch):
        for index, batch in enumerate(shuffled(epoch)):
            yield spoil(*batch) if (epoch, index) == (2, 1) else batch

    with pytest.raises(
        flow.BatchError, match=f"train stream.*batch 1 of epoch 2.*{cause}"
    ) as error:
        sweep(loader, checkpoint=tmp_path)
    assert_same_steps(error.value.result, streamed.sel(step=[0, 4, 8]))
    xr.testing.assert_identical(sweep(shuffled, checkpoint=tmp_path), streamed)


def test_a_batch_that_lacks_the_others_classes_is_named():
    with pytest.raises(ValueError, match=r"batch 1 of epoch 0.*third array"):
        sweep([(X, Y, Y > 0), (X, Y)])


def test_a_late_token_outside_the_embedding_is_named():
    net = networks.from_linen(compact(lambda self, x: nn.Embed(3, 3)(x)))
    with pytest.raises(flow.BatchError, match=r"batch 2 of epoch 0.*looks up row -1"):
        sweep([(Y, Y), (Y, Y), (Y - 1, Y)], net)


@pytest.mark.parametrize(("count", "found"), [(3, "only 3"), (5, "more")])
def test_an_epoch_of_another_length_is_named(count, found):
    with pytest.raises(flow.BatchError, match=f"4 batches in each epoch, but gave {found}"):
        sweep(lambda epoch: (2 * IN_ORDER)[: count if epoch else 4])


class PassingOn:
    def __init__(self):
        self.left = shuffled(0)

    def __iter__(self):
        yield from self.left


def test_what_is_no_stream_is_named(monkeypatch):
    once = shuffled(0)
    monkeypatch.setattr(datasets._stream, "_MOST_COUNTED", 100)
    for loader, error, message in [
        ([], ValueError, "no batches"),
        (lambda: iter([]), ValueError, "no batches"),
        (shuffled(0), ValueError, "generator can be read only once"),
        (lambda: once, ValueError, "only once"),
        (PassingOn(), ValueError, "only once"),
        (lambda: itertools.cycle(IN_ORDER), ValueError, "no end"),
        ([{"x": X, "y": Y}], TypeError, "must be a pair"),
        (7, TypeError, "must be an iterable"),
    ]:
        with pytest.raises(error, match=message):
            datasets.batches(loader)
    with pytest.raises(ValueError, match="leave batch_size out"):
        sweep(IN_ORDER, batch_size=32)
    with pytest.raises(TypeError, match=r"datasets\.batches"):
        flow.sweep(KEY, NET, IN_ORDER, optimizer=ADAM, epochs=1)
    with pytest.raises(TypeError, match="needs batch_size"):
        flow.sweep(KEY, NET, TRAIN, optimizer=ADAM, epochs=1)
    with pytest.raises(TypeError, match="cannot read a stream"):
        flow.run(KEY, NET, datasets.batches(IN_ORDER), optimizer=ADAM, epochs=1, batch_size=None)


def test_a_shape_that_a_users_function_cannot_take_is_a_bad_batch():
    def augment(key, x, y):
        return x.reshape(16, 4), y

    with pytest.raises(flow.BatchError, match=r"batch 3 of epoch 0.*reshape") as error:
        sweep(IN_ORDER, augment=augment, measure_at=[0, 2, 4])
    assert error.value.result.step.values.tolist() == [0, 2]


@pytest.mark.usefixtures("full_precision")
def test_a_regression_may_come_in_several_lengths():
    def pooled(self, x):
        self.sow("intermediates", "pooled", x.mean(axis=1))
        return nn.Dense(4)(x)

    net, batches = (
        networks.from_linen(compact(pooled)),
        [X[:20].reshape(4, 5, 4), X[20:].reshape(3, 10, 4)],
    )
    variables, stream = net.init(KEY, batches[0]), datasets.batches([(x, x) for x in batches])
    found = flow.measure(net, variables, stream, likelihood="gaussian", layers=["pooled"])
    errors = X @ variables["params"]["Dense_0"]["kernel"] - X
    assert_allclose(found.rmse, np.sqrt((errors**2).mean()), rtol=1e-5)
