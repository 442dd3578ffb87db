import contextlib
import json
import re
import threading
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from jaxgibbs import flow, information, networks
from jaxgibbs._core import _memory
from jaxgibbs.flow._sweep import _progress
from support import KEY, NET, SMALL, TRAIN, assert_same_steps, small_sweep

QUANTITIES = ["i_x", "i_y", "i_xbar", "loss", "accuracy"]


def test_the_result_is_labelled(result):
    labels = set(result.coords) - {*information.Ceilings._fields, "chance_loss", "chance_accuracy"}
    assert result.i_x.dims == ("seed", "step", "split", "layer", "estimator")
    assert result.loss.dims == result.accuracy.dims == ("seed", "step", "split")
    assert {name: result[name].values.tolist() for name in labels} == {
        "seed": [0, 1, 2, 3, 4],
        "step": [0, 4, 8, 12],
        "epoch": [0, 1, 2, 3],
        "split": ["train", "test"],
        "layer": ["hidden_1", "hidden_2", "logits"],
        "width": [7, 5, 3],
        "positions": ["none"] * 3,
        "estimator": ["gibbs"],
    }
    assert [result[name].units for name in QUANTITIES] == ["bits"] * 3 + ["nats", "fraction"]
    settings = json.loads(result.attrs["settings"])
    assert [settings[name] for name in ("key", "epochs", "batch_size")] == [[0, 0], 3, 16]
    assert "widths=(7, 5, 3), activation=tanh" in settings["network"]
    assert "ScaleByAdamState" in settings["optimizer_states"]
    assert json.loads(result.attrs["versions"])["jax"] == jax.__version__
    assert not result.diverged.any()


def test_seed_i_is_a_run_with_the_folded_key(result):
    for seed in range(5):
        _, history = flow.run(jax.random.fold_in(KEY, seed), NET, TRAIN, **SMALL)
        for name in QUANTITIES:
            assert_allclose(result[name].sel(seed=seed), getattr(history, name), atol=1e-4)
    assert len(np.unique(result.loss.isel(step=0, split=0))) == 5


@pytest.mark.parametrize("group_size", [1, 50])
def test_grouping_changes_only_rounding(result, group_size):
    xr.testing.assert_allclose(small_sweep(group_size=group_size), result, atol=1e-4)


def test_repeats_are_exact_whatever_is_measured_and_however_many_seeds(result):
    xr.testing.assert_identical(small_sweep(), result)
    assert_same_steps(
        small_sweep(seeds=3, measure_at=[3, 8]).sel(step=8), result.sel(step=8, seed=[0, 1, 2])
    )
    xr.testing.assert_equal(small_sweep(epochs=0), result.sel(step=[0]))
    far = small_sweep(epochs=100)
    xr.testing.assert_equal(small_sweep(epochs=100, measure_at=[400]), far.sel(step=[400]))


def test_other_forms_of_the_same_arguments_give_the_same(result):
    x, y = TRAIN
    train = [np.asfortranarray(x).astype(">f8"), np.eye(3)[y].tolist()]
    options = SMALL | {"epochs": np.int64(3), "seeds": 5, "group_size": 2, "progress": False}
    xr.testing.assert_identical(flow.sweep(jax.random.PRNGKey(0), NET, train, **options), result)


def test_a_second_sweep_compiles_nothing(result, caplog):
    with jax.log_compiles():
        small_sweep(epochs=5, seeds=9)
    assert "XLA compilation" not in caplog.text
    with jax.log_compiles():
        jax.jit(lambda: jnp.ones(3))()
    assert "XLA compilation" in caplog.text


@pytest.mark.slow
def test_float64_reaches_the_worker_threads():
    with jax.enable_x64():
        found = flow.sweep(KEY, NET, TRAIN, **SMALL | {"splits": None}, seeds=2, group_size=1)
        _, history = flow.run(jax.random.fold_in(KEY, 1), NET, TRAIN, **SMALL | {"splits": None})
    assert found.i_x.dtype == np.float64
    assert_allclose(found.i_x[1], history.i_x, atol=1e-12, rtol=0)


def test_a_diverged_seed_is_flagged_and_costs_the_others_nothing():
    def sweep(gain):
        def init(key, x):
            drawn = jax.random.normal(key, (4, 3))
            return {"params": 0 * drawn, "gain": jnp.where(drawn[0, 0] > 0, gain, 1.0)}

        def apply(variables, x):
            return OrderedDict(logits=variables["gain"] * x @ variables["params"])

        options = SMALL | {"optimizer": optax.sgd(0.1), "seeds": 6, "group_size": 6}
        return flow.sweep(KEY, networks.Network(init, apply), TRAIN, **options)

    with pytest.warns(flow.DivergenceWarning, match="of 6 seeds diverged"):
        mixed = sweep(1e30)
    flagged = mixed.diverged.values
    assert 0 < flagged.sum() < 6
    for name in QUANTITIES:
        assert mixed[name][flagged, 0].notnull().all()
        assert mixed[name][flagged, 1:].isnull().all()
    xr.testing.assert_equal(mixed.sel(seed=~flagged), sweep(1.0).sel(seed=~flagged))


def test_progress_is_silent_or_tidy(capsys, monkeypatch):
    for forcing in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(forcing, raising=False)
    small_sweep(epochs=50)
    assert capsys.readouterr() == ("", "")
    small_sweep(epochs=50, progress=True)
    out, log = capsys.readouterr()
    assert not out
    assert re.fullmatch(r"(5 seeds: +\d+% in [\d:]+, [\d:]+ left\n){10}", log)
    assert "100%" in log


def test_progress_is_a_bar_in_a_terminal(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    small_sweep(progress=True)
    assert re.search("━.*100%", capsys.readouterr().err)


def test_an_interruption_stops_every_worker(monkeypatch):
    first_call = threading.Lock()

    def interrupt_once(amount):
        if first_call.acquire(blocking=False):
            raise KeyboardInterrupt

    reporting = contextlib.nullcontext(interrupt_once)
    monkeypatch.setattr(_progress, "reporting", lambda *args, **kwargs: reporting)
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        small_sweep(epochs=10**8, measure_at=[4 * 10**8])
    assert set(threading.enumerate()) <= before


@pytest.mark.slow
def test_groups_shrink_to_fit_memory(monkeypatch):
    def hungry(activations, labels, *, num_classes):
        scratch = jnp.sort(activations[0, 0] * jnp.arange(1e5))
        return information.Information(*scratch[jnp.array([0, 1, 2]) + labels[0]])

    net = networks.Network(
        lambda key, x: {"params": jax.random.normal(key, (4, 3))},
        lambda variables, x: OrderedDict(logits=x @ variables["params"]),
    )
    options = SMALL | {"splits": None, "estimators": {"hungry": hungry}, "seeds": 200, "epochs": 0}
    monkeypatch.setattr(_memory, "usable_bytes", lambda device=None: 10**6)
    result = flow.sweep(KEY, net, TRAIN, **options)
    assert json.loads(result.attrs["settings"])["group_size"] <= 2
    assert len(np.unique(result.loss)) == 200
    with pytest.raises(MemoryError, match="Lower group_size"):
        flow.sweep(KEY, net, TRAIN, **options, group_size=100)


def test_a_job_too_big_for_memory_is_refused():
    with pytest.raises(MemoryError, match="smaller network"):
        flow.sweep(KEY, networks.mlp((10**6, 10**6, 3)), TRAIN, **SMALL)
    with pytest.raises(MemoryError, match="Measure less often"):
        small_sweep(seeds=10**6, epochs=10**6)
