"""Lan & Barner's Figures 8 and 9: the information flow in MLP1, MLP2 and MLP3."""

import jax
import matplotlib.pyplot as plt

from common import flow_panels, records, training
from common.options import parse
from jaxgibbs import datasets, networks, plot

options = parse(__doc__)
size = options.size(paper=(50, 1000))
train, _ = datasets.load("synthetic")
nets = {name: training.MLP[name] for name in ("MLP1", "MLP2", "MLP3")}
# The paper does not give the weights' range, which decides where the information starts.
tenth_of_glorot = jax.nn.initializers.variance_scaling(0.01, "fan_avg", "uniform")
control = {"MLP1-small-weights": networks.mlp((8, 6, 2), initializer=tenth_of_glorot)}
results = {
    name: training.sweep(options, name, net, train, size, **training.ON_SYNTHETIC)
    for name, net in (nets | control).items()
}
figure = flow_panels.draw({name: results[name] for name in nets})
records.save_figure(options, "synthetic-flow", figure, "Figures 8 and 9", size)

tables = {}
for name, result in results.items():
    table = flow_panels.values(result).sel(step=training.round_steps(size.epochs, 1))
    informed = result.i_y.sel(split="train", layer="logits", estimator="gibbs", drop=True) > 0.99
    tables[name] = table.assign(informed_at=result.epoch.where(informed).min("step"))
records.save_curves(options, "synthetic-flow", tables, start=True)

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
plot.information_plane(results["MLP1"], ax=left)
plot.information_curves(results["MLP1"], "i_x", ax=right)
records.save_figure(options, "information-plane", figure, "MLP1 on synthetic images", size)
