"""What one figure shows: a result's cells, with the options that all of its panels share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from jaxgibbs.plot import _values
from jaxgibbs.plot._appearance import Appearance, Colors, Labels, marker

if TYPE_CHECKING:
    import xarray as xr

Band = Literal["percentiles", "confidence"] | None
_BAND_PERCENTILES, _CONFIDENCE = (10, 90), 0.95


class Series(NamedTuple):
    """One line: a cell at one label of an axis. `place` counts that axis's labels from 0."""

    data: xr.Dataset
    place: int
    color: Any
    marker: dict[str, Any]


class View(NamedTuple):
    cells: list[_values.Cell]
    hue: str | None
    band: Band
    appearance: Appearance

    @classmethod
    def of(
        cls,
        result: xr.Dataset,
        colored: str,
        hue: str | None,
        band: Band,
        labels: Labels,
        colors: Colors,
        diagnostics: Mapping[str, Sequence[str]] | None = None,
        **selected: Any,
    ) -> View:
        """Checks the options, so that a wrong one is found before a figure is opened.

        `colored` is the axis that has the colours if there is no hue. `selected` is passed to `at`.
        """
        _values.check(result, hue)
        if band not in ("percentiles", "confidence", None):
            raise ValueError(f'band must be "percentiles", "confidence" or None, but is {band!r}.')
        cells = _values.cells(result, hue, diagnostics or {})
        view = cls(cells, hue, band, Appearance(labels, colors, hue or colored)).at(**selected)
        view.colors(colored)
        return view

    def at(self, **labels: Any) -> View:
        """Selects one label of each named axis."""
        cells = self.cells
        for axis, label in labels.items():
            cells = [_values.select(cell, axis, label) for cell in cells]
        return self._replace(cells=cells)

    def gaps(self, *names: str) -> list[np.ndarray]:
        """For each cell, the seeds that would leave a gap in the means of these variables."""
        return [_values.gaps(cell, names) for cell in self.cells]

    def without(self, *gaps: list[np.ndarray]) -> View:
        """Leaves out those seeds, in each cell that has others."""
        cells = [
            _values.without(cell, np.any(seeds, axis=0))
            for cell, *seeds in zip(self.cells, *gaps, strict=True)
        ]
        return self._replace(cells=cells)

    @property
    def drawn(self) -> list[_values.Cell]:
        """The cells in which a seed is left."""
        return [cell for cell in self.cells if cell.data.seed.size]

    @property
    def first(self) -> xr.Dataset:
        return self.drawn[0].data

    def values(self, name: str) -> np.ndarray:
        """Every value of a variable, flat."""
        return np.concatenate([cell.data[name].values.ravel() for cell in self.drawn])

    def has(self, name: str) -> bool:
        return name in self.first and not np.isnan(self.values(name)).all()

    @property
    def has_classes(self) -> bool:
        return self.has("i_y") or not self.has("i_x")

    def require_classes(self) -> None:
        if not self.has_classes:
            raise ValueError(
                "This split was measured without classes, so it has only I(X;F). To measure "
                "against some, give it a third array, as in (x, y, classes)."
            )

    def labels(self, axis: str) -> list[Any]:
        return np.atleast_1d(self.first[axis].values).tolist()

    def colors(self, axis: str) -> list[Any]:
        """One for each cell, or without a hue, for each label of the axis."""
        if self.hue is None:
            return self.appearance.colors(axis, self.labels(axis))
        return self.appearance.colors(self.hue, [cell.label for cell in self.cells])

    def series(self, name: str, axis: str) -> Iterator[Series]:
        """The lines of a variable. With a hue, those that a cell never measured are left out."""
        colors = self.colors(axis)
        for number, cell in enumerate(self.cells):
            for place in range(cell.data[axis].size):
                data = cell.data.isel({axis: place}, missing_dims="ignore")
                if self.hue is None or not np.isnan(data[name].values).all():
                    color = colors[number if self.hue else place]
                    yield Series(data, place, color, marker(axis, place))

    def band_edges(self, by_seed: np.ndarray) -> Any:
        if self.band == "percentiles" or len(by_seed) < 2:
            return np.percentile(by_seed, _BAND_PERCENTILES, axis=0)
        from scipy import stats  # which takes most of a second

        reach = stats.t.ppf((1 + _CONFIDENCE) / 2, len(by_seed) - 1) * stats.sem(by_seed, axis=0)
        return by_seed.mean(axis=0) - reach, by_seed.mean(axis=0) + reach

    def without_layers(self) -> View:
        """For a variable of the whole network, to which the layers' positions do not matter."""
        cells = [
            c._replace(data=c.data.drop_vars("positions", errors="ignore")) for c in self.cells
        ]
        return self._replace(cells=cells)
