"""Figures of a posterior's predictions."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs import posterior
from jaxgibbs._core import _checks
from jaxgibbs.plot import _layout, _text
from jaxgibbs.plot._appearance import Appearance, Colors, Labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_REGRESSIONS = posterior.RegressionPrediction, posterior.RegressionMixture
_SQUARE_SIDE = 2.3 * _layout.INCH


def reliability(
    predictions: Any,
    targets: Any,
    *,
    bins: int = 15,
    ignore_label: int | None = None,
    labels: Labels = None,
    colors: Colors = None,
    legend: bool = True,
    ax: Axes | None = None,
) -> Figure:
    """Draws how often predictions come true, against how often they claim to.

    Calibrated predictions lie on the diagonal, and the legend gives each one's calibration error.
    For classes, a marker's area grows with the examples in its bin, since a small bin is noisy.

    Args:
        predictions: a prediction that `posterior.scores` takes, or a dict of them by name.
        targets: the true labels or targets of the predicted examples.
        bins: the number of bins of confidence, or for a regression, of levels of the interval.
        ignore_label: a target that does not count, such as that of padding.
        labels: new names for the predictions, as in `{"map": "plain network"}`.
        colors: a dict from the predictions' names to their colours, a list, or a colour map.
        legend: whether to put a legend below the panel.
        ax: the axes to draw on. The default is a new figure, one column wide.

    Returns:
        The figure.

    Examples:
        >>> import numpy as np
        >>> from jaxgibbs import plot, posterior
        >>> logs = np.log(np.float32([[0.9, 0.1], [0.1, 0.9], [0.6, 0.4], [0.4, 0.6]]))
        >>> prediction = posterior.ClassPrediction(logs, np.zeros_like(logs), logs)
        >>> figure = plot.reliability({"mine": prediction}, [0, 0, 0, 1], bins=4)
        >>> figure.axes[0].get_legend().get_texts()[0].get_text()
        'mine: 0.400'
    """
    named = predictions if isinstance(predictions, Mapping) else {"prediction": predictions}
    if not named:
        raise ValueError("predictions is empty.")
    curves = {
        name: posterior.reliability(each, targets, bins=bins, ignore_label=ignore_label)
        for name, each in named.items()
    }
    of_classes = not isinstance(next(iter(named.values())), _REGRESSIONS)
    appearance = Appearance(labels, colors, "prediction")
    palette = appearance.colors("prediction", list(curves))
    panel = _layout.Panel(ax, _SQUARE_SIDE)
    ax = panel.ax
    ax.plot([0, 1], [0, 1], color="0.5", linestyle=":", zorder=0)
    for (name, curve), color in zip(curves.items(), palette, strict=True):
        claimed, observed, share = np.array(curve)[:, np.asarray(curve.share) > 0]
        error = posterior.scores(
            named[name], targets, bins=bins, ignore_label=ignore_label
        ).calibration_error
        label = _text.literal(f"{appearance.name(name)}: {error:.3f}")
        ax.plot(claimed, observed, color=color, linewidth=1.2, label=label, gid="prediction")
        ax.scatter(claimed, observed, s=3 + 120 * share, color=color, alpha=0.6, clip_on=False)
    # A little past 1, so that the large marker of the surest bin stays clear of the title.
    ax.set(xlim=(0, 1.04), ylim=(0, 1.04))
    ax.set_xlabel("confidence" if of_classes else "level of the central interval")
    ax.set_ylabel("accuracy" if of_classes else "share of targets inside")
    panel.finish("Reliability of the predictions", [], "calibration error", legend=legend)
    ax.set_aspect("equal")
    return panel.figure


def regression_band(
    x: Any,
    prediction: Any,
    *,
    data: tuple[Any, Any] | None = None,
    output: int = 0,
    level: float = 0.95,
    labels: Labels = None,
    colors: Colors = None,
    legend: bool = True,
    ax: Axes | None = None,
) -> Figure:
    """Draws the predicted mean along one input, with central intervals around it.

    The inner band is the interval for the network's output. The outer one adds the noise, and is
    the interval for a new target.

    Args:
        x: one number for each predicted example, in any order.
        prediction: what `posterior.predict` or `posterior.mixture` returns for a regression.
        data: inputs and targets to draw as points.
        output: which of the network's outputs to draw, counted from 0.
        level: the probability that each interval holds.
        labels: new names for `"mean"`, `"the output"`, `"a new target"` and `"data"` in the legend,
            and for `"input"` and `"output"` on the axes.
        colors: a dict or a list with the colours of `"mean"`, which the bands share, and `"data"`.
        legend: whether to put a legend below the panel.
        ax: the axes to draw on. The default is a new figure, one column wide.

    Returns:
        The figure.

    Examples:
        >>> import numpy as np
        >>> from jaxgibbs import plot, posterior
        >>> x = np.linspace(-1, 1, 20)[:, None]
        >>> prediction = posterior.RegressionPrediction(np.sin(x), 0.1 * x**2, 0.01)
        >>> plot.regression_band(x, prediction, labels={"input": "time"}).axes[0].get_xlabel()
        'time'
    """
    if not isinstance(prediction, _REGRESSIONS):
        raise TypeError(
            'prediction must come from a posterior with likelihood="gaussian", '
            f"but is of type {type(prediction).__name__}."
        )
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, but is {level}.")
    if prediction.mean.ndim != 2:
        raise ValueError(f"prediction has shape {prediction.mean.shape}, not (examples, outputs).")
    examples, outputs = prediction.mean.shape
    if _checks.whole_number(output, "output", minimum=0) >= outputs:
        raise ValueError(f"output is {output}, but the network has only {outputs}.")
    x = _columns(x, "x", examples, 1)[:, 0]
    if data is not None:
        inputs = _columns(data[0], "The inputs in data", len(data[0]), 1)
        targets = _columns(data[1], "The targets in data", len(inputs), outputs)

    order = np.argsort(x)
    mean, variance = (np.asarray(each)[order, output] for each in prediction[:2])
    width = statistics.NormalDist().inv_cdf((1 + level) / 2)
    appearance = Appearance(labels, colors, "regression")
    color, *of_data = appearance.colors(
        "regression", ["mean"] if data is None else ["mean", "data"]
    )
    panel = _layout.Panel(ax)
    ax = panel.ax

    def label(name: str, default: str | None = None) -> str:
        return _text.literal(appearance.name(name, default))

    ax.plot(x[order], mean, color=color, linewidth=1.2, label=label("mean"))
    own_noise = np.broadcast_to(prediction.noise_variance, outputs)[output]
    bands = [("the output", 0.0, 0.35), ("a new target", own_noise, 0.15)]
    for name, noise, opacity in bands:
        reach = width * np.sqrt(variance + noise)
        style: dict[str, Any] = {"color": color, "alpha": opacity, "linewidth": 0}
        ax.fill_between(x[order], mean - reach, mean + reach, label=label(name), **style)
    if data is not None:
        ax.scatter(inputs[:, 0], targets[:, output], s=4, color=of_data[0], label=label("data"))
    ax.set(xlabel=label("input"), ylabel=label("output", f"output {output}" * (outputs > 1)))
    return panel.finish("Predictions", [], f"{100 * level:g}% intervals", legend=legend)


def _columns(value: Any, name: str, rows: int, columns: int) -> np.ndarray:
    array = np.asarray(_checks.real_rows(value, name))
    if len(array) != rows or array.size != rows * columns:
        raise ValueError(f"{name} must have shape {(rows, columns)}, not {array.shape}.")
    return array.reshape(rows, columns)
