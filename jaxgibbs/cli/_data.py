"""The data that --data names, and the parts of it that the commands take."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from jaxgibbs import datasets

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 5000
Data = Annotated[
    str, typer.Option(help=f"{', '.join(datasets.NAMES)}, a folder of IDX files, or an .npz file.")
]


def read(data: str) -> dict[str, Any]:
    """The splits of a named set, an IDX folder or an .npz file."""
    path = Path(data).expanduser()
    test: Any
    if data == "synthetic":
        # Its test split differs only by faint noise, and would repeat every number.
        train, test = datasets.load(data)[0], None
    elif data in datasets.NAMES:
        train, test = datasets.load(data)
    elif path.is_dir():
        train, test = datasets.from_idx(path)
    elif path.exists():
        train, test = datasets.from_npz(path)
    else:
        raise FileNotFoundError(
            f"--data {data} is neither a folder, a file, nor one of {', '.join(datasets.NAMES)}."
        )
    return {"train": train} if test is None else {"train": train, "test": test}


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
