"""From a table's values to a network's inputs, by a record that is plain enough for JSON."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs._core import _memory
from jaxgibbs.datasets._cells import Column
from jaxgibbs.datasets._roles import Role

if TYPE_CHECKING:
    import pandas as pd

Record = dict[str, Any]
"""A column's cell `type`, with its `mean` and `std`, or its `categories` and the `unseen` ones."""


def fitted(role: Role, values: pd.Series, training_rows: np.ndarray) -> Record:
    seen = values.iloc[training_rows].dropna()
    if role["categorical"]:
        categories = distinct(seen, role["type"])
        unseen = distinct(values[~values.isin(seen.unique())].dropna(), role["type"])
        return {"type": role["type"], "categories": categories, "unseen": unseen}
    if seen.empty:
        raise ValueError(f"Column {values.name!r} has no value in the training rows. Drop it.")
    # Rounding can give a constant a tiny deviation, and dividing by that would magnify noise.
    std = float(seen.std(ddof=0)) if seen.min() < seen.max() else 0.0
    return {"type": role["type"], "mean": float(seen.mean()), "std": std}


def distinct(values: pd.Series, cell_type: str) -> list[Any]:
    """In sorted order, as the Python objects that a user would write."""
    found = sorted(values.unique().tolist())
    if cell_type == "boolean":
        return list(map(bool, found))
    whole = cell_type == "number" and all(value.is_integer() for value in found)
    return list(map(int, found)) if whole else found


def places(values: pd.Series, categories: list[Any]) -> np.ndarray:
    """Each value's place among the categories, or -1."""
    import pandas as pd

    return pd.Index(categories, dtype=values.dtype).get_indexer(values)


def feature_names(records: Mapping[str, Record]) -> list[str]:
    return [feature for name, record in records.items() for feature in _features(name, record)]


def require_room(records: Mapping[str, Record], rows: int) -> None:
    widths = {name: len(_features(name, record)) for name, record in records.items()}
    widest, total = max(widths, key=widths.__getitem__), sum(widths.values())
    way_out = f"Drop the column {widest!r}, which gives {widths[widest]:,} of the features."
    _memory.require(
        rows * total * np.dtype(np.float32).itemsize,
        f"The encoded table of {rows:,} rows and {total:,} features",
        way_out if widths[widest] > 1 else "Use fewer rows or columns.",
    )


def inputs(records: Mapping[str, Record], values: pd.DataFrame) -> np.ndarray:
    """A missing value and a category that training lacks both give zeros."""
    require_room(records, len(values))
    x, start = np.zeros((len(values), len(feature_names(records))), np.float32), 0
    for name, record in records.items():
        if "categories" in record:
            found = places(values[name], record["categories"])
            x[found >= 0, start + found[found >= 0]] = 1
        elif record["std"]:
            # In float64, since float32 would round a time stamp before its mean is taken out.
            x[:, start] = ((values[name] - record["mean"]) / record["std"]).fillna(0)
        start += len(_features(name, record))
    return x


def require_known(column: Column, values: pd.Series, known: list[Any], way_out: str) -> None:
    """In a second table, a new category is most often an old one in another spelling."""
    column.refuse(
        values.notna() & (places(values, known) < 0),
        f", but the training table has only {str(known[:10])[:-1]}{', ...' * (len(known) > 10)}]. "
        f"Spell it as that table does, or {way_out}.",
    )


def _features(name: str, record: Record) -> list[str]:
    if "categories" not in record:
        return [name]
    return [f"{name}={category}" for category in record["categories"]]
