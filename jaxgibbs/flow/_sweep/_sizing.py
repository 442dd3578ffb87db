"""How many seeds share one vmapped batch, and how many such groups are held and run at once."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgibbs._core import _memory
from jaxgibbs._training._step import State
from jaxgibbs.flow._job import Job
from jaxgibbs.flow._measure import Measurement
from jaxgibbs.flow._sweep import _programs
from jaxgibbs.flow._sweep._devices import Devices

# A CPU trains fastest when all that a step touches stays in cache.
_CPU_GROUP_BYTES = 3 * 2**20
# On an accelerator, gradients and temporaries need room beside the state.
_ACCELERATOR_HEADROOM = 4
# Groups that wait their turn leave room for a checkpoint's copies of them.
_WAITING_HEADROOM = 4
# Several processes may count the same free memory as their own.
_CPU_WAITING_BYTES = 2**29


class Groups(NamedTuple):
    """A job on its devices, compiled for groups of `size` seeds on each.

    Attributes:
        concurrent: how many groups may run at once.
        held: how many groups' states fit in memory together.
    """

    devices: Devices
    job: Job
    key: jax.Array
    size: int
    concurrent: int
    held: int
    programs: list[jax.stages.Compiled]

    @property
    def seeds(self) -> int:
        """In one group, over all devices."""
        return self.size * self.devices.mesh.size

    @property
    def state_shapes(self) -> State:
        return self.programs[0].out_info

    @property
    def measurement_shapes(self) -> Measurement:
        return self.programs[2].out_info

    def start(self, first_seed: int) -> State:
        return self.programs[0](self.job, self.key, np.int32(first_seed))

    def advance(self, states: State, first: int, last: int, *, resumed: bool) -> State:
        return self.programs[1](
            self.job, states, np.int32(first), np.int32(last), np.bool_(resumed)
        )

    def observe(self, states: State, step: int) -> Measurement:
        return self.programs[2](self.job, states, np.int32(step))


def compile_groups(
    job: Job, key: jax.Array, seeds: int, size: int | None, devices: Devices
) -> Groups:
    """Compiles for groups of `size`, or else for the fastest size that fits in memory."""
    step_bytes = _bytes_touched_by_step(job, key)
    job, key = devices.replicate((job, key))
    seeds = math.ceil(seeds / devices.mesh.size)
    usable, workers = _resources(devices)
    on_cpu, chosen_by_user = devices.local[0].platform == "cpu", size is not None
    if size is None:
        budget = _CPU_GROUP_BYTES if on_cpu else usable // _ACCELERATOR_HEADROOM
        size = _even_size(seeds, budget // step_bytes, workers)
    size = min(size, seeds)

    programs, state, needed = _compile(job, key, size, devices)
    while needed > usable and size > 1 and not chosen_by_user:
        size = _even_size(seeds, size * usable // needed, workers)
        programs, state, needed = _compile(job, key, size, devices)
    way_out = "Lower group_size, or leave it out."
    if size == 1:
        way_out = "Use a smaller network or batch_size, or measure fewer layers or examples."
    _memory.require_within(usable, needed, f"Running {size} seed(s) at once", way_out)
    concurrent = min(workers, usable // needed)
    spare = (usable - concurrent * needed) // _WAITING_HEADROOM
    waiting = (min(spare, _CPU_WAITING_BYTES) if on_cpu else spare) // state
    held = concurrent * (1 + waiting // concurrent)
    return Groups(devices, job, key, size, concurrent, held, programs)


def _resources(devices: Devices) -> tuple[int, int]:
    """The bytes and the threads of the device that has fewest, on any host."""
    usable, workers = min(map(_memory.usable_bytes, devices.local)), 1
    if devices.local[0].platform == "cpu":
        # XLA splits one small step over cores poorly, so on a CPU each core takes its own group.
        usable, workers = usable // len(devices.local), max(1, _cores() // len(devices.local))
    usable, workers = devices.of_each([usable, workers]).min(axis=0)
    return int(usable), int(workers)


def _compile(
    job: Job, key: jax.Array, size: int, devices: Devices
) -> tuple[list[jax.stages.Compiled], int, int]:
    """The programs, and one device's bytes: for the state, and at most by the compiler's count."""
    mesh, step = devices.mesh, np.int32(0)
    start = _programs.start.lower(job, key, step, mesh=mesh, size=size)
    states = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=devices.by_seed),
        start.out_info,
    )
    with ThreadPoolExecutor() as pool:
        compiling = [pool.submit(start.compile)]
        for program, rest in [
            (_programs.advance, (step, step, np.False_)),
            (_programs.observe, (step,)),
        ]:
            compiling.append(pool.submit(program.lower(job, states, *rest, mesh=mesh).compile))
    programs = [each.result() for each in compiling]
    analyses: list[Any] = [program.memory_analysis() for program in programs]
    scratch = max(analysis.temp_size_in_bytes for analysis in analyses)
    state = _memory.size_in_bytes(states) // mesh.size
    return programs, state, state + int(devices.of_each(scratch).max())


def _bytes_touched_by_step(job: Job, key: jax.Array) -> int:
    state = jax.eval_shape(job.start, key)
    gathered = (job.batches.per_epoch > 1) * math.prod(job.batches.examples.x.shape[1:])
    batch = 4 * job.batches.size * (gathered + sum(layer.width for layer in job.plan.layers))
    return _memory.size_in_bytes(state.learned) + batch


def _even_size(seeds: int, largest: int, workers: int) -> int:
    """A size up to `largest` that wastes few seeds on padding and keeps every worker busy."""
    rounds = math.ceil(seeds / (max(largest, 1) * workers))
    return math.ceil(seeds / (rounds * workers))


def _cores() -> int:
    # Under Slurm or taskset, a process may use fewer cores than the machine has.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
