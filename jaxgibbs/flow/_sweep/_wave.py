"""A wave: as many of a sweep's seeds as fit in memory, usually all, kept at one step."""

import contextlib
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgibbs._core import _checks
from jaxgibbs.flow._measure import Measurement
from jaxgibbs.flow._sweep._sizing import Groups


class Position(NamedTuple):
    """How far a wave had come when it was saved."""

    step: int
    measured_steps: np.ndarray


class Snapshot(NamedTuple):
    """A wave on the host, whatever its groups and devices were.

    Attributes:
        learned: the leaves of the variables and the optimiser's state, over (seed, ...). Keys and
            batch orders follow from the sweep's key.
        columns: by name, what was measured, over (seed, `measured_steps`, ...).
    """

    step: int
    learned: list[np.ndarray]
    measured_steps: np.ndarray
    columns: dict[str, np.ndarray]


class Wave:
    """Its groups' states on the devices, and their measurements on the host.

    Attributes:
        steps: all that are measured, of which the first `rows` have been.
        table: arrays over (seed, `steps`, ...).
        resumed: whether the states have yet to be given their batch order.
    """

    def __init__(
        self, groups: Groups, seeds: range, steps: np.ndarray, saved: Snapshot | None
    ) -> None:
        self.groups, self.seeds, self.resumed = groups, seeds, saved is not None
        self.step, self.rows = (0, 0) if saved is None else (saved.step, len(saved.measured_steps))
        self.steps = steps if saved is None else np.union1d(saved.measured_steps, steps)
        self.table: Measurement = jax.tree.map(
            lambda row: np.empty((len(seeds), len(self.steps), *row.shape[1:]), row.dtype),
            groups.measurement_shapes,
        )
        # Spare seeds pad the last group, which saves compiling for a second size.
        self.states = [groups.start(first) for first in seeds[:: groups.seeds]]
        if saved is not None:
            self.take_weights(saved.learned)
            for name, column in named(self.table).items():
                column[:, : self.rows] = saved.columns[name]

    def seeds_in(self, group: int) -> int:
        return len(self.seeds[self._part(group)])

    def record(self, found: list[Measurement]) -> None:
        """Adds each group's measurement of the next of `steps`."""
        columns = jax.tree.leaves(self.table)
        for group, measurement in enumerate(self.groups.devices.gather(found)):
            for column, values in zip(columns, jax.tree.leaves(measurement), strict=True):
                column[self._part(group), self.rows] = values[: self.seeds_in(group)]
        self.rows += 1

    def measured_at(self, steps: np.ndarray) -> Measurement:
        """The table for those of `steps` that have been measured."""
        rows = np.flatnonzero(np.isin(self.steps[: self.rows], steps))
        return jax.tree.map(lambda column: column[:, rows], self.table)

    def snapshot(self) -> Snapshot:
        gather = self.groups.devices.gather
        learned = [
            np.concatenate([gather(_plain(part)) for part in parts])[: len(self.seeds)]
            for parts in zip(*(jax.tree.leaves(each.learned) for each in self.states), strict=True)
        ]
        columns = {name: column[:, : self.rows] for name, column in named(self.table).items()}
        return Snapshot(self.step, learned, self.steps[: self.rows], columns)

    def take_weights(self, learned: list[np.ndarray]) -> None:
        """As a snapshot holds them, with the optimiser's state."""
        for group, state in enumerate(self.states):
            rows = np.arange(len(self.seeds))[self._part(group)]
            rows = np.resize(rows, self.groups.seeds)
            leaves = [
                _like(fresh, self.groups.devices.scatter(leaf[rows]))
                for fresh, leaf in zip(jax.tree.leaves(state.learned), learned, strict=True)
            ]
            variables, optimizer = jax.tree.unflatten(jax.tree.structure(state.learned), leaves)
            self.states[group] = state._replace(variables=variables, optimizer=optimizer)

    def _part(self, group: int) -> slice:
        return slice(group * self.groups.seeds, (group + 1) * self.groups.seeds)


class Saver:
    """What the driver tells a checkpoint. This one stands for none, and keeps nothing."""

    def __init__(self) -> None:
        self.saved: dict[range, Position] = {}

    def opened(self, steps: np.ndarray) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def restore(self, seeds: range) -> Snapshot | None:
        return None

    def require_room(self, seeds: int) -> None: ...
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


def _like(model: jax.Array, plain: jax.Array) -> jax.Array:
    if _checks.is_key(model):
        return jax.random.wrap_key_data(plain, impl=jax.random.key_impl(model))
    return plain
