"""Lan & Barner's Figures 13 and 16: I(Xbar;F1) against test accuracy, and three controls.

The paper reads each network once it fits its training set. The controls read them after equal
numbers of steps, compare seeds of one network, and train on random labels.
"""

import math
from collections.abc import Iterator

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from common import records, training
from common.options import Size, parse
from jaxgibbs import datasets, networks

options = parse(__doc__)
SETTINGS = options.choose(slice(None), quick=slice(2))
WIDTHS = {
    "mnist": [(n, n) for n in (32, 64, 128, 256, 512, 1024)],
    "fashion_mnist": [(n, 3 * n // 4, n // 4) for n in (64, 128, 256, 512, 1024, 2048)],
}
EXAMPLES = options.choose((500, 1000, 2000, 4000, 8000, 16_000, 32_000, 60_000), quick=(16, 32))
CONTROL_EXAMPLES, WIDE = options.choose(4000, quick=32), 512
READINGS = {"best fit": "o", "equal steps": "s", "equal epochs": "^"}


def compare(data: str, net: networks.Network, size: Size, wide_size: Size) -> pd.DataFrame:
    (x, y), test = options.load(data)

    def read(
        varied: str,
        value: int,
        net: networks.Network,
        train: datasets.Split,
        size: Size,
        common_epochs: int,
        per_epoch: int = training.steps_per_epoch((x, y)),
    ) -> Iterator[dict]:
        """Trains for `size.epochs` times `per_epoch` steps, however few the examples."""
        own = training.steps_per_epoch(train)
        epochs = np.union1d(np.arange(0, size.epochs, 2), [common_epochs, size.epochs])
        result = training.sweep(
            options,
            f"{data}-{varied}-{value}",
            net,
            train,
            Size(size.seeds, math.ceil(size.epochs * per_epoch / own)),
            **training.ON_IMAGES,
            splits={"train": train, "test": test},
            layers=["hidden_1"],
            measure_at=np.union1d(epochs * own, epochs * per_epoch),
        )
        for seed in range(size.seeds):
            fit, held_out = (result.sel(seed=seed, split=split) for split in ("train", "test"))
            steps = fit.accuracy.idxmax().item(), common_epochs * per_epoch, common_epochs * own
            for reading, step in zip(READINGS, steps, strict=True):
                if reading != "equal epochs" or varied == "examples":
                    yield {
                        "varied": varied,
                        "value": value,
                        "reading": reading,
                        "seed": seed,
                        "epoch": step / own,
                        "last_epoch": result.epoch.max().item(),
                        "accuracy": fit.accuracy.sel(step=step).item(),
                        "test_accuracy": held_out.accuracy.sel(step=step).item(),
                        "i_xbar": fit.i_xbar.sel(step=step).item(),
                    }

    rows = []
    for widths in WIDTHS[data][SETTINGS]:
        model, own_size = networks.mlp((*widths, 10)), size if widths[0] < WIDE else wide_size
        rows += read("width", widths[0], model, (x, y), own_size, wide_size.epochs)
    for count in EXAMPLES:
        rows += read("examples", count, net, (x[:count], y[:count]), size, size.epochs)
    few, many = (x[:CONTROL_EXAMPLES], y[:CONTROL_EXAMPLES]), options.size(paper=(50, 100))
    shuffled = few[0], np.asarray(jax.random.permutation(training.KEY, few[1]))
    rows += read("random-labels", CONTROL_EXAMPLES, net, shuffled, size, size.epochs)
    rows += read(
        "seeds", CONTROL_EXAMPLES, net, few, many, many.epochs, training.steps_per_epoch(few)
    )
    return pd.DataFrame(rows)


def draw(table: pd.DataFrame) -> plt.Figure:
    figure, grid = plt.subplots(2, 3, figsize=(13, 7), layout="constrained")
    labels = {"i_xbar": r"$I(\bar{X};F_1)$ (bits)", "test_accuracy": "test accuracy"}
    widths = table[table.varied == "width"]
    shorter = widths[widths.last_epoch < widths.last_epoch.max()]
    for varied, column in zip(["width", "examples"], grid.T, strict=False):
        for (quantity, label), ax in zip(labels.items(), column, strict=True):
            for reading, rows in table[table.varied == varied].groupby("reading", sort=False):
                by_value = rows.groupby("value")[quantity]
                mean, style = by_value.mean(), f"{READINGS[reading]}-"
                ax.errorbar(mean.index, mean, by_value.std(), fmt=style, capsize=3, label=reading)
            ax.set_xscale("log")
            ax.set_xticks(mean.index, [f"{n / 1000:g}k" if n % 500 == 0 else n for n in mean.index])
            ax.minorticks_off()
            ax.set(xlabel=varied, ylabel=label)
            if varied == "width" and len(shorter):
                span = shorter.value.min() / 1.4, shorter.value.max() * 1.2
                note = f"only {shorter.last_epoch.min():g} epochs"
                ax.axvspan(*span, color="0.92", zorder=0, label=note)
        column[0].set_title(f"By {varied}: mean and standard deviation")
        column[0].legend(fontsize="small")

    fitted, (top, bottom) = table[table.value == CONTROL_EXAMPLES], grid[:, 2]
    seeds = fitted[(fitted.varied == "seeds") & (fitted.reading == "equal steps")]
    top.scatter(seeds.test_accuracy, seeds.i_xbar, s=14)
    top.locator_params(axis="x", nbins=5)
    top.set_title(f"{len(seeds)} seeds, {CONTROL_EXAMPLES:,} examples")
    for index, (reading, marker) in enumerate(list(READINGS.items())[:2]):
        rows = fitted[(fitted.varied != "seeds") & (fitted.reading == reading)]
        bottom.plot(rows.test_accuracy, rows.i_xbar, marker, color=f"C{index}", label=reading)
    bottom.set_title("Random labels (left) and true ones (right)")
    bottom.legend(fontsize="small")
    for ax in (top, bottom):
        ax.set(xlabel=labels["test_accuracy"], ylabel=labels["i_xbar"])
    return figure


for title, data, name, epochs, cpu_epochs in [
    ("Figure 13", "mnist", "MLP4", 300, 100),
    ("Figure 16", "fashion_mnist", "MLP8", 500, 50),
]:
    size = options.size(paper=(50, epochs), cpu=(5, cpu_epochs))
    wide_size = options.size(paper=(50, epochs), cpu=(3, 20))
    table = compare(data, training.MLP[name], size, wide_size)
    sizes = "{} seeds, {} epochs; from width {}, {} and {}".format(*size, WIDE, *wide_size)
    records.save_table(options, f"{data}-generalization", table)
    records.save_figure(options, f"{data}-generalization", draw(table), title, sizes)
