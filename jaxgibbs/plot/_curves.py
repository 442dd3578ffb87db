"""Values against the epoch."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from jaxgibbs.plot import _style, _values

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BAND_PERCENTILES = (10, 90)


def information_curves(
    result: xr.Dataset,
    quantity: str = "i_x",
    *,
    split: str | None = None,
    estimator: str | None = None,
    ceilings: bool = True,
    ax: Axes | None = None,
) -> Figure:
    """Each layer's `"i_x"`, `"i_y"` or `"i_xbar"` against the epoch.

    `split` and `estimator` default to the first in the result. The first two quantities come with
    their ceilings, and `"i_y"` with its baseline if that was measured.
    """
    if quantity not in _style.QUANTITIES:
        raise ValueError(f"quantity must be one of {list(_style.QUANTITIES)}, but is {quantity!r}.")
    result, seeds = _values.usable(result)
    result = _values.select(result, split=split, estimator=estimator)
    figure, ax = _curves(result[quantity], ax)
    if quantity == "i_y" and "i_y_shuffled" in result:
        means = result.i_y_shuffled.values.mean(axis=0).T
        for mean, color in zip(means, _style.colors(len(means)), strict=True):
            ax.plot(
                result.epoch, mean, "--", marker="." * (len(mean) == 1), color=color, gid="baseline"
            )
        ax.plot([], [], "--", color="0.35", label="shuffled labels")
    if ceilings and quantity != "i_xbar":
        _style.draw_ceilings(ax, result, quantity)
    ax.set(ylabel=_style.label(quantity), title=_style.title(result))
    _style.legend(ax, seeds)
    return figure


def loss_curves(result: xr.Dataset, *, ax: Axes | None = None) -> Figure:
    """Each split's loss against the epoch."""
    result, seeds = _values.usable(result)
    figure, ax = _curves(result.loss, ax)
    ax.set(
        ylabel="loss" if result.loss.attrs.get("long_name") == "loss" else "cross-entropy (nats)"
    )
    _style.legend(ax, seeds)
    return figure


def accuracy_curves(result: xr.Dataset, *, ax: Axes | None = None) -> Figure:
    """Each split's accuracy against the epoch."""
    result, seeds = _values.usable(result)
    figure, ax = _curves(result.accuracy, ax)
    ax.set(ylabel="accuracy")
    _style.legend(ax, seeds)
    return figure


def diagnostic_curves(
    result: xr.Dataset, name: str, *, split: str | None = None, ax: Axes | None = None
) -> Figure:
    """A diagnostic against the epoch for each layer, or a probe for each split.

    A diagnostic is drawn for `split`, by default the first in the result.
    """
    result, seeds = _values.usable(result, name)
    values = result[name]
    if "layer" in values.dims or split is not None:
        values = _values.select(result, split=split)[name]
    figure, ax = _curves(values if values.ndim == 3 else values.expand_dims("split", -1), ax)
    title = f"{values.split.item()} split" if values.split.ndim == 0 else ""
    ax.set(ylabel=_style.literal(name), title=_style.literal(title))
    _style.legend(ax, seeds)
    return figure


def _curves(values: xr.DataArray, ax: Axes | None) -> tuple[Figure, Axes]:
    """One line and band for each label on the last axis of `values`, over (seed, step, ...)."""
    figure, ax = _style.axes(ax)
    epochs, labels = values.epoch.values, [*map(_style.literal, values[values.dims[-1]].values)]
    marker = "o" if len(epochs) < 12 else None
    for index, (label, color) in enumerate(zip(labels, _style.colors(len(labels)), strict=True)):
        by_seed = values.values[..., index]
        ax.plot(epochs, by_seed.mean(axis=0), label=label, color=color, marker=marker, markersize=3)
        low, high = np.percentile(by_seed, _BAND_PERCENTILES, axis=0)
        ax.fill_between(epochs, low, high, color=color, alpha=0.2, linewidth=0)
    if scale := _style.log_scale(epochs):
        ax.set_xscale("symlog", **scale)
    ax.margins(x=0, y=0.09)
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.set_xlabel("epoch")
    return figure, ax
