"""A CSV file or a DataFrame as named columns, whose cells are not yet interpreted."""

from __future__ import annotations

import dataclasses
import functools
import os
import shlex
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxgibbs.datasets import _csv

if TYPE_CHECKING:
    import pandas as pd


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
        return self.mapped(lambda cells: cells.str.fullmatch(f"(?:{pattern})", case=False))

    def mapped(self, function: Callable[[pd.Series], pd.Series]) -> pd.Series:
        """The function's value for each cell. It sees each different cell only once."""
        places, distinct = self._factorized
        return function(distinct).iloc[places].set_axis(self.cells.index)

    @functools.cached_property
    def _factorized(self) -> tuple[Any, pd.Series]:
        places, distinct = self.cells.factorize()
        return places, distinct.to_series().reset_index(drop=True)

    def refuse(self, wrong: pd.Series, reason: str) -> None:
        """Raises an error that names the first of the wrong cells, if there are any."""
        if wrong.any():
            row = wrong.idxmax()
            cell = self.cells[row] if self.is_text else str(self.cells[row])
            raise ValueError(
                f"Row {row} of {self.source} has {repr(cell) if cell else 'an empty cell'} in "
                f"column {self.name!r}{reason.rstrip()}"
            )

    def option(self, option: str) -> str:
        """How to give this column to an option, in Python and in the commands."""
        return f"{option}=[{self.name!r}] (--{option} {shlex.quote(self.name)})"


Columns = Mapping[str, Column]


def read(table: Any, known_name: str, decimal: str | None, role: str) -> Columns:
    """The columns by name. `known_name` shows which row is a file's header."""
    import pandas as pd

    if isinstance(table, str | os.PathLike):
        source, frame = str(table), _csv.read(Path(table).expanduser(), known_name)
    elif isinstance(table, pd.DataFrame):
        source, frame = f"the {role} DataFrame", table.reset_index(drop=True)
    else:
        raise TypeError(
            f"The {role} table must be the path of a CSV file or a pandas DataFrame, but its type "
            f"is {type(table).__name__}."
        )
    if len(frame) == 0:
        raise ValueError(f"There are no rows of data in {source}.")
    columns = {}
    for place, (heading, given) in enumerate(frame.items()):
        name, cells = str(heading).strip() or f"Unnamed: {place}", _plain(given)
        if name in columns:
            raise ValueError(f"Several columns of {source} are named {name!r}. Rename them.")
        # A separator at the end of each row leaves a column without a name or a value.
        if not name.startswith("Unnamed: ") or (cells.notna() & (cells != "")).any():
            columns[name] = Column(name, cells, source, decimal, given.dtype == "category")
    return columns


def require(columns: Columns, names: Iterable[str]) -> None:
    if absent := [name for name in names if name not in columns]:
        source = next(iter(columns.values())).source
        raise ValueError(
            f"There is no column {absent[0]!r} in {source}, which has {str(list(columns))[:500]}."
        )


def _plain(cells: pd.Series) -> pd.Series:
    import pandas as pd

    if cells.dtype.kind in "iuf":
        return pd.Series(cells.to_numpy(float if cells.hasnans else None), cells.index)
    return cells.astype(str).where(cells.notna(), "").str.strip()
