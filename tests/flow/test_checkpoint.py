"""Stopping, going on and extending, and what can go wrong with the folder."""

import errno
import json
import shutil
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import support
from jaxgibbs import flow, networks
from jaxgibbs._core import _memory
from jaxgibbs.flow._checkpoint import _saver, _store
from jaxgibbs.flow._sweep import _groups, _sizing
from support import EVERYTHING, KEY, SMALL, TRAIN, assert_same_steps, contents, small_sweep


@pytest.fixture
def saved(tmp_path):
    small_sweep(checkpoint=tmp_path / "saved")
    return tmp_path / "saved"


def newest(folder):
    return folder / _store.newest(folder)[-1].name


def test_a_checkpoint_changes_nothing_and_a_finished_one_needs_no_work(result, saved, monkeypatch):
    before = contents(saved)
    monkeypatch.delattr(_groups.Groups, "advance")
    monkeypatch.delattr(_groups.Groups, "observe")
    xr.testing.assert_identical(small_sweep(checkpoint=str(saved)), result)
    assert_same_steps(small_sweep(checkpoint=saved, epochs=1), result.isel(step=[0, 1]))
    assert contents(saved) == before


@pytest.mark.parametrize("stop", [0, 1, 3, 4, 6, 11])
def test_a_sweep_goes_on_exactly_from_any_step(stop, tmp_path):
    steps = sorted({0, stop, 12})
    small_sweep(checkpoint=tmp_path, measure_at=[0, stop])
    found = small_sweep(checkpoint=tmp_path, measure_at=steps)
    xr.testing.assert_identical(found, small_sweep(measure_at=steps))


def test_a_finished_sweep_is_extended_and_keeps_steps_that_are_not_asked_for(saved):
    longer = small_sweep(epochs=6)
    only_last = small_sweep(checkpoint=saved, epochs=5, measure_at=[20])
    xr.testing.assert_equal(only_last, longer.sel(step=[20]))
    steps = [0, 4, 8, 12, 20, 24]
    xr.testing.assert_equal(
        small_sweep(checkpoint=saved, epochs=6, measure_at=steps), longer.sel(step=steps)
    )
    with pytest.raises(ValueError, match="is at step 24, and did not measure step 16"):
        small_sweep(checkpoint=saved, epochs=6)
    assert len(list(saved.glob("seeds-*"))) == 2


def test_it_goes_on_with_other_groups_and_devices(saved):
    found = small_sweep(checkpoint=saved, epochs=5, group_size=50, devices=jax.devices()[:1])
    xr.testing.assert_allclose(found, small_sweep(epochs=5), atol=1e-4)


@pytest.mark.slow
def test_everything_that_training_and_measuring_hold_is_restored(tmp_path):
    net = networks.from_linen(support.Noisy())
    noisy = optax.chain(optax.add_noise(0.01, 0.5, key=KEY), optax.MultiSteps(support.ADAM, 3))
    options = SMALL | EVERYTHING | {"layers": None, "probes": None, "optimizer": noisy, "seeds": 3}
    flow.sweep(KEY, net, TRAIN, **options | {"epochs": 1}, checkpoint=tmp_path)
    xr.testing.assert_identical(
        flow.sweep(KEY, net, TRAIN, **options, checkpoint=tmp_path),
        flow.sweep(KEY, net, TRAIN, **options),
    )


@pytest.mark.slow
def test_float64_is_restored_whole(tmp_path, float64):
    small_sweep(checkpoint=tmp_path, epochs=1)
    found = small_sweep(checkpoint=tmp_path)
    assert found.i_x.dtype == np.float64
    xr.testing.assert_identical(found, small_sweep())


def test_seeds_that_do_not_fit_together_go_in_waves(tmp_path, monkeypatch):
    whole = small_sweep(seeds=9, epochs=4)
    with monkeypatch.context() as patch:
        patch.setattr(_sizing, "_WAITING_HEADROOM", _memory.usable_bytes())
        xr.testing.assert_identical(small_sweep(seeds=9, epochs=4), whole)
        small_sweep(seeds=9, checkpoint=tmp_path)
    waves = _store.newest(tmp_path)
    assert len(waves) > 1
    for lost in tmp_path.glob("seeds-0-*"):
        shutil.rmtree(lost)
    xr.testing.assert_identical(small_sweep(seeds=9, epochs=4, checkpoint=tmp_path), whole)


def test_a_saved_wave_that_no_longer_fits_is_refused(tmp_path, monkeypatch):
    small_sweep(seeds=400, epochs=0, checkpoint=tmp_path)
    monkeypatch.setattr(_memory, "usable_bytes", lambda device=None: 8 * 10**5)
    with pytest.raises(MemoryError, match=r"400 runs.*more memory"):
        small_sweep(seeds=400, epochs=1, checkpoint=tmp_path)


def press_ctrl_c(monkeypatch, at_step, number=signal.SIGINT):
    advance = _groups.Groups.advance

    def advance_and_press(self, states, first, last, **options):
        if first <= at_step < last and once.acquire(blocking=False):
            for _ in range(1 if number == signal.SIGINT else 2):  # launchers repeat SIGTERM
                signal.raise_signal(number)
        return advance(self, states, first, last, **options)

    once = threading.Lock()
    monkeypatch.setattr(_groups.Groups, "advance", advance_and_press)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_what_was_measured_and_says_how_to_go_on(
    number, result, tmp_path, monkeypatch
):
    before = signal.getsignal(number)
    press_ctrl_c(monkeypatch, 5, number)
    with pytest.raises(flow.Interrupted, match=f"saved in {tmp_path}.*same call again") as stopped:
        small_sweep(checkpoint=tmp_path)
    assert_same_steps(stopped.value.result, result.sel(step=[0, 4]))
    assert json.loads(stopped.value.result.attrs["settings"])["interrupted"]
    assert 5 < _store.newest(tmp_path)[0].step <= 8
    assert (stopped.value.signal, stopped.value.save_failed) == (number, False)
    assert signal.getsignal(number) is before
    xr.testing.assert_identical(small_sweep(checkpoint=tmp_path), result)


def test_ctrl_c_keeps_what_was_measured_without_a_checkpoint_too(result, monkeypatch):
    press_ctrl_c(monkeypatch, at_step=0)
    with pytest.raises(KeyboardInterrupt, match="run it with checkpoint=") as stopped:
        small_sweep()
    xr.testing.assert_equal(stopped.value.result, result.sel(step=[0]))
    press_ctrl_c(monkeypatch, at_step=0)
    with pytest.raises(flow.Interrupted, match="before it measured") as stopped:
        small_sweep(measure_at=[12])
    assert stopped.value.result is None


def test_a_long_sweep_saves_as_it_goes_and_a_short_one_twice(tmp_path, monkeypatch):
    write, steps = _store.write, []
    monkeypatch.setattr(_store, "write", lambda *a: steps.append(a[1].step) or write(*a))
    monkeypatch.setattr(_saver, "_LEAST_SECONDS_BETWEEN", 1e6)
    small_sweep(checkpoint=tmp_path / "short")
    assert steps == [0, 12]

    def write_then_press(folder, entry, arrays):
        write(folder, entry, arrays)
        steps.append(entry.step)
        if len(steps) == 6:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(_store, "write", write_then_press)
    monkeypatch.setattr(_saver, "_LEAST_SECONDS_BETWEEN", 0)
    monkeypatch.setattr(_saver, "_WORK_PER_SAVE", 0)
    with pytest.raises(flow.Interrupted):
        small_sweep(checkpoint=tmp_path / "long", epochs=10**8, measure_at=[0, 4 * 10**8])
    assert 0 == steps[2] == steps[3] < steps[4] < steps[5]


def test_ctrl_c_during_the_last_save_loses_nothing(result, tmp_path, monkeypatch):
    finish = _saver.Checkpoint.finish_writing

    def press_and_finish(self):
        if self._pending and self._pending[1].step == 12:
            signal.raise_signal(signal.SIGINT)
        finish(self)

    monkeypatch.setattr(_saver.Checkpoint, "finish_writing", press_and_finish)
    with pytest.raises(flow.Interrupted) as stopped:
        small_sweep(checkpoint=tmp_path)
    xr.testing.assert_identical(stopped.value.result, result)


def test_progress_counts_only_the_work_that_is_left(saved, capsys, monkeypatch):
    for forcing in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(forcing, raising=False)
    small_sweep(checkpoint=saved, epochs=5, progress=True)
    assert capsys.readouterr().err.splitlines()[-1].startswith("5 seeds, resumed: 100%")


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: (entry / "jaxgibbs.json").write_text("[]"),
        lambda entry: (entry / "jaxgibbs.json").write_bytes(b"\xff"),
        lambda entry: (entry / "arrays.npz").unlink(),
        lambda entry: flip_last_byte(entry / "arrays.npz"),
        lambda entry: (entry / "arrays.npz").write_bytes(b""),
        lambda entry: (shutil.rmtree(entry), entry.mkdir()),
    ],
)
def test_damage_is_named_destroys_nothing_and_has_a_way_out(damage, result, saved):
    entry = newest(saved)
    damage(entry)
    before = contents(saved)
    with pytest.raises(ValueError, match=f"{entry.name} is damaged.*go on from step 0") as error:
        small_sweep(checkpoint=saved)
    assert len(str(error.value)) < 700
    assert contents(saved) == before
    entry.rename(saved.parent / "aside")
    xr.testing.assert_identical(small_sweep(checkpoint=saved), result)


def test_a_renamed_entry_is_not_believed(saved):
    newest(saved).rename(saved / "seeds-0-4-step-16-measured-4")
    with pytest.raises(ValueError, match="saved under the name seeds-0-4-step-12-measured-4"):
        small_sweep(checkpoint=saved, epochs=5)


def test_a_full_disk_stops_a_sweep_at_once(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**5)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match=r"has 0\.1 MB free: No space left"):
        small_sweep(checkpoint=tmp_path, epochs=10**8, measure_at=[4 * 10**8])
    assert not contents(tmp_path)


def test_a_failed_save_is_named_and_costs_neither_the_result_nor_the_save_before(
    saved, monkeypatch
):
    resource = pytest.importorskip("resource")
    before, limits = contents(saved), resource.getrlimit(resource.RLIMIT_FSIZE)
    expected = small_sweep(epochs=5)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.warns(RuntimeWarning, match=f"Cannot save .* as {saved}.*: File too large"):
            found = small_sweep(checkpoint=saved, epochs=5)
        press_ctrl_c(monkeypatch, at_step=12)
        with (
            pytest.warns(RuntimeWarning, match="too large"),
            pytest.raises(flow.Interrupted, match="too large") as stopped,
        ):
            small_sweep(checkpoint=saved, epochs=5)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    xr.testing.assert_identical(found, expected)
    assert stopped.value.save_failed
    assert contents(saved) == before
    xr.testing.assert_identical(small_sweep(checkpoint=saved, epochs=5), expected)


def test_a_save_that_cannot_be_read_does_not_count(saved, monkeypatch):
    before = contents(saved)
    monkeypatch.setattr(np, "savez", lambda file, **arrays: file.write(b"garbled"))
    with pytest.warns(RuntimeWarning, match="Cannot save"):
        small_sweep(checkpoint=saved, epochs=5)
    assert contents(saved) == before


@pytest.mark.parametrize("name", ["widths=[7,5]", "back\\slash", "a b*?%20#ü"])
def test_any_path_can_be_resumed(name, result, tmp_path):
    small_sweep(checkpoint=tmp_path / name, epochs=1)
    xr.testing.assert_identical(small_sweep(checkpoint=tmp_path / name), result)


def test_any_dtype_comes_back(tmp_path):
    dtypes = ["bfloat16", "float8_e5m2", "complex64", "bool"]
    arrays = {dtype: np.arange(3).astype(jnp.dtype(dtype)) for dtype in dtypes}
    arrays["empty"], entry = np.ones((2, 0)), _store.Entry(0, 0, 0, 0)
    _store.write(tmp_path, entry, arrays)
    for name, found in _store.read(tmp_path, entry).items():
        np.testing.assert_array_equal(found, arrays.pop(name), strict=True)
    assert not arrays


@pytest.mark.filterwarnings("ignore:flock")
def test_without_flock_a_lock_that_was_left_behind_is_named(result, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", unsupported)
    lock = tmp_path / "sweep.lock"
    lock.write_text("12345\nanother-host\n")
    with pytest.raises(OSError, match=f"delete {lock}"):
        small_sweep(checkpoint=tmp_path)
    lock.unlink()
    xr.testing.assert_identical(small_sweep(checkpoint=tmp_path), result)


def test_a_second_sweep_on_the_folder_is_refused_and_the_first_goes_on(
    result, tmp_path, monkeypatch
):
    save, refusals = _saver.Checkpoint.save, []

    def save_and_start_another(self, wave):
        save(self, wave)
        with pytest.raises(OSError, match="Another sweep is using") as refusal:
            small_sweep(checkpoint=tmp_path)
        refusals.append(refusal)

    monkeypatch.setattr(_saver.Checkpoint, "save", save_and_start_another)
    xr.testing.assert_identical(small_sweep(checkpoint=tmp_path), result)
    assert refusals


def test_only_a_sweeps_own_drafts_are_cleared_away(saved):
    draft = saved / "seeds-0-4-step-16-measured-5.jaxgibbs-draft"
    mine = [
        saved / name
        for name in ("7.orbax-checkpoint-tmp", "seeds-0-4-step-0-measured-1.old", "seeds-0-4")
    ]
    for folder in (draft, *mine):
        folder.mkdir()
    small_sweep(checkpoint=saved, epochs=4)
    assert not draft.exists()
    assert all(folder.exists() for folder in mine)


def test_what_cannot_be_a_checkpoint_folder_is_refused(tmp_path):
    (tmp_path / "file").write_text("mine")
    for checkpoint, error, message in [
        (True, TypeError, "path of a folder"),
        ("", TypeError, "path of a folder"),
        ("gs://bucket/sweep", ValueError, "mounted disk"),
        (tmp_path / "file", OSError, "as a checkpoint folder"),
    ]:
        with pytest.raises(error, match=message):
            small_sweep(checkpoint=checkpoint)
    assert (tmp_path / "file").read_text() == "mine"


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_store, "FORMAT_VERSION", 99)
        small_sweep(checkpoint=tmp_path)
    with pytest.raises(ValueError, match=r"format 99, which is newer.*Upgrade"):
        small_sweep(checkpoint=tmp_path)
