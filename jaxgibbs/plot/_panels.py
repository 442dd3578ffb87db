"""Figures of several panels."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from jaxgibbs.plot import _layout, _lines, _paths, _values, _wording
from jaxgibbs.plot._appearance import Colors, Labels
from jaxgibbs.plot._view import Band, View

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

_OF_THE_ESTIMATOR = ("estimator", "temperature")
_NARROWEST_COLUMN = 1.75 * _layout.INCH


def overview(
    result: xr.Dataset,
    *,
    split: str | None = None,
    estimator: str | None = None,
    hue: str | None = None,
    band: Band = "percentiles",
    join_layers: bool = False,
    ceilings: bool = True,
    labels: Labels = None,
    colors: Colors = None,
) -> Figure:
    """Draws the information plane and the main curves of a result, two columns wide.

    The curves are I(X;F), I(Y;F), I(X̄;F), the loss, the accuracy or the root mean squared error,
    each layer's spread, and each diagnostic that is in bits. Those that the result lacks are left
    out. If it has only one step, the layers' values are drawn against depth, with no scores.

    Args:
        result: a Dataset from `flow.sweep`, `flow.combine` or `flow.collect`.
        split: the split on which the layers are shown. The default is the first in the result.
        estimator: the estimator to draw. The default is the first in the result.
        hue: an axis, such as a grid's, whose labels each get a colour.
        band: `"percentiles"` shades the 10th to the 90th percentile of the seeds, `"confidence"`
            shades Student's 95% interval for their mean, and None shades nothing.
        join_layers: whether to join the layers at each epoch with a line in that epoch's colour, as
            Shwartz-Ziv & Tishby (2017) do.
        ceilings: whether to draw, dotted, the values that I(X;F) and I(Y;F) cannot pass.
        labels: new names for layers, splits, estimators, variables, the hue and its labels, as in
            `{"hidden_1": "first layer"}`.
        colors: a dict from layers, splits or labels of the hue to their colours. It may also be a
            list of colours, or a colour map such as `"plasma"`.

    Returns:
        The figure, with one legend below all of its panels.

    Examples:
        >>> import jax
        >>> from jaxgibbs import datasets, flow, networks, plot
        >>> net, (train, _) = networks.mlp((8, 6, 2)), datasets.load("synthetic")
        >>> found = flow.measure(net, net.init(jax.random.key(0), train[0]), train)
        >>> result = flow.collect({0: found, 5: found})
        >>> [ax.get_title().splitlines()[0] for ax in plot.overview(result).axes[:2]]
        ['Information plane', 'Information about the input']
    """
    _values.check(result, hue)
    diagnostics = _main_diagnostics(result)
    whole = View.of(
        result, "layer", hue, band, labels, colors, dict.fromkeys(diagnostics, ("layer",))
    )
    layers = whole.at(split=split)
    view = layers.at(estimator=estimator)
    estimated = ["plane", *_values.QUANTITIES] if view.has_classes else ["i_x"]
    by_depth = _is_by_depth(view)
    scores = [] if by_depth else list(filter(whole.has, ("loss", "accuracy", "rmse")))[:2]
    names = [*estimated, *scores, *filter(layers.has, diagnostics)]
    # The panels share a legend, so they show the same seeds.
    gaps = whole.gaps(*scores), view.gaps(*_values.QUANTITIES, *diagnostics)
    whole, view = whole.without(*gaps), view.without(*gaps)
    columns = 2 if len(names) == 4 else min(len(names), 3)
    figure, axes = _layout.grid(len(names), columns, _width(columns))
    of_estimator, of_all = _divided_facts(view)
    for name, ax in zip(names, axes, strict=True):
        if name == "plane":
            _paths.draw(ax, view, join_layers=join_layers, ceilings=ceilings, colorbar=True)
        elif name in scores:
            _lines.against_epoch(ax, whole, name, "split")
        elif by_depth:
            _lines.against_depth(
                ax, view.at(step=None), name, ceilings=ceilings, shares_legend=True
            )
        else:
            _lines.against_epoch(ax, view, name, "layer", ceilings=ceilings)
        subject = _paths.SUBJECT if name == "plane" else _wording.subject(view, name)
        _layout.set_title(ax, subject, of_estimator if name in estimated else [])
    _wording.add_keys(axes[0], view, ["layer"] * (view.has_classes or not by_depth))
    _wording.add_marker_keys(axes[0], whole, ["split"] * bool(scores))
    title = ", ".join(["Information by layer", *of_all])
    return _layout.finish_grid(figure, columns, title, _wording.caption(view))


def estimator_comparison(
    result: xr.Dataset,
    *,
    split: str | None = None,
    hue: str | None = None,
    band: Band = "percentiles",
    join_layers: bool = False,
    ceilings: bool = True,
    labels: Labels = None,
    colors: Colors = None,
) -> Figure:
    """Draws the estimators side by side, each with its plane above its I(X;F) and I(Y;F).

    The curves run against the epoch, or against depth if the result has only one step. Without
    classes there is only I(X;F). Two to four estimators make a figure two columns wide.

    Args:
        result: a Dataset from `flow.sweep`, `flow.combine` or `flow.collect`.
        split: the split to draw. The default is the first in the result.
        hue: an axis, such as a grid's, whose labels each get a colour.
        band: `"percentiles"` shades the 10th to the 90th percentile of the seeds, `"confidence"`
            shades Student's 95% interval for their mean, and None shades nothing.
        join_layers: whether to join the layers at each epoch with a line in that epoch's colour, as
            Shwartz-Ziv & Tishby (2017) do.
        ceilings: whether to draw, dotted, the values that I(X;F) and I(Y;F) cannot pass.
        labels: new names for layers, splits, estimators, variables, the hue and its labels, as in
            `{"hidden_1": "first layer"}`.
        colors: a dict from layers, splits or labels of the hue to their colours. It may also be a
            list of colours, or a colour map such as `"plasma"`.

    Returns:
        The figure, with one legend below all of its panels.

    Examples:
        >>> import jax
        >>> from jaxgibbs import datasets, flow, networks, plot
        >>> net, (train, _) = networks.mlp((8, 6, 2)), datasets.load("synthetic")
        >>> found = flow.measure(net, net.init(jax.random.key(0), train[0]), train)
        >>> result = flow.collect({0: found, 5: found})
        >>> plot.estimator_comparison(result).axes[0].get_title()
        'gibbs, temperature 1'
    """
    layers = View.of(result, "layer", hue, band, labels, colors).at(split=split)
    if hue == "estimator":
        raise ValueError('Each estimator has its own panels here, so hue cannot be "estimator".')
    layers = layers.without(layers.gaps("i_x", "i_y"))
    views = [layers.at(estimator=name) for name in layers.labels("estimator")]
    rows = ["plane", "i_x", "i_y"] if layers.has_classes else ["i_x"]
    by_depth = _is_by_depth(layers)
    columns = len(views)
    figure, axes = _layout.grid(len(rows) * columns, columns, _width(columns))
    for column, view in enumerate(views):
        for name, ax in zip(rows, axes[column::columns], strict=True):
            if name == "plane":
                is_last = column == columns - 1
                _paths.draw(ax, view, join_layers=join_layers, ceilings=ceilings, colorbar=is_last)
            elif by_depth:
                _lines.against_depth(
                    ax, view.at(step=None), name, ceilings=ceilings, shares_legend=True
                )
            else:
                _lines.against_epoch(ax, view, name, "layer", ceilings=ceilings)
            if column:
                ax.set_ylabel("")
        _layout.set_title(axes[column], "", _divided_facts(view)[0])
    _wording.add_keys(axes[0], layers, ["layer"] * (layers.has_classes or not by_depth))
    title = ", ".join(["Information by estimator", *_wording.facts(layers).values()])
    return _layout.finish_grid(figure, columns, title, _wording.caption(layers))


def _is_by_depth(view: View) -> bool:
    """One step would make each curve against the epoch a single point."""
    return view.hue != "layer" and np.ptp(view.values("step")) == 0


def _main_diagnostics(result: xr.Dataset) -> list[str]:
    names = _values.layer_diagnostics(result)
    in_bits = [name for name in names if result[name].attrs.get("units") == "bits"]
    estimates = [name for name in in_bits if not name.endswith("_standard_error")]
    return ["spread", *estimates] if "spread" in names else estimates


def _width(columns: int) -> float:
    if columns == 1:
        return _layout.ONE_COLUMN
    return max(_layout.TWO_COLUMNS, columns * _NARROWEST_COLUMN)


def _divided_facts(view: View) -> tuple[list[str], list[str]]:
    """Those that hold only for the estimator's panels, and those that hold for the others too."""
    facts = _wording.facts(view)
    own = [facts.pop(topic) for topic in _OF_THE_ESTIMATOR if topic in facts]
    return own, list(facts.values())
