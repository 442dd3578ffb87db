"""Values against the epoch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxgibbs.plot import _style, _values

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Band = Literal["percentiles", "confidence"] | None
_BAND_PERCENTILES, _CONFIDENCE = (10, 90), 0.95
_WIDEST_LINEAR = 100


def information_curves(
    result: xr.Dataset,
    quantity: str = "i_x",
    *,
    split: str | None = None,
    estimator: str | None = None,
    hue: str | None = None,
    band: Band = "percentiles",
    ceilings: bool = True,
    ax: Axes | None = None,
) -> Figure:
    """Each layer's information against the epoch.

    Args:
        result: a Dataset from `flow.sweep`, `flow.combine` or `flow.collect`.
        quantity: `"i_x"`, `"i_y"` or `"i_xbar"`. `"i_y"` comes with its baseline, if it has one.
        split: the default is the first in the result.
        estimator: the default is the first in the result.
        hue: an axis whose labels each get a colour, such as a grid's. Layers then get markers.
        band: `"percentiles"` shades the 10th to the 90th percentile of the seeds. `"confidence"`
            shades Student's 95% interval for their mean. None shades nothing.
        ceilings: whether to draw the values that `"i_x"` and `"i_y"` cannot pass.
        ax: where to draw; the default is a new figure.

    Returns:
        The figure.
    """
    if quantity not in _style.QUANTITIES:
        raise ValueError(f"quantity must be one of {list(_style.QUANTITIES)}, but is {quantity!r}.")
    cells = _values.cells(result, hue, split=split, estimator=estimator)
    if quantity != "i_x":
        _values.require_classes(cells)
    figure, ax = _curves(cells, quantity, hue, band, ax)
    if quantity == "i_y" and "i_y_shuffled" in result:
        for cell, _, index, color, _ in _style.lines(cells, "layer", hue):
            mean = cell.data.i_y_shuffled.values[..., index].mean(axis=0)
            marker = "." * (len(mean) == 1)
            ax.plot(cell.data.epoch, mean, "--", marker=marker, color=color, gid="baseline")
        ax.plot([], [], "--", color="0.35", label="shuffled labels")
    if ceilings and quantity != "i_xbar":
        _style.draw_ceilings(ax, cells, quantity)
    ax.set(ylabel=_style.label(quantity), title=_style.title(cells, hue))
    _style.legend(ax, _style.caption(cells, hue, band))
    return figure


def loss_curves(
    result: xr.Dataset,
    *,
    hue: str | None = None,
    band: Band = "percentiles",
    ax: Axes | None = None,
) -> Figure:
    """Each split's loss against the epoch. The arguments are those of `information_curves`."""
    cells = _values.cells(result, hue)
    figure, ax = _curves(cells, "loss", hue, band, ax)
    means = np.concatenate(
        [each.data.loss.values.mean(axis=0).ravel() for each in _values.drawn(cells)]
    )
    # One run whose loss grew huge would flatten all others.
    if np.nanmin(means) > 0 and np.nanmax(means) > _WIDEST_LINEAR * _first_loss(cells):
        ax.set_yscale("log")
    name = result.loss.attrs.get("long_name", "cross-entropy")
    ax.set(ylabel=name if name == "loss" else f"{name} (nats)")
    _style.legend(ax, _style.caption(cells, hue, band))
    return figure


def accuracy_curves(
    result: xr.Dataset,
    *,
    hue: str | None = None,
    band: Band = "percentiles",
    ax: Axes | None = None,
) -> Figure:
    """Each split's accuracy against the epoch. The arguments are those of `information_curves`."""
    cells = _values.cells(result, hue)
    if "accuracy" not in result:
        raise ValueError(
            "The result has no accuracy, since its targets are not labels. Use loss_curves, or "
            'for a regression diagnostic_curves(result, "rmse").'
        )
    figure, ax = _curves(cells, "accuracy", hue, band, ax)
    ax.set(ylabel="accuracy")
    _style.legend(ax, _style.caption(cells, hue, band))
    return figure


def diagnostic_curves(
    result: xr.Dataset,
    name: str,
    *,
    split: str | None = None,
    hue: str | None = None,
    band: Band = "percentiles",
    ax: Axes | None = None,
) -> Figure:
    """A diagnostic, a probe or `"rmse"` against the epoch.

    A variable with an axis of its own, such as the layer, gets a line for each label on it, for
    `split`. Any other gets a line for each split. The other arguments are those of
    `information_curves`.
    """
    cells = _values.cells(result, hue, name)
    if cells[0].data[name].ndim > 3 or split is not None:
        cells = _values.cells(result, hue, name, split=split)
    chosen = cells[0].data.split
    title = f"{chosen.item()} split" if chosen.ndim == 0 and hue != "split" else ""
    if cells[0].data[name].ndim < 3:
        cells = [cell._replace(data=cell.data.expand_dims("split", -1)) for cell in cells]
    figure, ax = _curves(cells, name, hue, band, ax)
    ax.set(ylabel=_style.literal(name), title=_style.literal(title))
    _style.legend(ax, _style.caption(cells, hue, band))
    return figure


def _curves(
    cells: list[_values.Cell], name: str, hue: str | None, band: Band, ax: Axes | None
) -> tuple[Figure, Axes]:
    """One line and band for each cell, and each label on the last axis of (seed, step, ...)."""
    if band not in ("percentiles", "confidence", None):
        raise ValueError(f'band must be "percentiles", "confidence" or None, but is {band!r}.')
    figure, ax = _style.axes(ax)
    axis = str(cells[0].data[name].dims[-1])
    for cell, label, index, color, marker in _style.lines(cells, axis, hue, name):
        epochs, by_seed = cell.data.epoch.values, cell.data[name].values[..., index]
        few = len(epochs) < 12
        marks: dict[str, Any] = {"marker": "o" if few else None, "markersize": 3}
        if marker:
            marks = {
                "marker": marker,
                "markersize": 5,
                "markevery": 1 if few else (0.03 * index, 0.15),
            }
        ax.plot(epochs, by_seed.mean(axis=0), label=label, color=color, **marks)
        if band is not None:
            alpha = 0.1 if marker else 0.2
            ax.fill_between(epochs, *_band(by_seed, band), color=color, alpha=alpha, linewidth=0)
    _style.add_keys(ax, cells, axis, hue)
    if scale := _style.log_scale(_style.epochs(cells)):
        ax.set_xscale("symlog", **scale)
    ax.margins(x=0, y=0.09)
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.set_xlabel("epoch")
    return figure, ax


def _first_loss(cells: list[_values.Cell]) -> float:
    return max(np.nanmax(cell.data.loss.values[:, 0]) for cell in _values.drawn(cells))


def _band(by_seed: np.ndarray, band: Band) -> Any:
    if band == "percentiles" or len(by_seed) < 2:
        return np.percentile(by_seed, _BAND_PERCENTILES, axis=0)
    from scipy import stats  # which takes most of a second

    reach = stats.t.ppf((1 + _CONFIDENCE) / 2, len(by_seed) - 1) * stats.sem(by_seed, axis=0)
    return by_seed.mean(axis=0) - reach, by_seed.mean(axis=0) + reach
