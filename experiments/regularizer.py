"""Does a penalty on I(Xbar;F1) help Lan & Barner's MLP4 to generalise from few examples?

Their reading is that more of it goes with better generalisation, so a negative weight should help.
Every weight runs on the same seeds, so each seed's change in accuracy is a paired comparison.
"""

from typing import Any

import jax
import matplotlib.pyplot as plt
import pandas as pd

from common import records, training
from common.options import parse
from jaxgibbs import flow, information, networks

EXAMPLES = 2000

options = parse(__doc__)
size = options.size(paper=(20, 50))
weights = options.choose([-1, -0.1, -0.01, 0, 0.01, 0.1, 1], quick=[0, 1])


def penalty(variables: Any, layers: networks.Layers, labels: jax.Array, weight: Any) -> jax.Array:
    return weight * information.gibbs(layers["hidden_1"], labels, num_classes=10).i_xbar


rows = []
for data in ("mnist", "fashion_mnist"):
    (x, y), test = options.load(data)
    train = x[:EXAMPLES], y[:EXAMPLES]
    results = training.sweep(
        options,
        f"{data}-penalty",
        training.MLP["MLP4"],
        train,
        size,
        **training.ON_IMAGES,
        penalty=penalty,
        grid={"weight": weights},
        splits={"train": train, "test": test},
        layers=["hidden_1"],
        measure_at=[size.epochs * training.steps_per_epoch(train)],
    ).squeeze(["step", "layer", "estimator"])
    changes = flow.compare(100 * results.accuracy.sel(split="test"), "weight", reference=0)
    for weight in weights:
        result, change = results.sel(weight=weight), changes.sel(weight=weight)
        rows.append(
            {
                "data": data,
                "weight": weight,
                "i_xbar": result.i_xbar.sel(split="train").mean().item(),
                "train_percent": 100 * result.accuracy.sel(split="train").mean().item(),
                "test_percent": 100 * result.accuracy.sel(split="test").mean().item(),
                "change": change.difference.item(),
                "change_95": (change.high - change.difference).item(),
            }
        )
table = pd.DataFrame(rows)

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
labels = [f"{weight:g}" for weight in weights]
for data, found in table.groupby("data", sort=False):
    left.plot(labels, found.i_xbar, "o-", label=data)
    right.errorbar(labels, found.change, found.change_95, fmt="o-", capsize=3)
left.set(xlabel="weight of the penalty", ylabel=r"$I(\bar{X};F_1)$ (bits)")
left.legend()
right.axhline(0, color="0.5", linewidth=0.8)
right.set(xlabel="weight of the penalty", ylabel="change in test accuracy (points)")
records.save_figure(options, "regularizer", figure, f"MLP4 on {EXAMPLES:,} examples", size)
records.save_table(options, "regularizer", table)
