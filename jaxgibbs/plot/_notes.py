"""The names written along ceilings, placed so that they stay on the axes and apart."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jaxgibbs.plot import _text
from jaxgibbs.plot._appearance import GREY

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GID, _PAD = "ceiling name", 2.0
# The room that a note needs beside its line, in units of its font's size.
_THICKNESS = 1.6


def add(ax: Axes, line: Any, name: str, size: float, *, vertical: bool) -> None:
    """Writes the name above a horizontal line, or to the right of a vertical one."""
    start, coordinates = (line.get_xdata()[0], line.get_ydata()[0]), line.get_transform()
    note = ax.annotate(name, start, (0, 0), coordinates, "offset points", annotation_clip=True)
    note.set(va="bottom", rotation=90 * vertical, color=GREY, size=size, gid=_GID, in_layout=False)


def arrange(ax: Axes, width: float, height: float) -> None:
    """For axes that end up about this large, in points."""
    _arrange(ax, across=height, along=width, vertical=False)
    _arrange(ax, across=width, along=height, vertical=True)


def _arrange(ax: Axes, across: float, along: float, *, vertical: bool) -> None:
    notes: list[Any] = [
        n for n in ax.texts if n.get_gid() == _GID and bool(n.get_rotation()) == vertical
    ]
    if not notes:
        return
    levels = {note: note.xy[0 if vertical else 1] for note in notes}
    size = notes[0].get_size()
    share = min(_THICKNESS * size / max(across, 1), 0.4)
    low, high = ax.get_xlim() if vertical else ax.get_ylim()
    if ax.get_autoscalex_on() if vertical else ax.get_autoscaley_on():
        high = max(high, (max(levels.values()) - share * low) / (1 - share))
        (ax.set_xlim if vertical else ax.set_ylim)(low, high, auto=None)
    ends: list[tuple[float, float]] = []
    for note in sorted(notes, key=levels.__getitem__, reverse=True):
        # A note starts after those on nearby lines, and is left out if no room remains.
        near = [end for level, end in ends if level - levels[note] < share * (high - low)]
        start = max(near) + size if near else _PAD
        end = start + _text.width(note.get_text().replace("$", ""), size)
        if near and end > along:
            note.remove()
        else:
            note.set_position((_PAD, start) if vertical else (start, _PAD / 2))
            ends.append((levels[note], end))
