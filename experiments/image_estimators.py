"""Four estimators on one sweep of Lan & Barner's MLP4, with ceilings and shuffled labels."""

import functools

from common import records, training
from common.options import parse
from jaxgibbs import flow, information, plot

MEASURED_EXAMPLES = 2000

options = parse(__doc__)
size = options.size(paper=(10, 10))
train, (x, y) = options.load("mnist")
result = training.sweep(
    options,
    "MLP4-estimators",
    training.MLP["MLP4"],
    train,
    size,
    **training.ON_IMAGES,
    splits={"test": (x[:MEASURED_EXAMPLES], y[:MEASURED_EXAMPLES])},
    estimators={
        "gibbs": information.gibbs,
        "binned": functools.partial(information.binned, bins=30),
        "kde": functools.partial(information.kde, variance=0.1),
        "matrix_renyi": information.matrix_renyi,
    },
    measure_at=flow.log_steps(size.epochs * training.steps_per_epoch(train), 20),
)
figure = plot.estimator_comparison(result)
records.save_figure(options, "image-estimators", figure, "MLP4 on MNIST's test images", size)

last = result.isel(step=-1, split=0, drop=True).mean("seed").reset_coords()
columns = ["i_x", "i_x_ceiling", "i_y", "i_y_shuffled", "i_y_ceiling"]
table = last[columns].to_dataframe(dim_order=["estimator", "layer"])
records.save_table(options, "image-estimators", table.reset_index())
