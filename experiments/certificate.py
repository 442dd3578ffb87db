"""Certificates for MLPs on MNIST, with priors that never saw the data.

Each posterior is trained and certified on the 60,000 training images. Test images only check it.
"""

import math
from typing import NamedTuple

import jax
import optax
import pandas as pd

from common import records
from common.options import parse
from jaxgibbs import networks, posterior

BATCH, DELTA = 250, 0.035
# The networks were chosen by their certificates, from among those with up to 3 equal hidden layers
# of 10, 20, ..., 1000 units, and a prior mean of zero or the initial weights.
PRIORS = (1 + 3 * 100) * 2


class Run(NamedTuple):
    widths: tuple[int, ...]
    prior_variance: float | tuple[float, ...]
    temperature: float
    alpha: float
    learning_rate: float
    epochs: int
    draws: int


RUNS = [
    Run((100, 10), 0.03, 2.0, 0.0, 0.01, 60, 100_000),
    Run((100, 10), 0.03, 1.0, 0.5, 0.01, 60, 100_000),
    Run((600, 600, 600, 10), (0.01, 0.001, 0.001, 0.003), 3.0, 0.0, 0.003, 40, 20_000),
]

options = parse(__doc__)
train, test = options.load("mnist")
start_key, train_key, certify_key, test_key = jax.random.split(jax.random.key(0), 4)
rows = []
for run in RUNS:
    net = networks.mlp(run.widths, initializer=jax.nn.initializers.he_normal())
    start, epochs = net.init(start_key, train[0][:1]), options.size(paper=(1, run.epochs)).epochs
    steps = epochs * max(len(train[0]) // BATCH, 1)
    post = posterior.variational(
        train_key,
        net,
        start,
        train,
        optimizer=optax.adam(optax.cosine_decay_schedule(run.learning_rate, steps)),
        epochs=epochs,
        batch_size=BATCH,
        prior_mean=start,
        prior_variance=run.prior_variance,
        temperature=run.temperature,
        alpha=run.alpha,
        initial_variance=1.0,
    )
    found = posterior.certify(
        certify_key,
        post,
        train,
        draws=options.choose(run.draws, quick=10),
        delta=DELTA,
        examples_per_draw=16,
        independent_prior=True,  # the initial weights depend on a key alone
        priors=PRIORS,
    )
    drawn = posterior.sample(test_key, post, 50)
    guesses = jax.lax.map(lambda v, net=net: net.apply(v, test[0])["logits"].argmax(axis=1), drawn)
    test_error = (guesses != test[1][None, :]).mean()
    name = "-".join(map(str, run.widths))
    print(f"{name}, alpha {run.alpha}\n{found}\nTest error: {test_error:.4f}\n", flush=True)
    bound = math.ceil(1e4 * float(found.bound)) / 1e4
    numbers = (
        f"{found.error:.4f}",
        f"{found.kl:.0f}",
        f"{found.prior_cost:.1f}",
        f"{test_error:.4f}",
    )
    rows.append([name, run.alpha, bound, *numbers])

columns = ["widths", "alpha", "bound", "train_error", "kl", "prior_cost", "test_error"]
records.save_table(options, "certificate", pd.DataFrame(rows, columns=columns))
