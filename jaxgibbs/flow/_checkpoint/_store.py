"""A checkpoint's folder: named arrays, saved whole or not at all."""

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
import jax.numpy as jnp
import numpy as np

FORMAT_VERSION = 4
_ENTRY = re.compile(r"seeds-(\d+)-(\d+)-step-(\d+)-measured-(\d+)")
_DRAFT = re.compile(rf"{_ENTRY.pattern}\.jaxgibbs-(draft.*|old)")
_MANIFEST, _ARRAYS = "jaxgibbs.json", "arrays.npz"
# The one before the newest is the way back from damage.
_KEPT_PER_WAVE = 2
# Room for the archive's own records.
_SPARE_BYTES = 2**20


class Entry(NamedTuple):
    """A subfolder, with one wave at one moment. Later ones sort last.

    Its name counts runs as seeds, which they are unless there is a grid.
    """

    first_run: int
    last_run: int
    step: int
    measured: int

    @property
    def runs(self) -> range:
        return range(self.first_run, self.last_run + 1)

    @property
    def name(self) -> str:
        return "seeds-{}-{}-step-{}-measured-{}".format(*self)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock ends with its process. Without `flock`, only its own host can tell that it has."""
    path = folder / "sweep.lock"
    lock = filelock.FileLock(path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise OSError(
            f"Another sweep is using the checkpoint {folder}. Wait for it, or use another folder. "
            f"If none is running, one that was killed has left its lock behind: delete {path}."
        ) from None
    except (OSError, NotImplementedError) as error:
        raise OSError(
            f"Cannot use {folder} as a checkpoint folder, since {path} cannot be made and locked: "
            f"{getattr(error, 'strerror', None) or error}."
        ) from None
    try:
        yield
    finally:
        lock.release()


def newest(folder: Path) -> list[Entry]:
    """The newest entry of each wave, in the order of the runs."""
    return list({entry.first_run: entry for entry in _entries(folder)}.values())


def write(folder: Path, entry: Entry, arrays: dict[str, np.ndarray]) -> None:
    """The entry gets its name only once it has been read back."""
    draft = folder / f"{entry.name}.jaxgibbs-draft"
    size = sum(array.nbytes for array in arrays.values())
    try:
        _remove_drafts(folder)
        # Filling the disk to find out could cost other programs their writes.
        if (free := shutil.disk_usage(folder).free) < size + _SPARE_BYTES:
            raise OSError(f"its disk has {free / 1e6:,.1f} MB free: {os.strerror(errno.ENOSPC)}")
        draft.mkdir()
        with _synced(draft / _ARRAYS) as file:
            np.savez(file, **dict(map(_in_numpys_dtypes, arrays.items())))
        checksums = {_ARRAYS: _checksum(draft / _ARRAYS)}
        manifest = {"format_version": FORMAT_VERSION, "entry": entry.name, "sha256": checksums}
        with _synced(draft / _MANIFEST) as file:
            file.write(f"{json.dumps(manifest, indent=1)}\n".encode())
        for name, found in _arrays(draft):
            if found.tobytes() != arrays[name].tobytes():
                raise OSError(f"{name} was read back with other values")
        draft.rename(folder / entry.name)
    except Exception as error:  # a bad disk can make NumPy and zipfile raise almost anything
        shutil.rmtree(draft, ignore_errors=True)
        cause = getattr(error, "strerror", None) or error
        raise OSError(
            f"Cannot save {size / 1e6:,.1f} MB as {folder / entry.name}: {cause}."
        ) from error
    with contextlib.suppress(OSError):  # the save stands, and the next one clears up again
        of_wave = [each for each in _entries(folder) if each.runs == entry.runs]
        for old in of_wave[:-_KEPT_PER_WAVE]:
            # Renaming first means that a kill leaves no half of an entry under a valid name.
            (folder / old.name).rename(folder / f"{old.name}.jaxgibbs-old")
        _remove_drafts(folder)


def read(folder: Path, entry: Entry) -> dict[str, np.ndarray]:
    path = folder / entry.name
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        if (version := manifest["format_version"]) <= FORMAT_VERSION:
            _require_intact(path, manifest)
            return _of_format_1(path, manifest) if version == 1 else dict(_arrays(path))
    except (OSError, ValueError, LookupError, TypeError) as error:
        earlier = [each for each in _entries(folder) if each.runs == entry.runs and each < entry]
        way_out = f"go on from step {earlier[-1].step}" if earlier else "start these seeds anew"
        reason = error if isinstance(error, OSError) else f"{_MANIFEST} does not fit it ({error})"
        raise ValueError(
            f"{path} is damaged or unreadable: {str(reason)[:300]}. Nothing was changed. "
            f"Restore it from a copy, or move it out of the folder to {way_out}."
        ) from error
    raise ValueError(
        f"{path} has checkpoint format {version}, which is newer than the format "
        f"{FORMAT_VERSION} that this jaxgibbs reads. Upgrade jaxgibbs."
    )


def _in_numpys_dtypes(named: tuple[str, np.ndarray]) -> tuple[str, Any]:
    """One that NumPy lacks, such as bfloat16, is saved as its bits, and follows the name."""
    name, array = named
    if array.dtype.isbuiltin != 2:
        return name, array
    return f"{name} {array.dtype}", array.view(f"u{array.itemsize}")


def _arrays(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    with np.load(path / _ARRAYS, allow_pickle=False) as archive:
        for label, array in archive.items():
            name, _, dtype = label.partition(" ")
            yield name, array.view(jnp.dtype(dtype)) if dtype else array


def _of_format_1(path: Path, manifest: dict[str, Any]) -> dict[str, np.ndarray]:
    """It is an orbax checkpoint, less the arrays with no elements."""
    import orbax.checkpoint as ocp

    # One process does all the reading, so orbax must not wait for the others.
    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    empty = {name: np.empty(*kind) for name, kind in manifest["empty"].items()}
    with (
        tempfile.TemporaryDirectory() as scratch,
        ocp.Checkpointer(handler, multiprocessing_options=alone) as reader,
    ):
        # Orbax misreads a path that holds a bracket or a backslash, and when saving there it left
        # out the top index. The first process's own store, which has every array, stands in.
        copy = shutil.copytree(path / "ocdbt.process_0", Path(scratch, "entry"))
        shutil.copy(path / "_METADATA", copy)
        return reader.restore(copy) | empty


def _require_intact(path: Path, manifest: dict[str, Any]) -> None:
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


@contextlib.contextmanager
def _synced(path: Path) -> Iterator[Any]:
    """A new file, which is on the disk by the end."""
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
