"""Lan & Barner's Figure 2: how alike two images' activations are, layer by layer."""

import functools

import jax
import matplotlib.pyplot as plt
import numpy as np

from common import records, training
from common.options import parse
from jaxgibbs import information, networks

PER_LABEL, LAYERS = 500, ["hidden_1", "hidden_2", "softmax", "logits"]
PAIRS = information.Correlations._fields
KINDS = {
    "signed": information.correlations,
    "absolute": functools.partial(information.correlations, absolute=True),
}

options = parse(__doc__)
size = options.size(paper=(50, 200), cpu=(5, 200))
train, (x, y) = options.load("mnist")
by_label = np.concatenate([np.flatnonzero(y == label)[:PER_LABEL] for label in range(10)])
x, y = x[by_label], y[by_label]

net = training.with_softmax(networks.mlp((128, 64, 10), activation=jax.nn.sigmoid))
result, of_all_seeds = training.sweep(
    options,
    "correlations",
    net,
    train,
    size,
    **training.ON_IMAGES,
    splits={"test": (x, y)},
    layers=LAYERS,
    diagnostics=KINDS,
    measure_at=training.round_steps(size.epochs, 1) * training.steps_per_epoch(train),
    return_variables=True,
)
variables = training.of_seed(of_all_seeds, 0)
activations = {"input": x, **net.apply(variables, x)}

table = result[[f"{kind}_{pairs}" for kind in KINDS for pairs in PAIRS]].sel(split="test")
table = table.reindex(layer=["input", *LAYERS])
for kind, correlations in KINDS.items():
    for pairs, value in correlations(x, y)._asdict().items():
        table[f"{kind}_{pairs}"].loc[{"layer": "input"}] = float(value)
records.save_curves(options, "correlations", {"784-128-64-10": table})

figure, grid = plt.subplots(2, 5, figsize=(16, 6.6), sharey="row", layout="constrained")
for layer, (top, bottom) in zip(table.layer.values, grid.T, strict=True):
    mesh = top.imshow(abs(information.correlation_matrix(activations[layer])), vmin=0, vmax=1)
    top.set(title=f"{layer}, seed 0", xlabel="image, in order of label")
    for kind, style in zip(KINDS, ["-", "--"], strict=True):
        for pairs, color in zip(PAIRS, ["C0", "C1"], strict=True):
            values, label = table[f"{kind}_{pairs}"].sel(layer=layer), f"{pairs} labels, {kind}"
            bottom.plot(table.epoch, values.mean("seed"), style, color=color, label=label)
            band = values.quantile([0.1, 0.9], "seed")
            bottom.fill_between(table.epoch, *band, color=color, alpha=0.2, linewidth=0)
    bottom.set_xscale("symlog", linthresh=1, linscale=0.4)
    bottom.set(xlabel="epoch", xlim=(0, size.epochs))
figure.colorbar(mesh, ax=grid[0], label="absolute correlation", pad=0.01)
grid[1, 0].set_ylabel("mean correlation")
grid[1, 0].legend(fontsize="small")
records.save_figure(options, "correlations", figure, "Figure 2", size)
