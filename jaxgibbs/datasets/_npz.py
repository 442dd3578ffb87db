"""A user's arrays in a NumPy archive."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxgibbs._core import _checks, _labels
from jaxgibbs.datasets import _array_names
from jaxgibbs.datasets._split import NumberedSplit, PathLike, Split, on_one_scale, train_and_test


def from_npz(path: PathLike, *, ignore: Iterable[str] = ()) -> tuple[Split, Split | None]:
    """Reads `x` and `y`, and `x_test` and `y_test` if present, from an `.npz` file.

    Images of bytes (uint8, with three or more axes) are scaled to [0, 1], as in the other readers,
    and the other split follows them. So do whole numbers beside a split that was divided by 255.
    Any other inputs are left as they are. Labels may be numbers, booleans or strings, and become
    0, 1, ... in sorted order over both splits. Nothing is ever unpickled.

    Args:
        path: the file. If it holds more splits than these two, use `read_splits`.
        ignore: the names of arrays to leave out. One that looks like a split is otherwise refused.

    Returns:
        `(train, test)`, each a `NumberedSplit`. `test` is None if the file has no test arrays.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.savez(f"{folder}/pets.npz", x=np.eye(3), y=["dog", "cat", "dog"])
        ...     train, test = from_npz(f"{folder}/pets.npz")
        >>> train.y.tolist(), train.classes.tolist(), test
        ([1, 0, 1], ['cat', 'dog'], None)
    """
    return train_and_test(read(Path(path).expanduser(), ignore), path)


def read(path: Path, ignore: Iterable[str]) -> dict[str, Split]:
    arrays, names = _read_arrays(path, {ignore} if isinstance(ignore, str) else set(ignore))
    inputs, labels = {}, {}
    for split, (x_name, y_name) in names.items():
        whose = f"The inputs {x_name} in {path}"
        inputs[split] = _checks.real_rows(arrays[x_name], whose)
        labels[y_name] = _labels.label_vector(arrays[y_name], f"The labels {y_name} in {path}")
        _checks.same_length(inputs[split], labels[y_name], whose)
        if inputs[split].shape[1:] != inputs["train"].shape[1:]:
            raise ValueError(
                f"{whose} have shape {inputs[split].shape}, but the training inputs have shape "
                f"{inputs['train'].shape}. Their examples must agree in shape."
            )
    # Joined, a one-hot column would pass for a value.
    if len({arrays[name].size // len(arrays[name]) for name in labels}) > 1:
        raise _in_different_forms(path, labels)
    joined = np.concatenate(_of_one_type(labels, path))
    classes, indices = _labels.renumber(joined, f"The labels in {path}", fractions=True)
    scaled = on_one_scale(inputs, path)
    splits = list(map(NumberedSplit, scaled, np.split(indices, np.cumsum([*map(len, scaled)]))))
    for each in splits:
        each.classes = classes
    return dict(zip(inputs, splits, strict=True))


def _of_one_type(labels: Mapping[str, np.ndarray], path: Path) -> list[np.ndarray]:
    """So that b"a" and "a" are one class, as are 1 and "1", and 0.1 in float32 and in float64."""
    given = list(labels.values())
    try:
        found = [np.char.decode(y) if y.dtype.kind == "S" else y for y in given]
        if any(y.dtype.kind != "U" for y in found):
            found = [y.astype(float) if y.dtype.kind == "U" else y for y in found]
    except ValueError:
        if any(y.dtype.kind != "S" for y in given):
            raise _in_different_forms(path, labels) from None
        found = given  # bytes that are no text
    floats = sorted({y.dtype for y in found if y.dtype.kind == "f"}, key=lambda d: d.itemsize)
    found = [y.astype(floats[0]) if y.dtype.kind == "f" else y for y in found]
    signs_beside_truth = any(y.dtype == bool for y in found) and np.concatenate(found).min() < 0
    if _class_counts(given) != _class_counts(found) or signs_beside_truth:
        raise _in_different_forms(path, labels)
    return _in_one_spelling(found) if found[0].dtype.kind == "U" else found


def _in_one_spelling(labels: list[np.ndarray]) -> list[np.ndarray]:
    """Joins "a " to "a", "A" to "a" or "1.0" to "1", unless one split tells them apart."""
    ways: list[Any] = [np.char.strip, np.char.lower, lambda y: y.astype(float)]
    for respell in ways:
        with contextlib.suppress(ValueError):
            found = list(map(respell, labels))
            after, before = _class_counts(map(np.concatenate, (found, labels)))
            if after < before and _class_counts(found) == _class_counts(labels):
                labels = found
    return labels


def _class_counts(labels: Iterable[np.ndarray]) -> list[int]:
    return [len(np.unique(y)) for y in labels]


def _in_different_forms(path: Path, names: Iterable[str]) -> ValueError:
    return ValueError(f"{path} gives {' and '.join(names)} in different forms. Use one for all.")


def _read_arrays(
    path: Path, ignored: set[str]
) -> tuple[dict[str, np.ndarray], dict[str, tuple[str, str]]]:
    """Those of the splits by name, and the names of each split's inputs and labels."""
    with path.open("rb") as file:
        with _explained(path):
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            shapes = {name: _shape(archive, name) for name in archive.files if name not in ignored}
        names = _array_names.of_splits(shapes, path)
        with _explained(path):
            return {name: archive[name] for pair in names.values() for name in pair}, names


def _shape(archive: Any, name: str) -> tuple[int, ...]:
    """From the header, since an array of no use here may be huge, or hold Python objects."""
    if f"{name}.npy" not in archive.zip.namelist():
        return ()
    with archive.zip.open(f"{name}.npy") as member:
        if np.lib.format.read_magic(member) == (1, 0):
            return np.lib.format.read_array_header_1_0(member)[0]
        return np.lib.format.read_array_header_2_0(member)[0]


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    # By where the damage lies, zipfile and NumPy raise half a dozen unrelated types.
    except Exception as error:
        if "allow_pickle" in str(error):
            raise ValueError(
                f"{path} holds Python objects, which need pickle, and pickle can run code. "
                "Drop any missing values, then save with .astype(float) or .astype(str)."
            ) from None
        raise ValueError(
            f"Cannot read {path} as an .npz archive ({error}). "
            "Write one with np.savez(path, x=inputs, y=labels)."
        ) from None
