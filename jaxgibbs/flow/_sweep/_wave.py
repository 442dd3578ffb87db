"""A wave: as many of a sweep's runs as fit in memory, usually all, kept at one step."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _checks
from jaxgibbs.flow._measurement import Measurement
from jaxgibbs.flow._streams import Block, Blocks
from jaxgibbs.flow._sweep import _programs
from jaxgibbs.flow._sweep._groups import Groups

Map = Callable[..., Iterator[Any]]
"""A `map` over the groups, which may run them side by side."""


class Position(NamedTuple):
    """How far a wave had come when it was saved."""

    step: int
    measured_steps: np.ndarray


class Snapshot(NamedTuple):
    """A wave on the host, whatever its groups and devices were.

    Attributes:
        learned: the leaves of the variables and the optimiser's state, over (run, ...). Keys and
            batch orders follow from the sweep's key.
        columns: by name, what was measured, over (run, `measured_steps`, ...).
    """

    step: int
    learned: list[np.ndarray]
    measured_steps: np.ndarray
    columns: dict[str, np.ndarray]


class Wave:
    """Its groups' states on the devices, and their measurements on the host.

    Attributes:
        steps: all that are measured, of which the first `rows` have been.
        table: arrays over (run, `steps`, ...).
        resumed: whether the states have yet to be given their batch order.
    """

    def __init__(
        self, groups: Groups, runs: range, steps: np.ndarray, saved: Snapshot | None
    ) -> None:
        self.groups, self.runs, self.resumed = groups, runs, saved is not None
        self.step, self.rows = (0, 0) if saved is None else (saved.step, len(saved.measured_steps))
        self.steps = steps if saved is None else np.union1d(saved.measured_steps, steps)
        self.table: Measurement = jax.tree.map(
            lambda row: np.empty((len(runs), len(self.steps), *row.shape[1:]), row.dtype),
            groups.measurement_shapes,
        )
        # Spare runs pad the last group, which saves compiling for a second size.
        self.states = [groups.start(first) for first in runs[:: groups.runs]]
        if saved is not None:
            self.take_weights(saved.learned)
            self._take_columns(saved.columns)
        feed = groups.train_feed
        self._blocks = None if feed is None else Blocks(feed, self.step)

    def runs_in(self, group: int) -> int:
        return len(self.runs[self._part(group)])

    def train(self, last: int, stride: int, each: Map, report: Callable[[int], None]) -> None:
        """Takes up to `stride` steps towards `last`. Meanwhile, a stream's next block is read."""
        first, length = self.step, min(last - self.step, stride)
        if self._blocks is not None:
            prepare = functools.partial(self.groups.prepared, None)
            length, (program, block) = self._blocks.take(prepare, length)

        def advance(group: int) -> None:
            states = self.states[group]
            if self._blocks is None:
                states = self.groups.advance(states, first, first + length, resumed=self.resumed)
            else:
                states = program(states, block, np.int32(first))
            self.states[group] = jax.block_until_ready(states)
            report(self.runs_in(group) * length)

        running = each(advance, range(len(self.states)))
        if self._blocks is not None:
            # Not beyond `last`, since the same loader may be measured there.
            self._blocks.read_ahead(min(last - first - length, stride))
        list(running)
        self.step, self.resumed = first + length, False

    def measure(self, each: Map, give_up: Callable[[], bool]) -> list[Measurement] | None:
        """Each group's measurement at this step, or None if it was given up."""
        groups = self.groups
        totals = [groups.blank_totals() for _ in self.states]

        def add(split: int, program: Any, block: Block, group: int) -> None:
            found = program(totals[group][split], self.states[group], block)
            totals[group][split] = jax.block_until_ready(found)

        def observe(group: int) -> Measurement | None:
            if give_up():
                return None
            return jax.block_until_ready(
                groups.observe(self.states[group], totals[group], self.step)
            )

        for (split, feed), turn in product(groups.feeds.items(), range(groups.job.plan.passes)):
            for own in totals if turn else ():
                own[split] = _programs.anew(own[split], mesh=groups.devices.mesh)
            blocks, prepare = Blocks(feed, None), functools.partial(groups.prepared, split)
            while not give_up() and (prepared := blocks.take(prepare)[1]):
                work = functools.partial(add, split, *prepared)
                running = each(work, range(len(self.states)))
                blocks.read_ahead()
                list(running)
        found = [one for one in each(observe, range(len(self.states))) if one is not None]
        return found if len(found) == len(self.states) else None

    def record(self, found: list[Measurement]) -> None:
        """Adds each group's measurement of the next of `steps`."""
        columns = jax.tree.leaves(self.table)
        for group, measurement in enumerate(self.groups.devices.gather(found)):
            for column, values in zip(columns, jax.tree.leaves(measurement), strict=True):
                column[self._part(group), self.rows] = values[: self.runs_in(group)]
        self.rows += 1

    def measured_at(self, steps: np.ndarray) -> Measurement:
        """The table for those of `steps` that have been measured."""
        rows = np.flatnonzero(np.isin(self.steps[: self.rows], steps))
        return jax.tree.map(lambda column: column[:, rows], self.table)

    def variables(self) -> list[np.ndarray]:
        """The leaves of the variables that are measured, over (run, ...)."""
        mesh = self.groups.devices.mesh
        parts = (self._on_host([_programs.evaluated(each, mesh=mesh)]) for each in self.states)
        return [np.concatenate(leaves)[: len(self.runs)] for leaves in zip(*parts, strict=True)]

    def snapshot(self) -> Snapshot:
        learned = self._on_host([each.learned for each in self.states])
        columns = {name: column[:, : self.rows] for name, column in named(self.table).items()}
        return Snapshot(self.step, learned, self.steps[: self.rows], columns)

    def take_weights(self, learned: list[np.ndarray]) -> None:
        """As a snapshot holds them, with the optimiser's state."""
        for group, state in enumerate(self.states):
            rows = np.arange(len(self.runs))[self._part(group)]
            rows = np.resize(rows, self.groups.runs)
            leaves = [
                as_typed(fresh, self.groups.devices.scatter(leaf[rows]))
                for fresh, leaf in zip(jax.tree.leaves(state.learned), learned, strict=True)
            ]
            variables, optimizer = jax.tree.unflatten(jax.tree.structure(state.learned), leaves)
            self.states[group] = state._replace(variables=variables, optimizer=optimizer)

    def _take_columns(self, columns: dict[str, np.ndarray]) -> None:
        if not self.rows:
            return
        columns = {"spread": np.array(np.nan)} | columns  # formats 1 to 3 lack it
        if named(self.table).keys() - columns.keys():
            # Formats 1 and 2 lack what `never_learned` is judged by, so it is measured now.
            # Chance is the same at every step, and of `log_loss` only the last step is read.
            now = self._on_host(self.measure(map, lambda: False) or [])
            columns = {n: a[:, None] for n, a in zip(named(self.table), now, strict=True)} | columns
        for name, column in named(self.table).items():
            column[:, : self.rows] = columns[name]

    def _on_host(self, by_group: list[Any]) -> list[np.ndarray]:
        gather = self.groups.devices.gather
        return [
            np.concatenate([gather(_plain(part)) for part in parts])[: len(self.runs)]
            for parts in zip(*map(jax.tree.leaves, by_group), strict=True)
        ]

    def _part(self, group: int) -> slice:
        return slice(group * self.groups.runs, (group + 1) * self.groups.runs)


class Saver:
    """What the driver tells a checkpoint. This one stands for none, and keeps nothing."""

    def __init__(self) -> None:
        self.saved: dict[range, Position] = {}

    def opened(
        self, steps: np.ndarray, weights_at: int | None
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def restore(self, runs: range) -> Snapshot | None:
        return None

    def way_on(self) -> tuple[str, bool]:
        """How to go on after a stop, and whether the last save failed."""
        return "To be able to go on after a stop, run it with checkpoint=<a folder>.", False

    def require_room(self, runs: int) -> None: ...
    def save_first(self, wave: Wave) -> None: ...
    def save_if_due(self, wave: Wave) -> None: ...
    def save(self, wave: Wave) -> None: ...
    def finish_writing(self) -> None: ...


def named(measurement: Measurement) -> dict[str, Any]:
    """Its arrays, under names such as `i_x` and `ceilings.h_y`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(measurement)
    }


def _plain(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if _checks.is_key(leaf) else leaf


def as_typed(model: Any, plain: jax.Array) -> jax.Array:
    if jnp.issubdtype(model.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(plain, dtype=model.dtype)
    return plain
