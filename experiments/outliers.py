"""LeNet on MNIST, with Fashion-MNIST as the outliers: the plain network, and Kronecker posteriors.

If laplace-torch is installed, it is given the same weights and the same examples. Its predictions
take several minutes on 2 cores.
"""

import importlib.util
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import pandas as pd
from scipy import special, stats

from common import records
from common.options import parse
from jaxgibbs import flow, networks, posterior

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import models

NET = networks.from_linen(models.LeNet())


def ours(variables: Any, train: Any, validation: Any) -> Iterator[tuple[str, Any]]:
    curvature = posterior.gauss_newton(NET, variables, train, structure="kronecker")
    by_evidence = posterior.tune(curvature).posterior
    for name, post, link in [
        ("plain network", posterior.plain(curvature), "integral"),
        ("by validation", posterior.tune(curvature, validation).posterior, "integral"),
        ("by evidence", by_evidence, "integral"),
        ("by evidence, probit", by_evidence, "probit"),
    ]:
        yield name, lambda x, p=post, link=link: posterior.predict(p, x, link=link).probabilities


def theirs(variables: Any, train: Any, validation: Any) -> Iterator[tuple[str, Any]]:
    if importlib.util.find_spec("laplace") is None:
        print("laplace-torch is not installed, and is left out.")
        return
    import with_laplace

    fitted = with_laplace.fitted_lenet(variables["params"], *train)
    with_laplace.tune(fitted)
    yield "laplace-torch by evidence, probit", lambda x: with_laplace.probabilities(fitted, x)


def auroc(inside: np.ndarray, outside: np.ndarray) -> float:
    """The chance that an outlier's prediction has more entropy than a digit's."""
    entropies = [special.entr(np.asarray(p, float)).sum(axis=1) for p in (outside, inside)]
    return stats.mannwhitneyu(*entropies).statistic / (len(inside) * len(outside))


def as_images(x: np.ndarray) -> np.ndarray:
    """With one channel. Smaller ones, as in a quick trial, are padded to LeNet's size."""
    x = x.reshape(*x.shape[:3], 1)
    return np.pad(x, [(0, 0), *((0, n) for n in np.subtract(models.IMAGE, x.shape[1:]))])


options = parse(__doc__)
(x, y), test = options.load("mnist")
x, digits, clothes = map(as_images, (x, test[0], options.load("fashion_mnist")[1][0]))
held_out = math.ceil(len(x) / 30)
train, validation = (x[held_out:], y[held_out:]), (x[:held_out], y[:held_out])
epochs = options.size(paper=(1, 20)).epochs
steps = epochs * flow.steps_per_epoch(len(train[0]), 128)
variables, _ = flow.run(
    jax.random.key(0),
    NET,
    train,
    optimizer=optax.adam(optax.cosine_decay_schedule(0.001, steps)),
    epochs=epochs,
    batch_size=128,
    splits={"validation": validation},
    layers=["logits"],
    measure_at=[steps],
)
rows = []
for library in (ours, theirs):
    for name, probabilities in library(variables, train, validation):
        began, inside, outside = time.monotonic(), probabilities(digits), probabilities(clothes)
        scores = {k: float(v) for k, v in posterior.scores(inside, test[1])._asdict().items()}
        rows.append({"method": name, **scores, "auroc": auroc(inside, outside)})
        print(rows[-1], f"{time.monotonic() - began:.0f} s", flush=True)
records.save_table(options, "outliers", pd.DataFrame(rows))
