"""Real processes: killed, interrupted, and sharing a sweep over loopback."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from jaxgibbs import flow
from jaxgibbs.flow._checkpoint import _store
from support import IN_TWO, small_sweep, streamed_grid

CHILD = Path(__file__).with_name("child.py")
PATIENCE = 240


@pytest.fixture
def start(tmp_path):
    """Starts Python on CPUs, and ends whatever a failed test leaves running."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **variables):
            paths = [str(CHILD.parents[1]), *map(os.path.abspath, sys.path)]
            fixed = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(paths)}
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=os.environ | fixed | variables,
                cwd=tmp_path,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def wait_until(condition, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def finish(process):
    out, log = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, log
    return out, log


def saved_step(folder):
    return max((entry.step for entry in _store.newest(folder)), default=-1)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.slow
def test_a_sweep_that_is_killed_again_and_again_gives_the_unbroken_result(start, tmp_path):
    saved = tmp_path / "saved"
    saved.mkdir()

    def drafts():
        return set(saved.glob("*-draft*"))

    reached, killed_in_a_save = -1, 0
    # The first kill comes before anything is saved, and the others at various points of a save.
    for gain, delay in [(0, 0), (5, 0), (9, 0.02), (14, 0.05)]:
        child, old = start(CHILD, "saving_all_the_time", tmp_path), drafts()
        goal = reached + gain
        wait_until(lambda goal=goal, old=old: saved_step(saved) >= goal and drafts() - old, child)
        time.sleep(delay)
        child.kill()
        assert child.wait() == -signal.SIGKILL
        killed_in_a_save += bool(drafts())
        reached = saved_step(saved)
    assert killed_in_a_save
    assert 0 < reached < 160
    finish(start(CHILD, "saving_all_the_time", tmp_path))
    xr.testing.assert_identical(*(flow.load(tmp_path / f"{n}.nc") for n in ("resumed", "unbroken")))
    assert not drafts()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_another_process_holds_the_folder_until_a_signal_stops_it(number, start, tmp_path):
    saved = tmp_path / "saved"
    child = start(CHILD, "endless", tmp_path)
    wait_until((tmp_path / "training").exists, child)
    with pytest.raises(OSError, match="Another sweep is using"):
        small_sweep(checkpoint=saved)
    child.send_signal(number)
    _, log = child.communicate(timeout=PATIENCE)
    assert "make the same call again" in log.splitlines()[-1]
    assert saved_step(saved) > 0
    found = small_sweep(checkpoint=saved, epochs=0)
    xr.testing.assert_allclose(found, small_sweep(epochs=0), atol=1e-5)


@pytest.mark.slow
@pytest.mark.newest
def test_two_hosts_share_a_sweep_and_one_writes(start, tmp_path):
    port = free_port()
    children = [start(CHILD, "two_hosts", tmp_path, port, process) for process in range(2)]
    (first_out, first_log), (second_out, second_log) = map(finish, children)
    assert "11 seeds: 100%" in first_log
    assert "seeds:" not in second_log
    assert re.search("mean loss .*", first_out)[0] == re.search("mean loss .*", second_out)[0]
    assert [path.name for path in (tmp_path / "host-1").iterdir()] == ["own.nc"]

    alone, shared = small_sweep(seeds=11), flow.load(tmp_path / "host-0/shared.nc")
    assert '"devices": 4, "processes": 2' in shared.attrs["settings"]
    xr.testing.assert_allclose(shared, alone, atol=1e-4)
    xr.testing.assert_identical(flow.load(tmp_path / "host-0/resumed.nc"), shared)
    for name, seeds in [("host-0/single", 1), ("host-0/own", 2), ("host-1/own", 3)]:
        found = flow.load(tmp_path / f"{name}.nc")
        xr.testing.assert_allclose(found, alone.isel(seed=slice(seeds)), atol=1e-4)
    study, variables = streamed_grid(lambda epoch: IN_TWO)
    xr.testing.assert_allclose(flow.load(tmp_path / "host-0/study.nc"), study, atol=1e-4)
    weight = float(re.search("mean weight (.*)", second_out)[1])
    assert weight == pytest.approx(variables["params"]["Dense_0"]["kernel"].mean().item(), abs=1e-5)
    # What two hosts saved, one can go on with.
    longer = small_sweep(seeds=11, epochs=4, checkpoint=tmp_path / "host-0/saved")
    xr.testing.assert_allclose(longer, small_sweep(seeds=11, epochs=4), atol=1e-4)


@pytest.mark.slow
def test_the_command_joins_a_slurm_job(start, tmp_path):
    port = free_port()
    job = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
    job |= {"JAX_COORDINATOR_PORT": str(port), "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    command = ["-m", "jaxgibbs", "flow", "--distributed", "--seeds", 3, "--epochs", 5]
    tasks = [start(*command, **job, SLURM_PROCID=n, SLURM_LOCALID=n) for n in "01"]
    (first, _), (second, _) = map(finish, tasks)
    assert "Result: flow-synthetic.nc" in first
    assert "synthetic" not in second
    assert {path.name for path in tmp_path.iterdir()} == {"flow-synthetic.nc", "flow-synthetic.png"}
    result = flow.load(tmp_path / "flow-synthetic.nc")
    assert '"processes": 2' in result.attrs["settings"]
    assert len(np.unique(result.loss.isel(step=-1, split=0))) == 3
