"""Asadi & Abbe's MNIST run (Chaining Meets Chain Rule, 2020), with Langevin dynamics.

Their network is 784-100-10 with ReLU and a softmax. Its energy is the mean squared distance from
the one-hot label, at the temperatures 1e-6 and 2e-6. Their prior is flat, and ours has variance 1.
"""

import time
import warnings

import jax
import numpy as np
import pandas as pd

from common import records
from common.options import parse
from jaxgibbs import multiscale, networks, posterior

FINEST, COARSER = 1e-6, 2e-6

options = parse(__doc__)
train, test = ((x, np.eye(10, dtype=np.float32)[y]) for x, y in options.load("mnist"))
mlp = networks.mlp((100, 10))
net = mlp._replace(
    apply=lambda v, x: networks.Layers(logits=jax.nn.softmax(mlp.apply(v, x)["logits"]))
)
key, epochs = jax.random.key(0), options.epochs or options.choose(300, quick=70)
began = time.monotonic()
with warnings.catch_warnings(action="ignore", category=multiscale.MixingWarning):
    post = posterior.langevin(
        key,
        net,
        net.init(key, train[0][:1]),
        train,
        likelihood="gaussian",
        noise_variance=len(train[0]) / 2,  # which makes the summed loss that mean
        temperature=FINEST,
        alpha=COARSER / (FINEST + COARSER),
        epochs=epochs,
        batch_size=500,
        chains=2,
        draws=10,
    )
seconds, chains = time.monotonic() - began, post.chains
drawn = posterior.sample(key, post, 20)
row = {"epochs": epochs, "seconds": round(seconds)}
for name, (x, y) in {"train": train, "test": test}.items():
    outputs = jax.lax.map(lambda variables, x=x: net.apply(variables, x)["logits"], drawn)
    row[f"{name}_loss"] = float(((outputs - y[None]) ** 2).sum(axis=-1).mean())
row |= {
    "r_hat": float(chains.r_hat.max()),
    "temperature_error": float(abs(chains.temperature_errors).max()),
    "step_size": float(chains.step_size),
    "ratio": float(chains.ratio),
}
print(row)
records.save_table(options, "sampler", pd.DataFrame([row]))
