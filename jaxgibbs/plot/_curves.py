"""Single panels of a variable, against the epoch or against depth."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jaxgibbs.plot import _lines, _values, _wording
from jaxgibbs.plot._appearance import Colors, Labels
from jaxgibbs.plot._layout import Panel
from jaxgibbs.plot._view import Band, View

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_NO_SCORES = (
    "The result has no {}, as when it is made from saved activations. Use overview or depth_curves."
)


def information_curves(
    result: xr.Dataset,
    quantity: str = "i_x",
    *,
    split: str | None = None,
    estimator: str | None = None,
    hue: str | None = None,
    band: Band = "percentiles",
    ceilings: bool = True,
    labels: Labels = None,
    colors: Colors = None,
    legend: bool = True,
    ax: Axes | None = None,
) -> Figure:
    """Draws each layer's information against the epoch, as a mean over the seeds.

    Args:
        result: a Dataset from `flow.sweep`, `flow.combine` or `flow.collect`.
        quantity: `"i_x"`, `"i_y"` or `"i_xbar"`. With `"i_y"`, dashed lines show the value for
            shuffled labels, if that was measured.
        split: the split to draw. The default is the first in the result.
        estimator: the estimator to draw. The default is the first in the result.
        hue: an axis, such as a grid's, whose labels each get a colour.
        band: `"percentiles"` shades the 10th to the 90th percentile of the seeds, `"confidence"`
            shades Student's 95% interval for their mean, and None shades nothing.
        ceilings: whether to draw, dotted, the values that I(X;F) and I(Y;F) cannot pass.
        labels: new names for layers, splits, estimators, variables, the hue and its labels, as in
            `{"hidden_1": "first layer"}`.
        colors: a dict from layers, splits or labels of the hue to their colours. It may also be a
            list of colours, or a colour map such as `"plasma"`.
        legend: whether to put a legend below the panel.
        ax: the axes to draw on. The default is a new figure, one column wide.

    Returns:
        The figure.

    Examples:
        >>> import jax
        >>> from jaxgibbs import datasets, flow, networks, plot
        >>> net, (train, _) = networks.mlp((8, 6, 2)), datasets.load("synthetic")
        >>> found = flow.measure(net, net.init(jax.random.key(0), train[0]), train)
        >>> result = flow.collect({0: found, 5: found})
        >>> figure = plot.information_curves(result, "i_y", labels={"logits": "output"})
        >>> print(figure.axes[0].get_title())
        Information about the label
        gibbs, temperature 1, train split
    """
    if quantity not in _values.QUANTITIES:
        raise ValueError(
            f"quantity must be one of {list(_values.QUANTITIES)}, but is {quantity!r}."
        )
    view = View.of(result, "layer", hue, band, labels, colors).at(split=split, estimator=estimator)
    if quantity != "i_x":
        view.require_classes()
    return _by_epoch(view, quantity, "layer", ax, legend=legend, ceilings=ceilings)


def loss_curves(
    result: xr.Dataset,
    *,
    hue: str | None = None,
    band: Band = "percentiles",
    labels: Labels = None,
    colors: Colors = None,
    legend: bool = True,
    ax: Axes | None = None,
) -> Figure:
    """Draws each split's loss against the epoch, as a mean over the seeds.

    The scale is logarithmic if a loss grows to over 100 times its first value.

    Args:
        result: a Dataset from `flow.sweep`, `flow.combine` or `flow.collect`.
        hue: an axis, such as a grid's, whose labels each get a colour.
        band: `"percentiles"` shades the 10th to the 90th percentile of the seeds, `"confidence"`
            shades Student's 95% interval for their mean, and None shades nothing.
        labels: new names for layers, splits, estimators, variables, the hue and its labels, as in
            `{"hidden_1": "first layer"}`.
        colors: a dict from layers, splits or labels of the hue to their colours. It may also be a
            list of colours, or a colour map such as `"plasma"`.
        legend: whether to put a legend below the panel.
        ax: the axes to draw on. The default is a new figure, one column wide.

    Returns:
        The figure.

    Examples:
        >>> import jax
        >>> from jaxgibbs import datasets, flow, networks, plot
        >>> net, (train, _) = networks.mlp((8, 6, 2)), datasets.load("synthetic")
        >>> found = flow.measure(net, net.init(jax.random.key(0), train[0]), train)
        >>> result = flow.collect({0: found, 5: found})
        >>> plot.loss_curves(result, colors={"train": "crimson"}).axes[0].get_ylabel()
        'cross-entropy (nats)'
    """
    view = View.of(result, "split", hue, band, labels, colors).without_layers()
    if not view.has("loss"):
        raise ValueError(_NO_SCORES.format("loss"))
    return _by_epoch(view, "loss", "split", ax, legend=legend)


def accuracy_curves(
    result: xr.Dataset,
    *,
    hue: str | None = None,
    band: Band = "percentiles",
    labels: Labels = None,
    colors: Colors = None,
    legend: bool = True,
    ax: Axes | None = None,
) -> Figure:
    """Draws each split's accuracy against the epoch, as a mean over the seeds.

    Args:
        result: a Dataset from `flow.sweep`, `flow.combine` or `flow.collect`.
        hue: an axis, such as a grid's, whose labels each get a colour.
        band: `"percentiles"` shades the 10th to the 90th percentile of the seeds, `"confidence"`
            shades Student's 95% interval for their mean, and None shades nothing.
        labels: new names for layers, splits, estimators, variables, the hue and its labels, as in
            `{"hidden_1": "first layer"}`.
        colors: a dict from layers, splits or labels of the hue to their colours. It may also be a
            list of colours, or a colour map such as `"plasma"`.
        legend: whether to put a legend below the panel.
        ax: the axes to draw on. The default is a new figure, one column wide.

    Returns:
        The figure.

    Examples:
        >>> import jax
        >>> from jaxgibbs import datasets, flow, networks, plot
        >>> net, (train, _) = networks.mlp((8, 6, 2)), datasets.load("synthetic")
        >>> found = flow.measure(net, net.init(jax.random.key(0), train[0]), train)
        >>> result = flow.collect({0: found, 5: found})
        >>> print(plot.accuracy_curves(result, band=None).axes[0].get_title())
        Accuracy
        train split
    """
    view = View.of(result, "split", hue, band, labels, colors).without_layers()
    if "accuracy" not in result:
        raise ValueError(
            "The result has no accuracy, since its targets are not labels. Use loss_curves, or "
            'for a regression diagnostic_curves(result, "rmse").'
            if "loss" in result
            else _NO_SCORES.format("accuracy")
        )
    return _by_epoch(view, "accuracy", "split", ax, legend=legend)


def diagnostic_curves(
    result: xr.Dataset,
    name: str,
    *,
    split: str | None = None,
    hue: str | None = None,
    band: Band = "percentiles",
    labels: Labels = None,
    colors: Colors = None,
    legend: bool = True,
    ax: Axes | None = None,
) -> Figure:
    """Draws a diagnostic, a probe or another variable against the epoch, as a mean over the seeds.

    A variable with an axis of its own, such as the layer, gets a line for each label on that axis.
    Any other gets a line for each split. The y axis is named after the variable's attributes
    `long_name` and `units`, if it has them.

    Args:
        result: a Dataset from `flow.sweep`, `flow.combine` or `flow.collect`.
        name: the variable, such as `"spread"` or `"rmse"`.
        split: the split to draw. The default is the first for a variable with an axis of its own,
            and all of them for any other.
        hue: an axis, such as a grid's, whose labels each get a colour.
        band: `"percentiles"` shades the 10th to the 90th percentile of the seeds, `"confidence"`
            shades Student's 95% interval for their mean, and None shades nothing.
        labels: new names for layers, splits, estimators, variables, the hue and its labels, as in
            `{"hidden_1": "first layer"}`.
        colors: a dict from layers, splits or labels of the hue to their colours. It may also be a
            list of colours, or a colour map such as `"plasma"`.
        legend: whether to put a legend below the panel.
        ax: the axes to draw on. The default is a new figure, one column wide.

    Returns:
        The figure.

    Examples:
        >>> import jax
        >>> from jaxgibbs import datasets, flow, networks, plot
        >>> net, (train, _) = networks.mlp((8, 6, 2)), datasets.load("synthetic")
        >>> found = flow.measure(net, net.init(jax.random.key(0), train[0]), train)
        >>> result = flow.collect({0: found, 5: found})
        >>> result["error"] = (1 - result.accuracy).assign_attrs(long_name="error rate", units="")
        >>> plot.diagnostic_curves(result, "error").axes[0].get_ylabel()
        'error rate'
    """
    _values.check(result, hue)
    own = _values.own_axis(result, name, hue)
    axis = own[0] if own else "split"
    selected = {"split": split} if own or split is not None else {}
    view = View.of(result, axis, hue, band, labels, colors, {name: own}, **selected)
    if "layer" not in result[name].coords:
        view = view.without_layers()
    return _by_epoch(view, name, axis, ax, legend=legend)


def depth_curves(
    result: xr.Dataset,
    name: str = "i_x",
    *,
    step: int | None = None,
    split: str | None = None,
    estimator: str | None = None,
    hue: str | None = None,
    band: Band = "percentiles",
    ceilings: bool = True,
    labels: Labels = None,
    colors: Colors = None,
    legend: bool = True,
    ax: Axes | None = None,
) -> Figure:
    """Draws a quantity or a diagnostic against the layer at one step, as a mean over the seeds.

    The layers come in the result's order. If their names do not fit below the axis, they are
    numbered from 1, and the legend gives the names.

    Args:
        result: a Dataset from `flow.sweep`, `flow.combine` or `flow.collect`.
        name: `"i_x"`, `"i_y"`, `"i_xbar"`, or a diagnostic with one number for each layer.
        step: one of `result.step`, which counts the optimiser's updates. The default is the last.
        split: the split to draw. The default is the first in the result.
        estimator: the estimator to draw. The default is the first in the result.
        hue: an axis whose labels each get a line, such as a grid's, `"split"` or `"step"`.
        band: `"percentiles"` shades the 10th to the 90th percentile of the seeds, `"confidence"`
            shades Student's 95% interval for their mean, and None shades nothing.
        ceilings: whether to draw, dotted, the values that I(X;F) and I(Y;F) cannot pass.
        labels: new names for layers, splits, estimators, variables, the hue and its labels, as in
            `{"hidden_1": "first layer"}`.
        colors: a dict from layers, splits or labels of the hue to their colours. It may also be a
            list of colours, or a colour map such as `"plasma"`.
        legend: whether to put a legend below the panel.
        ax: the axes to draw on. The default is a new figure, one column wide.

    Returns:
        The figure.

    Examples:
        >>> import jax
        >>> from jaxgibbs import datasets, flow, networks, plot
        >>> net, (train, _) = networks.mlp((8, 6, 2)), datasets.load("synthetic")
        >>> found = flow.measure(net, net.init(jax.random.key(0), train[0]), train)
        >>> result = flow.collect({0: found, 5: found})
        >>> figure = plot.depth_curves(result, "i_y", step=5)
        >>> [tick.get_text() for tick in figure.axes[0].get_xticklabels()]
        ['hidden_1', 'hidden_2', 'logits']
    """
    _values.check(result, hue)
    if hue == "layer":
        raise ValueError('The layers lie along the x axis here, so hue cannot be "layer".')
    if name not in (known := [*_values.QUANTITIES, *_values.layer_diagnostics(result)]):
        raise ValueError(f"name must be one of the layers' variables {known}, but is {name!r}.")
    diagnostics = {} if name in _values.QUANTITIES else {name: ["layer"]}
    view = View.of(result, "split", hue, band, labels, colors, diagnostics, step=step, split=split)
    if not diagnostics:
        view = view.at(estimator=estimator)
    if name in ("i_y", "i_xbar"):
        view.require_classes()
    view, panel = view.without(view.gaps(name)), Panel(ax)
    _wording.add_keys(panel.ax, view, [])
    _lines.against_depth(panel.ax, view, name, ceilings=ceilings)
    return _finish(panel, view, name, legend=legend)


def _by_epoch(
    view: View, name: str, axis: str, ax: Axes | None, *, legend: bool, ceilings: bool = False
) -> Figure:
    view, panel = view.without(view.gaps(name)), Panel(ax)
    _lines.against_epoch(panel.ax, view, name, axis, ceilings=ceilings)
    _wording.add_keys(panel.ax, view, [axis])
    return _finish(panel, view, name, legend=legend)


def _finish(panel: Panel, view: View, name: str, *, legend: bool) -> Figure:
    subject, facts = _wording.subject(view, name), _wording.facts(view).values()
    return panel.finish(subject, facts, _wording.caption(view), legend=legend)
