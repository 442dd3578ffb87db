"""The information plane."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np

from jaxgibbs import information
from jaxgibbs.plot import _style, _values

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MARKERS = "osD^vP<>Xh"


def information_plane(
    result: xr.Dataset,
    *,
    split: str | None = None,
    estimator: str | None = None,
    ceilings: bool = True,
    bottleneck: information.BottleneckCurve | None = None,
    colorbar: bool = True,
    ax: Axes | None = None,
) -> Figure:
    """Each layer's mean path through (I(X;F), I(Y;F)), shaded by epoch.

    A large marker ends each path, and small dots show where the single seeds end. A cross shows
    where it ends for shuffled labels, if that was measured. `split` and `estimator` default to the
    first in the result. `bottleneck` is a curve from `information.bottleneck_curve`.
    """
    from matplotlib.colors import Normalize, SymLogNorm

    result, seeds = _values.usable(result)
    result = _values.select(result, split=split, estimator=estimator)
    if not isinstance(bottleneck, information.BottleneckCurve | None):
        raise TypeError("bottleneck must be a result of information.bottleneck_curve.")
    figure, ax = _style.axes(ax)
    epochs, colors = result.epoch.values, _style.colors(result.layer.size)
    scale, last = _style.log_scale(epochs), epochs.max() or 1
    norm = SymLogNorm(**scale, vmin=0, vmax=last) if scale else Normalize(0, last)
    for index, (layer, marker) in enumerate(zip(result.layer.values, itertools.cycle(_MARKERS))):
        x, y = (result[name].isel(layer=index).values for name in ("i_x", "i_y"))
        path, color = (x.mean(axis=0), y.mean(axis=0)), colors[index]
        ax.plot(*path, color=color, linewidth=1.2, zorder=1)
        ax.scatter(x[:, -1], y[:, -1], s=9, color=color, alpha=0.35, linewidths=0, zorder=1)
        shaded = ax.scatter(*path, c=epochs, norm=norm, cmap="viridis", s=14, marker=marker)
        end = (path[0][-1], path[1][-1])
        ax.scatter(
            *end, s=80, marker=marker, color=color, edgecolors="black", label=_style.literal(layer)
        )
    if "i_y_shuffled" in result:
        x, y = (result[name].values[:, -1].mean(axis=0) for name in ("i_x", "i_y_shuffled"))
        ax.scatter(x, y, s=110, marker="x", color=colors, linewidths=1.5, gid="baseline")
        ax.scatter([], [], marker="x", color="0.35", label="shuffled labels, last epoch")
    if bottleneck is not None:
        order = np.argsort(np.asarray(bottleneck.i_x))
        points = (
            np.append(0, np.asarray(bits)[order]) for bits in (bottleneck.i_x, bottleneck.i_y)
        )
        ax.plot(*points, color="black", linewidth=1, label="bottleneck curve", zorder=0)
    if ceilings:
        _style.draw_ceilings(ax, result, "i_x", vertical=True)
        _style.draw_ceilings(ax, result, "i_y")
    if colorbar:
        figure.colorbar(shaded, ax=ax, label="epoch")
    ax.margins(y=0.09)
    ax.ticklabel_format(useOffset=False)
    ax.set(xlabel=_style.label("i_x"), ylabel=_style.label("i_y"), title=_style.title(result))
    _style.legend(ax, seeds)
    return figure
