"""How many runs share one vmapped batch, and how many such groups are held and run at once."""

import math
import os

import jax

from jaxgibbs._core import _memory, _rows
from jaxgibbs._training._step import State
from jaxgibbs.flow._data import Data
from jaxgibbs.flow._job import Job
from jaxgibbs.flow._sweep._devices import Devices
from jaxgibbs.flow._sweep._groups import Groups
from jaxgibbs.networks import Variables

# A CPU trains fastest when all that a step touches stays in cache.
_CPU_GROUP_BYTES = 3 * 2**20
# On an accelerator, gradients and temporaries need room beside the state.
_ACCELERATOR_HEADROOM = 4
# Groups that wait their turn leave room for a checkpoint's copies of them.
_WAITING_HEADROOM = 4
# Several processes may count the same free memory as their own.
_CPU_WAITING_BYTES = 2**29


def compile_groups(
    job: Job, key: jax.Array, data: Data, runs: int, size: int | None, devices: Devices
) -> Groups:
    """Compiles for groups of `size`, or else for the fastest size that fits in memory."""
    step_bytes = _bytes_touched_by_step(job, key, data.variables)
    job, key = devices.replicate((job, key))
    runs = math.ceil(runs / devices.mesh.size)
    usable, workers = _resources(devices)
    on_cpu, chosen_by_user = devices.local[0].platform == "cpu", size is not None
    if size is None:
        budget = _CPU_GROUP_BYTES if on_cpu else usable // _ACCELERATOR_HEADROOM
        size = _even_size(runs, budget // step_bytes, workers)
    size = min(size, runs)

    groups = Groups(job, key, data, size, devices)
    while groups.needed > usable and size > 1 and not chosen_by_user:
        size = _even_size(runs, size * usable // groups.needed, workers)
        groups = Groups(job, key, data, size, devices)
    needed = groups.needed
    way_out = "Lower group_size, or leave it out."
    if size == 1:
        way_out = "Use a smaller network or batch_size, or measure fewer layers or examples."
    _memory.require_within(usable, needed, f"Running {size} seed(s) at once", way_out)
    concurrent = min(workers, usable // needed)
    spare = (usable - concurrent * needed) // _WAITING_HEADROOM
    waiting = (min(spare, _CPU_WAITING_BYTES) if on_cpu else spare) // groups.state_bytes
    groups.concurrent, groups.held = concurrent, concurrent * (1 + waiting // concurrent)
    return groups


def _resources(devices: Devices) -> tuple[int, int]:
    """The bytes and the threads of the device that has fewest, on any host."""
    usable, workers = min(map(_memory.usable_bytes, devices.local)), 1
    if devices.local[0].platform == "cpu":
        # XLA splits one small step over cores poorly, so on a CPU each core takes its own group.
        usable, workers = usable // len(devices.local), max(1, _cores() // len(devices.local))
    usable, workers = devices.of_each([usable, workers]).min(axis=0)
    return int(usable), int(workers)


def _bytes_touched_by_step(job: Job, key: jax.Array, variables: Variables) -> int:
    def start(variables: Variables) -> State:
        return job.trainer.start(key, lambda _: variables, job.grid.settings(0))

    state = jax.eval_shape(start, variables)
    batch = _rows.shaped(job.batches.examples.x, job.batches.size)
    layers = jax.eval_shape(job.plan.net.apply, state.variables, batch)
    gathered = batch if job.batches.per_epoch > 1 else ()
    return _memory.size_in_bytes((state.learned, layers, gathered))


def _even_size(runs: int, largest: int, workers: int) -> int:
    """A size up to `largest` that wastes few runs on padding and keeps every worker busy."""
    rounds = math.ceil(runs / (max(largest, 1) * workers))
    return math.ceil(runs / (rounds * workers))


def _cores() -> int:
    # Under Slurm or taskset, a process may use fewer cores than the machine has.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
