"""The name, the colour and the marker that stand for each layer, split and label of a hue."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from matplotlib.colors import Colormap
    from matplotlib.typing import ColorType

Labels: TypeAlias = Mapping[Any, str] | None
Colors: TypeAlias = "Mapping[Any, ColorType] | Sequence[ColorType] | str | Colormap | None"

GREY = "0.35"
_MARKERS = "osD^vP<>Xh"
# Splits share an overview's legend with the layers, so they must not look like any of those.
_SPLIT_COLORS = ("black", "darkturquoise", "goldenrod", "darkmagenta")
_OWN_COLORS = {"split": _SPLIT_COLORS, "regression": ("C0", "black")}


class Appearance:
    """The user's `labels` and `colors`. A list or a colour map serves the axis `colored`."""

    def __init__(self, labels: Labels, colors: Colors, colored: str) -> None:
        from matplotlib import colormaps
        from matplotlib.colors import Colormap, is_color_like

        if not isinstance(labels, Mapping | None):
            raise TypeError(
                'labels must be a dict of new names, as in {"hidden_1": "first layer"}, '
                f"but is {labels!r}."
            )
        if isinstance(colors, str):
            if colors not in colormaps:
                raise ValueError(
                    f'colors is {colors!r}, which names no colour map such as "plasma". '
                    "Give single colours in a list or a dict."
                )
            colors = colormaps[colors]
        if not isinstance(colors, Mapping | Sequence | np.ndarray | Colormap | None):
            raise TypeError(f"colors must be a dict, a list or a colour map, but is {colors!r}.")
        if not isinstance(colors, Colormap | None):
            for color in colors.values() if isinstance(colors, Mapping) else colors:
                if not is_color_like(color):
                    raise ValueError(f"colors holds {color!r}, which is not a colour.")
        self._labels, self._colored = labels or {}, colored
        self._by_label = colors if isinstance(colors, Mapping) else {}
        self._in_order = None if isinstance(colors, Mapping) else colors

    def name(self, label: Any, default: str | None = None) -> str:
        default = default or (f"{label:.6g}" if isinstance(label, float) else str(label))
        return str(self._labels.get(label, default))

    def colors(self, axis: str, labels: Sequence[Any]) -> list[Any]:
        count, chosen = len(labels), self._in_order if axis == self._colored else None
        if chosen is None:
            chosen = _default_colors(axis, count)
        if callable(chosen):
            # The last tenth of many colour maps is too pale for white paper.
            chosen = [chosen(place) for place in np.linspace(0, 0.9, count)]
        if len(chosen) < count:
            raise ValueError(f"colors has {len(chosen)} colours, but {labels} need {count}.")
        return [self._by_label.get(*pair) for pair in zip(labels, chosen, strict=False)]


def marker(axis: str, index: int) -> dict[str, Any]:
    """A shape, or a number once the shapes run out. Those of splits are hollow."""
    shape = _MARKERS[index] if index < len(_MARKERS) else f"${index + 1}$"
    style: dict[str, Any] = {"marker": shape, "markersize": 4 if len(shape) == 1 else 7}
    style["markeredgewidth"] = 0.7 if len(shape) == 1 else 0.1
    return style | ({"markerfacecolor": "white"} if axis == "split" else {})


def _default_colors(axis: str, count: int) -> Any:
    """Matplotlib's own until they would repeat, and then a gradient."""
    from matplotlib import colormaps

    if count <= len(_OWN_COLORS.get(axis, ())):
        return _OWN_COLORS[axis]
    return [f"C{index}" for index in range(count)] if count <= 10 else colormaps["plasma"]
