"""Does alpha above 0 improve a real network's predictions?

Each posterior is tuned on validation data twice, with alpha held at 0 and with alpha free, and then
scored on test data. Both use one trained network, so each seed gives a paired comparison.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
from scipy import optimize, special

from common import records
from common.options import parse
from jaxgibbs import flow, networks, posterior

BATCH, NOISE_VARIANCE, ADAM = 100, 0.01, optax.adam(0.001)
ALPHAS = 0.0, 0.25, 0.5, 0.75, 0.9, 1.0
# Variational prior variances, temperatures and alphas. Each costs a training run, so there are few.
COARSE = (0.01, 0.1), (0.01, 0.1, 1.0, 10.0), (0.0, 0.5, 0.9)
FINE = (0.003, 0.01, 0.03, 0.1), (0.1, 0.3, 1.0, 3.0, 10.0, 30.0), (0.0, 0.5, 0.9)


class ResidualMLP(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        h = nn.Dense(32)(x.reshape(len(x), -1))
        for _ in range(8):
            h = h + nn.Dense(32)(nn.tanh(h)) / 8**0.5
        return nn.Dense(10)(h)


class Setting(NamedTuple):
    data: str
    net: networks.Network
    examples: int
    validation: int
    steps: int
    structure: str
    grid: Any = COARSE


MLP, DEEP = networks.mlp((64, 32, 10)), networks.from_linen(ResidualMLP())
SETTINGS = {
    "MNIST": Setting("mnist", MLP, 55_000, 5000, 11_000, "kronecker", None),
    "Fashion": Setting("fashion_mnist", MLP, 55_000, 5000, 11_000, "kronecker", None),
    "MNIST, few": Setting("mnist", MLP, 100, 500, 500, "kernel"),
    "Fashion, few": Setting("fashion_mnist", MLP, 100, 500, 500, "kernel"),
    "Fashion, deep": Setting("fashion_mnist", DEEP, 2000, 2000, 1000, "kronecker"),
    "regression": Setting(
        "teacher", networks.residual(4, weight_variance=0.01), 100, 500, 3000, "dense", FINE
    ),
}

options = parse(__doc__)
seeds = options.seeds or options.choose(5, quick=2)
titles = options.choose(list(SETTINGS), quick=["regression"])


def draw_splits(key: jax.Array, setting: Setting) -> list[tuple[Any, Any]]:
    """Training, validation and test data, with no example in two of them."""
    used = setting.examples + setting.validation
    if setting.data == "teacher":
        teacher, keys = networks.residual(2), jax.random.split(key, 3)
        x = jax.random.normal(keys[0], (used + 2000, 10))
        y = teacher.apply(teacher.init(keys[1], x), x)["logits"]
        y += NOISE_VARIANCE**0.5 * jax.random.normal(keys[2], y.shape)
        test = x[used:], y[used:]
    else:
        (x, y), test = options.load(setting.data)
        order = np.asarray(jax.random.permutation(key, len(x)))
        x, y = x[order], y[order]
    trained, held_out = slice(setting.examples), slice(setting.examples, used)
    return [(x[trained], y[trained]), (x[held_out], y[held_out]), test]


def squared_error(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.squared_error(outputs, targets).mean(axis=1)


def fit(key: jax.Array, net: networks.Network, train: Any, epochs: int) -> tuple[Any, Any]:
    """The initial variables, and the trained ones."""
    task = {"likelihood": "gaussian", "loss": squared_error} if train[1].ndim == 2 else {}
    training = {"optimizer": ADAM, "batch_size": BATCH, "measure_at": [0], **task}
    start, end = (flow.run(key, net, train, epochs=n, **training)[0] for n in (0, epochs))
    return start, end


def rescaled(prediction: Any, log_scale: float) -> Any:
    """Temperature scaling: of the logits, or for regression of the noise."""
    if isinstance(prediction, posterior.RegressionPrediction):
        return prediction._replace(noise_variance=prediction.noise_variance * np.exp(log_scale))
    logits = np.asarray(prediction.mean) / np.exp(log_scale)
    return prediction._replace(log_probabilities=special.log_softmax(logits, axis=1))


@functools.cache
def decaying_adam(steps: int) -> optax.GradientTransformation:
    return optax.adam(optax.cosine_decay_schedule(0.01, steps))


def compare(key: jax.Array, setting: Setting) -> Iterator[tuple[str, float, Any]]:
    """Each method's name, its alpha, and its scores on the test data."""
    data_key, start_key, fit_key, draw_key = jax.random.split(key, 4)
    train, validation, test = draw_splits(data_key, setting)
    net, steps = setting.net, options.choose(setting.steps, quick=20)
    epochs = steps * BATCH // setting.examples
    start, variables = fit(start_key, net, train, epochs)
    model = (
        {"likelihood": "gaussian", "noise_variance": NOISE_VARIANCE} if train[1].ndim == 2 else {}
    )
    curvature = posterior.gauss_newton(net, variables, train, structure=setting.structure, **model)

    def score(predict: Callable[[Any], Any], split: Any = test) -> Any:
        return posterior.scores(predict(split[0]), split[1])

    plain = functools.partial(posterior.predict, posterior.plain(curvature))
    yield "plain", 0, score(plain)
    held_out = plain(validation[0])
    best = optimize.minimize_scalar(
        lambda s: float(posterior.scores(rescaled(held_out, s), validation[1]).nll), bounds=(-5, 5)
    )
    yield "temperature scaling", 0, score(lambda x: rescaled(plain(x), best.x))

    # With a Kronecker curvature, each setting of gibbs would take many passes over the examples.
    solvers = ["laplace"] if setting.structure == "kronecker" else ["laplace", "gibbs"]
    for name, (suffix, alphas) in itertools.product(solvers, [("", 0), (", multiscale", ALPHAS)]):
        solver = getattr(posterior, name)
        tuned = posterior.tune(
            curvature, validation, solver=solver, prior_mean=start, alphas=alphas
        )
        post = tuned.posterior
        yield name + suffix, float(post.alpha), score(functools.partial(posterior.predict, post))

    if setting.grid is None:
        return
    trials = []
    for variance, temperature, alpha in itertools.product(*setting.grid):
        post = posterior.variational(
            fit_key,
            net,
            variables,
            train,
            optimizer=decaying_adam(steps),
            epochs=epochs,
            batch_size=BATCH,
            prior_mean=start,
            prior_variance=variance,
            temperature=temperature,
            alpha=alpha,
            initial_variance=1e-3,
            **model,
        )
        predict = functools.partial(posterior.predict_by_sampling, draw_key, post, draws=64)
        trials.append((score(predict, validation).nll, alpha, predict))
    for suffix, pool in [("", [t for t in trials if t[1] == 0]), (", multiscale", trials)]:
        _, alpha, predict = min(pool, key=lambda trial: trial[0])
        yield "variational" + suffix, alpha, score(predict)


rows = []
figure, axes = plt.subplots(2, 3, figsize=(12, 6.5), sharey=True, layout="constrained")
for title, ax in zip(titles, axes.flat, strict=False):
    runs = [list(compare(jax.random.key(seed), SETTINGS[title])) for seed in range(seeds)]
    nll = {}
    for results in zip(*runs, strict=True):
        (method, *_), alphas, scores = zip(*results, strict=True)
        nll[method] = np.array([each.nll for each in scores])
        change = nll[method] - nll[method.removesuffix(", multiscale")]
        calibration = np.mean([each.calibration_error for each in scores])
        numbers = nll[method].mean(), records.half_width(nll[method]), calibration
        cells = [f"{value:.4f}" for value in (*numbers, change.mean(), records.half_width(change))]
        rows.append([title, method, *cells, " ".join(f"{alpha:g}" for alpha in alphas)])
        print(*rows[-1], sep=" | ", flush=True)
        if method != "plain":
            gain, color = nll[method] - nll["temperature scaling"], f"C{int('multi' in method)}"
            ax.scatter(gain, [method] * len(gain), s=14, color=color)
    ax.locator_params(axis="x", nbins=5)
    ax.axvline(0, color="0.5", linewidth=0.8)
    ax.set_title(f"{title} (plain: {np.mean(nll['plain'] - nll['temperature scaling']):+.3f})")

axes[0, 0].invert_yaxis()
figure.supxlabel("test NLL less that of temperature scaling, by seed (nats; lower is better)")
records.save_figure(options, "alpha", figure, "Tuned posteriors", f"{seeds} seeds")
columns = [
    "setting",
    "method",
    "nll",
    "nll_95",
    "calibration_error",
    "change",
    "change_95",
    "alphas",
]
records.save_table(options, "alpha", pd.DataFrame(rows, columns=columns))
