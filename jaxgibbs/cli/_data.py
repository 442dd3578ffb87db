"""The data that --data names, and the parts of it that the commands take."""

import contextlib
import enum
import glob
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from jaxgibbs import datasets

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 5000
_MOST_SHOWN = 12


class MissingValues(enum.StrEnum):
    refuse = enum.auto()
    drop = enum.auto()
    fill = enum.auto()


def _for_tables(help: str, **options: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="For a CSV file", **options)


Data = Annotated[
    str,
    typer.Option(
        help=f"{', '.join(datasets.NAMES)}, a folder of IDX files, an .npz file, or a CSV file."
    ),
]
Label = Annotated[str | None, _for_tables("The column that holds the classes.")]
Test = Annotated[
    str | None, _for_tables("A second file, or the share of rows to hold out.", show_default="0.2")
]
Drop = Annotated[list[str] | None, _for_tables("A column to leave out. Repeat it for several.")]
Numeric = Annotated[list[str] | None, _for_tables("A column to use as a number.")]
Categorical = Annotated[list[str] | None, _for_tables("A column to use as categories.")]
Missing = Annotated[
    MissingValues | None,
    _for_tables("Drop rows with missing values, or fill in the mean.", show_default="refuse"),
]
Decimal = Annotated[str | None, _for_tables("The decimal mark.", show_default=".")]


def read(data: str, **table_options: Any) -> dict[str, Any]:
    """The splits of a named set, an IDX folder, an .npz file or a table."""
    given = {name: value for name, value in table_options.items() if value not in (None, [])}
    if given or Path(data).suffix.lower() in (".csv", ".tsv"):
        return _read_table(data, given)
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


def _read_table(data: str, options: dict[str, Any]) -> dict[str, Any]:
    path = Path(data).expanduser()
    if not path.is_file() or path.suffix == ".npz":
        needing = "".join(f", which --{name} needs" for name in list(options)[:1])
        raise FileNotFoundError(f"--data {data} is not a CSV file{needing}.")
    if "label" not in options:
        raise ValueError(f"Name the column of {data} that holds the classes, with --label COLUMN.")
    with contextlib.suppress(KeyError, ValueError):
        options["test"] = float(options["test"])
    train, test = datasets.from_table(data, **options)
    if train.classes is None:
        raise ValueError(
            "The commands need classes, so --numeric cannot name the label. For regression, use "
            "datasets.from_table in Python."
        )
    return {"train": train} if test is None else {"train": train, "test": test}


def encoding(splits: dict[str, Any]) -> str | None:
    """What became of a table's columns and rows."""
    train = splits["train"]
    if not isinstance(train, datasets.TableSplit):
        return None
    columns = [
        f"{name} ({len(record['categories'])} categories)" if "categories" in record else name
        for name, record in train.encoding["columns"].items()
    ]
    shown = ", ".join(columns[:_MOST_SHOWN]) + ", ..." * (len(columns) > _MOST_SHOWN)
    left_out = train.encoding["rows_left_out"]
    return f"{len(train.features):,} features, from {shown}" + (
        f"\nRows left out for missing values: {left_out:,}" * (left_out > 0)
    )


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
