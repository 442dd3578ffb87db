"""Shwartz-Ziv & Tishby's information plane, with tanh and with ReLU as Saxe et al. compare them.

`--patterns` names a .npz archive with their 4,096 patterns of 12 bits as `x`, and the labels as `y`.
"""

import functools
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import xarray as xr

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
        layers=[f"hidden_{depth}" for depth in range(1, len(WIDTHS))],
        estimators=ESTIMATORS,
        baseline=False,
        probes={"gradient": flow.gradient_statistics},
    )


options = parse(__doc__)
data = np.load(options.patterns)
size = options.size(paper=(50, 10_000))
results = {name: swept(options, name, size, data["x"].astype("f"), data["y"]) for name in ("tanh", "relu")}
