"""The layout and the values that Lan & Barner's Figures 8, 9, 12 and 15 share."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import xarray as xr
from matplotlib.figure import Figure

from common import records
from jaxgibbs import plot

QUANTITIES = ["i_x", "i_y", "i_xbar"]


def draw(results: Mapping[str, xr.Dataset]) -> Figure:
    figure, grid = plt.subplots(len(results), 5, figsize=(16, 8.5), layout="constrained")
    for (name, result), (loss, accuracy, *others) in zip(results.items(), grid, strict=True):
        plot.loss_curves(result, legend=False, ax=loss)
        plot.accuracy_curves(result, legend=False, ax=accuracy)
        for quantity, ax in zip(QUANTITIES, others, strict=True):
            plot.information_curves(
                result, quantity, ceilings=quantity == "i_y", legend=False, ax=ax
            )
        for ax in (loss, accuracy, *others):
            ax.set_title(name)
    records.share_legend(figure, grid.flat)
    return figure


def values(result: xr.Dataset) -> xr.Dataset:
    """What is drawn, on the training set, with H(Y), and for images the test accuracy."""
    kept = result[[*QUANTITIES, "loss", "accuracy"]].sel(split="train", estimator="gibbs")
    if "test" in result.split:
        kept["test_accuracy"] = result.accuracy.sel(split="test", drop=True)
        kept["r_with_accuracy"] = xr.corr(kept.i_y, kept.accuracy, "step")
    return kept.reset_coords("h_y")
