"""The dotted lines at the values that an estimate cannot pass."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs.plot import _layout, _notes
from jaxgibbs.plot._appearance import GREY
from jaxgibbs.plot._view import Series, View

if TYPE_CHECKING:
    from matplotlib.axes import Axes

STYLE: dict[str, Any] = {"linestyle": ":", "linewidth": 1, "zorder": 0, "gid": "ceiling"}
_NAMES = {"h_y": "$H(Y)$", "log_examples": "log examples", "log_units": "log units"}


def draw(ax: Axes, view: View, quantity: str, *, vertical: bool = False) -> None:
    """A line for each ceiling, with the colour or marker that all curves under it share."""
    if not {f"{quantity}_ceiling", *_NAMES} <= set(view.first.data_vars):
        return
    owners: dict[float, list[Series]] = {}
    for series in view.series(quantity, "layer"):
        if np.isfinite(bits := _highest(series, f"{quantity}_ceiling")):
            owners.setdefault(bits, []).append(series)
    highest_by_name = {}
    for bits, (first, *others) in sorted(owners.items()):
        shares_color = all(np.array_equal(each.color, first.color) for each in others)
        style = STYLE | {"color": first.color if shares_color else GREY}
        if view.hue and view.first.layer.size > 1 and all(e.place == first.place for e in others):
            # Small and pale, so that it does not pass for a measurement.
            small = 0.7 * first.marker["markersize"]
            style |= first.marker | {"markevery": [1], "markersize": small, "alpha": 0.6}
        line = (ax.axvline if vertical else ax.axhline)(
            bits, 0, 0.96 if "marker" in style else 1, **style
        )
        highest_by_name[_name(first, quantity, bits)] = line
    for name, line in highest_by_name.items():
        _notes.add(ax, line, name, _layout.small_font(ax), vertical=vertical)
    include_zero(ax, vertical=vertical)


def include_zero(ax: Axes, *, vertical: bool = False) -> None:
    """Zoomed in on a saturated estimate, its faint wiggles would pass for a finding."""
    ax.update_datalim([(0, 0)], updatex=vertical, updatey=not vertical)
    ax.autoscale_view()


def _highest(series: Series, name: str) -> float:
    return float(np.fmax.reduce(series.data[name].values, axis=None))


def _name(series: Series, quantity: str, bits: float) -> str:
    for name, text in _NAMES.items():
        if np.isclose(_highest(series, name), bits) and (name != "h_y" or quantity == "i_y"):
            return text
    return "estimator's limit"
