"""The programs of a sweep. Each device has its own runs, and sends nothing to another."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jaxgibbs._core import _rewrite, _rows
from jaxgibbs._core._compiled import Compiled
from jaxgibbs._core._examples import Examples
from jaxgibbs._core._sums import add_totals
from jaxgibbs._training._batches import Start
from jaxgibbs._training._step import State
from jaxgibbs.flow._job import Job
from jaxgibbs.flow._measurement import Measurement
from jaxgibbs.flow._observe import Totals
from jaxgibbs.flow._streams import Block
from jaxgibbs.flow._sweep._devices import RUN_AXIS
from jaxgibbs.networks import Variables

_BY_RUN, _SHARED = PartitionSpec(RUN_AXIS), PartitionSpec()
# A GPU asks the host before each turn of a loop whose length it does not know. These it knows.
_GPU_BLOCK_STEPS = 16
_donating_its_second = functools.partial(Compiled, donate_argnums=1)


@Compiled
def start(job: Job, key: jax.Array, first_run: jax.Array, *, mesh: Mesh, size: int) -> State:
    """The states of `size` runs on each device, before training."""

    def of_run(job: Job, run: jax.Array, key: jax.Array) -> State:
        state = job.start(jax.random.fold_in(key, run // job.grid.cells), run)
        return state._replace(order=job.batches.blank_order())

    return _on_each(mesh, of_run, job, first_run + jnp.arange(size * mesh.size, dtype="int32"), key)


@_donating_its_second
def advance(job: Job, states: State, first: Any, last: Any, resumed: Any, *, mesh: Mesh) -> State:
    """The states at step `last`, from those at `first`. `resumed` ones lack their batch order."""
    block = _GPU_BLOCK_STEPS if mesh.devices[0].platform == "gpu" else 1
    return _on_each(mesh, functools.partial(advance_one, block), job, states, first, last, resumed)


def advance_one(block: int, job: Job, state: State, first: Any, last: Any, resumed: Any) -> State:
    start, bare = Start(first, state.order, ~resumed), state._replace(order=None)
    state, order = job.batches.fold(
        job.trainer.update, bare, state.keys.of_epoch, last, start, block
    )
    return state._replace(order=order)


@_donating_its_second
def advance_on(job: Job, states: State, block: Block, first: Any, *, mesh: Mesh) -> State:
    """The states after a stream's block of batches, from those at step `first`."""

    def of_run(job: Job, state: State, block: Block, first: jax.Array) -> State:
        def update(index: jax.Array, state: State) -> State:
            batch = _rows.take(Examples(block.batches.x, block.batches.y), index)
            return job.trainer.update(first + index, batch, state)

        return jax.lax.fori_loop(jnp.int32(0), block.filled, update, state)

    return _on_each(mesh, of_run, job, states, block, first)


@_donating_its_second
def add_block(
    job: Job, totals: Totals, states: State, block: Block, *, mesh: Mesh, split: int
) -> Totals:
    """The totals of a split that is a stream, with one more block of its batches."""

    def of_run(job: Job, both: tuple[Totals, State], block: Block) -> Totals:
        def add(index: jax.Array, totals: Totals) -> Totals:
            found = job.summarize(split, both[1], _rows.take(block.batches, index), totals)
            return add_totals(totals, found)

        return jax.lax.fori_loop(jnp.int32(0), block.filled, add, both[0])

    return _on_each(mesh, of_run, job, (totals, states), block)


@Compiled
def anew(totals: Totals, *, mesh: Mesh) -> Totals:
    return _on_each(mesh, lambda _, own: own.anew(), None, totals)


@Compiled
def observe(job: Job, states: State, totals: Any, step: jax.Array, *, mesh: Mesh) -> Measurement:
    return _on_each(mesh, lambda job, both, n: job.observe(n, *both), job, (states, totals), step)


@Compiled
def evaluated(states: State, *, mesh: Mesh) -> Variables:
    return _on_each(mesh, lambda _, state: state.evaluated, None, states)


def _on_each(mesh: Mesh, function: Callable[..., Any], job: Any, by_run: Any, *shared: Any) -> Any:
    """`function(job, one run's part of by_run, *shared)` for every run."""

    def on_device(job: Job, by_run: Any, *shared: Any) -> Any:
        # Flax would look for the axes that a model's weights name in our mesh, and not find them.
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            # vmap turns the runs' convolutions into grouped ones, which have a faster form too.
            return _rewrite.program(jax.vmap(lambda own: function(job, own, *shared)))(by_run)

    specs = _SHARED, _BY_RUN, *[_SHARED] * len(shared)
    # The check would refuse users' own loops, whose carries start out equal on all devices.
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=_BY_RUN, check_vma=False)
    return mapped(job, by_run, *shared)
