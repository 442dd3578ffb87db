"""A CSV file as rows of text under their header."""

from __future__ import annotations

import contextlib
import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TextIO

from jaxgibbs._core import _memory

if TYPE_CHECKING:
    import pandas as pd

_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 100
# A short cell takes about this many times its bytes, as a string and then as a number.
_GROWTH_IN_MEMORY = 15
_TOTAL = "(?:(?:grand )?totals?|sum|average):?"


class _Row(NamedTuple):
    above: int
    separator: str
    filled: list[str]


def read(path: Path, known_name: str) -> pd.DataFrame:
    """The header is the first row that has `known_name`. The index numbers the rows from 1."""
    import pandas as pd

    needed = _GROWTH_IN_MEMORY * path.stat().st_size
    _memory.require(needed, f"Reading {path}", "Use a part of it, or datasets.batches.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            above, separator, _ = _header(file, known_name)
            # pandas would pad a short row, whose cells may lie in the wrong columns.
            _require_one_width(itertools.islice(_rows(file, separator), above, None), above)
            file.seek(0)
            # As text, since pandas would make a number of 007 and a missing value of None.
            rows = pd.read_csv(
                file,
                sep=separator,
                skiprows=above,
                header=None,
                dtype=str,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
        rows.index += above + 1
        rows = rows.apply(lambda cells: cells.str.strip())
        names, rows = rows.iloc[0], rows[(rows != "").any(axis="columns")].iloc[1:]
        _require_only_data(rows, names)
    except UnicodeDecodeError:
        raise ValueError(
            f"{path} is not UTF-8 text. Save it as CSV in UTF-8, or read it with pandas and pass "
            "the DataFrame."
        ) from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"Cannot read {path}. {str(error).strip()}") from None
    return rows.set_axis(names, axis="columns")


def _rows(file: TextIO, separator: str) -> Iterator[list[str]]:
    file.seek(0)
    return csv.reader(file, delimiter=separator, skipinitialspace=True)


def _header(file: TextIO, known_name: str) -> _Row:
    rows = []
    for separator in _SEPARATORS:
        # With the wrong separator, a wide row is a single cell that is too long for csv.
        with contextlib.suppress(csv.Error):
            first_rows = itertools.islice(_rows(file, separator), _MOST_TITLE_ROWS)
            for above, cells in enumerate(first_rows):
                if filled := [cell.strip() for cell in cells if cell.strip()]:
                    rows.append(_Row(above, separator, filled))
    if not rows:
        raise ValueError("It is empty.")
    naming = [row for row in rows if known_name in row.filled]
    widest = max(rows, key=lambda row: len(row.filled))
    # The name alone in a row may be a title.
    found = min(
        naming or [widest], key=lambda row: (len(row.filled) == 1, row.above, -len(row.filled))
    )
    if not naming:
        raise ValueError(
            f"It has no column {known_name!r} among {str(widest.filled)[:500]}. It needs one "
            "header row, whose names are separated by commas, semicolons, tabs or bars."
        )
    for row in rows:
        is_earlier = row.above < found.above and row.separator == found.separator
        if is_earlier and len(row.filled) >= len(found.filled) > 1:
            raise ValueError(
                f"Row {found.above + 1} has {known_name!r}, but row {row.above + 1} looks like the "
                f"header: {str(row.filled)[:200]}. Use one of its names, or remove that row."
            )
    return found


def _require_one_width(rows: Iterator[list[str]], above: int) -> None:
    width = len(next(rows))
    for number, row in enumerate(rows, start=above + 2):
        if len(row) > width or (len(row) < width and "".join(row).strip()):
            raise ValueError(
                f"The header has {width} cells, but row {number} has {len(row)}: {str(row)[:200]}. "
                "Remove the row if it is a note. Put double quotes around a cell that holds the "
                "separator, as a number with a decimal comma may."
            )


def _require_only_data(rows: pd.DataFrame, names: pd.Series) -> None:
    if (repeats := rows.eq(names).all(axis="columns")).any():
        raise ValueError(f"Row {repeats.idxmax()} repeats the header. Remove it.")
    for _, cells in rows.items():
        if cells.tail(1).str.fullmatch(_TOTAL, case=False).any():
            last = cells.iloc[-1]
            if (cells == last).sum() == 1:
                raise ValueError(
                    f"Row {cells.index[-1]} has {last!r}, so it seems to sum up the others. Remove "
                    "it. If it is an example, move it up."
                )
