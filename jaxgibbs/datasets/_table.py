"""A user's table as a training split and a test split."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxgibbs._core import _checks
from jaxgibbs.datasets import _cell_types, _cells, _encoding, _roles
from jaxgibbs.datasets._cells import Columns
from jaxgibbs.datasets._split import NumberedSplit, PathLike

if TYPE_CHECKING:
    import pandas as pd

_FILL = "missing='fill' (--missing fill)"


class TableSplit(NumberedSplit):
    """A pair `(x, y)` from `from_table`. A sweep that trains on it records its encoding.

    Attributes:
        x: the encoded inputs, of shape (examples, features).
        y: each example's label as a number from 0, or its target for regression.
        classes: the labels as the table gives them, so that `classes[y]` restores those. It is
            None for regression.
        features: the name of each column of `x`, such as `"alcohol"` or `"colour=red"`.
        rows: each example's position in its table, from 0. A file's blank rows do not count.
        encoding: a dictionary that says how the table was read. Its `"columns"` have each column's
            `"mean"` and `"std"`, or its `"categories"`.
    """

    features: list[str]
    rows: np.ndarray
    encoding: dict[str, Any]

    def encode(self, table: PathLike | pd.DataFrame) -> np.ndarray:
        """Encodes new rows with the means, deviations and categories of the training rows.

        Args:
            table: a CSV file or a DataFrame. Its columns are found by name, and it needs no label.

        Returns:
            The inputs in float32, with one row for each row of the table, in the same order.

        Raises:
            ValueError: for a missing value or a new category, unless `missing` was `"fill"`.

        Examples:
            >>> import pandas as pd
            >>> table = pd.DataFrame({"size": [1.0, 5.0], "pet": ["cat", "dog"]})
            >>> train, _ = from_table(table, label="pet", test=None)
            >>> train.encode(pd.DataFrame({"size": [3.0, 7.0]})).tolist()
            [[0.0], [2.0]]
        """
        records, fill = self.encoding["columns"], self.encoding["missing"] == "fill"
        columns = _cells.read(table, next(iter(records)), self.encoding["decimal"], "new")
        values = _values(columns, records)
        if not fill:
            for name in records:
                reason = f", so a value is missing. Fill it in, or read the table with {_FILL}."
                columns[name].refuse(values[name].isna(), reason)
            _require_known_categories(columns, values, records)
        return _encoding.inputs(records, values)


def from_table(
    table: PathLike | pd.DataFrame,
    *,
    label: str,
    test: float | PathLike | pd.DataFrame | None = 0.2,
    seed: int = 0,
    drop: Iterable[str] = (),
    numeric: Iterable[str] = (),
    categorical: Iterable[str] = (),
    missing: Literal["refuse", "drop", "fill"] = "refuse",
    decimal: Literal[".", ","] | None = None,
) -> tuple[TableSplit, TableSplit | None]:
    """Reads a CSV file or a DataFrame, splits its rows, and encodes its columns.

    A number or a boolean `v` becomes `(v - mean) / std`, with the mean and the standard deviation
    (ddof=0) of the training rows, or 0 if it is constant in those. A column of text becomes one
    feature of 0 or 1 for each category in the training rows. A column whose meaning is unclear,
    such as an ID, a date, or numbers with a stray word, is refused until you say what it is.

    Args:
        table: a DataFrame, or the path of a UTF-8 file with a header row. Its cells may be
            separated by commas, semicolons, tabs or bars. Blank rows and titles are skipped.
        label: the column to predict. Text, booleans and up to 20 different whole numbers are
            classes. Name it in `numeric` for regression, or in `categorical` for other classes.
        test: the share of each class to hold out at random, or a second table with the same
            columns, or None to train on all rows. Every class keeps a training row.
        seed: chooses the rows that are held out.
        drop: the columns to leave out.
        numeric: the columns to use as numbers. A date such as 2024-12-31 counts in seconds.
        categorical: the columns to use as categories.
        missing: `"refuse"` raises an error for a missing value, and `"drop"` leaves out its row.
            `"fill"` gives it features of 0, which stand for the mean or for no category, and
            leaves out only the rows that have no label.
        decimal: the decimal mark. By default it is a point, unless that is in doubt.

    Returns:
        `(train, test)`, each a `TableSplit`, or None if `test` is None. `x` is float32, of shape
        (examples, features). `y` numbers the classes from 0 in sorted order. For regression it
        holds the label's own values, which are not standardised.

    Raises:
        ValueError: if the table is unclear. The message names the column, the row and the way out.
        MemoryError: if the encoded table would not fit.

    Examples:
        >>> import pandas as pd
        >>> table = pd.DataFrame({
        ...     "alcohol": [9.4, 9.8, 12.5, 13.1, 10.0, 12.8],
        ...     "colour": ["red", "white"] * 3,
        ...     "quality": [5, 5, 7, 7, 5, 7],
        ... })
        >>> train, test = from_table(table, label="quality")
        >>> train.features, train.classes.tolist()
        (['alcohol', 'colour=red', 'colour=white'], [5, 7])
        >>> train.x.shape, test.x.shape
        ((4, 3), (2, 3))
    """
    share = _checked_share(test)
    seed = _checks.whole_number(seed, "seed", minimum=0)
    if missing not in ("refuse", "drop", "fill"):
        raise ValueError(f"missing must be 'refuse', 'drop' or 'fill', but is {missing!r}.")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', but is {decimal!r}.")
    label, (drop, numeric, categorical) = (
        str(label).strip(),
        map(_names, (drop, numeric, categorical)),
    )

    columns = _cells.read(table, label, decimal, "training")
    roles = _roles.chosen(columns, label, drop, numeric, categorical)
    is_declared = label in categorical or columns[label].categorical
    label_type = roles[label]["type"]

    def examples(columns: Columns) -> tuple[pd.DataFrame, np.ndarray]:
        values = _values(columns, roles)
        if not is_declared:
            values[label] = values[label].mask(columns[label].matching(_cell_types.NO_VALUE))
        kept = _complete_rows(columns, values, label, missing)
        return values.iloc[kept], kept

    values, kept = examples(columns)
    left_out = len(columns[label].cells) - len(kept)
    classes = _encoding.distinct(values[label], label_type) if roles[label]["categorical"] else None
    if classes is not None and len(classes) < 2:
        raise ValueError(
            f"The label {label!r} is {classes[0]!r} in every row, so it has one class."
        )

    def targets(values: pd.DataFrame) -> np.ndarray:
        if classes is None:
            return values[label].to_numpy(copy=True)
        return _encoding.places(values[label], classes).astype(np.int32)

    training_rows, test_rows = np.arange(len(values)), None
    if share:
        groups = np.zeros(len(values), int) if classes is None else targets(values)
        training_rows, test_rows = _hold_out(groups, share, seed)
    records = {
        name: _encoding.fitted(role, values[name], training_rows)
        for name, role in roles.items()
        if name != label
    }
    _encoding.require_room(records, len(values))

    held = None if test_rows is None else (values.iloc[test_rows], kept[test_rows])
    if share is None:
        others = _cells.read(test, label, decimal, "test")
        held = examples(others)
        left_out += len(others[label].cells) - len(held[1])
        if classes is not None:
            _encoding.require_known(others[label], held[0][label], classes, "remove its rows")
        if missing != "fill":
            _require_known_categories(others, held[0], records)

    encoding = {
        "label": label,
        "columns": records,
        "dropped": drop,
        "test": others[label].source if share is None else share,
        "seed": seed,
        "missing": missing,
        "rows_left_out": left_out,
        "decimal": decimal,
    }

    def split(values: pd.DataFrame, rows: np.ndarray) -> TableSplit:
        found = TableSplit(_encoding.inputs(records, values), targets(values))
        found.classes = None if classes is None else np.array(classes)
        found.features, found.rows = _encoding.feature_names(records), rows
        found.encoding = encoding
        return found

    return split(values.iloc[training_rows], kept[training_rows]), split(*held) if held else None


def _checked_share(test: Any) -> float | None:
    """None if `test` is a table."""
    if not isinstance(test, numbers.Real | None):
        return None
    if not 0 <= (share := float(test or 0)) < 1:
        raise ValueError(f"test must be a share from 0 to below 1, or a table, but is {test!r}.")
    return share


def _names(names: Iterable[str]) -> list[str]:
    return [str(name).strip() for name in ([names] if isinstance(names, str) else names)]


def _values(columns: Columns, roles: Mapping[str, _roles.Role]) -> pd.DataFrame:
    import pandas as pd

    _cells.require(columns, roles)
    return pd.DataFrame(
        {name: _cell_types.values(columns[name], role["type"]) for name, role in roles.items()}
    )


def _complete_rows(columns: Columns, values: pd.DataFrame, label: str, missing: str) -> np.ndarray:
    """The positions of the rows that have all the values that they need."""
    absent = (values[[label]] if missing == "fill" else values).isna()
    for name, rows in absent.items():
        column = columns[name]
        if rows.all():
            way_out = f"Pass {column.option('drop')}." * (name != label)
            column.refuse(rows, f", and no row has a value there. {way_out}")
        if missing == "refuse":
            other = f"To use the training mean, or no category, pass {_FILL}."
            if name == label:
                is_word = column.matching(".+")[rows.idxmax()]
                other = f"If it names a class, pass {column.option('categorical')}." * int(is_word)
            column.refuse(
                rows,
                f", so a value is missing ({rows.sum():,} of {len(rows):,} in this column). To "
                f"leave out such rows, pass missing='drop' (--missing drop). {other}",
            )
    kept = np.flatnonzero(~absent.any(axis="columns"))
    if len(kept) == 0:
        raise ValueError(f"Every row of {columns[label].source} lacks a value. Pass {_FILL}.")
    return kept


def _require_known_categories(
    columns: Columns, values: pd.DataFrame, records: Mapping[str, _encoding.Record]
) -> None:
    for name, record in records.items():
        if "categories" in record:
            known, way_out = record["categories"] + record["unseen"], f"give it zeros with {_FILL}"
            _encoding.require_known(columns[name], values[name], known, way_out)


def _hold_out(groups: np.ndarray, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The training rows and the test rows, shuffled, with the same share of each group held out."""
    # RandomState, unlike Generator, promises the same numbers in every version of NumPy.
    rows = np.random.RandomState(seed).permutation(len(groups))
    sizes = np.bincount(groups)
    rank = np.empty(len(rows), int)
    rank[np.argsort(groups[rows], kind="stable")] = np.concatenate([*map(np.arange, sizes)])
    held = rank < np.minimum(np.floor(share * sizes + 0.5), sizes - 1)[groups[rows]]
    if not held.any():
        raise ValueError(
            f"{len(rows)} rows are too few to hold out {share:g} of each class. Pass a larger "
            "share or a second table as test, or test=None."
        )
    return rows[~held], rows[held]
