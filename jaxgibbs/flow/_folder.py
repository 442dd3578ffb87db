"""A checkpoint's folder: named arrays, saved through orbax, whole or not at all."""

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
import numpy as np

FORMAT_VERSION = 1
_ENTRY = re.compile(r"seeds-(\d+)-(\d+)-step-(\d+)-measured-(\d+)")
_DRAFT = re.compile(rf"{_ENTRY.pattern}\.jaxgibbs-(draft.*|old)")
_MANIFEST = "jaxgibbs.json"
# The one before the newest is the way back from damage.
_KEPT_PER_WAVE = 2
# What orbax writes beside each array, at most.
_BYTES_OF_RECORDS = 16_384


class Entry(NamedTuple):
    """A subfolder, with one wave at one moment. Later ones sort last."""

    first_seed: int
    last_seed: int
    step: int
    measured: int

    @property
    def seeds(self) -> range:
        return range(self.first_seed, self.last_seed + 1)

    @property
    def name(self) -> str:
        return "seeds-{}-{}-step-{}-measured-{}".format(*self)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The operating system frees the lock when its process ends, however it ends."""
    lock = filelock.FileLock(folder / "sweep.lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise OSError(
            f"Another sweep is using the checkpoint {folder}. Wait for it, or use another folder."
        ) from None
    except OSError as error:
        raise OSError(f"Cannot use {folder} as a checkpoint folder: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


def newest(folder: Path) -> list[Entry]:
    """The newest entry of each wave, in the order of the seeds."""
    return list({entry.first_seed: entry for entry in _entries(folder)}.values())


def write(folder: Path, entry: Entry, arrays: dict[str, np.ndarray]) -> None:
    draft = folder / f"{entry.name}.jaxgibbs-draft"
    needed = sum(array.nbytes + _BYTES_OF_RECORDS for array in arrays.values())
    _remove_drafts(folder)
    try:
        # Orbax would find out too, but it buries the cause under a traceback for each array.
        if shutil.disk_usage(folder).free < needed:
            raise OSError(os.strerror(errno.ENOSPC))
        with _checkpointer() as checkpointer:
            checkpointer.save(draft, {name: array for name, array in arrays.items() if array.size})
        files = [path.relative_to(draft) for path in draft.rglob("*") if path.is_file()]
        manifest = {
            "format_version": FORMAT_VERSION,
            "entry": entry.name,
            # Orbax refuses arrays with no elements.
            "empty": {name: [a.shape, str(a.dtype)] for name, a in arrays.items() if not a.size},
            "sha256": {path.as_posix(): _checksum(draft / path) for path in files},
        }
        with (draft / _MANIFEST).open("w") as file:
            print(json.dumps(manifest, indent=1), file=file, flush=True)
            os.fsync(file)
        draft.rename(folder / entry.name)
    except (OSError, ValueError) as error:
        _remove_drafts(folder)
        raise OSError(
            f"Cannot save {needed / 1e6:,.1f} MB in the checkpoint {folder}, whose disk has "
            f"{shutil.disk_usage(folder).free / 1e6:,.1f} MB free: {_reason(error)}. What was "
            "saved before is intact. Make room or move the folder, and run the sweep again."
        ) from error
    of_wave = [each for each in _entries(folder) if each.seeds == entry.seeds]
    for old in of_wave[:-_KEPT_PER_WAVE]:
        # Renaming first means that a kill leaves no half of an entry under a valid name.
        (folder / old.name).rename(folder / f"{old.name}.jaxgibbs-old")
    _remove_drafts(folder)


def read(folder: Path, entry: Entry) -> dict[str, np.ndarray]:
    path = folder / entry.name
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        newer = manifest["format_version"] > FORMAT_VERSION
        if not newer:
            _require_intact(path, manifest)
            empty = {name: np.empty(*kind) for name, kind in manifest["empty"].items()}
    except (OSError, ValueError, LookupError, TypeError) as error:
        earlier = [each for each in _entries(folder) if each.seeds == entry.seeds and each < entry]
        way_out = f"go on from step {earlier[-1].step}" if earlier else "start these seeds anew"
        reason = error if isinstance(error, OSError) else f"{_MANIFEST} does not fit it ({error})"
        raise ValueError(
            f"{path} is damaged or unreadable: {reason}. Nothing was changed. "
            f"Restore it from a copy, or move it out of the folder to {way_out}."
        ) from error
    if newer:
        raise ValueError(
            f"{path} has checkpoint format {manifest['format_version']}, which is newer than the "
            f"format {FORMAT_VERSION} that this jaxgibbs reads. Upgrade jaxgibbs."
        )
    with _checkpointer() as checkpointer:
        return checkpointer.restore(path) | empty


def _require_intact(path: Path, manifest: dict[str, Any]) -> None:
    """Orbax itself would read some damage as numbers."""
    if manifest["entry"] != path.name:
        raise OSError(f"it was saved under the name {manifest['entry']}")
    for name, checksum in manifest["sha256"].items():
        if _checksum(path / name) != checksum:
            raise OSError(f"the checksum of {name} does not match")


def _entries(folder: Path) -> list[Entry]:
    matches = (_ENTRY.fullmatch(path.name) for path in folder.iterdir())
    return sorted(Entry(*map(int, match.groups())) for match in matches if match)


def _remove_drafts(folder: Path) -> None:
    """Only what an unfinished `write` leaves. Anything else in the folder is the user's."""
    for path in folder.iterdir():
        if _DRAFT.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    # One process does all the writing, so orbax must not wait for the others.
    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, use_compression=False)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _reason(error: Exception) -> str:
    """The system's own words, where they are buried in the pages that tensorstore reports."""
    code = re.search(r"os_error_code='(\d+)'", str(error))
    return os.strerror(int(code[1])) if code else str(error)
