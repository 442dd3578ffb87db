"""A CSV file or a DataFrame as named columns, whose cells are not yet interpreted."""

from __future__ import annotations

import collections
import csv
import dataclasses
import itertools
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxgibbs._core import _memory

if TYPE_CHECKING:
    import pandas as pd

_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 100
# A short cell takes about this many times its bytes, as a string and then as a number.
_GROWTH_IN_MEMORY = 10


@dataclasses.dataclass(frozen=True)
class Column:
    """One column, which can say where a cell of it lies.

    Attributes:
        cells: numbers if a DataFrame held them, or else text without padding. The index has the
            rows' numbers: from 1 in a file, as a spreadsheet shows them, and from 0 in a DataFrame.
        source: what a message calls the table.
        decimal: the decimal mark, if the user has named one.
        categorical: whether a DataFrame gave it the dtype for categories.
    """

    name: str
    cells: pd.Series
    source: str
    decimal: str | None
    categorical: bool

    @property
    def is_text(self) -> bool:
        return self.cells.dtype.kind not in "iuf"

    def matching(self, pattern: str) -> pd.Series:
        """Which cells are text of this form, in any case."""
        if not self.is_text:
            return self.cells.isin([])
        return self.cells.str.fullmatch(f"(?:{pattern})", case=False)

    def refuse(self, wrong: pd.Series, reason: str) -> None:
        """Raises an error that names the first of the wrong cells, if there are any."""
        if wrong.any():
            row = wrong.idxmax()
            cell = self.cells[row] if self.is_text else str(self.cells[row])
            raise ValueError(
                f"Row {row} of {self.source} has {repr(cell) if cell else 'an empty cell'} in "
                f"column {self.name!r}{reason}"
            )

    def option(self, option: str) -> str:
        """How to give this column to an option, in Python and in the commands."""
        return f"{option}=[{self.name!r}] (--{option} {shlex.quote(self.name)})"


def read(table: Any, known_name: str, decimal: str | None, role: str) -> dict[str, Column]:
    """The columns by name, without blank rows. `known_name` shows which row is a file's header."""
    import pandas as pd

    if isinstance(table, str | os.PathLike):
        source, frame = str(table), _read_file(Path(table).expanduser(), known_name)
    elif isinstance(table, pd.DataFrame):
        source, frame = f"the {role} DataFrame", table.reset_index(drop=True)
    else:
        raise TypeError(
            f"The {role} table must be the path of a CSV file or a pandas DataFrame, but its type "
            f"is {type(table).__name__}."
        )
    columns, filled = [], pd.Series(False, frame.index)
    for place, (heading, given) in enumerate(frame.items()):
        name, cells = str(heading).strip(), _plain(given)
        has_value = cells.notna() & (cells != "")
        filled |= has_value
        name = name or f"Unnamed: {place}"
        if has_value.any() or not name.startswith("Unnamed: "):
            columns.append(Column(name, cells, source, decimal, given.dtype == "category"))
    if not filled.any():
        raise ValueError(f"There are no rows of data in {source}.")
    counts = collections.Counter(column.name for column in columns)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"Several columns of {source} are named {repeated[0]!r}. Rename them.")
    return {each.name: dataclasses.replace(each, cells=each.cells[filled]) for each in columns}


def _plain(cells: pd.Series) -> pd.Series:
    import pandas as pd

    if cells.dtype.kind in "iuf":
        return pd.Series(cells.to_numpy(float if cells.hasnans else None), cells.index)
    return cells.astype(str).where(cells.notna(), "").str.strip()


def _read_file(path: Path, known_name: str) -> pd.DataFrame:
    """As text, since pandas would make a number of 007 and a missing value of None."""
    import pandas as pd

    needed = _GROWTH_IN_MEMORY * path.stat().st_size
    _memory.require(needed, f"Reading {path}", "Use a part of it, or datasets.batches.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            above, separator = _header(list(itertools.islice(file, _MOST_TITLE_ROWS)), known_name)
            file.seek(0)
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
    except UnicodeDecodeError:
        raise ValueError(
            f"{path} is not UTF-8 text. Save it as CSV in UTF-8, or read it with pandas and pass "
            "the DataFrame."
        ) from None
    except pd.errors.ParserError as error:
        raise ValueError(
            f"Cannot read {path}. {str(error).rpartition('error: ')[2].strip()}. Every row needs "
            f"one cell for each name in the header, and a cell that holds {separator!r}, as a "
            "number or a text may, needs a pair of double quotes around it."
        ) from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"Cannot read {path}. {error}") from None
    rows.index += above + 1
    return rows.iloc[1:].set_axis(rows.iloc[0], axis="columns")


def _header(lines: list[str], known_name: str) -> tuple[int, str]:
    """The number of lines above the one that has this name as a cell, and its separator."""

    def cells(line: str, separator: str) -> list[str]:
        row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        return [cell.strip() for cell in row if cell.strip()]

    rows = [
        (number, separator, cells(line, separator))
        for number, line in enumerate(lines)
        for separator in _SEPARATORS
    ]
    naming = [row for row in rows if known_name in row[2]]
    if not any(names for *_, names in rows):
        raise ValueError("It is empty.")
    # The widest, since a title may hold the name too.
    above, separator, names = max(naming or rows, key=lambda row: len(row[2]))
    # A full row above it shows that the name is only a value in the data.
    fuller = [row for n, s, row in rows if n < above and s == separator and len(row) >= len(names)]
    if not naming or (fuller and len(names) > 1):
        raise ValueError(
            f"It has no column {known_name!r} among {str((fuller or [names])[0])[:500]}. It needs "
            "one header row, whose names are separated by commas, semicolons, tabs or bars."
        )
    return above, separator
