"""IDX files, the format of MNIST and its relatives."""

import gzip
import io
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from jaxgibbs import _checks, _labels, _memory
from jaxgibbs.datasets._split import PathLike, Split, scale_pixels

FILE_NAMES = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "test": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"


def from_idx(directory: PathLike) -> tuple[Split, Split | None]:
    """Reads a folder of IDX files that are named like MNIST's.

    Each file may be gzipped, and spelled `train-images-idx3-ubyte` or `train-images.idx3-ubyte`.

    Returns:
        `(train, test)`, where `test` is None if the folder has no `t10k` files. Images have shape
        (examples, height, width, 1), and bytes are scaled to [0, 1].
    """
    directory = Path(directory).expanduser()
    if not directory.is_dir():
        raise FileNotFoundError(f"{directory} is not a folder.")
    has_test = any(_find(directory, name) for name in FILE_NAMES["test"])
    return read_split(directory, "train"), read_split(directory, "test") if has_test else None


def read_split(directory: Path, split: str) -> Split:
    images_path, labels_path = (_locate(directory, name) for name in FILE_NAMES[split])
    name = f"The images in {images_path}"
    images = _checks.real_rows(_read(images_path), name)
    labels = _labels.label_vector(_read(labels_path), f"The labels in {labels_path}")
    _checks.same_length(images, labels, name)
    images = images[..., None] if images.ndim == 3 else images
    return scale_pixels(images), labels.astype(np.promote_types(labels.dtype, np.int32))


def _find(directory: Path, name: str) -> Path | None:
    spellings = (name, name.replace("-idx", ".idx"))
    paths = (directory / (spelling + suffix) for spelling in spellings for suffix in ("", ".gz"))
    return next((path for path in paths if path.is_file()), None)


def _locate(directory: Path, name: str) -> Path:
    if path := _find(directory, name):
        return path
    raise FileNotFoundError(
        f"{directory} has no {name} or {name.replace('-idx', '.idx')}, with or without .gz."
    )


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
