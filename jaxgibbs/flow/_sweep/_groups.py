"""A job on its devices, compiled for groups of runs."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxgibbs._core import _memory
from jaxgibbs._core._compiled import run
from jaxgibbs._training._step import State
from jaxgibbs.flow._data import Data
from jaxgibbs.flow._job import Job
from jaxgibbs.flow._measurement import Measurement
from jaxgibbs.flow._observe import Totals
from jaxgibbs.flow._streams import Block, blank_block
from jaxgibbs.flow._sweep import _programs
from jaxgibbs.flow._sweep._devices import Devices


class Groups:
    """A group is one vmapped batch of `size` runs on each device.

    Programs are compiled in the calling thread, whose JAX settings a worker thread would not see.

    Attributes:
        feeds: those of the measured splits that are streams, by the split's index.
        needed: the bytes that a running group takes on one device, by the compiler's count.
        concurrent: how many groups may run at once.
        held: how many groups' states fit in memory together.
    """

    def __init__(self, job: Job, key: jax.Array, data: Data, size: int, devices: Devices) -> None:
        self.job, self.key, self.size, self.devices = job, key, size, devices
        self.train_feed, self.concurrent, self.held = data.train_feed, 1, 1
        self.feeds = {
            index: data.feeds[name]
            for index, (name, split) in enumerate(data.splits.items())
            if split.streamed
        }
        self._for_blocks: dict[Any, jax.stages.Compiled] = {}
        mesh, step = devices.mesh, np.int32(0)
        start = _programs.start.lower(job, key, step, mesh=mesh, size=size)
        self.state_shapes: State = self._by_run(start.out_info)
        self._totals = {index: self._shapes_of_totals(index) for index in self.feeds}
        with ThreadPoolExecutor() as pool:
            compiling = [pool.submit(start.compile, _to_run_once(devices))]
            lowered = _programs.observe.lower(job, self.state_shapes, self._totals, step, mesh=mesh)
            compiling.append(pool.submit(lowered.compile))
            if self.train_feed is None:
                steps = step, step, np.False_
                lowered = _programs.advance.lower(job, self.state_shapes, *steps, mesh=mesh)
                compiling.append(pool.submit(lowered.compile))
            for index, feed in ({None: self.train_feed} | self.feeds).items():
                if feed is not None:
                    self.prepared(index, blank_block(feed.first))
        self.programs = [each.result() for each in compiling]
        analyses: Any = [p.memory_analysis() for p in (*self.programs, *self._for_blocks.values())]
        scratch = int(devices.of_each(max(each.temp_size_in_bytes for each in analyses)).max())
        self.state_bytes = _memory.size_in_bytes((self.state_shapes, self._totals)) // mesh.size
        self.needed = self.state_bytes + scratch

    @property
    def runs(self) -> int:
        """In one group, over all devices."""
        return self.size * self.devices.mesh.size

    @property
    def measurement_shapes(self) -> Measurement:
        return self.programs[1].out_info

    def start(self, first_run: int) -> State:
        return run(self.programs[0], self.job, self.key, np.int32(first_run))

    def observe(self, states: State, totals: dict[int, Totals], step: int) -> Measurement:
        return run(self.programs[1], self.job, states, totals, np.int32(step))

    def advance(self, states: State, first: int, last: int, *, resumed: bool) -> State:
        steps = np.int32(first), np.int32(last), np.bool_(resumed)
        return run(self.programs[2], self.job, states, *steps)

    def prepared(self, split: int | None, block: Block) -> tuple[Callable[..., Any], Block]:
        """The program that measures that split on a block, or with None trains, and the block."""
        block, mesh = self.devices.replicate(block), self.devices.mesh
        form = split, tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(block))
        if form not in self._for_blocks:
            states = self.state_shapes
            if split is None:
                lowered = _programs.advance_on.lower(
                    self.job, states, block, np.int32(0), mesh=mesh
                )
            else:
                arguments = self.job, self._totals[split], states, block
                lowered = _programs.add_block.lower(*arguments, mesh=mesh, split=split)
            self._for_blocks[form] = lowered.compile()
        return functools.partial(run, self._for_blocks[form], self.job), block

    def blank_totals(self) -> dict[int, Totals]:
        return jax.tree.map(
            lambda a: self.devices.scatter(np.zeros(a.shape, a.dtype)), self._totals
        )

    def _shapes_of_totals(self, split: int) -> Totals:
        def of_runs(job: Job, states: State) -> Totals:
            return jax.vmap(lambda state: job.summarize(split, state, job.splits[split], None))(
                states
            )

        bare = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (self.job, self.state_shapes)
        )
        return self._by_run(jax.eval_shape(of_runs, *bare))

    def _by_run(self, shapes: Any) -> Any:
        sharding = self.devices.by_run
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), shapes
        )


def _to_run_once(devices: Devices) -> dict[str, Any]:
    """Compiler options for drawing the weights, which takes longer to optimise than to run."""
    if devices.local[0].platform != "cpu" or jax.config.read("jax_disable_most_optimizations"):
        return {}
    return {"xla_backend_optimization_level": 1}
