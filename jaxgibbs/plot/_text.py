"""Measuring and wrapping text, and keeping a user's names as they are."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.text import Text

_INVISIBLE = "\N{ZERO WIDTH SPACE}"
# From the best place to break a line to the worst: after a phrase, a word, a part of a name, and
# any letter.
_BREAKS = (r"(?<=, )", r"(?<= )", r"(?<=[/._])", r"(?<=.)")


def literal(name: Any) -> str:
    """A user's name as a label. Matplotlib would hide `_fc2`, and read `$a$` as mathematics."""
    text = str(name)
    if text.startswith("_") or "$" in text:
        return _INVISIBLE + text.replace("$", r"\$")
    return text


def restore_names(texts: Iterable[Text]) -> None:
    """Once they are placed, `literal` labels can hold the names themselves."""
    for text in texts:
        if _INVISIBLE in (label := text.get_text()):
            text.set(text=_plain(label), parse_math=False, usetex=False)


def width(text: str, size: float) -> float:
    """Of the longest line, in points."""
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import text_to_path

    font, measure = FontProperties(size=size), text_to_path.get_text_width_height_descent
    return max(measure(line, font, ismath=False)[0] for line in _plain(text).split("\n"))


def wrap(text: str, size: float, room: float) -> str:
    """Breaks a label into lines of at most `room` points. Mathematics stays whole."""
    if "$" in text and _INVISIBLE not in text:
        return text
    lines = []
    for paragraph in _plain(text).split("\n"):
        lines.append("")
        for piece in _pieces(paragraph, size, room, _BREAKS):
            if lines[-1] and width((lines[-1] + piece).rstrip(), size) > room:
                lines.append("")
            lines[-1] += piece
    return literal("\n".join(line.rstrip() for line in lines))


def _pieces(text: str, size: float, room: float, breaks: tuple[str, ...]) -> list[str]:
    if not breaks or width(text.rstrip(), size) <= room:
        return [text]
    parts = re.split(breaks[0], text)
    return [piece for part in parts for piece in _pieces(part, size, room, breaks[1:])]


def _plain(label: str) -> str:
    return label.replace(_INVISIBLE, "").replace(r"\$", "$") if _INVISIBLE in label else label
