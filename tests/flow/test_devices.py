import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxgibbs import flow, networks
from jaxgibbs._training import _batches
from jaxgibbs.flow._sweep import _driver, _groups
from support import KEY, NET, SMALL, TRAIN, small_sweep

CPUS = jax.devices("cpu")


def setting(result, name):
    return json.loads(result.attrs["settings"])[name]


def test_seeds_go_to_all_devices_unasked_and_no_device_waits_for_another(monkeypatch):
    observe, seen = _groups.Groups.observe, []
    monkeypatch.setattr(_groups.Groups, "observe", lambda *a: seen.append(a) or observe(*a))
    assert setting(small_sweep(), "devices") == min(5, jax.device_count())
    groups, states, *_ = seen[-1]
    for leaf in jax.tree.leaves(states.variables):
        shards = {shard.device: len(shard.data) for shard in leaf.addressable_shards}
        assert shards == dict.fromkeys(jax.devices()[:5], groups.size)
    for program in groups.programs:
        assert not any(word in program.as_text() for word in ("all-gather", "all-reduce"))


@pytest.mark.parametrize("seeds", [3, 4, 7, 8, 9])
def test_any_number_of_seeds_keeps_each_seeds_own_numbers(seeds):
    alone = small_sweep(seeds=9, devices=CPUS[:1])
    spread = small_sweep(seeds=seeds, devices=CPUS)
    assert [setting(each, "devices") for each in (alone, spread)] == [1, 2]
    xr.testing.assert_allclose(spread, alone.isel(seed=slice(seeds)), atol=1e-4)


@pytest.mark.slow
def test_a_default_device_confines_the_sweep_and_data_may_lie_anywhere(result):
    with jax.default_device(CPUS[1]):
        assert setting(small_sweep(), "devices") == 1
    sharding = jax.NamedSharding(jax.sharding.Mesh(CPUS, "rows"), jax.P("rows"))
    for place in (CPUS[1], sharding):
        found = flow.sweep(
            KEY, NET, jax.device_put(TRAIN, place), **SMALL, seeds=5, group_size=2, progress=False
        )
        xr.testing.assert_allclose(found, result, atol=1e-4)


def test_the_programs_own_mesh_is_no_obstacle(result):
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))):
        xr.testing.assert_identical(small_sweep(), result)


class Recurrent(nn.Module):
    """A loop of its own, which starts from the same carry on every device."""

    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(nn.RNN(nn.SimpleCell(4))(x[..., None])[:, -1])


def frozen_on_one_device():
    frozen = jax.device_put(jnp.eye(4)[::-1], jax.devices()[0])
    return networks.Network(NET.init, lambda variables, x: NET.apply(variables, x @ frozen))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        frozen_on_one_device,
        lambda: networks.from_nnx(lambda rngs: nnx.Linear(4, 3, rngs=rngs)),
        lambda: networks.Network(
            Recurrent().init, lambda v, x: networks.Layers(logits=Recurrent().apply(v, x))
        ),
    ],
)
def test_a_users_network_needs_no_change_for_many_devices(make, tmp_path):
    net = make()
    found = flow.sweep(KEY, net, TRAIN, **SMALL, seeds=2, progress=False, checkpoint=tmp_path)
    _, history = flow.run(jax.random.fold_in(KEY, 1), net, TRAIN, **SMALL)
    assert_allclose(found.loss[1], history.loss, atol=1e-4)


def test_what_is_not_a_list_of_devices_is_refused():
    with pytest.raises(TypeError, match="devices must list devices"):
        small_sweep(devices=2)
    for devices in ([], CPUS[:1] * 2):
        with pytest.raises(ValueError, match="distinct devices of one platform"):
            small_sweep(devices=devices)


@given(st.integers(1, 60), st.integers(1, 9), st.sets(st.integers(0, 60)), st.data())
def test_waves_cover_each_seed_once_and_keep_the_saved_ones(seeds, most, cuts, data):
    edges = sorted(cut for cut in cuts if cut <= seeds)
    saved = [span for span in map(range, edges, edges[1:]) if data.draw(st.booleans())]
    waves = _driver._waves(seeds, most, saved)
    assert [seed for wave in waves for seed in wave] == list(range(seeds))
    assert all(wave in waves for wave in saved)
    assert all(0 < len(wave) <= most for wave in waves if wave not in saved)


@given(st.integers(0, 40), st.integers(0, 40))
def test_a_gpus_blocks_of_steps_take_each_step_once_and_in_order(first, length):
    found = blocked_loop(np.int32(first), np.int32(first + length))
    expected = 1
    for step in range(first, first + length):
        expected = (31 * expected + step) % 65_521
    assert found == expected


@jax.jit
def blocked_loop(first, last):
    return _batches.loop(16, first, last, lambda step, x: (31 * x + step) % 65_521, jnp.int32(1))


def test_a_second_sweep_traces_each_function_once_only_to_see_that_it_is_the_same(tmp_path):
    traces = []

    def update(*arguments, **options):
        traces.append("update")
        return adam.update(*arguments)

    def loss(logits, labels):
        traces.append("loss")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    adam = optax.adam(0.02)
    same = {"optimizer": adam._replace(update=update), "loss": loss, "progress": False}
    flow.sweep(KEY, NET, TRAIN, **SMALL | same, seeds=4, checkpoint=tmp_path / "first")
    assert set(traces) == {"update", "loss"}
    traces.clear()
    other = (TRAIN[0] + 1, TRAIN[1][::-1])
    options = SMALL | same | {"epochs": 7, "seeds": 4, "checkpoint": tmp_path / "second"}
    flow.sweep(jax.random.key(1), NET, other, **options)
    assert sorted(traces) == ["loss", "update"]


def test_training_is_at_full_precision_unless_the_user_lowers_it():
    def products():
        text = jax.jit(lambda: flow.run(KEY, NET, TRAIN, **SMALL)).lower().as_text()
        return ["HIGHEST" in line for line in text.splitlines() if "dot_general" in line]

    assert all(products())
    with jax.default_matmul_precision("tensorfloat32"):
        lowered = products()
    assert any(lowered)  # the measurements
    assert not all(lowered)
