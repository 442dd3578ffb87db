"""Whether a column is used as a number or as categories, and which columns are neither."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from jaxgibbs.datasets import _cell_types, _cells
from jaxgibbs.datasets._cells import Column, Columns

if TYPE_CHECKING:
    import pandas as pd

Role = dict[str, Any]
"""A column's cell `type`, and whether it is `categorical`."""

_MOST_CATEGORIES, _MOST_NUMBERED_CLASSES = 100, 20
# Fewer distinct whole numbers may be in order, or close together, by chance.
_FEWEST_COUNTED = 10
_ID_NAME = re.compile(r"Unnamed: \d.*|(?i:index|(.*[\W_])?id|id[\W_].*)|.*[a-z]I[dD]")


def chosen(
    columns: Columns, label: str, drop: list[str], numeric: list[str], categorical: list[str]
) -> dict[str, Role]:
    _cells.require(columns, [label, *drop, *numeric, *categorical])
    if twice := {*drop} & {label, *numeric, *categorical} | {*numeric} & {*categorical}:
        raise ValueError(f"The options give the columns {sorted(twice)} two roles. Choose one.")
    if not columns.keys() - {label, *drop}:
        raise ValueError(f"There is no column to learn from beside the label {label!r}.")

    def role(name: str, column: Column) -> Role:
        if name in numeric or name in categorical or column.categorical:
            return _declared(column, categorical=name not in numeric)
        return _of_label(column) if name == label else _of_feature(column)

    return {name: role(name, column) for name, column in columns.items() if name not in drop}


def _declared(column: Column, *, categorical: bool) -> Role:
    choose = _cell_types.as_categorical if categorical else _cell_types.as_numeric
    return {"type": choose(column), "categorical": categorical}


def _of_feature(column: Column) -> Role:
    to_drop = f"To leave the column out, pass {column.option('drop')}."
    as_categories = f"If it holds categories, pass {column.option('categorical')}."
    cell_type = _cell_types.detected(column, f"{to_drop} {as_categories}")
    values = _cell_types.values(column, cell_type).dropna()
    keep = column.option("categorical" if cell_type == "text" else "numeric")
    if _ID_NAME.fullmatch(column.name):
        doubt = "is named like an ID, or like the index that DataFrame.to_csv writes"
    elif cell_type == "number" and _counts_rows(values):
        doubt = "has a different whole number in each row, like an ID, an index or a time stamp"
    elif cell_type == "text" and _are_too_varied(values, _MOST_CATEGORIES):
        doubt = f"has {_variety(values)}, like an ID or free text"
    else:
        return {"type": cell_type, "categorical": cell_type == "text"}
    raise ValueError(
        f"Column {column.name!r} of {column.source} {doubt}. A network could learn the labels from "
        f"it by heart. {to_drop} To keep it, pass {keep}."
    )


def _of_label(column: Column) -> Role:
    as_classes = f"If each value is a class, pass {column.option('categorical')}."
    cell_type = _cell_types.detected(column, as_classes)
    values = _cell_types.values(column, cell_type).dropna()
    start = f"The label {column.name!r} of {column.source} has"
    if cell_type == "text" and _are_too_varied(values, len(values)):
        raise ValueError(f"{start} {_variety(values)}, like an ID or free text. {as_classes}")
    if cell_type == "number":
        fractions = values[values % 1 != 0]
        if len(fractions) or _are_too_varied(values, _MOST_NUMBERED_CLASSES):
            found = f"fractions such as {fractions.iloc[0]}" if len(fractions) else _variety(values)
            raise ValueError(
                f"{start} {found}, so it may be continuous. For regression, pass "
                f"numeric=[{column.name!r}] to datasets.from_table in Python. {as_classes}"
            )
    return {"type": cell_type, "categorical": True}


def _counts_rows(values: pd.Series) -> bool:
    if len(values) < _FEWEST_COUNTED or not values.is_unique or (values % 1 != 0).any():
        return False
    in_order = values.is_monotonic_increasing or values.is_monotonic_decreasing
    return in_order or values.max() - values.min() < 2 * len(values)


def _are_too_varied(values: pd.Series, most: int) -> bool:
    return values.nunique() > max(2, min(most, len(values) / 2))


def _variety(values: pd.Series) -> str:
    return f"{values.nunique():,} different values in {len(values):,} rows"
