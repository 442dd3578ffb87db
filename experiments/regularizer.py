"""Does a penalty on I(Xbar;F1) help Lan & Barner's MLP4 to generalise from few examples?

Their reading is that more of it goes with better generalisation, so a negative weight should help.
Every weight runs on the same seeds, so each seed's change in accuracy is a paired comparison.
"""

import argparse
import csv
import functools
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
import optax
from scipy import stats

from jaxgibbs import datasets, flow, information, networks

EXAMPLES = 2000
NET, ADAM = networks.mlp((96, 32, 10)), optax.adam(0.001)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="*", default=["mnist", "fashion_mnist"])
parser.add_argument("--weights", type=float, nargs="+", default=[-1, -0.1, -0.01, 0.01, 0.1, 1])
parser.add_argument("--epochs", type=int, default=50)
parser.add_argument("--seeds", type=int, default=20)
parser.add_argument("--output", type=Path, default=Path(__file__).parent / "figures")
options = parser.parse_args()
options.output.mkdir(parents=True, exist_ok=True)


def penalty(weight: float, variables: Any, layers: networks.Layers, labels: jax.Array) -> jax.Array:
    return weight * information.gibbs(layers["hidden_1"], labels, num_classes=10).i_xbar


def last_epoch(weight: float, train: Any, test: Any) -> Any:
    return flow.sweep(
        jax.random.key(0),
        NET,
        train,
        optimizer=ADAM,
        epochs=options.epochs,
        batch_size=128,
        seeds=options.seeds,
        penalty=functools.partial(penalty, weight) if weight else None,
        splits={"train": train, "test": test},
        layers=["hidden_1"],
        measure_at=[options.epochs * flow.steps_per_epoch(len(train[0]), 128)],
        progress=False,
    ).squeeze(["step", "layer", "estimator"])


rows, weights = [], sorted({0, *options.weights})
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.7), layout="constrained")
for name in options.data:
    (x, y), test = datasets.load(name)
    results = {weight: last_epoch(weight, (x[:EXAMPLES], y[:EXAMPLES]), test) for weight in weights}
    found = []
    for weight, result in results.items():
        change = 100 * (result.accuracy - results[0].accuracy).sel(split="test").values
        row = {
            "i_xbar": result.i_xbar.sel(split="train").mean().item(),
            "train_percent": 100 * result.accuracy.sel(split="train").mean().item(),
            "test_percent": 100 * result.accuracy.sel(split="test").mean().item(),
            "change": change.mean(),
            "change_95": stats.t.ppf(0.975, len(change) - 1) * stats.sem(change),
        }
        found.append(row)
        rows.append({"data": name, "weight": weight} | {k: f"{v:.3f}" for k, v in row.items()})
    column = {key: [row[key] for row in found] for key in found[0]}
    labels = [f"{weight:g}" for weight in weights]
    left.plot(labels, column["i_xbar"], "o-", label=name)
    right.errorbar(labels, column["change"], column["change_95"], fmt="o-", capsize=3)

left.set(xlabel="weight of the penalty", ylabel=r"$I(\bar{X};F_1)$ (bits)")
left.legend()
right.axhline(0, color="0.5", linewidth=0.8)
right.set(xlabel="weight of the penalty", ylabel="change in test accuracy (points)")
figure.savefig(options.output / "regularizer.png", dpi=100)
with (options.output / "regularizer.csv").open("w", newline="") as file:
    writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
