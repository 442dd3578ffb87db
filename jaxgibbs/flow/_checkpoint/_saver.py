"""When a sweep is saved, and whether what a folder holds belongs to this sweep."""

import contextlib
import functools
import json
import os
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from jaxgibbs._core import _memory
from jaxgibbs.flow._checkpoint import _identity, _store
from jaxgibbs.flow._checkpoint._identity import Identity
from jaxgibbs.flow._sweep._groups import Groups
from jaxgibbs.flow._sweep._wave import Position, Saver, Snapshot, Wave

_LEAST_SECONDS_BETWEEN = 10
# A sweep works at least this many times as long as its last save took, so saving takes 2% at most.
_WORK_PER_SAVE = 50


def checked_folder(checkpoint: Any) -> Path:
    if not isinstance(checkpoint, str | os.PathLike) or not str(checkpoint):
        raise TypeError(f"checkpoint must be the path of a folder, but is {checkpoint!r}.")
    if "://" in str(checkpoint):
        raise ValueError(f"checkpoint must be a folder on a mounted disk, but is {checkpoint}.")
    return Path(checkpoint).expanduser().resolve()


class Checkpoint(Saver):
    """One sweep's folder. Only the leading process touches it, but all must call the methods.

    Attributes:
        saved: for each wave, its last save that could be read back.
        failures: for each wave whose last save failed, why.
    """

    def __init__(self, folder: Path, identity: Identity, groups: Groups, trusted: bool) -> None:
        super().__init__()
        self.folder, self._identity, self._groups = folder, identity, groups
        self._devices, self._trusted = groups.devices, trusted
        self.failures: dict[range, str] = {}
        self._next_save = 0.0
        # Files are written while the sweep goes on.
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[str | None] | None = None
        self._pending: tuple[range, Position] | None = None

    @contextlib.contextmanager
    def opened(self, steps: np.ndarray, weights_at: int | None) -> Iterator[None]:
        """Holds the folder, once all that is in it has proved to be this sweep's."""
        with contextlib.ExitStack() as stack, self._writer:

            def open_and_read() -> dict[range, tuple[Identity, Position]]:
                stack.enter_context(_store.locked(self.folder))
                return {entry.runs: self._summary(entry) for entry in _store.newest(self.folder)}

            for runs, (identity, position) in self._devices.on_leader(open_and_read).items():
                self.saved[runs] = position
                self._require_same_sweep(runs, identity)
                self._require_measured(steps, position)
                if weights_at is not None and position.step > weights_at:
                    raise ValueError(
                        f"The checkpoint {self.folder} has the weights of step {position.step}, "
                        f"and no longer those of step {weights_at}. Ask for as many epochs as it "
                        "has trained, or leave out return_variables."
                    )
            yield

    def restore(self, runs: range) -> Snapshot | None:
        if runs not in self.saved:
            return None
        entry = _entry(runs, self.saved[runs])
        self.finish_writing()
        self._next_save = time.monotonic() + _LEAST_SECONDS_BETWEEN
        arrays = self._devices.on_leader(functools.partial(_store.read, self.folder, entry))
        learned = _part(arrays, "learned")
        return Snapshot(
            entry.step,
            [learned[str(index)] for index in range(len(learned))],
            arrays["measured_steps"],
            _part(arrays, "measured"),
        )

    def way_on(self) -> tuple[str, bool]:
        if self.failures:
            failure = [*self.failures.values()][-1]
            return f"{failure} The same call will go on from the save before that.", True
        return f"It is saved in {self.folder}: to go on, make the same call again.", False

    def save_first(self, wave: Wave) -> None:
        """A new folder that takes no save stops the sweep now, while there is nothing to lose."""
        if not self.saved and self._pending is None:
            self.save(wave)
            if failure := self._outcome():
                raise OSError(f"{failure} Nothing was trained yet.")

    def save_if_due(self, wave: Wave) -> None:
        idle = self._writing is None or self._writing.done()
        if self._devices.of_each(idle and time.monotonic() >= self._next_save)[0, 0]:
            self.save(wave)

    def save(self, wave: Wave) -> None:
        self.finish_writing()
        position = Position(wave.step, wave.steps[: wave.rows])
        entry = _entry(wave.runs, position)
        if wave.runs in self.saved and _entry(wave.runs, self.saved[wave.runs]) == entry:
            return
        began, snapshot = time.monotonic(), wave.snapshot()
        if self._devices.leads:
            self._writing = self._writer.submit(self._write, entry, snapshot, began)
        self._pending = wave.runs, position

    def finish_writing(self) -> None:
        """A failure only warns, since stopping would lose all the work since the last save."""
        known = bool(self.failures)
        if (failure := self._outcome()) and not known and self._devices.leads:
            warnings.warn(
                f"{failure} What was saved before is intact. The sweep keeps its results in "
                "memory, and tries again at each save.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _outcome(self) -> str | None:
        """Waits for the save that is being written, and returns why it failed, if it did."""
        if self._pending is None:
            return None
        (runs, position), self._pending = self._pending, None
        if failure := self._devices.on_leader(lambda: self._writing and self._writing.result()):
            self.failures[runs] = failure
            return failure
        self.saved[runs] = position
        self.failures.pop(runs, None)
        return None

    def _write(self, entry: _store.Entry, snapshot: Snapshot, began: float) -> str | None:
        arrays = {
            **{name: _as_array(words) for name, words in self._identity._asdict().items()},
            "measured_steps": snapshot.measured_steps,
            **{f"learned-{index}": array for index, array in enumerate(snapshot.learned)},
            **{f"measured-{name}": array for name, array in snapshot.columns.items()},
        }
        try:
            _store.write(self.folder, entry, arrays)
        except OSError as error:
            return str(error)
        finally:
            now = time.monotonic()
            self._next_save = now + max(_LEAST_SECONDS_BETWEEN, _WORK_PER_SAVE * (now - began))
        return None

    def _summary(self, entry: _store.Entry) -> tuple[Identity, Position]:
        arrays = _store.read(self.folder, entry)
        parts = (json.loads(bytes(arrays.get(name, b"{}"))) for name in Identity._fields)
        return Identity(*parts), Position(entry.step, arrays["measured_steps"])

    def _require_same_sweep(self, runs: range, saved: Identity) -> None:
        # The leader's view decides, so that all processes take the same branches.
        found, doubts, moved = self._devices.on_leader(
            lambda: (
                *_identity.compare(saved, self._identity),
                saved.environment != self._identity.environment,
            )
        )
        if not found and (doubts or moved) and (snapshot := self.restore(runs)):
            found = _identity.replayed_differences(self._groups, runs, snapshot)
        if found:
            raise ValueError(
                f"The checkpoint {self.folder} belongs to another sweep. What differs:\n"
                + "".join(f"- {difference}\n" for difference in found)
                + "Use the same settings to go on with it, or another folder for these."
            )
        if doubts and not self._trusted:
            raise ValueError(
                f"Nothing is seen to differ between this sweep and the checkpoint {self.folder}, "
                "but they cannot be shown to be the same:\n"
                + "".join(f"- {doubt}\n" for doubt in doubts)
                + "If the network, optimizer, loss, penalty and estimators are unchanged, go on "
                "with trust_checkpoint=True, or with the command's --trust-checkpoint."
            )

    def _require_measured(self, steps: np.ndarray, saved: Position) -> None:
        passed = np.setdiff1d(steps[steps < saved.step], saved.measured_steps)
        if passed.size:
            raise ValueError(
                f"The checkpoint {self.folder} is at step {saved.step}, and did not measure step "
                f"{passed[0]} on the way. Up to there, measure_at can hold only what it measured, "
                f"{np.array2string(saved.measured_steps, threshold=60, separator=', ')}. "
                "For other steps, use another folder."
            )

    def require_room(self, runs: int) -> None:
        """A saved wave keeps its size, even where there is less memory than where it began."""
        needed = _memory.size_in_bytes(self._groups.state_shapes) // self._groups.runs * runs
        way_out = "Use a machine with more memory, or start anew with fewer seeds."
        _memory.require(2 * needed, f"Saving {runs} runs from the host", way_out)
        on_each = needed // self._devices.mesh.size
        _memory.require(on_each, f"Holding {runs} runs", way_out, self._devices.local[0])


def _entry(runs: range, position: Position) -> _store.Entry:
    return _store.Entry(runs[0], runs[-1], position.step, len(position.measured_steps))


def _as_array(words: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(json.dumps(words).encode(), np.uint8)


def _part(arrays: dict[str, np.ndarray], kind: str) -> dict[str, np.ndarray]:
    prefix = f"{kind}-"
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}
