"""The form in which every reader returns its data."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

Split = tuple[np.ndarray, np.ndarray]
"""Inputs and labels, each with one row per example."""
PathLike = str | os.PathLike[str]


class _Pair(NamedTuple):
    x: np.ndarray
    y: np.ndarray


class NumberedSplit(_Pair):
    """A pair `(x, y)` whose labels have been numbered from 0. A sweep records its classes.

    Attributes:
        classes: the labels as the file gives them, so that `classes[y]` restores those.
    """

    classes: np.ndarray | None = None


def scale_pixels(x: np.ndarray) -> np.ndarray:
    """Bytes become float32 in [0, 1]; other dtypes are left alone."""
    return np.divide(x, 255, dtype=np.float32) if x.dtype == np.uint8 else x


def on_one_scale(inputs: Mapping[str, np.ndarray], source: Path) -> list[np.ndarray]:
    """Where one split holds bytes, which are scaled to [0, 1], the others follow it."""
    of_bytes = [x for x in inputs.values() if x.dtype == np.uint8]
    brightest = max((x.max() for x in of_bytes), default=0)

    def scaled(split: str, x: np.ndarray) -> np.ndarray:
        if not of_bytes or x.dtype == np.uint8:
            return scale_pixels(x)
        low, high = x.min(), x.max()
        if low >= 0 and high <= 1 < brightest and x.dtype.kind in "fb":
            return x.astype(np.float32, copy=False)
        if low >= 0 and high <= 255 and (x == np.round(x.astype(np.float32))).all():
            return scale_pixels(x.astype(np.uint8))
        raise ValueError(
            f"{source} has uint8 images, which are scaled to [0, 1], but its {split} split is "
            f"{x.dtype} from {low:.4g} to {high:.4g}, so their scales may differ. "
            "Save all splits on one scale, and with one dtype."
        )

    return [scaled(split, x) for split, x in inputs.items()]


def train_and_test(splits: Mapping[str, Split], source: PathLike) -> tuple[Split, Split | None]:
    if others := [name for name in splits if name not in ("train", "test")]:
        raise ValueError(
            f"{source} also holds the splits {others}, for which a pair (train, test) has no room. "
            "datasets.read_splits(path) returns them all, by name."
        )
    return splits["train"], splits.get("test")
