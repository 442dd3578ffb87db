"""Four estimators on one sweep of Lan & Barner's MLP4, with ceilings and shuffled labels.

Writes a figure, and a table of the last epoch, to experiments/figures.
"""

import argparse
import functools
from pathlib import Path

import jax
import optax

from jaxgibbs import datasets, flow, information, networks, plot

MEASURED_EXAMPLES, BATCH_SIZE = 2000, 128

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--directory", help="a folder of MNIST's IDX files, in place of a download")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--seeds", type=int, default=10)
parser.add_argument("--output", type=Path, default=Path(__file__).parent / "figures")
options = parser.parse_args()
options.output.mkdir(parents=True, exist_ok=True)

train, (x, y) = datasets.load("mnist", options.directory)
last_step = options.epochs * flow.steps_per_epoch(len(train[0]), BATCH_SIZE)
result = flow.sweep(
    jax.random.key(0),
    networks.mlp((96, 32, 10)),
    train,
    optimizer=optax.adam(0.001),
    epochs=options.epochs,
    batch_size=BATCH_SIZE,
    seeds=options.seeds,
    splits={"test": (x[:MEASURED_EXAMPLES], y[:MEASURED_EXAMPLES])},
    estimators={
        "gibbs": information.gibbs,
        "binned": functools.partial(information.binned, bins=30),
        "kde": functools.partial(information.kde, variance=0.1),
        "matrix_renyi": information.matrix_renyi,
    },
    measure_at=flow.log_steps(last_step, 20),
)
plot.estimator_comparison(result).savefig(options.output / "estimators.png", dpi=90)

last = result.isel(step=-1, split=0, drop=True).mean("seed").reset_coords()
columns = ["i_x", "i_x_ceiling", "i_y", "i_y_shuffled", "i_y_ceiling"]
table = last[columns].to_dataframe(dim_order=["estimator", "layer"])
table.to_csv(options.output / "estimators.csv", float_format="%.3f")
