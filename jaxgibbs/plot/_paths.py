"""The layers' paths through the information plane, on given axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs import information
from jaxgibbs.plot import _ceilings, _layout, _scales, _text, _wording
from jaxgibbs.plot._appearance import GREY
from jaxgibbs.plot._view import Series, View

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes

SUBJECT = "Information plane"
# Each part of the plane is drawn whole, and returns a function that cuts it off after an epoch.
Show = Callable[[float], None]


def draw(
    ax: Axes,
    view: View,
    *,
    join_layers: bool,
    ceilings: bool,
    colorbar: bool,
    bottleneck: information.BottleneckCurve | None = None,
) -> Show:
    epochs = view.values("epoch")
    shading = {"norm": _scales.epoch_norm(epochs), "cmap": "viridis"} if np.ptp(epochs) else {}
    parts = [_path(ax, view, series, shading) for series in view.series("i_x", "layer")]
    if join_layers or not shading:
        colors = view.colors(view.hue) if view.hue else [GREY]
        for cell, color in zip(view.cells, colors, strict=True):
            if cell.data.seed.size:
                parts.append(_joins(ax, cell.data, shading or {"color": color}))
    if view.has("i_y_shuffled"):
        ax.plot([], [], "x--", color=GREY, markersize=5, linewidth=0.9, label="shuffled labels")
    if bottleneck is not None:
        order = np.argsort(np.asarray(bottleneck.i_x))
        x, y = (np.append(0, np.asarray(bits)[order]) for bits in (bottleneck.i_x, bottleneck.i_y))
        ax.plot(x, y, color="black", linewidth=0.8, label="bottleneck curve", zorder=0)
    ax.margins(0.1)
    if ceilings:
        _ceilings.draw(ax, view, "i_x", vertical=True)
        _ceilings.draw(ax, view, "i_y")
    if colorbar and shading:
        _colorbar(ax, view, shading)
    ax.ticklabel_format(useOffset=False)
    ax.set(xlabel=_wording.axis_label(view, "i_x"), ylabel=_wording.axis_label(view, "i_y"))

    def show(epoch: float) -> None:
        for part in parts:
            part(epoch)

    return show


def _points(data: xr.Dataset, y: str = "i_y") -> np.ndarray:
    """Of shape (seed, step, ..., 2)."""
    return np.stack([data.i_x.values, data[y].values], axis=-1)


def _path(ax: Axes, view: View, series: Series, shading: dict[str, Any]) -> Show:
    """One layer's mean path, with the seeds and the baseline at its end."""
    epochs, by_seed, color = series.data.epoch.values, _points(series.data), series.color
    mean, x, y = by_seed.mean(axis=0), by_seed[..., 0], by_seed[..., 1]
    (line,) = ax.plot(*mean.T, color=color, linewidth=0.9, zorder=1, gid="path")
    seeds = ax.scatter(x[:, -1], y[:, -1], s=5, color=color, alpha=0.35, linewidths=0, zorder=1)
    fill = {"c": epochs, **shading} if shading else {"color": color}
    dots = ax.scatter(mean[:, 0], mean[:, 1], s=7, linewidths=0, zorder=2, **fill)
    style = series.marker | _wording.line_label(view, series, "layer")
    style |= {"markersize": style["markersize"] + 2, "markeredgecolor": "black", "zorder": 3}
    ends = [(ax.plot(*mean[-1], linestyle="", color=color, **style)[0], mean)]
    if "i_y_shuffled" in series.data:
        shuffled = _points(series.data, "i_y_shuffled").mean(axis=0)
        (cross,) = ax.plot(*shuffled[-1], "x", color=color, markersize=6, gid="baseline")
        ends.append((cross, shuffled))

    def show(epoch: float) -> None:
        (past,) = np.nonzero(epochs <= epoch)
        line.set_data(*mean[past].T)
        dots.set(offsets=mean[past], array=epochs[past])
        seeds.set_offsets(by_seed[:, past[-1:]].reshape(-1, 2))
        for end, points in ends:
            end.set_data(*points[past[-1:]].T)

    return show


def _joins(ax: Axes, data: xr.Dataset, style: dict[str, Any]) -> Show:
    """A line through the layers at each epoch."""
    from matplotlib.collections import LineCollection

    epochs = data.epoch.values
    # After flow.combine, a network's line passes over the layers that only others have.
    lines = [points[~np.isnan(points).any(axis=1)] for points in _points(data).mean(axis=0)]
    joins = LineCollection(lines, linewidths=0.6, alpha=0.6, zorder=0.5, gid="joins", **style)
    if "norm" in style:
        joins.set_array(epochs)
    ax.add_collection(joins, autolim=False)

    def show(epoch: float) -> None:
        (past,) = np.nonzero(epochs <= epoch)
        joins.set(segments=[lines[step] for step in past], array=epochs[past])

    return show


def _colorbar(ax: Axes, view: View, shading: dict[str, Any]) -> None:
    from matplotlib.cm import ScalarMappable

    # As an inset, it keeps the height of the axes, whatever room a legend takes from them.
    inset, figure = ax.inset_axes((1.03, 0, 0.04, 1)), ax.figure
    scale = _scales.log_epochs(view.values("epoch"))
    bar = figure.colorbar(
        ScalarMappable(**shading), inset, ticks=scale and scale.ticks, format="%g"
    )
    bar.set_label(_text.literal(view.appearance.name("epoch")), size=_layout.font(ax), labelpad=1)
    _text.restore_names([inset.yaxis.label])
    bar.minorticks_off()
    inset.tick_params(labelsize=_layout.small_font(ax), length=2, pad=1.5)
