"""Regression on three UCI sets, with the prior and the noise chosen by evidence alone.

`--uci` names a .npz archive with `NAME_x`, `NAME_y` and `NAME_test_rows` for concrete, energy and
yacht. The last holds the test rows of Hernández-Lobato & Adams's 20 splits, one split in each row.

The splits are one vmapped batch, in float32. Training and tuning take turns (MacKay, 1992): each
round trains under the last round's prior and noise, and then climbs the evidence.
"""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from scipy import stats

from common import records
from common.options import parse
from jaxgibbs import flow, networks, posterior

# The test NLL of Gal & Ghahramani's dropout networks, with 50 hidden units, on the same splits.
DROPOUT = {"concrete": 2.93, "energy": 1.21, "yacht": 1.25}
# tanh and the rounds were chosen on rows held out of each split's training rows. Dropout has ReLU.
NETS = {name: networks.mlp((50, 1), activation=getattr(jax.nn, name)) for name in ("tanh", "relu")}
ROUNDS, FIRST_NOISE = 4, 0.1


@functools.partial(jax.jit, static_argnames=("net", "epochs"))
def one_round(
    net: networks.Network, variables: Any, variances: Any, noise: Any, train: Any, epochs: int
) -> tuple[posterior.Posterior, posterior.Posterior]:
    """The tuned posterior, and the plain network with the same noise."""

    def penalty(variables: networks.Variables, layers: Any, y: Any) -> jax.Array:
        scales = [jax.tree.leaves(variables["params"][f"Dense_{k}"]) for k in range(2)]
        squares = jnp.stack([sum((leaf**2).sum() for leaf in scale) for scale in scales])
        return noise * (squares / variances).sum() / (2 * len(train[1]))

    variables, _ = flow.run(
        jax.random.key(0),
        net._replace(init=lambda key, x: variables),
        train,
        likelihood="gaussian",
        penalty=penalty,
        optimizer=optax.adam(optax.cosine_decay_schedule(0.01, epochs)),
        epochs=epochs,
        batch_size=None,
        measure_at=[0],
    )
    curvature = posterior.gauss_newton(net, variables, train, likelihood="gaussian")
    post = posterior.tune(curvature).posterior
    return post, posterior.plain(curvature, noise_variance=post.noise_variance)


def scored(net: networks.Network, epochs: int, key: jax.Array, train: Any, test: Any) -> Any:
    variables, variances, noise = net.init(key, train[0]), jnp.ones(2), jnp.float32(FIRST_NOISE)
    for _ in range(ROUNDS):
        post, plain = one_round(net, variables, variances, noise, train, epochs)
        variables, variances, noise = post.mean, post.prior_variance, post.noise_variance
    return [posterior.scores(posterior.predict(each, test[0]), test[1]) for each in (post, plain)]


def split(x: np.ndarray, y: np.ndarray, test_rows: np.ndarray) -> Any:
    """Both parts, standardised by the training rows, and the unit of the targets."""
    rows = np.setdiff1d(np.arange(len(y)), test_rows)
    x, unit, y = (x - x[rows].mean(0)) / x[rows].std(0), y[rows].std(), y - y[rows].mean()
    return (x[rows], y[rows] / unit), (x[test_rows], y[test_rows] / unit), unit


def table(archive: Any, epochs: int) -> pd.DataFrame:
    rows = []
    for name, dropout in DROPOUT.items():
        x, y, test_rows = (archive[f"{name}_{part}"] for part in ("x", "y", "test_rows"))
        splits = [split(x, y, each) for each in test_rows]
        train, test, unit = jax.tree.map(lambda *arrays: np.float32(arrays), *splits)
        keys = jax.random.split(jax.random.key(0), len(splits))
        for activation, net in list(NETS.items())[: options.choose(None, quick=1)]:
            began = time.monotonic()
            found, plain = jax.vmap(functools.partial(scored, net, epochs))(keys, train, test)
            nll = np.asarray(found.nll) + np.log(unit)
            rows.append(
                {
                    "data": name,
                    "activation": activation,
                    "nll": nll.mean(),
                    "standard_error": stats.sem(nll),
                    "plain_nll": np.mean(np.asarray(plain.nll) + np.log(unit)),
                    "dropout_nll": dropout,
                    "rmse": np.mean(np.asarray(found.rmse) * unit),
                }
            )
            print(rows[-1], f"{time.monotonic() - began:.0f} s", flush=True)
    return pd.DataFrame(rows)


options = parse(__doc__)
if options.uci is None:
    print("The UCI sets are left out. To run them, give their archive as --uci.")
else:
    records.save_table(options, "uci", table(np.load(options.uci), options.size((1, 2000)).epochs))
