"""A variable's means and bands on given axes, against the epoch or against depth."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs.plot import _ceilings, _layout, _scales, _text, _wording
from jaxgibbs.plot._appearance import GREY
from jaxgibbs.plot._values import QUANTITIES
from jaxgibbs.plot._view import View

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WIDTH = 1.2
_BASELINE: dict[str, Any] = {"linestyle": "--", "linewidth": 0.9, "gid": "baseline"}
_FEW_STEPS = 12
# A loss that grows to this many times its first value would flatten all others on a linear scale.
_WIDEST_LINEAR = 100
# In units of the font's size. Longer names of layers give way to numbers.
_LONGEST_TICK = 8


def against_epoch(ax: Axes, view: View, name: str, axis: str, *, ceilings: bool = False) -> None:
    """One line and band for each cell, and for each label of `axis`."""
    every_series = list(view.series(name, axis))
    for series in every_series:
        epochs, style = series.data.epoch.values, _wording.line_label(view, series, axis)
        few = len(epochs) < _FEW_STEPS
        if view.hue and view.first[axis].size > 1:
            # Staggered, so that the markers of lines that coincide do not hide each other.
            style |= series.marker | {"markevery": 1 if few else (0.05 * series.place % 0.25, 0.25)}
        elif few:
            style |= {"marker": "o", "markersize": 2.5}
        _mean_and_band(ax, view, epochs, series.data[name].values, series.color, style)
    if name == "i_y" and view.has("i_y_shuffled"):
        for series in every_series:
            mean = series.data.i_y_shuffled.values.mean(axis=0)
            marker = "." * (len(mean) == 1)
            ax.plot(series.data.epoch.values, mean, marker=marker, color=series.color, **_BASELINE)
        _add_key(ax, "shuffled labels", _BASELINE)
    _scales.set_epochs(ax, view.values("epoch"))
    _scales.set_values(ax, view.values(name), log=_is_logarithmic(view, name))
    if ceilings:
        _ceilings.draw(ax, view, name)
    _start_bits_at_zero(ax, view, name)
    ax.set(
        xlabel=_text.literal(view.appearance.name("epoch")), ylabel=_wording.axis_label(view, name)
    )


def against_depth(
    ax: Axes, view: View, name: str, *, ceilings: bool = False, shares_legend: bool = False
) -> None:
    """One line and band for each cell, in a view of one step and one split."""
    ceiling = f"{name}_ceiling" if ceilings and view.has(f"{name}_ceiling") else None
    baseline = "i_y_shuffled" if name == "i_y" and view.has("i_y_shuffled") else None
    for cell, color in zip(view.cells, view.colors("split"), strict=True):
        # After flow.combine, a network's line passes over the layers that only others have.
        (depths,) = np.nonzero(cell.data[name].notnull().any("seed").values)
        if not (depths.size and cell.data.seed.size):
            continue
        data, style = cell.data.isel(layer=depths), {"marker": "o", "markersize": 3}
        if view.hue is None and "split" in _wording.facts(view):
            style |= {"label": _text.literal(_wording.names(view, "split")[0]), "gid": "split"}
        _mean_and_band(ax, view, depths + 1, data[name].values, color, style)
        if baseline:
            mean = data[baseline].values.mean(axis=0)
            ax.plot(depths + 1, mean, color=color, marker="x", markersize=3, **_BASELINE)
        if ceiling:
            bits = data[ceiling].values.max(axis=0)
            own: Any = {"color": color if view.hue else GREY, "marker": "_" * (len(bits) == 1)}
            ax.plot(depths + 1, bits, **own, **_ceilings.STYLE)
    if baseline:
        _add_key(ax, "shuffled labels", _BASELINE)
    if ceiling:
        _add_key(ax, "ceiling", _ceilings.STYLE)
        _ceilings.include_zero(ax)
    _scales.set_values(ax, view.values(name), log=_is_logarithmic(view, name))
    _start_bits_at_zero(ax, view, name)
    ax.set_xlim(0.5, view.first.layer.size + 0.5)
    _name_layers(ax, _wording.names(view, "layer"), shares_legend)
    ax.set(
        xlabel=_text.literal(view.appearance.name("layer")), ylabel=_wording.axis_label(view, name)
    )


def _mean_and_band(
    ax: Axes, view: View, x: np.ndarray, by_seed: np.ndarray, color: Any, style: dict[str, Any]
) -> None:
    ax.plot(x, by_seed.mean(axis=0), color=color, linewidth=_WIDTH, **style)
    if view.band is not None:
        alpha = 0.12 if view.hue else 0.2
        ax.fill_between(x, *view.band_edges(by_seed), color=color, alpha=alpha, linewidth=0)


def _add_key(ax: Axes, label: str, style: dict[str, Any]) -> None:
    ax.plot([], [], color=GREY, label=label, linestyle=style["linestyle"], lw=style["linewidth"])


def _start_bits_at_zero(ax: Axes, view: View, name: str) -> None:
    """A diagnostic has no ceilings to set its scale."""
    if name not in QUANTITIES and view.first[name].attrs.get("units") == "bits":
        _ceilings.include_zero(ax)


def _is_logarithmic(view: View, name: str) -> bool:
    if name != "loss":
        return name == "spread"
    losses = [cell.data.loss.values for cell in view.drawn]
    means = np.concatenate([each.mean(axis=0).ravel() for each in losses])
    first = np.nanmax(np.concatenate([each[:, 0].ravel() for each in losses]))
    return bool(np.nanmin(means) > 0 and np.nanmax(means) > _WIDEST_LINEAR * first)


def _name_layers(ax: Axes, names: list[str], shares_legend: bool) -> None:
    """Names lie flat or stand upright if they fit. Otherwise the legend explains numbers."""
    from matplotlib.ticker import MaxNLocator

    size = ax.xaxis.get_major_ticks(1)[0].label1.get_fontproperties().get_size()
    width, height = _layout.size_of(ax)
    longest, room = max(_text.width(name, size) for name in names), width / len(names)
    is_flat = longest + size / 2 <= room
    if is_flat or (longest <= min(_LONGEST_TICK * size, height * 0.6) and room >= 1.2 * size):
        ticks = range(1, len(names) + 1)
        ax.set_xticks(ticks, map(_text.literal, names), rotation=0 if is_flat else 90)
        _text.restore_names(ax.get_xticklabels())
        return
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5], min_n_ticks=1))
    # Where another panel has keys for the layers, those take the numbers.
    keys = (key for other in ax.figure.axes for key in other.get_legend_handles_labels()[0])
    marked = [key for key in keys if key.get_gid() == "layer"] if shares_legend else []
    for number, name in enumerate(names, 1):
        label = _text.literal(f"{number}:\N{NO-BREAK SPACE}{name}")
        if len(marked) == len(names):
            marked[number - 1].set_label(label)
        else:
            ax.plot([], [], " ", label=label, gid="depth")
