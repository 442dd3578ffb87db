"""MLP4's flow again, with the layers' scale taken out, and with linear probes."""

import functools

import matplotlib.pyplot as plt

from common import records, training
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
    diagnostics={"probe": information.linear_probe},
    measure_at=training.round_steps(size.epochs, training.steps_per_epoch(train)),
)
