"""When a sweep is saved, and whether what a folder holds belongs to this sweep."""

import contextlib
import functools
import json
import os
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgibbs import _memory
from jaxgibbs.flow import _folder, _identity, _responses
from jaxgibbs.flow._groups import Groups
from jaxgibbs.flow._job import Job
from jaxgibbs.flow._optimizer_probe import OptimizerProbe
from jaxgibbs.flow._wave import Snapshot, Wave

_LEAST_SECONDS_BETWEEN = 10
# A sweep works at least this many times as long as its last save took, so saving takes 2% at most.
_WORK_PER_SAVE = 50
# Schedules are compared this far even before a sweep gets there, which takes under a second.
_LOOK_AHEAD_STEPS = 2**17


class Position(NamedTuple):
    """How far a wave had come when it was saved."""

    step: int
    measured_steps: np.ndarray


def checked_folder(checkpoint: Any) -> Path:
    if not isinstance(checkpoint, str | os.PathLike) or not str(checkpoint):
        raise TypeError(f"checkpoint must be the path of a folder, but is {checkpoint!r}.")
    if "://" in str(checkpoint):
        raise ValueError(f"checkpoint must be a folder on a mounted disk, but is {checkpoint}.")
    return Path(checkpoint).expanduser().resolve()


class Checkpoint:
    """One sweep's folder. Only the leading process touches it, but all must call the methods."""

    def __init__(
        self,
        folder: Path,
        facts: dict[str, str],
        job: Job,
        key: jax.Array,
        groups: Groups,
        steps: np.ndarray,
    ) -> None:
        self.folder, self._facts, self._steps, self._devices = folder, facts, steps, groups.devices
        self._fingerprints = _identity.fingerprints(job, key)
        self._responses = _responses.of(job, key, groups)
        self._optimizer = OptimizerProbe(
            job.optimizer, jax.eval_shape(job.start, key).variables["params"]
        )
        self.saved: dict[range, Position] = {}
        self._next_save = 0.0
        # Files are written while the sweep goes on.
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Holds the folder, once all that is in it has proved to be this sweep's."""
        with contextlib.ExitStack() as stack, self._writer:

            def open_and_check() -> dict[range, Position]:
                stack.enter_context(_folder.locked(self.folder))
                entries = _folder.newest(self.folder)
                return {entry.seeds: self._checked_position(entry) for entry in entries}

            self.saved = self._devices.on_leader(open_and_check)
            yield

    def restore(self, seeds: range) -> Snapshot | None:
        if seeds not in self.saved:
            return None
        entry = _entry(seeds, self.saved[seeds])
        self.finish_writing()
        self._next_save = time.monotonic() + _LEAST_SECONDS_BETWEEN
        arrays = self._devices.on_leader(functools.partial(_folder.read, self.folder, entry))
        learned = _part(arrays, "learned")
        return Snapshot(
            entry.step,
            [learned[str(index)] for index in range(len(learned))],
            arrays["measured_steps"],
            _part(arrays, "measured"),
        )

    def save_if_due(self, wave: Wave) -> None:
        idle = self._writing is None or self._writing.done()
        if self._devices.of_each(idle and time.monotonic() >= self._next_save)[0, 0]:
            self.save(wave)

    def save(self, wave: Wave) -> None:
        """Raises the error of the save before, which made this one due at once."""
        position = Position(wave.step, wave.steps[: wave.rows])
        entry = _entry(wave.seeds, position)
        if wave.seeds in self.saved and _entry(wave.seeds, self.saved[wave.seeds]) == entry:
            return
        self.finish_writing()
        began, snapshot = time.monotonic(), wave.snapshot()
        if self._devices.leads:
            self._writing = self._writer.submit(self._write, entry, snapshot, began)
        self.saved[wave.seeds] = position

    def finish_writing(self) -> None:
        self._devices.on_leader(lambda: self._writing and self._writing.result())

    def _write(self, entry: _folder.Entry, snapshot: Snapshot, began: float) -> None:
        copying, self._next_save = time.monotonic() - began, 0
        ahead = min(int(self._steps[-1]), _LOOK_AHEAD_STEPS) if self._optimizer.is_cheap else 0
        arrays = {
            "facts": _as_array(self._facts),
            "fingerprints": _as_array(self._fingerprints),
            "optimizer_early": self._optimizer.early,
            "optimizer_late": self._optimizer.late(max(entry.step, ahead)),
            "measured_steps": snapshot.measured_steps,
            **{f"response-{name}": array for name, array in self._responses.items()},
            **{f"learned-{index}": array for index, array in enumerate(snapshot.learned)},
            **{f"measured-{name}": array for name, array in snapshot.columns.items()},
        }
        began = time.monotonic()
        _folder.write(self.folder, entry, arrays)
        now = time.monotonic()
        self._next_save = now + max(
            _LEAST_SECONDS_BETWEEN, _WORK_PER_SAVE * (copying + now - began)
        )

    def _checked_position(self, entry: _folder.Entry) -> Position:
        arrays = _folder.read(self.folder, entry)
        found = _identity.differing_facts(json.loads(arrays["facts"].tobytes()), self._facts)
        if not found:
            found = _responses.differing(_part(arrays, "response"), self._responses)
            step = self._optimizer.first_difference(
                arrays["optimizer_early"], arrays["optimizer_late"]
            )
            if step is not None:
                found.append(f"the optimizer or its learning rate, from about step {step} on")
        fingerprints = json.loads(arrays["fingerprints"].tobytes())
        found = found or _identity.differing_fingerprints(fingerprints, self._fingerprints)
        if found:
            raise ValueError(
                f"The checkpoint {self.folder} belongs to another sweep. What differs:\n"
                + "".join(f"- {difference}\n" for difference in found)
                + "Use the same settings to go on with it, or another folder for these."
            )
        passed = np.setdiff1d(self._steps[self._steps < entry.step], arrays["measured_steps"])
        if passed.size:
            raise ValueError(
                f"The checkpoint {self.folder} is at step {entry.step}, and did not measure step "
                f"{passed[0]} on the way. Up to there, measure_at can hold only what it measured, "
                f"{np.array2string(arrays['measured_steps'], threshold=60, separator=', ')}. "
                "For other steps, use another folder."
            )
        return Position(entry.step, arrays["measured_steps"])


def require_room_for_wave(groups: Groups, seeds: int) -> None:
    """A saved wave keeps its size, even where there is less memory than where it began."""
    needed = _memory.size_in_bytes(groups.state_shapes) // groups.seeds * seeds
    way_out = "Use a machine with more memory, or start anew with fewer seeds."
    _memory.require(2 * needed, f"Saving {seeds} seeds from the host", way_out)
    on_each = needed // groups.devices.mesh.size
    _memory.require(on_each, f"Holding {seeds} seeds", way_out, groups.devices.local[0])


def _entry(seeds: range, position: Position) -> _folder.Entry:
    return _folder.Entry(seeds[0], seeds[-1], position.step, len(position.measured_steps))


def _as_array(words: dict[str, str]) -> np.ndarray:
    return np.frombuffer(json.dumps(words).encode(), np.uint8)


def _part(arrays: dict[str, np.ndarray], kind: str) -> dict[str, np.ndarray]:
    prefix = f"{kind}-"
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}
