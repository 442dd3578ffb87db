"""The data that --data names, and the parts of it that the commands take."""

import glob
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from jaxgibbs import datasets

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 5000
_MOST_SHOWN = 12
Data = Annotated[
    str, typer.Option(help=f"{', '.join(datasets.NAMES)}, a folder of IDX files, or an .npz file.")
]


def read(data: str) -> dict[str, Any]:
    """The splits of a named set, an IDX folder or an .npz file."""
    if data == "synthetic":
        # Its test split differs only by faint noise, and would repeat every number.
        return {"train": datasets.load(data)[0]}
    if data in datasets.NAMES:
        return dict(zip(("train", "test"), datasets.load(data), strict=True))
    path = Path(data).expanduser()
    # One of several IDX sets in a folder is named by the start of its files' names.
    if not path.exists() and not any(path.parent.glob(f"{glob.escape(path.name)}[-_]*idx*")):
        raise FileNotFoundError(
            f"--data {data} is neither a folder, a file, nor one of {', '.join(datasets.NAMES)}."
        )
    return datasets.read_splits(path)


def numbering(splits: dict[str, Any]) -> str | None:
    """How the file's labels became classes, unless they were 0, 1, ... already."""
    classes = getattr(splits["train"], "classes", np.arange(0)).tolist()
    if classes == list(range(len(classes))):
        return None
    shown = ", ".join(f"{index} is {label!r}" for index, label in enumerate(classes[:_MOST_SHOWN]))
    return f"Class {shown}" + ", ..." * (len(classes) > _MOST_SHOWN)


def subset(split: tuple[Any, Any], examples: int | None) -> tuple[Any, Any]:
    """Always the same random choice, since the first rows of a sorted file hold few classes."""
    x, y = split
    if examples is None or examples >= len(x):
        return split
    rows = np.random.RandomState(0).permutation(len(x))[:examples]
    return x[rows], y[rows]


def count_classes(splits: dict[str, Any]) -> int:
    return 1 + max(int(y.max()) for _, y in splits.values())


def with_random_labels(splits: dict[str, Any], share: float, classes: int) -> dict[str, Any]:
    rng = np.random.RandomState(2)
    return {
        name: (x, np.where(rng.rand(len(y)) < share, rng.randint(classes, size=len(y)), y))
        for name, (x, y) in splits.items()
    }


def hold_out(split: tuple[Any, Any]) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """Most examples and a few others, always by the same random choice."""
    x, y = split
    held = min(int(_HELD_OUT_SHARE * len(x)), _MOST_HELD_OUT)
    if held == 0:
        raise ValueError(f"{len(x)} examples are too few to hold a fifth of them out.")
    rows = np.random.RandomState(1).permutation(len(x))
    return (x[rows[held:]], y[rows[held:]]), (x[rows[:held]], y[rows[:held]])
