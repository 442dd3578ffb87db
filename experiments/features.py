"""Lan & Barner's Figures 6 and 7 and Tables 1 to 3: MLP1's features, and their Gibbs measure.

The tables are computed twice: from the linear outputs that Table 1 prints, and from our seeds'.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import stats

from common import records, training
from common.options import parse
from jaxgibbs import datasets, information

TABLE_1 = np.array(
    [
        [45.3, 215.7, 206.2, -62.7, -222.9, 137.1, -202.5, -171.6],
        [-53.5, -217.7, -208.4, 69.0, 224.8, -134.6, 204.1, 171.3],
        [219.4, 54.9, 78.9, -211.3, -37.4, 153.6, -106.6, -116.4],
        [-219.0, -55.9, -81.6, 208.0, 41.3, -159.6, 111.8, 122.1],
    ]
)
ACTIVATIONS = {
    "linear": jax.nn.identity,
    "ReLU": jax.nn.relu,
    "tanh": jax.nn.tanh,
    "sigmoid": jax.nn.sigmoid,
}
IMAGES, UNITS = [f"Image{i}" for i in range(4)], [f"unit_{i}" for i in range(1, 9)]

options = parse(__doc__)
size = options.size(paper=(50, 1000))
train, _ = datasets.load("synthetic")
images, labels = train[0][:4], train[1][:4]
result, variables = training.sweep(
    options,
    "MLP1",
    training.MLP["MLP1"],
    train,
    size,
    **training.ON_SYNTHETIC,
    return_variables=True,
)
accuracy = result.accuracy.sel(split="train").isel(step=-1).values
first_layer = jax.device_get(variables["params"]["Dense_0"])
outputs = images.reshape(4, -1) @ first_layer["kernel"] + first_layer["bias"][:, None]

summaries, measures = [], []
for seed, linear in [("paper", TABLE_1), *enumerate(outputs)]:
    for name, activation in ACTIVATIONS.items():
        activations = activation(linear)
        measure = np.exp(information.gibbs_log_probs(activations))
        found = information.gibbs(activations, labels)
        summaries.append(
            {
                "activation": name,
                "seed": seed,
                "epoch": None if seed == "paper" else size.epochs,
                "accuracy": 1.0 if seed == "paper" else float(accuracy[seed]),
                "h_f_given_image0": stats.entropy(measure[0], base=2),
                "h_f": stats.entropy(measure.mean(axis=0), base=2),
                "i_x": float(found.i_x),
                "i_y": float(found.i_y),
            }
        )
        if seed in ("paper", 0):
            rows = zip([*IMAGES, "all"], [*measure, measure.mean(axis=0)], strict=True)
            measures += [(seed, name, image, *row.round(4)) for image, row in rows]
measures = pd.DataFrame(measures, columns=["seed", "activation", "image", *UNITS])
records.save_table(options, "features", measures)
records.save_table(options, "features-seeds", pd.DataFrame(summaries))

figure = plt.figure(figsize=(12, 8), layout="constrained")
parts = figure.subfigures(4, height_ratios=[1, 1, 1.25, 1.25])
parts[0].suptitle("The synthetic images")
for ax, name, image, label in zip(parts[0].subplots(1, 4), IMAGES, images, labels, strict=True):
    ax.imshow(image, cmap="gray")
    ax.set(xlabel=f"{name}, label {label}", xticks=[], yticks=[])
parts[1].suptitle("The first layer's weights, seed 0")
weights = first_layer["kernel"][0].T.reshape(-1, 32, 32)
for unit, (ax, feature) in enumerate(zip(parts[1].subplots(1, 8), weights, strict=True), start=1):
    ax.imshow(feature, cmap="RdBu_r", vmin=-abs(weights).max(), vmax=abs(weights).max())
    ax.set(xlabel=f"unit {unit}", xticks=[], yticks=[])
for part, seed, source in [(parts[2], 0, "seed 0"), (parts[3], "paper", "the paper's Table 1")]:
    part.suptitle(f"The Gibbs measure, from {source}")
    axes = part.subplots(1, 4, sharey=True)
    for ax, name in zip(axes, ACTIVATIONS, strict=True):
        shown = measures[(measures.seed == seed) & (measures.activation == name)]
        mesh = ax.imshow(shown[UNITS], vmin=0, vmax=1, cmap="Blues", aspect="auto")
        ax.set(xlabel=f"unit, with {name}")
        ax.set_xticks(range(8), range(1, 9))
        ax.set_yticks(range(5), shown.image)
    part.colorbar(mesh, ax=axes, label="probability", pad=0.01)
records.save_figure(options, "features", figure, "Figures 6 and 7, Tables 1 to 3", size)
