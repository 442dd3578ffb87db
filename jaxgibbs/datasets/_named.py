"""The data sets that are known by name."""

from pathlib import Path

import jax

from jaxgibbs.datasets._download import fetch
from jaxgibbs.datasets._idx import read
from jaxgibbs.datasets._split import PathLike, Split
from jaxgibbs.datasets._synthetic import synthetic

NAMES = ("synthetic", "mnist", "fashion_mnist", "kmnist")


def load(name: str, directory: PathLike | None = None) -> tuple[Split, Split]:
    """The training and test splits of a data set, each a pair `(x, y)`.

    Args:
        name: `"synthetic"`, `"mnist"`, `"fashion_mnist"` or `"kmnist"`.
        directory: a folder that holds the set's four IDX files; see `from_idx`. By default they
            are downloaded once, under `$TFDS_DATA_DIR` or `~/tensorflow_datasets`.

    Returns:
        `(train, test)`. Images are float32 of shape (examples, height, width, 1), with real pixels
        in [0, 1], and labels are int32. The synthetic splits differ only in their noise.

    Examples:
        >>> (x, y), test = load("synthetic")
        >>> x.shape, y.shape
        ((256, 32, 32, 1), (256,))
    """
    if name not in NAMES:
        raise ValueError(
            f"Unknown data set {name!r}: choose from {', '.join(NAMES)}. "
            "For other data, use datasets.from_idx, from_npz or from_tfds."
        )
    if name == "synthetic":
        if directory is not None:
            raise ValueError("The synthetic set is generated, not read. Leave directory out.")
        train, test = (synthetic(jax.random.key(seed, impl="threefry2x32")) for seed in (0, 1))
        return train, test
    folder = fetch(name) if directory is None else Path(directory).expanduser()
    splits = read(folder, required=("train", "test"))
    return splits["train"], splits["test"]
