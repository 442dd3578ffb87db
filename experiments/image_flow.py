"""Lan & Barner's Figures 12 and 15: the information flow on MNIST and on Fashion-MNIST."""

from common import flow_panels, records, training
from common.options import parse

options = parse(__doc__)
for title, data, names, size in [
    ("Figure 12", "mnist", ["MLP4", "MLP5", "MLP6"], options.size(paper=(50, 300), cpu=(5, 300))),
    (
        "Figure 15",
        "fashion_mnist",
        ["MLP8", "MLP9", "MLP10"],
        options.size(paper=(50, 500), cpu=(5, 500)),
    ),
]:
    train, test = options.load(data)
    results = {
        name: training.sweep(
            options,
            name,
            training.MLP[name],
            train,
            size,
            **training.ON_IMAGES,
            splits={"train": train, "test": test},
            measure_at=training.round_steps(size.epochs, training.steps_per_epoch(train)),
        )
        for name in names
    }
    records.save_figure(options, f"{data}-flow", flow_panels.draw(results), title, size)
    tables = {name: flow_panels.values(result) for name, result in results.items()}
    records.save_curves(options, f"{data}-flow", tables)
