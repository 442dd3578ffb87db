"""The information plane."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from jaxgibbs import information
from jaxgibbs.plot import _style, _values

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def information_plane(
    result: xr.Dataset,
    *,
    split: str | None = None,
    estimator: str | None = None,
    hue: str | None = None,
    ceilings: bool = True,
    bottleneck: information.BottleneckCurve | None = None,
    colorbar: bool = True,
    ax: Axes | None = None,
) -> Figure:
    """Each layer's mean path through (I(X;F), I(Y;F)), shaded by epoch.

    A large marker ends each path, and small dots show where the single seeds end. A cross shows
    where it ends for shuffled labels, if that was measured. `split` and `estimator` default to the
    first in the result. `hue` is an axis whose labels each get a colour, such as a grid's.
    `bottleneck` is a curve from `information.bottleneck_curve`.
    """
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize, SymLogNorm

    cells = _values.cells(result, hue, split=split, estimator=estimator)
    _values.require_classes(cells)
    if not isinstance(bottleneck, information.BottleneckCurve | None):
        raise TypeError("bottleneck must be a result of information.bottleneck_curve.")
    figure, ax = _style.axes(ax)
    epochs = _style.epochs(cells)
    scale, last = _style.log_scale(epochs), epochs.max() or 1
    norm = SymLogNorm(**scale, vmin=0, vmax=last) if scale else Normalize(0, last)
    shaded, crosses = ScalarMappable(norm, "viridis"), []
    for cell, label, index, color, _ in _style.lines(cells, "layer", hue):
        layer, marker = cell.data.isel(layer=index), _style.marker(index)
        x, y = layer.i_x.values, layer.i_y.values
        path = x.mean(axis=0), y.mean(axis=0)
        ax.plot(*path, color=color, linewidth=1.2, zorder=1)
        ax.scatter(x[:, -1], y[:, -1], s=9, color=color, alpha=0.35, linewidths=0, zorder=1)
        ax.scatter(*path, c=layer.epoch, norm=norm, cmap="viridis", s=14, marker=marker)
        end = (path[0][-1], path[1][-1])
        ax.scatter(*end, s=80, marker=marker, color=color, edgecolors="black", label=label)
        if "i_y_shuffled" in result:
            crosses.append((end[0], layer.i_y_shuffled.values[:, -1].mean(), color))
    _style.add_keys(ax, cells, "layer", hue)
    if crosses:
        x, y, colors = zip(*crosses, strict=True)
        ax.scatter(x, y, s=110, marker="x", color=colors, linewidths=1.5, gid="baseline")
        ax.scatter([], [], marker="x", color="0.35", label="shuffled labels, last epoch")
    if bottleneck is not None:
        order = np.argsort(np.asarray(bottleneck.i_x))
        points = (
            np.append(0, np.asarray(bits)[order]) for bits in (bottleneck.i_x, bottleneck.i_y)
        )
        ax.plot(*points, color="black", linewidth=1, label="bottleneck curve", zorder=0)
    if ceilings:
        _style.draw_ceilings(ax, cells, "i_x", vertical=True)
        _style.draw_ceilings(ax, cells, "i_y")
    if colorbar:
        figure.colorbar(shaded, ax=ax, label="epoch")
    ax.margins(y=0.09)
    ax.ticklabel_format(useOffset=False)
    ax.set(xlabel=_style.label("i_x"), ylabel=_style.label("i_y"), title=_style.title(cells, hue))
    _style.legend(ax, _style.caption(cells, hue))
    return figure
