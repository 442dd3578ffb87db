"""Whether a column holds numbers, booleans, dates or text, and its values as that type."""

from __future__ import annotations

import re
import unicodedata
from typing import TYPE_CHECKING, Literal

import numpy as np

from jaxgibbs.datasets._cells import Column

if TYPE_CHECKING:
    import pandas as pd

CellType = Literal["number", "boolean", "date", "text"]

# "None" and "-" are not among these, since they often name a class.
NO_VALUE = r"|na|n/a|#n/a|<na>|nan|null|\?"
_NUMBER = r"[-+]?(?:[0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+)(?:e[-+]?[0-9]+)?"
_BOOLEAN = "true|false"
_ISO_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}.*"
_LEADING_ZERO = "0[0-9]+"
# The start of an amount, a percentage, a measurement with its unit, a date or a time.
_QUANTITY = "[-+\N{MINUS SIGN}(.,'\"=$€£¥ ]*[0-9].*"
_LARGEST = 1e150  # so that a sum of squares is finite
_GROUPED_BY_POINT = r"-?[1-9][0-9]{0,2}\.[0-9]{3}"


def detected(column: Column, ways_out: str) -> CellType:
    """The type of a column of which the user has said nothing. Any doubt is an error."""
    if _holds_only(column, _BOOLEAN):
        return "boolean"
    if _holds_only(column, _ISO_DATE):
        column.refuse(
            column.matching(_ISO_DATE),
            f", which is a date. To use it as seconds since 1970, pass {column.option('numeric')}. "
            + ways_out,
        )
    numbers, given = _numbers(column), _given(column)
    is_number = numbers.notna()
    if 2 * is_number.sum() >= given.sum():
        _refuse_other_than_numbers(column, given & ~is_number, ways_out)
        column.refuse(
            column.matching(_LEADING_ZERO),
            f", whose leading zero suggests a code. If it is a number, pass "
            f"{column.option('numeric')}. {ways_out}",
        )
        _require_digits(column)
        return "number"
    _refuse_other_than_numbers(column, column.matching(_QUANTITY) & ~is_number, ways_out)
    column.refuse(is_number, f", where most cells are text. Correct the cells. {ways_out}")
    spellings = column.cells[given].drop_duplicates()
    bare = spellings.map(_bare)
    if (again := bare.duplicated()).any():
        first = (bare == bare[again.idxmax()]).idxmax()
        column.refuse(
            again,
            f", but row {first} has {spellings[first]!a}. Spell them alike. If they differ in "
            f"meaning, pass {column.option('categorical')}.",
        )
    return "text"


def as_numeric(column: Column) -> CellType:
    if _holds_only(column, _BOOLEAN):
        return "boolean"
    _require_digits(column)
    return "date" if _holds_only(column, _ISO_DATE) else "number"


def as_categorical(column: Column) -> CellType:
    """Numbers keep their order, unless that would lose a spelling such as 007 or 1.10."""
    if _holds_only(column, _BOOLEAN):
        return "boolean"
    given = _given(column)
    numbers = _numbers(column)[given]
    distinct = numbers.notna().all() and numbers.nunique() == column.cells[given].nunique()
    exact = (numbers.abs() < 2**53).all() and not column.matching(_LEADING_ZERO).any()
    return "number" if distinct and exact else "text"


def values(column: Column, cell_type: CellType) -> pd.Series:
    """Text, or else float64. A missing value is NaN, and a cell of another type is an error."""
    import pandas as pd

    if cell_type == "text":
        return column.cells.astype(str).where(column.cells.notna() & (column.cells != ""))
    if cell_type == "number":
        found = _numbers(column)
        _refuse_other_than_numbers(column, _given(column) & found.isna())
        column.refuse(
            found.abs() > _LARGEST, ", which is too large. Correct the cell, or empty it."
        )
        _refuse_unclear_points(column)
        return found
    if cell_type == "boolean":
        found = column.matching("true").astype(float).where(column.matching(_BOOLEAN))
        expected = "true or false"
    else:
        dates = column.cells.astype(str).where(column.matching(_ISO_DATE))
        times = pd.to_datetime(dates, format="ISO8601", utc=True, errors="coerce")
        found = (times - pd.Timestamp(0, unit="s", tz="UTC")) / np.timedelta64(1, "s")
        expected = "a date such as 2024-12-31"
    column.refuse(_given(column) & found.isna(), f", which is not {expected}. Correct the cell.")
    return found


def _given(column: Column) -> pd.Series:
    return column.cells.notna() & ~column.matching(NO_VALUE)


def _holds_only(column: Column, pattern: str) -> bool:
    found = column.matching(pattern)
    return bool(found.any() and found[_given(column)].all())


def _numbers(column: Column) -> pd.Series:
    """NaN where a cell is no number."""
    if not column.is_text:
        return column.cells.astype(float)
    mark = column.decimal or "."

    def parse(cells: pd.Series) -> pd.Series:
        plain = cells.str.fullmatch(_NUMBER.format(mark=mark), case=False)
        return cells.str.replace(mark, ".").where(plain).astype(float)

    return column.mapped(parse)


def _bare(text: str) -> str:
    """What two spellings of one category share. Signs stay, since A+ is not A-."""
    letters = unicodedata.normalize("NFKC", text).casefold()
    return "".join(c for c in letters if c.isprintable() and c not in " _.,;:'\"")


def _refuse_other_than_numbers(column: Column, wrong: pd.Series, ways_out: str = "") -> None:
    if not wrong.any():
        return
    cell, other = column.cells[wrong.idxmax()], "." if column.decimal == "," else ","
    advice = "Write numbers without units or thousands separators, and dates as 2024-12-31."
    if re.fullmatch(_NUMBER.format(mark=other), cell, re.IGNORECASE):
        advice = (
            f"If {other!r} is the decimal {'comma' if other == ',' else 'point'}, pass "
            f"decimal={other!r} (--decimal {other}). If it separates thousands, remove it."
        )
    elif not re.fullmatch(_QUANTITY, cell):
        advice = "Correct the cell, or empty it if the value is missing."
    column.refuse(wrong, f", which is not a plain number. {advice} {ways_out}")


def _require_digits(column: Column) -> None:
    """Even float64 rounds time stamps in nanoseconds, which matters if they lie close together."""
    numbers = _numbers(column)
    size = numbers.abs().max()
    if 2**53 < size < _LARGEST and numbers.max() - numbers.min() < 2**20 * np.spacing(size):
        cells = column.cells[numbers.notna()]
        column.refuse(
            cells != cells.iloc[0],
            ", and float64 cannot tell such large, close numbers apart. Subtract the smallest.",
        )


def _refuse_unclear_points(column: Column) -> None:
    """Where only 987 and 1.234 occur, either may be the larger."""
    grouped = column.matching(_GROUPED_BY_POINT)
    if column.decimal is None and grouped.any():
        small = column.matching("-?[0-9]{1,3}")
        if small.any() and (grouped | small)[_given(column)].all():
            column.refuse(
                grouped,
                ", where the point may separate thousands. If so, remove it. If it is a decimal "
                "point, pass decimal='.' (--decimal .).",
            )
