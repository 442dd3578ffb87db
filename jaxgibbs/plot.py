"""Figures of a sweep's result.

Each function returns its figure, and draws into `ax` if one is given. Lines are means over seeds,
and bands span the 10th to the 90th percentile. Seeds that diverged are left out at every step, and
the legend says how many. A result may be narrowed first, as in `result.sel(layer=["logits"])`.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["accuracy_curves", "information_curves", "information_plane", "loss_curves", "overview"]

_INFORMATION = {"i_x": "$I(X;F)$", "i_y": "$I(Y;F)$", "i_xbar": r"$I(\bar{X};F)$"}
_AXES = ("seed", "step", "split", "layer", "estimator")
_BAND_PERCENTILES = (10, 90)
_MARKERS = "osD^vP<>Xh"


def information_plane(
    result: xr.Dataset,
    *,
    split: str | None = None,
    estimator: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Each layer's mean path through (I(X;F), I(Y;F)), shaded by epoch.

    A large marker ends each path, and small dots show where the single seeds end. `split` and
    `estimator` default to the first in the result.
    """
    from matplotlib.colors import Normalize, SymLogNorm

    result, seeds = _usable(result)
    result = _select(result, split=split, estimator=estimator)
    figure, ax = _axes(ax)
    epochs = result.epoch.values
    scale, last = _log_scale(epochs), epochs.max() or 1
    norm = SymLogNorm(**scale, vmin=0, vmax=last) if scale else Normalize(0, last)
    for index, (layer, marker) in enumerate(zip(result.layer.values, itertools.cycle(_MARKERS))):
        x, y = (result[name].isel(layer=index).values for name in ("i_x", "i_y"))
        path, color = (x.mean(axis=0), y.mean(axis=0)), f"C{index}"
        ax.plot(*path, color=color, linewidth=1.2, zorder=1)
        ax.scatter(x[:, -1], y[:, -1], s=9, color=color, alpha=0.35, linewidths=0, zorder=1)
        shaded = ax.scatter(*path, c=epochs, norm=norm, cmap="viridis", s=14, marker=marker)
        end = (path[0][-1], path[1][-1])
        ax.scatter(*end, s=80, marker=marker, color=color, edgecolors="black", label=layer)
    figure.colorbar(shaded, ax=ax, label="epoch")
    ax.set(xlabel=_label("i_x"), ylabel=_label("i_y"), title=_title(result))
    ax.legend(title=seeds, fontsize="small", title_fontsize="small")
    return figure


def information_curves(
    result: xr.Dataset,
    quantity: str = "i_x",
    *,
    split: str | None = None,
    estimator: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Each layer's `"i_x"`, `"i_y"` or `"i_xbar"` against the epoch.

    `split` and `estimator` default to the first in the result.
    """
    if quantity not in _INFORMATION:
        raise ValueError(f"quantity must be one of {list(_INFORMATION)}, but is {quantity!r}.")
    result, seeds = _usable(result)
    result = _select(result, split=split, estimator=estimator)
    figure, ax = _curves(result[quantity], seeds, ax)
    ax.set(ylabel=_label(quantity), title=_title(result))
    return figure


def loss_curves(result: xr.Dataset, *, ax: Axes | None = None) -> Figure:
    """Each split's loss against the epoch."""
    result, seeds = _usable(result)
    figure, ax = _curves(result.loss, seeds, ax)
    ax.set(ylabel="cross-entropy (nats)")
    return figure


def accuracy_curves(result: xr.Dataset, *, ax: Axes | None = None) -> Figure:
    """Each split's accuracy against the epoch."""
    result, seeds = _usable(result)
    figure, ax = _curves(result.accuracy, seeds, ax)
    ax.set(ylabel="accuracy")
    return figure


def overview(
    result: xr.Dataset, *, split: str | None = None, estimator: str | None = None
) -> Figure:
    """The information plane beside all five curves: the figure that the command writes."""
    import matplotlib.pyplot as plt

    # Checked first, so that a wrong name leaves no empty figure open.
    _select(_usable(result)[0], split=split, estimator=estimator)
    layout: Any = [["plane", "i_x", "i_y"], ["loss", "accuracy", "i_xbar"]]
    figure, axes = plt.subplot_mosaic(layout, figsize=(14, 7.5), layout="constrained")
    information_plane(result, split=split, estimator=estimator, ax=axes["plane"])
    for quantity in _INFORMATION:
        information_curves(result, quantity, split=split, estimator=estimator, ax=axes[quantity])
    loss_curves(result, ax=axes["loss"])
    accuracy_curves(result, ax=axes["accuracy"])
    return figure


def _usable(result: xr.Dataset) -> tuple[xr.Dataset, str]:
    """The seeds that did not diverge, with every axis in place, and a caption that counts them."""
    import xarray as xr

    if not isinstance(result, xr.Dataset):
        raise TypeError(f"result must be a Dataset from flow.sweep, not a {type(result).__name__}.")
    needed = (*_AXES, *_INFORMATION, "epoch", "loss", "accuracy", "diverged")
    if missing := [name for name in needed if name not in result.variables]:
        raise ValueError(f"The result lacks {missing}. Plot a sweep's result before reducing it.")
    if extra := [axis for axis in result.i_x.dims if axis not in _AXES]:
        raise ValueError(f"The result has the extra axes {extra}. Select one label of each first.")
    # where and concat leave the flag as floats, and spread it over other axes.
    diverged = result.diverged.astype(bool).any(set(result.diverged.dims) - {"seed"})
    kept, total = ~np.atleast_1d(diverged.values), result.seed.size
    if result.i_x.size == 0:
        raise ValueError("The result is empty: nothing to draw.")
    if not kept.any():
        raise ValueError(f"All {total} seeds diverged: nothing to draw. Try a lower learning rate.")
    # Selecting one label drops an axis and concat adds some, so each variable gets its own back.
    restored = {}
    for name in (*_INFORMATION, "loss", "accuracy"):
        axes = _AXES if name in _INFORMATION else _AXES[:3]
        values = result[name].isel({axis: 0 for axis in result[name].dims if axis not in axes})
        values = values.expand_dims([axis for axis in axes if axis not in values.dims])
        restored[name] = (axes, values.transpose(*axes).values)
    coordinates: dict[str, Any] = {axis: np.atleast_1d(result[axis].values) for axis in _AXES}
    coordinates["epoch"] = ("step", np.atleast_1d(result.epoch.values))
    caption = f"{total} seed{'s' * (total > 1)}"
    if not kept.all():
        caption = f"{kept.sum()} seeds ({total - kept.sum()} diverged)"
    return xr.Dataset(restored, coordinates).isel(seed=kept), caption


def _select(result: xr.Dataset, **labels: str | None) -> xr.Dataset:
    for axis, label in labels.items():
        known = result[axis].values.tolist()
        if label is not None and label not in known:
            raise ValueError(f"The result has no {axis} {label!r}; it has {known}.")
        result = result.sel({axis: known[0] if label is None else label})
    return result


def _axes(ax: Axes | None) -> tuple[Figure, Axes]:
    import matplotlib.pyplot as plt

    if ax is None:
        return plt.subplots(layout="constrained")
    figure: Any = ax.figure
    return figure.figure, ax  # the outermost figure, should ax lie in a subfigure


def _curves(values: xr.DataArray, seeds: str, ax: Axes | None) -> tuple[Figure, Axes]:
    """One line and band for each label on the last axis of `values`, over (seed, step, ...)."""
    figure, ax = _axes(ax)
    epochs = values.epoch.values
    marker = "o" if len(epochs) < 12 else None
    for index, label in enumerate(values[values.dims[-1]].values):
        by_seed = values.values[..., index]
        (line,) = ax.plot(epochs, by_seed.mean(axis=0), label=label, marker=marker, markersize=3)
        low, high = np.percentile(by_seed, _BAND_PERCENTILES, axis=0)
        ax.fill_between(epochs, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    if scale := _log_scale(epochs):
        ax.set_xscale("symlog", **scale)
    ax.margins(x=0)
    ax.set_xlabel("epoch")
    ax.legend(title=seeds, fontsize="small", title_fontsize="small")
    return figure, ax


def _log_scale(epochs: np.ndarray) -> dict[str, Any]:
    """Options for a log scale that reaches down to 0, or none if the epochs span too little."""
    first = min(epochs[epochs > 0], default=1)
    # Starting at a power of ten keeps the first tick clear of the one at 0.
    start = 10 ** np.floor(np.log10(first))
    return {"linthresh": start, "linscale": 0.4} if epochs.max() > 30 * first else {}


def _label(quantity: str) -> str:
    return f"{_INFORMATION[quantity]} (bits)"


def _title(result: xr.Dataset) -> str:
    return f"{result.estimator.item()} estimator, {result.split.item()} split"
