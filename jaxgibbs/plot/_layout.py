"""Figures at their printed size, and the places of titles and legends. Lengths are in points."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs.plot import _legend, _notes, _text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

INCH = 72
ONE_COLUMN, TWO_COLUMNS = 3.3 * INCH, 7 * INCH
_FONT, _SMALL_FONT, _DPI = 8, 7, 200
_PANEL_HEIGHT, _GRID_PANEL_HEIGHT = 1.8 * INCH, 1.3 * INCH
_GAP = 4
# The most of a user's panel that its legend may take.
_LEGEND_SHARE = 0.42


class Panel:
    """The user's axes, or else those of a new figure that is one column wide."""

    def __init__(self, ax: Axes | None, height: float = _PANEL_HEIGHT) -> None:
        from matplotlib.axes import Axes

        if not isinstance(ax, Axes | None):
            raise TypeError(f"ax must be one Matplotlib Axes, but is a {type(ax).__name__}.")
        self._is_ours, self._height = ax is None, height
        self.ax = grid(1, 1, ONE_COLUMN, height)[1][0] if ax is None else ax
        parent: Any = self.ax.figure
        self.figure: Figure = parent.figure  # the outermost figure, should ax lie in a subfigure

    def finish(self, subject: str, facts: Iterable[str], caption: str, *, legend: bool) -> Figure:
        """Adds the title and the legend, and makes room for them."""
        from matplotlib.transforms import offset_copy

        ax, figure = self.ax, self.figure
        # A colour bar takes its room from the axes, which end up narrower than they are now.
        set_title(ax, subject, facts, overhang=-2 * font(ax) * bool(ax.child_axes))
        width, height = size_of(ax)
        height -= _height(ax.title)
        below = 0.0
        if legend:
            anchor = offset_copy(ax.transAxes, figure, y=-_drop(ax) - _GAP, units="points")
            room = (
                (width + 2 * _FONT, math.inf) if self._is_ours else (width, _LEGEND_SHARE * height)
            )
            place: dict[str, Any] = {"bbox_to_anchor": (0.5, 0), "bbox_transform": anchor}
            made = _legend.add(
                ax, _legend.handles(ax), caption, small_font(ax), *room, loc="upper center", **place
            )
            below = _height(made) + _GAP
        if self._is_ours:
            _fit_height(figure, [[ax]], self._height, below)
            return figure
        height -= below + font(ax)
        _finish_labels(ax, height)
        if (legend or ax.child_axes) and not _is_laid_out(ax, figure):
            _shrink_into_place(ax, figure)
            width, height = size_of(ax)
        _notes.arrange(ax, width, height)
        return figure


def grid(
    count: int, columns: int, width: float, height: float = _GRID_PANEL_HEIGHT
) -> tuple[Figure, list[Axes]]:
    """A new figure whose axes are about `height` high, in type that suits its printed size."""
    import matplotlib.pyplot as plt

    rows = math.ceil(count / columns)
    # Until `_fit_height` knows the titles, this leaves the axes about their final height.
    size = width / INCH, 1.3 * (rows + 0.2 * (rows - 1)) * height / INCH
    figure = plt.figure(figsize=size, dpi=_DPI, layout="constrained")
    cells = figure.add_gridspec(rows, columns)
    axes = [figure.add_subplot(cells[index]) for index in range(count)]
    for ax in axes:
        ax.tick_params(which="both", labelsize=_SMALL_FONT, pad=2)
        ax.tick_params(length=2.5)
        for axis in (ax.xaxis, ax.yaxis):
            axis.label.set_fontsize(_FONT)
            axis.get_offset_text().set_fontsize(_SMALL_FONT)
            axis.labelpad = 2
    return figure, axes


def finish_grid(figure: Figure, columns: int, title: str, caption: str) -> Figure:
    """Adds a title above all panels, and below them one legend with each of their keys once."""
    axes, room = figure.axes, figure.get_figwidth() * INCH * 0.94
    entries: dict[Any, Any] = {}
    for handle in (handle for ax in axes for handle in _legend.handles(ax)):
        entries.setdefault((handle.get_gid(), handle.get_label()), handle)
    place: dict[str, Any] = {"loc": "outside lower center"}
    legend = _legend.add(figure, list(entries.values()), caption, _SMALL_FONT, room, **place)
    # With no padding of its own, it would touch the figure's edge.
    legend.borderaxespad = _GAP / _SMALL_FONT
    heading = figure.suptitle(_text.wrap(_text.literal(title), _FONT + 1, room), size=_FONT + 1)
    _text.restore_names([heading])
    rows = [axes[start : start + columns] for start in range(0, len(axes), columns)]
    _fit_height(figure, rows, _GRID_PANEL_HEIGHT, _height(legend) + _height(heading) + 3 * _GAP)
    return figure


def set_title(ax: Axes, subject: str, facts: Iterable[str], overhang: float = _FONT) -> None:
    """The title wraps where it would be more than `overhang` wider than the axes."""
    text = "\n".join(line for line in (subject, ", ".join(facts)) if line)
    size, room = font(ax), size_of(ax)[0] + overhang
    if size > _FONT and _text.width(text, size) > room:  # smaller type spares the panel a line
        size = max(_FONT, 0.8 * size)
    text = _text.wrap(_text.literal(text), size, room)
    _text.restore_names([ax.set_title(text, size=size, pad=_GAP)])


def _finish_labels(ax: Axes, height: float) -> None:
    """The label of the y axis may reach a little past axes of this height, on both sides."""
    label = ax.yaxis.label
    label.set_text(_text.wrap(label.get_text(), font(ax), height + 3.5 * font(ax)))
    _text.restore_names([ax.xaxis.label, label])


def font(ax: Axes) -> float:
    """All type follows the size of the axis labels, so that it suits a user's own figure too."""
    return ax.xaxis.label.get_fontproperties().get_size()


def small_font(ax: Axes) -> float:
    return font(ax) * _SMALL_FONT / _FONT


def size_of(ax: Axes) -> tuple[float, float]:
    return _points(ax, ax.bbox.width), _points(ax, ax.bbox.height)


def _points(artist: Any, pixels: float) -> float:
    return pixels * INCH / artist.figure.dpi


def _height(artist: Any) -> float:
    return _points(artist, artist.get_window_extent().height)


def _drop(ax: Axes) -> float:
    """How far the ticks and the label of the x axis reach below the axes."""
    box = ax.xaxis.get_tightbbox()
    return max(0, _points(ax, ax.bbox.y0 - box.y0)) if box else 0


def _fit_height(figure: Figure, rows: Sequence[Sequence[Axes]], each: float, extra: float) -> None:
    """The figure grows with its titles and legend, so that the axes keep their height."""
    for row in rows:
        for ax in row:
            _finish_labels(ax, each)
            _notes.arrange(ax, size_of(ax)[0], each)
        extra += max(_height(ax.title) for ax in row) + max(map(_drop, row)) + 3 * _GAP
    figure.set_figheight((len(rows) * each + extra) / INCH)


def _is_laid_out(ax: Axes, figure: Figure) -> bool:
    from matplotlib.layout_engine import ConstrainedLayoutEngine, TightLayoutEngine

    engines = ConstrainedLayoutEngine | TightLayoutEngine
    return isinstance(figure.get_layout_engine(), engines) and ax.get_subplotspec() is not None


def _shrink_into_place(ax: Axes, figure: Figure) -> None:
    """With no layout engine to make room, the axes give up their own, as to any colour bar."""
    from matplotlib.transforms import Bbox

    parent: Any = ax.figure
    cell, box = ax.get_subplotspec(), ax.get_position(original=True)
    # The cell stays where it was, so drawing on the same axes again shrinks them no further.
    place = (cell.get_position(parent) if cell else box).transformed(parent.transSubfigure)
    line = font(ax) * figure.dpi / INCH
    allowed, edge = (
        np.add(place.extents, [-math.inf, -line, 0, 2 * line]),
        parent.bbox.padded(-2),
    )
    used: Any = ax.get_tightbbox()
    low = (edge.min.clip(min=allowed[:2]) - used.min).clip(min=0)
    high = (used.max - edge.max.clip(max=allowed[2:])).clip(min=0)
    # However small the axes are, a third of them is kept.
    scale = (2 / 3 * np.array(ax.bbox.size) / (low + high).clip(min=1)).clip(max=1)
    box = box.transformed(parent.transSubfigure)
    smaller = Bbox([box.min + scale * low, box.max - scale * high])
    in_layout = ax.get_in_layout()
    ax.set_position(smaller.transformed(parent.transSubfigure.inverted()))
    ax.set_in_layout(in_layout)  # so that a later tight_layout still moves them
