"""Legends, which lie below their panels and so can cover no data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs.plot import _text

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.legend import Legend

_SMALLEST_FONT = 6.5
# All in units of the font's size.
_SPACING = {
    "handlelength": 1.5,
    "handletextpad": 0.5,
    "columnspacing": 1.2,
    "labelspacing": 0.3,
    "borderpad": 0.0,
    "borderaxespad": 0.0,
}
_HANDLE_WIDTH = _SPACING["handlelength"] + _SPACING["handletextpad"]
_LINE_HEIGHT = 1.1 + _SPACING["labelspacing"]


def handles(ax: Axes) -> list[Artist]:
    return ax.get_legend_handles_labels()[0]


def add(
    parent: Axes | Figure,
    entries: Sequence[Artist],
    title: str,
    size: float,
    width: float,
    height: float = math.inf,
    **place: Any,
) -> Legend:
    """A legend of as many columns as fit in `width` points, and if possible `height` high."""
    # Layers, splits and the hue's labels have their axis as their gid, and come before the rest.
    entries = sorted(entries, key=lambda entry: entry.get_gid() is None)
    for kept, font, remark in _ever_smaller(entries, size):
        heading = _text.wrap(_text.literal(title + remark), font, width)
        room = width - _HANDLE_WIDTH * font
        labels = [_text.wrap(str(entry.get_label()), font, room) for entry in kept]
        columns = _columns(labels, font, width)
        lines = max(sum(label.count("\n") + 1 for label in column) for column in columns)
        if (lines + heading.count("\n") + 1) * _LINE_HEIGHT * font <= height:
            break
    options: dict[str, Any] = {"fontsize": font, "title_fontsize": font, **_SPACING, **place}
    legend = parent.legend(
        kept, labels, title=heading, ncols=len(columns), frameon=False, **options
    )
    _text.restore_names([*legend.get_texts(), legend.get_title()])
    return legend


def _ever_smaller(
    entries: Sequence[Artist], size: float
) -> Iterator[tuple[Sequence[Artist], float, str]]:
    """All entries, then all in smaller type, and then ever fewer, evenly spaced, of each kind."""
    yield entries, size, ""
    size = min(size, _SMALLEST_FONT)
    yield entries, size, ""
    kinds: dict[Any, list[Artist]] = {}
    for entry in entries:
        kinds.setdefault(entry.get_gid() or id(entry), []).append(entry)
    for count in range(max(map(len, kinds.values()), default=0) - 1, 1, -1):
        kept = [
            kind[place]
            for kind in kinds.values()
            for place in np.unique(np.linspace(0, len(kind) - 1, count).round().astype(int))
        ]
        yield kept, size, f", {len(kept)} of {len(entries)} keys shown"


def _columns(labels: list[str], size: float, width: float) -> list[Any]:
    """The labels in the fewest rows that fit, divided as Matplotlib divides them."""
    widths = np.array([_text.width(label, size) + _HANDLE_WIDTH * size for label in labels])
    for rows in range(1, len(labels)):
        count = math.ceil(len(labels) / rows)
        gaps = (count - 1) * _SPACING["columnspacing"] * size
        if sum(column.max() for column in np.array_split(widths, count)) + gaps <= width:
            return np.array_split(np.array(labels, object), count)
    return [labels]
