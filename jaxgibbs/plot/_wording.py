"""What titles, axis labels and legends say."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs.plot import _text
from jaxgibbs.plot._appearance import GREY, marker
from jaxgibbs.plot._values import Cell
from jaxgibbs.plot._view import Series, View

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SYMBOLS = {"i_x": "$I(X;F)$", "i_y": "$I(Y;F)$", "i_xbar": r"$I(\bar{X};F)$"}
_SUBJECTS = {
    "i_x": "Information about the input",
    "i_y": "Information about the label",
    "i_xbar": "Information beyond the label",
    "loss": "Loss",
    "spread": "Spread of each layer",
}
_TREATMENTS = {"flatten": "flattened", "mean": "averaged", "each": "taken one by one"}


def subject(view: View, name: str) -> str:
    """The first line of a variable's title."""
    long_name = str(view.first[name].attrs.get("long_name", ""))
    as_heading = re.sub(r"^[a-z](?=[a-z]+\b)", lambda letter: letter[0].upper(), long_name)
    return _SUBJECTS.get(name) or view.appearance.name(name, as_heading)


def axis_label(view: View, name: str) -> str:
    attrs = view.first[name].attrs
    if name in ("accuracy", "rmse"):  # their long names and units would only lengthen the label
        attrs = {}
    elif name in _SYMBOLS:
        attrs = {"long_name": _SYMBOLS[name], "units": "bits"}
    text = view.appearance.name(name, attrs.get("long_name"))
    text = text if text == _SYMBOLS.get(name) else _text.literal(text)
    return f"{text} ({_text.literal(attrs['units'])})" if attrs.get("units") else text


def facts(view: View) -> dict[str, str]:
    """How the values were measured, by topic, as far as all cells agree. Keys say the rest."""
    first, *others = (_facts(view, cell) for cell in view.drawn)
    return {
        topic: fact
        for topic, fact in first.items()
        if all(other.get(topic) == fact for other in others)
    }


def line_label(view: View, series: Series, axis: str) -> dict[str, Any]:
    """Options that put a line in the legend. With a hue, `add_keys` does that instead."""
    if view.hue:
        return {}
    return {"label": _text.literal(names(view, axis)[series.place]), "gid": axis}


def names(view: View, axis: str) -> list[str]:
    """The labels of an axis. Layers say how their positions were treated, where that differs."""
    shown = [view.appearance.name(label) for label in view.labels(axis)]
    by_cell = [_treatments(cell) for cell in view.drawn] if axis == "layer" else []
    if all(len(set(treatments.values())) < 2 for treatments in by_cell):
        return shown
    for place, layer in enumerate(view.labels(axis)):
        if own := dict.fromkeys(each[layer] for each in by_cell if layer in each):
            shown[place] += f" ({' or '.join(own)})"
    return shown


def add_keys(ax: Axes, view: View, marked: Sequence[str]) -> None:
    """With a hue, the legend explains the colours, and apart from them the `marked` axes."""
    if view.hue is None:
        return
    common = facts(view)
    for cell, color in zip(view.cells, view.colors(view.hue), strict=True):
        own = _facts(view, cell) if cell.data.seed.size else {}
        remarks = [own[topic] for topic in own if topic not in common] + _failures(cell)
        label = view.appearance.name(cell.label) + _in_brackets(remarks)
        ax.plot([], [], color=color, label=_text.literal(label), gid="hue")
    add_marker_keys(ax, view, marked)


def add_marker_keys(ax: Axes, view: View, marked: Sequence[str]) -> None:
    for axis in marked if view.hue else []:
        shown = names(view, axis)
        for place, name in enumerate(shown if len(shown) > 1 else []):
            style: dict[str, Any] = marker(axis, place) | {"color": GREY, "linestyle": ""}
            ax.plot([], [], **style, label=_text.literal(name), gid=axis)


def caption(view: View) -> str:
    """The legend's title. Without a hue, it counts only the seeds that are drawn."""
    counts = sorted(
        {c.data.seed.size + (c.diverged + c.incomplete) * bool(view.hue) for c in view.cells}
    )
    seeds = f"{' to '.join(map(str, sorted({counts[0], counts[-1]})))} seed{'s' * (counts[-1] > 1)}"
    if view.hue:
        text = f"{view.appearance.name(view.hue)}, {seeds} each"
    else:
        text = seeds + _in_brackets(_failures(view.cells[0]))
    return text + ", 95% interval of the mean" * (view.band == "confidence")


def _facts(view: View, cell: Cell) -> dict[str, str]:
    """An axis has a fact if one label of it is drawn, unless the hue names that label."""
    data, said = cell.data, {}
    if data.estimator.ndim == 0:
        estimator = data.estimator.item()
        said["estimator"] = view.appearance.name(estimator)
        described = str(cell.estimators.get(estimator))
        if re.match(r"gibbs(\(|$)", described) and "temperature" not in said["estimator"]:
            given = re.search(r"temperature='?([^,)']+)", described)
            temperature = given[1].removesuffix(".0") if given else "1"
            said["temperature"] = f"temperature {'= ' * (temperature == 'spread')}{temperature}"
    # Saved activations that were given no split have the default's name, which says nothing.
    if data.split.size == 1 and ("loss" in data or data.split.item() != "train"):
        split = data.split.item()
        said["split"] = view.appearance.name(split, f"{split} split")
    # Saved activations that were given no step have no epoch to speak of.
    if data.step.size == 1 and (data.step.item() > 0 or "loss" in data):
        said["epoch"] = f"epoch {data.epoch.item():.6g}"
    if treatments := dict.fromkeys(_treatments(cell).values()):
        said["positions"] = f"positions {' or '.join(treatments)}"
    said.pop(view.hue or "", None)
    return said


def _treatments(cell: Cell) -> dict[Any, str]:
    """For each measured layer that has positions, how they were treated."""
    if "positions" not in cell.data:
        return {}
    pairs = zip(cell.data.layer.values.tolist(), np.ravel(cell.data.positions), strict=True)
    return {layer: _TREATMENTS[how] for layer, how in pairs if how in _TREATMENTS}


def _failures(cell: Cell) -> list[str]:
    counts = {
        "diverged": cell.diverged,
        "left out for NaN": cell.incomplete,
        "with gaps": cell.with_gaps,
        "never learned": int(cell.data.never_learned.sum()),
    }
    return [f"{count} {what}" for what, count in counts.items() if count]


def _in_brackets(remarks: list[str]) -> str:
    return f" ({', '.join(remarks)})" if remarks else ""
