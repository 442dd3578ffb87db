"""MLP4's flow again, with the layers' scale taken out, and with linear probes."""

import functools

import matplotlib.pyplot as plt

from common import flow_panels, records, training
from common.options import parse
from jaxgibbs import information, plot

MEASURED = 10_000

options = parse(__doc__)
size = options.size(paper=(50, 300), cpu=(5, 300))
train, test = options.load("mnist")
splits = {"train": train, "test": test}
result = training.sweep(
    options,
    "MLP4-scale",
    training.MLP["MLP4"],
    train,
    size,
    **training.ON_IMAGES,
    splits={name: (x[:MEASURED], y[:MEASURED]) for name, (x, y) in splits.items()},
    estimators={
        "gibbs": information.gibbs,
        "scale-free": functools.partial(information.gibbs, temperature="spread"),
    },
    layers=options.choose(None, quick=["hidden_1", "logits"]),
    diagnostics={"probe": information.linear_probe},
    measure_at=training.round_steps(size.epochs, training.steps_per_epoch(train)),
)

figure, grid = plt.subplots(3, 3, figsize=(10, 8), layout="constrained")
for estimator, row in zip(result.estimator.values, grid, strict=False):
    for quantity, ax in zip(flow_panels.QUANTITIES, row, strict=True):
        shown = {"estimator": estimator, "ceilings": quantity == "i_y"}
        plot.information_curves(result, quantity, **shown, legend=False, ax=ax)
plot.diagnostic_curves(result, "spread", legend=False, ax=grid[2, 0])
for split, ax in zip(splits, grid[2, 1:], strict=True):
    plot.diagnostic_curves(result, "probe_i_y", split=split, legend=False, ax=ax)
records.share_legend(figure, grid.flat)
records.save_figure(options, "scale", figure, "MLP4 on MNIST", size)
values = result[[*flow_panels.QUANTITIES, "spread", "probe_i_y"]].sel(split="train")
values["test_probe_i_y"] = result.probe_i_y.sel(split="test", drop=True)
records.save_curves(options, "scale", {"MLP4": values}, start=True)
