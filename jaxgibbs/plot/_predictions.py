"""Figures of a posterior's predictions."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs import posterior
from jaxgibbs._core import _checks
from jaxgibbs.plot import _style

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_REGRESSIONS = posterior.RegressionPrediction, posterior.RegressionMixture


def reliability(
    predictions: Any,
    targets: Any,
    *,
    bins: int = 15,
    ignore_label: int | None = None,
    ax: Axes | None = None,
) -> Figure:
    """How often predictions come true, against how often they claim to. Honest ones lie on y = x.

    For classes, a marker's area grows with the examples in its bin, since a small bin is noisy.

    Args:
        predictions: one that `posterior.scores` takes, or a dict of them by name.
        targets: the labels or targets of their inputs.
        ignore_label: a target that does not count.
    """
    named = predictions if isinstance(predictions, Mapping) else {"prediction": predictions}
    if not named:
        raise ValueError("predictions is empty.")
    curves = {
        name: posterior.reliability(each, targets, bins=bins, ignore_label=ignore_label)
        for name, each in named.items()
    }
    of_classes = not isinstance(next(iter(named.values())), _REGRESSIONS)
    figure, ax = _style.axes(ax)
    ax.plot([0, 1], [0, 1], color="0.5", linestyle=":", zorder=0)
    for (name, curve), color in zip(curves.items(), _style.colors(len(curves)), strict=True):
        claimed, observed, share = np.array(curve)[:, np.asarray(curve.share) > 0]
        error = posterior.scores(
            named[name], targets, bins=bins, ignore_label=ignore_label
        ).calibration_error
        ax.plot(claimed, observed, color=color, label=_style.literal(f"{name}: {error:.3f}"))
        ax.scatter(claimed, observed, s=6 + 250 * share, color=color, alpha=0.6, clip_on=False)
    ax.set(xlim=(0, 1), ylim=(0, 1), aspect="equal")
    ax.set_xlabel("confidence" if of_classes else "level of the central interval")
    ax.set_ylabel("accuracy" if of_classes else "share of targets inside")
    _style.legend(ax, "calibration error")
    return figure


def regression_band(
    x: Any,
    prediction: Any,
    *,
    data: tuple[Any, Any] | None = None,
    output: int = 0,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Figure:
    """The predicted mean along one input, with central intervals for it and for a new target.

    Args:
        x: one number for each predicted example, in any order.
        data: inputs and targets to draw as points.
        output: which of the network's outputs.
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
    figure, ax = _style.axes(ax)
    ax.plot(x[order], mean, color="C0", label="mean")
    own_noise = np.broadcast_to(prediction.noise_variance, outputs)[output]
    bands = [("the output", 0.0, 0.35), ("a new target", own_noise, 0.15)]
    for name, noise, opacity in bands:
        reach = width * np.sqrt(variance + noise)
        style: dict[str, Any] = {"color": "C0", "alpha": opacity, "linewidth": 0}
        ax.fill_between(x[order], mean - reach, mean + reach, label=name, **style)
    if data is not None:
        ax.scatter(inputs[:, 0], targets[:, output], s=8, color="black", label="data")
    ax.set(xlabel="input", ylabel="output" if outputs == 1 else f"output {output}")
    _style.legend(ax, f"{100 * level:g}% intervals")
    return figure


def _columns(value: Any, name: str, rows: int, columns: int) -> np.ndarray:
    array = np.asarray(_checks.real_rows(value, name))
    if len(array) != rows or array.size != rows * columns:
        raise ValueError(f"{name} must have shape {(rows, columns)}, not {array.shape}.")
    return array.reshape(rows, columns)
