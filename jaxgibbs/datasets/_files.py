"""A user's data on disk, in either format."""

from collections.abc import Iterable
from pathlib import Path

from jaxgibbs.datasets import _idx, _npz
from jaxgibbs.datasets._split import PathLike, Split


def read_splits(path: PathLike, *, ignore: Iterable[str] = ()) -> dict[str, Split]:
    """Reads every split of an `.npz` file or of a set of IDX files, as `from_npz` or `from_idx`.

    Args:
        path: a file, or what `from_idx` takes.
        ignore: as in `from_npz`.

    Returns:
        The splits by name, `"train"` first. The arrays `x_val` and `y_val` give `"val"`. The result
        can be the `splits` of a sweep.

    Examples:
        >>> import tempfile
        >>> import numpy as np
        >>> x, y = np.eye(2), [0, 1]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.savez(f"{folder}/data.npz", x=x, y=y, x_val=x, y_val=y)
        ...     list(read_splits(f"{folder}/data.npz"))
        ['train', 'val']
    """
    path = Path(path).expanduser()
    return _npz.read(path, ignore) if path.is_file() else _idx.read(path)
