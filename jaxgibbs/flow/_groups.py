"""How many seeds share one vmapped batch, and the programs compiled for such a group."""

import functools
import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgibbs import _memory
from jaxgibbs.flow._job import Job, State
from jaxgibbs.flow._measure import Measurement

# A CPU trains fastest when all that a step touches stays in cache.
_CPU_GROUP_BYTES = 3 * 2**20
# On an accelerator, gradients and temporaries need room beside the state.
_ACCELERATOR_HEADROOM = 4


class Groups(NamedTuple):
    """Compiled programs for `size` seeds, of which `concurrent` copies may run at once."""

    size: int
    concurrent: int
    start: jax.stages.Compiled
    advance: jax.stages.Compiled
    observe: jax.stages.Compiled


@jax.jit
def _start(job: Job, key: jax.Array, seeds: jax.Array) -> State:
    return jax.vmap(lambda seed: job.start(jax.random.fold_in(key, seed)))(seeds)


@functools.partial(jax.jit, donate_argnames="states")
def _advance(job: Job, states: State, first: jax.Array, last: jax.Array) -> State:
    return jax.lax.fori_loop(first, last, jax.vmap(job.train_step, in_axes=(None, 0)), states)


@jax.jit
def _observe(job: Job, states: State, step: jax.Array) -> Measurement:
    return jax.vmap(job.observe, in_axes=(None, 0))(step, states)


def compile_groups(job: Job, key: jax.Array, seeds: int, size: int | None) -> Groups:
    """Compiles for groups of `size`, or else for the fastest size that fits in memory."""
    device = next(iter(job.train.x.devices()))
    usable = _memory.usable_bytes(device)
    on_cpu = device.platform == "cpu"
    # XLA splits one small step over cores poorly, so on a CPU each core takes its own group.
    workers = _cores() if on_cpu else 1
    chosen_by_user = size is not None
    if size is None:
        budget = _CPU_GROUP_BYTES if on_cpu else usable // _ACCELERATOR_HEADROOM
        size = _even_size(seeds, budget // _bytes_touched_by_step(job, key), workers)
    size = min(size, seeds)

    programs, needed = _compile(job, key, size)
    while needed > usable and size > 1 and not chosen_by_user:
        size = _even_size(seeds, size * usable // needed, workers)
        programs, needed = _compile(job, key, size)
    way_out = "Lower group_size, or leave it out."
    if size == 1:
        way_out = "Use a smaller network or batch_size, or measure fewer layers or examples."
    _memory.require(needed, f"Running {size} seed(s) at once", way_out, device)
    return Groups(size, max(1, min(workers, usable // needed)), *programs)


def _compile(job: Job, key: jax.Array, size: int) -> tuple[list[jax.stages.Compiled], int]:
    """The three programs, and the most memory that they take by the compiler's own count."""
    seeds, step = np.zeros(size, np.int32), np.int32(0)
    states = _start.eval_shape(job, key, seeds)
    lowered = [
        _start.lower(job, key, seeds),
        _advance.lower(job, states, step, step),
        _observe.lower(job, states, step),
    ]
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(jax.stages.Lowered.compile, lowered))
    analyses: list[Any] = [program.memory_analysis() for program in programs]
    scratch = max(analysis.temp_size_in_bytes for analysis in analyses)
    return programs, _memory.size_in_bytes(states) + scratch


def _bytes_touched_by_step(job: Job, key: jax.Array) -> int:
    state = jax.eval_shape(job.start, key)
    gathered = 0 if state.order is None else math.prod(job.train.x.shape[1:])
    batch = (
        job.batch_size
        * (gathered + sum(layer.width for layer in job.plan.layers))
        * np.float32().itemsize
    )
    return _memory.size_in_bytes((state.variables, state.optimizer)) + batch


def _even_size(seeds: int, largest: int, workers: int) -> int:
    """A size up to `largest` that wastes few seeds on padding and keeps every worker busy."""
    rounds = math.ceil(seeds / (max(largest, 1) * workers))
    return math.ceil(seeds / (rounds * workers))


def _cores() -> int:
    # Under Slurm or taskset, a process may use fewer cores than the machine has.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
