"""Shwartz-Ziv & Tishby's information plane, with tanh and with ReLU as Saxe et al. compare them.

`--patterns` names a .npz archive with their 4,096 patterns of 12 bits as `x`, and labels as `y`.
"""

import functools
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import xarray as xr
from matplotlib.figure import Figure

from common import records, training
from common.options import Options, Size, parse
from jaxgibbs import flow, information, networks, plot

WIDTHS, BATCH_SIZE, TRAINING_SHARE = (10, 7, 5, 4, 3, 2), 256, 0.8
ESTIMATORS = {
    # Over tanh's range, these are the paper's 30 bins.
    "bins": functools.partial(information.binned, width=2 / 30),
    "adaptive bins": information.adaptive_binned,
}


def swept(options: Options, name: str, size: Size, x: np.ndarray, y: np.ndarray) -> xr.Dataset:
    rows = np.random.default_rng(0).permutation(len(x))[: int(TRAINING_SHARE * len(x))]
    train, last_step = (x[rows], y[rows]), size.epochs * flow.steps_per_epoch(len(rows), BATCH_SIZE)
    net = networks.mlp(WIDTHS, activation=getattr(jax.nn, name))
    shared: dict[str, Any] = {
        "optimizer": optax.adam(0.0004),
        "batch_size": BATCH_SIZE,
        "measure_at": flow.log_steps(last_step, 60),
    }
    return training.sweep(
        options,
        f"classic-{name}",
        net,
        train,
        size,
        **shared,
        splits={"all": (x, y), "train": train},
        layers=[f"hidden_{depth}" for depth in range(options.choose(1, quick=5), len(WIDTHS))],
        estimators=ESTIMATORS,
        baseline=False,
        probes={"gradient": flow.gradient_statistics},
    )


def draw(results: dict[str, xr.Dataset]) -> Figure:
    figure, grid = plt.subplots(2, 3, figsize=(12, 7), layout="constrained")
    labels = {"i_x": "I(X;T)", "i_y": "I(Y;T)", "ratio": "gradient's mean / its spread"}
    for (name, result), (*planes, gradients) in zip(results.items(), grid, strict=True):
        shown: dict[str, Any] = {"labels": labels, "legend": False}
        for estimator, ax in zip(ESTIMATORS, planes, strict=True):
            plot.information_plane(result, estimator=estimator, join_layers=True, **shown, ax=ax)
            ax.set_title(f"{name}, {estimator}")
        # A network whose units have all died has no gradient, and so no ratio.
        alive = result.sel(seed=result.ratio.notnull().all(("step", "split", "layer")))
        plot.diagnostic_curves(alive, "ratio", split="train", **shown, ax=gradients)
        gradients.axhline(1, color="0.5", linestyle=":")
        gradients.set(title=f"{name}, gradients of {alive.seed.size} seeds", yscale="log")
    records.share_legend(figure, grid[:, 0])
    return figure


def with_ratio(result: xr.Dataset) -> xr.Dataset:
    """The gradient's signal over its noise, for the weights that feed each hidden layer."""
    ratio = (result.gradient_mean / result.gradient_spread).isel(
        gradient_part=slice(-1 - result.layer.size, -1)
    )
    return result.assign(ratio=ratio.drop_vars("gradient_part").rename(gradient_part="layer"))


def values(result: xr.Dataset) -> xr.Dataset:
    kept = result[["i_x", "i_y"]].sel(split="all", drop=True)
    train = result.sel(split="train", drop=True)
    kept["fall"] = kept.i_x.cumulative("step").max() - kept.i_x
    peak = train.ratio.cumulative("step").max()
    return kept.assign(accuracy=train.accuracy, last_ratio=train.ratio, peak_ratio=peak)


options = parse(__doc__)
if options.patterns is None:
    print("The classic plane is left out. To run it, give its data as --patterns.")
else:
    data, size = np.load(options.patterns), options.size(paper=(50, 10_000))
    x, y = data["x"].astype(np.float32), data["y"]
    results = {name: with_ratio(swept(options, name, size, x, y)) for name in ("tanh", "relu")}
    records.save_figure(options, "classic", draw(results), "12-10-7-5-4-3-2", size)
    records.save_curves(options, "classic", {name: values(each) for name, each in results.items()})
