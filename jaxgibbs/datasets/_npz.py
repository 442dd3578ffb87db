"""A user's arrays in a NumPy archive."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxgibbs import _checks, _labels
from jaxgibbs.datasets._split import PathLike, Split, scale_pixels

# The names that each array goes by, in lower case. np.savez(path, x, y) writes arr_0 and arr_1.
_NAMES = {
    "x": ("x", "x_train", "train_x", "xtr", "images", "train_images", "arr_0"),
    "y": ("y", "y_train", "train_y", "ytr", "labels", "train_labels", "arr_1"),
    "x_test": ("x_test", "test_x", "xte", "test_images"),
    "y_test": ("y_test", "test_y", "yte", "test_labels"),
}


def from_npz(path: PathLike) -> tuple[Split, Split | None]:
    """Reads `x` and `y`, and `x_test` and `y_test` if present, from an `.npz` file.

    Images of bytes (uint8, with three or more axes) are scaled to [0, 1], as in the other readers.
    Any other inputs are left as they are. Labels may be numbers, booleans or strings, and become
    0, 1, ... in sorted order over both splits. Nothing is ever unpickled.

    Returns:
        `(train, test)`, where `test` is None if the file has no test arrays.
    """
    path = Path(path).expanduser()
    arrays = _read(path)
    inputs, labels = [], []
    for suffix in ["", "_test"] if "x_test" in arrays else [""]:
        name = f"The inputs x{suffix} in {path}"
        x = _checks.real_rows(arrays["x" + suffix], name)
        inputs.append(scale_pixels(x) if x.ndim >= 3 else x)
        labels.append(_labels.label_vector(arrays["y" + suffix], f"The labels y{suffix} in {path}"))
        _checks.same_length(inputs[-1], labels[-1], name)
    # Joined, 1.0 and "1" would be two classes, and a one-hot column would pass for a value.
    given = [arrays[role] for role in ("y", "y_test") if role in arrays]
    if len({(y.dtype.kind in "SU", y.size // len(y)) for y in given}) > 1:
        raise ValueError(f"{path} gives y and y_test in different forms. Use one form for both.")
    _, indices = _labels.renumber(np.concatenate(labels), f"The labels in {path}", fractions=True)
    train, *test = zip(inputs, np.split(indices, [len(inputs[0])]), strict=False)
    return train, test[0] if test else None


def _read(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        with _explained(path):
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
        found = _match_names(archive.files, path)
        with _explained(path):
            return {role: archive[name] for role, name in found.items()}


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


def _match_names(names: list[str], path: Path) -> dict[str, str]:
    found = {role: [name for name in names if name.lower() in _NAMES[role]] for role in _NAMES}
    if "arr_2" in names:
        raise ValueError(
            f"{path} holds more than two unnamed arrays, so their roles are unknown. "
            "Name them: np.savez(path, x=..., y=..., x_test=..., y_test=...)."
        )
    roles = list(_NAMES) if found["x_test"] or found["y_test"] else ["x", "y"]
    for role in roles:
        if len(found[role]) != 1:
            fault = f"several arrays that could be {role}" if found[role] else f"no array {role}"
            raise ValueError(
                f"{path} has {fault}; it holds {names}. Write it with "
                "np.savez(path, x=inputs, y=labels), and optionally x_test and y_test."
            )
    return {role: found[role][0] for role in roles}
