"""IDX files, the format of MNIST and its relatives."""

import gzip
import io
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from jaxgibbs._core import _checks, _labels, _memory
from jaxgibbs.datasets._split import PathLike, Split, on_one_scale, train_and_test

_FILE_NAME = re.compile(
    r"(?:(?P<set>[^.].*)[-_])?(?P<split>[a-z0-9]+)[-_](?P<role>images|labels)[-_.]idx\d[-_.][a-z]+"
    r"(?:\.gz)?",
    re.IGNORECASE,
)
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"


def from_idx(directory: PathLike) -> tuple[Split, Split | None]:
    """Reads a folder of IDX files that are named like MNIST's or EMNIST's.

    Each file may be gzipped, and spelled `train-images-idx3-ubyte` or `train-images.idx3-ubyte`.
    The test split is called `t10k` or `test`, and the name of the set may come first.

    Args:
        directory: the folder. If it holds several sets, add the start of one's file names, as in
            `"gzip/emnist-digits"`.

    Returns:
        `(train, test)`, where `test` is None if the set has no such files. Images have shape
        (examples, height, width, 1), and bytes are scaled to [0, 1]. Labels keep their values.

    Examples:
        A set of one white pixel, with the label 7:

        >>> import tempfile
        >>> files = {"images-idx3": (0x803, 1, 1, 1, 255), "labels-idx1": (0x801, 1, 7)}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     for name, (*header, value) in files.items():
        ...         content = struct.pack(f">{len(header)}IB", *header, value)
        ...         _ = Path(folder, f"train-{name}-ubyte").write_bytes(content)
        ...     (x, y), test = from_idx(folder)
        >>> x.tolist(), y.tolist()
        ([[[[1.0]]]], [7])
    """
    return train_and_test(read(Path(directory).expanduser()), directory)


def read(path: Path, required: tuple[str, ...] = ("train",)) -> dict[str, Split]:
    files, inputs, labels = _files_of_set(path), {}, []
    for split in dict.fromkeys([*required, *(split for split, _ in files)]):
        for role, axes in [("images", 3), ("labels", 1)]:
            if (split, role) not in files:
                start = f"{'t10k' if split == 'test' else split}-{role}"
                raise FileNotFoundError(
                    f"{path} has no {start}-idx{axes}-ubyte or {start}.idx{axes}-ubyte, "
                    "with or without .gz."
                )
        images_path, labels_path = files[split, "images"], files[split, "labels"]
        name = f"The images in {images_path}"
        images = _checks.real_rows(_read(images_path), name)
        y = _labels.label_vector(_read(labels_path), f"The labels in {labels_path}")
        _checks.same_length(images, y, name)
        inputs[split] = images[..., None] if images.ndim == 3 else images
        labels.append(y.astype(np.promote_types(y.dtype, np.int32)))
    return dict(zip(inputs, zip(on_one_scale(inputs, path), labels, strict=True), strict=True))


def _files_of_set(path: Path) -> dict[tuple[str, str], Path]:
    """By split and role. `path` is a folder, or a folder and the name of a set in it."""
    folder, chosen = (path, "") if path.is_dir() else (path.parent, path.name)
    sets: dict[str, dict[tuple[str, str], Path]] = {}
    for file in sorted(folder.iterdir()) if folder.is_dir() else []:
        if file.is_file() and (parts := _FILE_NAME.fullmatch(file.name)):
            names = (parts["split"].lower(), parts["role"].lower())
            sets.setdefault(parts["set"] or "", {}).setdefault(names, file)
    if chosen and chosen not in sets:
        raise FileNotFoundError(f"{path} is not a folder, a file or a set of IDX files.")
    if chosen not in sets and len(sets) > 1:
        raise ValueError(
            f"{folder} holds the sets {list(sets)}. Name one, as in {folder / next(iter(sets))}."
        )
    files = sets[chosen] if chosen in sets else next(iter(sets.values()), {})
    test = "t10k" if ("t10k", "images") in files or ("t10k", "labels") in files else "test"
    renamed = {"test": "other test", test: "test"}
    return {(renamed.get(split, split), role): file for (split, role), file in files.items()}


def _read(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        # Browsers may unpack a download and keep its name, so the content decides.
        if not file.peek(2).startswith(_GZIP_MAGIC):
            return _parse(file, path)
        try:
            return _parse(gzip.GzipFile(fileobj=file), path)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is truncated or damaged ({error}). Fetch it again.") from None


def _parse(stream: io.BufferedIOBase, path: Path) -> np.ndarray:
    # Seeking measures even a gzip stream in constant memory, before the header is trusted.
    length = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES:
        raise ValueError(f"{path} is not an IDX file, or is truncated: it starts with {magic!r}.")
    dtype, axes = np.dtype(_DTYPES[magic[2]]), magic[3]
    held = length - 4 * (1 + axes)
    if held < 0:
        raise ValueError(f"{path} is truncated inside its header. Fetch it again.")
    shape = struct.unpack(f">{axes}I", stream.read(4 * axes))
    claimed = math.prod(shape) * dtype.itemsize
    if claimed != held:
        fault = "is truncated or has a wrong header" if claimed > held else "is too long"
        raise ValueError(
            f"{path} {fault}: the header claims shape {shape}, which is {claimed:,} bytes, "
            f"but the file holds {held:,}. Fetch it again."
        )
    as_float32 = 4 * math.prod(shape)
    _memory.require(2 * held + as_float32, f"Reading {path}", "Use a file with fewer examples.")
    return np.frombuffer(stream.read(held), dtype).reshape(shape).astype(dtype.newbyteorder("="))
