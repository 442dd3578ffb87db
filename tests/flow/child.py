"""A sweep in a process of its own: `child.py JOB FOLDER [PORT PROCESS]`."""

import os
import signal
import sys
from pathlib import Path

import jax
import pytest

job, folder, *cluster = sys.argv[1:]
folder = Path(folder)
jax.config.update("jax_num_cpu_devices", 2)
# A process that is started again need not compile again.
jax.config.update("jax_compilation_cache_dir", None if cluster else str(folder / "compiled"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
if cluster:
    address, process = f"127.0.0.1:{cluster[0]}", int(cluster[1])
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)

from jaxgibbs import flow  # noqa: E402
from jaxgibbs.flow._checkpoint import _saver  # noqa: E402
from jaxgibbs.flow._sweep import _devices, _groups, _interrupt  # noqa: E402
from support import IN_TWO, TEST, small_sweep, streamed_grid  # noqa: E402


def saving_all_the_time():
    _saver.Checkpoint.save_if_due = _saver.Checkpoint.save
    flow.save(small_sweep(epochs=40, checkpoint=folder / "saved"), folder / "resumed.nc")
    flow.save(small_sweep(epochs=40), folder / "unbroken.nc")


def endless():
    advance = _groups.Groups.advance

    def tell_and_advance(*arguments, **options):
        (folder / "training").touch()
        return advance(*arguments, **options)

    _groups.Groups.advance = tell_and_advance
    small_sweep(epochs=10**8, measure_at=[0, 4 * 10**8], checkpoint=folder / "saved")


def two_hosts():
    # Each host has a folder of its own, as where no disk is shared.
    mine = folder / f"host-{process}"
    saved, _devices._PIECE_BYTES = mine / "saved", 4096
    flow.save(small_sweep(seeds=11, progress=True), mine / "shared.nc")
    flow.save(small_sweep(seeds=1), mine / "single.nc")
    own = {
        "seeds": 2 + process,
        "devices": jax.local_devices(),
        "checkpoint": folder / f"own-{process}",
    }
    small_sweep(**own, epochs=1)
    flow.save(small_sweep(**own), mine / "own.nc")

    advance = _groups.Groups.advance

    def advance_and_press(self, states, first, last, **options):
        if process == 1 and first <= 5 < last and not pressed:
            pressed.append(os.kill(os.getpid(), signal.SIGTERM))
        return advance(self, states, first, last, **options)

    pressed, _groups.Groups.advance = [], advance_and_press
    handler = _interrupt._get_handler(signal.SIGTERM)
    with pytest.raises(flow.Interrupted) as stopped:
        small_sweep(seeds=11, checkpoint=saved)
    assert stopped.value.signal == signal.SIGTERM
    assert _interrupt._get_handler(signal.SIGTERM) == handler is not None  # JAX's own
    resumed = small_sweep(seeds=11, checkpoint=saved)
    flow.save(resumed, mine / "resumed.nc")
    print("mean loss", float(resumed.loss.mean()))

    study, variables = streamed_grid(lambda epoch: IN_TWO)
    flow.save(study, mine / "study.nc")
    print("mean weight", float(variables["params"]["Dense_0"]["kernel"].mean()))
    with pytest.raises(flow.BatchError) as failed:
        streamed_grid(lambda epoch: IN_TWO[: 2 - (epoch == 2 and process == 1)])
    assert failed.value.result.step.values.tolist() == [0, 2, 4]

    with pytest.raises(ValueError, match="seeds: 11 then, 12 now"):
        small_sweep(seeds=12, checkpoint=saved)
    with pytest.raises(ValueError, match="processes differ in the 'test' split's inputs"):
        small_sweep(splits={"test": (TEST[0] + process, TEST[1])})


globals()[job]()
