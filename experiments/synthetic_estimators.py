"""Lan & Barner's Figures 10 and 11: bins, KDE and Gibbs on MLP1 and MLP2."""

import functools

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

from common import records, training
from common.options import parse
from jaxgibbs import datasets, information, plot

# The paper gives no settings. The figure has the first three, and the tables have coarser ones too.
ESTIMATORS = {
    "30 bins": functools.partial(information.binned, bins=30),
    "KDE variance 0.1": functools.partial(information.kde, variance=0.1),
    "Gibbs": information.gibbs,
    "5 bins": functools.partial(information.binned, bins=5),
    "KDE variance 1": functools.partial(information.kde, variance=1.0),
}


def with_papers_output(result: xr.Dataset) -> xr.Dataset:
    """One output layer: the logits for Gibbs, and their softmax for the others."""
    renamed = [
        result.drop_sel(layer=other).assign_coords(layer=["hidden_1", "hidden_2", "output"])
        for other in ("softmax", "logits")
    ]
    quantities = ["i_x", "i_y", "i_xbar", "i_y_shuffled"]
    return renamed[0].assign(
        xr.where(result.estimator == "Gibbs", *(r[quantities] for r in renamed))
    )


def measure(name: str, network: str, train: datasets.Split) -> xr.Dataset:
    result = training.sweep(
        options,
        f"{name}-estimators",
        training.with_softmax(training.MLP[network]),
        train,
        size,
        **training.ON_SYNTHETIC,
        estimators=ESTIMATORS,
        measure_at=training.round_steps(size.epochs, 1),
    )
    return with_papers_output(result)


def values(result: xr.Dataset) -> xr.Dataset:
    table = result[["i_x", "i_y", "i_y_shuffled", "loss"]].sel(split="train")
    informed = table.i_y.sel(layer="output", drop=True) > 0.99
    arrival = informed & (informed.cumsum("step") == 1)
    return table.assign(loss_when_informed=table.loss.where(arrival).max("step"))


options = parse(__doc__)
size = options.size(paper=(50, 1000))
(x, y), _ = datasets.load("synthetic")
results = {name: measure(name, name, (x, y)) for name in ("MLP1", "MLP2")}

figure, grid = plt.subplots(4, 4, figsize=(14, 11), layout="constrained")
for (name, result), rows in zip(results.items(), grid.reshape(2, 2, 4), strict=True):
    for (first, *others), curves, quantity in zip(
        rows, [plot.loss_curves, plot.accuracy_curves], ["i_x", "i_y"], strict=True
    ):
        curves(result, legend=False, ax=first)
        first.set_title(name)
        for estimator, ax in zip(ESTIMATORS, others, strict=False):
            plot.information_curves(result, quantity, estimator=estimator, legend=False, ax=ax)
            ax.set_title(f"{name}, {estimator}")
records.share_legend(figure, grid.flat)
records.save_figure(options, "synthetic-estimators", figure, "Figures 10 and 11", size)

# The paper does not give the ramp's height, which decides how much its noise matters.
noise = np.sqrt(0.1) * np.random.default_rng(0).standard_normal(x.shape, np.float32)
results["MLP1-noisy"] = measure("MLP1-noisy", "MLP1", (x + noise, y))
tables = {name: values(result) for name, result in results.items()}
records.save_curves(options, "synthetic-estimators", tables)
