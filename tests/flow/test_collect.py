import jax
import numpy as np
import optax
import pytest
import xarray as xr

from jaxgibbs import flow, plot
from support import ADAM, KEY, NET, SMALL, TEST, TRAIN, small_sweep

VARIABLES = NET.init(KEY, TRAIN[0])


def assert_same_result(found, expected):
    xr.testing.assert_allclose(found, expected, atol=1e-4)
    for name in expected.variables:
        assert (found[name].dtype, found[name].attrs) == (
            expected[name].dtype,
            expected[name].attrs,
        )


def test_an_own_loop_gives_what_a_sweep_gives(tmp_path):
    @jax.jit
    def step(variables, state):
        def loss(variables):
            logits = NET.apply(variables, TRAIN[0])["logits"]
            return optax.softmax_cross_entropy_with_integer_labels(logits, TRAIN[1]).mean()

        updates, state = ADAM.update(jax.grad(loss)(variables), state)
        return optax.apply_updates(variables, updates), state

    runs = []
    for seed in range(2):
        variables, _ = flow.run(jax.random.fold_in(KEY, seed), NET, TRAIN, **SMALL | {"epochs": 0})
        state, run = ADAM.init(variables), {}
        for epoch in range(4):
            splits = SMALL["splits"].items()
            run[epoch] = {name: flow.measure(NET, variables, data) for name, data in splits}
            variables, state = step(variables, state)
        runs.append(dict(reversed(run.items())))
    found = flow.collect(runs, notes={"loop": "mine"})
    assert_same_result(found, small_sweep(seeds=2, batch_size=None))
    flow.save(found, tmp_path / "own.nc")
    xr.testing.assert_identical(flow.load(tmp_path / "own.nc"), found)
    assert plot.overview(found).axes


def test_histories_give_what_a_sweep_gives(result):
    histories = [flow.run(jax.random.fold_in(KEY, i), NET, TRAIN, **SMALL)[1] for i in range(5)]
    assert_same_result(flow.collect(histories), result)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *histories)
    assert_same_result(flow.collect(stacked), result)


def test_a_vmapped_axis_is_the_seeds():
    stack = jax.tree.map(lambda leaf: np.stack([leaf, 2 * leaf]), VARIABLES)
    batch = jax.vmap(lambda variables: flow.measure(NET, variables, TRAIN))(stack)
    found = flow.collect({0: batch, 6: batch}, steps_per_epoch=4)
    assert (found.epoch.values.tolist(), found.split.item()) == ([0, 1.5], "train")
    np.testing.assert_array_equal(found.i_x.sel(step=6, split="train"), batch.i_x)


def test_ceilings_follow_examples_that_change():
    found = flow.collect({k: flow.measure(NET, VARIABLES, d) for k, d in enumerate([TRAIN, TEST])})
    assert found.log_examples.dims == ("step", "split")
    np.testing.assert_allclose(found.log_examples[:, 0], np.log2([50, 21]), rtol=1e-6)
    assert plot.information_plane(found).axes


def test_faults_are_named():
    found = flow.measure(NET, VARIABLES, TRAIN)
    other = flow.measure(NET, VARIABLES, TRAIN, layers="logits")
    for runs, error, message in [
        ([found, found], TypeError, r"dict\(enumerate"),
        ({}, TypeError, "at least one"),
        ([], TypeError, "at least one"),
        ({0.5: found}, TypeError, "A step must be a Python integer"),
        ({0: {"train": 1.0}}, TypeError, "only results of flow.measure"),
        ({0: found, 1: {"test": found}}, ValueError, r"Step 1 has the splits \['test'\]"),
        ({0: found, 1: other}, ValueError, r"another has layers \('logits',\)"),
        ([{0: found}, {1: found}], ValueError, "Runs 0 and 1 differ"),
    ]:
        with pytest.raises(error, match=message):
            flow.collect(runs)
