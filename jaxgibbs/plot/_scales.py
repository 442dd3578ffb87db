"""The scales of epochs and of values, with ticks that fit a small panel."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colors import Normalize

_MOST_DECADES = 4


class LogEpochs(NamedTuple):
    """A log scale that reaches down to 0."""

    options: dict[str, Any]
    ticks: list[float]


def log_epochs(epochs: np.ndarray) -> LogEpochs | None:
    """None if the epochs span too little for a log scale."""
    first, last = min(epochs[epochs > 0], default=1), epochs.max()
    if last <= 30 * first:
        return None
    low, high = math.floor(math.log10(first)), math.floor(math.log10(last))
    stride = math.ceil((high - low) / _MOST_DECADES)
    ticks = [10.0**power for power in range(low, high + 1) if power % stride == 0]
    # The stretch from 0 to the first power of ten keeps their two ticks apart.
    return LogEpochs({"linthresh": 10.0**low, "linscale": max(0.4, (high - low) / 6)}, [0, *ticks])


def epoch_norm(epochs: np.ndarray) -> Normalize:
    from matplotlib.colors import Normalize, SymLogNorm

    scale, last = log_epochs(epochs), epochs.max() or 1
    return SymLogNorm(**scale.options, vmin=0, vmax=last) if scale else Normalize(0, last)


def set_epochs(ax: Axes, epochs: np.ndarray) -> None:
    from matplotlib.ticker import FixedLocator

    if scale := log_epochs(epochs):
        ax.set_xscale("symlog", **scale.options)
        ax.xaxis.set_major_locator(FixedLocator(scale.ticks))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.minorticks_off()
    # A variable that is NaN at first still gets the same epochs as the panels beside it.
    ax.update_datalim([(epochs.min(), 0), (epochs.max(), 0)], updatey=False)
    ax.margins(x=0 if np.ptp(epochs) else 0.05)


def set_values(ax: Axes, values: np.ndarray, *, log: bool) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    ax.margins(y=0.09)
    positive = values[values > 0]
    if log and positive.size:
        ax.set_yscale("log")
        if positive.max() < 100 * positive.min():  # too few powers of ten to read values from
            ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            ax.yaxis.set_major_formatter("{x:g}")
            ax.yaxis.set_minor_formatter(NullFormatter())
    elif ax.get_yscale() == "linear":
        ax.ticklabel_format(axis="y", useOffset=False)
