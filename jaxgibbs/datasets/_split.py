"""The form in which every reader returns its data."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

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
        x: the inputs, with one row for each example.
        y: each example's label, as a number from 0.
        classes: the labels as the file gives them, so that `classes[y]` restores those.
    """

    classes: np.ndarray | None = None


def scale_pixels(x: np.ndarray, brightest: Any) -> np.ndarray:
    """Bytes become float32 in [0, 1], where a set of zeros and ones lies already."""
    return np.divide(x, 255 if brightest > 1 else 1, dtype=np.float32) if x.dtype == np.uint8 else x


def on_one_scale(inputs: Mapping[str, np.ndarray], source: Path) -> list[np.ndarray]:
    """Images of bytes are scaled to [0, 1]. Where any split has been scaled, the others follow."""
    ranges = {split: (x.min(), x.max()) for split, x in inputs.items()}
    in_unit = [split for split, (low, high) in ranges.items() if low >= 0 and high <= 1]
    images = [x for x in inputs.values() if x.dtype == np.uint8 and x.ndim >= 3]
    brightest = max(high for _, high in ranges.values())

    def unclear(split: str) -> ValueError:
        kind = "uint8 images, which are scaled to [0, 1]" if images else "a split of whole numbers"
        return ValueError(
            f"{source} has {kind}, but its {split} split is {inputs[split].dtype} from "
            f"{ranges[split][0]:.4g} to {ranges[split][1]:.4g}, so their scales may differ. "
            "Save all splits on one scale, and with one dtype."
        )

    if not images:
        fractions = [split for split in in_unit if brightest > 1 and not _is_whole(inputs[split])]
        others = [x for split, x in inputs.items() if split not in in_unit]
        if not fractions or not any(map(_is_whole, others)):
            return list(inputs.values())
        for split in fractions:
            if not _is_whole(255 * inputs[split].astype(np.float32), 1e-3):
                raise unclear(split)

    def scaled(split: str, x: np.ndarray) -> np.ndarray:
        low, high = ranges[split]
        if split in in_unit and x.dtype.kind in "fb":
            return x.astype(np.float32, copy=False)
        if low >= 0 and high <= 255 and _is_whole(x):
            return scale_pixels(x.astype(np.uint8, copy=False), brightest)
        raise unclear(split)

    return [scaled(split, x) for split, x in inputs.items()]


def _is_whole(x: np.ndarray, slack: float = 0) -> bool:
    return x.dtype.kind != "f" or bool((abs(x - np.round(x)) <= slack).all())


def train_and_test(splits: Mapping[str, Split], source: PathLike) -> tuple[Split, Split | None]:
    if others := [name for name in splits if name not in ("train", "test")]:
        raise ValueError(
            f"{source} also holds the splits {others}, for which a pair (train, test) has no room. "
            "datasets.read_splits(path) returns them all, by name."
        )
    return splits["train"], splits.get("test")
