"""Lan & Barner's Figure 14: do trained weights meet the conditions for i.i.d. units?"""

import functools

import jax
import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

from common import records, training
from common.options import parse
from jaxgibbs import information, networks, plot

DEPTHS = (2, 3)


def dense(variables: networks.Variables, depth: int) -> dict[str, jax.Array]:
    return variables["params"][f"Dense_{depth - 1}"]


def conditions(
    depth: int, variables: networks.Variables, layers: networks.Layers, labels: jax.Array
) -> information.WeightConditions:
    return information.weight_conditions(layers[f"hidden_{depth - 1}"], **dense(variables, depth))


options = parse(__doc__)
size = options.size(paper=(50, 300), cpu=(5, 100))
train, _ = options.load("fashion_mnist")
net = networks.mlp((512, 256, 128, 10), activation=jax.nn.sigmoid)
result, of_all_seeds = training.sweep(
    options,
    "weight-conditions",
    net,
    train,
    size,
    **training.ON_IMAGES,
    layers=["logits"],
    probes={f"hidden_{depth}": functools.partial(conditions, depth) for depth in DEPTHS},
    measure_at=training.round_steps(size.epochs, 1) * training.steps_per_epoch(train),
    return_variables=True,
)
variables = training.of_seed(of_all_seeds, 0)

layers, fields = [f"hidden_{depth}" for depth in DEPTHS], information.WeightConditions._fields
measured = result.sel(split="train", layer="logits", drop=True)
table = measured[["accuracy"]].assign_coords(layer=layers)
for field in fields:
    table[field] = xr.concat([measured[f"{layer}_{field}"] for layer in layers], table.layer)
records.save_curves(options, "weight-conditions", {"784-512-256-128-10": table}, start=True)

figure, grid = plt.subplots(2, 4, figsize=(15, 7), layout="constrained")
for depth, layer, (matrix, line, *curves) in zip(DEPTHS, layers, grid, strict=True):
    kernel, bias = (np.asarray(dense(variables, depth)[name]) for name in ("kernel", "bias"))
    overlaps = np.where(np.eye(len(bias)), np.nan, abs(kernel.T @ kernel))
    figure.colorbar(matrix.imshow(overlaps), label="overlap")
    matrix.set(title=f"{layer}, seed 0", xlabel="unit", ylabel="unit")

    sums = kernel.sum(axis=0)
    gaps = [np.subtract.outer(values, values).ravel() for values in (sums, bias)]
    line.plot(*gaps, ",", color="0.6")
    last = table.sel(seed=0, layer=layer).isel(step=-1)
    for field, color in [("slope", "k"), ("required_slope", "C3")]:
        slope = last[field].item()
        line.axline((0, 0), slope=slope, color=color, label=f"{field}: {slope:.2g}")
    line.set(xlabel="difference of summed weights", ylabel="difference of biases")
    line.set_title(f"{layer}, seed 0")
    line.legend(fontsize="small", loc="upper right")

    for field, ax in zip(["overlap", "cosine"], curves, strict=True):
        plot.diagnostic_curves(result, f"{layer}_{field}", ax=ax)
        ax.set(title=layer, ylabel=f"mean {field}", ylim=0)
accuracy = table.accuracy.isel(step=-1).mean().item()
title = f"Figure 14, at {accuracy:.1%} training accuracy"
records.save_figure(options, "weight-conditions", figure, title, size)
