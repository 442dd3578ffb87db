"""The information flow of Lan & Barner's MLP1 on synthetic images, or their MLP4 on real ones.

Writes a figure, and a table of the last epoch, to experiments/figures.
"""

import argparse
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import optax

from jaxgibbs import datasets, flow, networks, plot

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", default="synthetic", choices=datasets.NAMES)
parser.add_argument("--directory", help="a folder of IDX files, in place of a download")
parser.add_argument("--epochs", type=int, help="the paper has 1000 for MLP1 and 300 for MLP4")
parser.add_argument("--seeds", type=int, default=50)
parser.add_argument("--output", type=Path, default=Path(__file__).parent / "figures")
options = parser.parse_args()
options.output.mkdir(parents=True, exist_ok=True)

train, test = datasets.load(options.data, options.directory)
if options.data == "synthetic":
    name, learning_rate, batch_size, epochs = "MLP1", 0.01, None, options.epochs or 1000
    net = networks.mlp((8, 6, 2), initializer=jax.nn.initializers.glorot_uniform())
    splits, measure_at = {"train": train}, None
else:
    name, learning_rate, batch_size, epochs = "MLP4", 0.001, 128, options.epochs or 300
    net = networks.mlp((96, 32, 10))
    splits = {"train": train, "test": test}
    # Most of the change happens within the first epoch.
    measure_at = flow.log_steps(epochs * flow.steps_per_epoch(len(train[0]), batch_size), 20)

result = flow.sweep(
    jax.random.key(0),
    net,
    train,
    optimizer=optax.adam(learning_rate),
    epochs=epochs,
    batch_size=batch_size,
    seeds=options.seeds,
    splits=splits,
    measure_at=measure_at,
)

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.9), layout="constrained")
plot.information_plane(result, ax=left)
plot.information_curves(result, "i_x", ax=right)
figure.suptitle(f"{name} on {options.data}, {epochs} epochs")
figure.savefig(options.output / f"flow-{options.data}.png", dpi=100)

last = result[["i_x", "i_y", "i_xbar", "accuracy"]].isel(step=-1, estimator=0, drop=True)
by_layer = last.reset_coords(drop=True).to_dataframe().groupby(["split", "layer"], sort=False)
table = by_layer.agg(["mean", "std"])
table.columns = ["_".join(column) for column in table.columns]
table.to_csv(options.output / f"flow-{options.data}.csv", float_format="%.3f")
