"""The work on which candidates are compared. Each runs in float64 too, from the same numbers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import models
import rows_estimators
import rows_multiscale
import workload
from jaxgibbs import flow, gaussian, information, multiscale, networks
from row import Job, jitted

# Training magnifies rounding, so the answers are compared after only this many steps.
COMPARED_STEPS = 4

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


class Work(NamedTuple):
    timed: Job
    answer: Callable[[], list[Any]]


def sweep(name: str, tiny: bool, _: Wrap, *, as_bytes: bool = False, **options: Any) -> Work:
    """Its answer is each seed's loss, and each layer's I(X;F) and I(Y;F)."""
    examples, epochs = (300, 1) if tiny else (60_000, 10) if name == "mlp" else (12_800, 1)
    rng, wide = np.random.default_rng(0), jnp.result_type(float)
    shape = (models.TOKENS,) if name == "transformer" else models.IMAGE
    x = rng.integers(256, size=(examples, *shape), dtype=np.uint8)
    y = rng.integers(models.CLASSES, size=examples)
    if name != "transformer" and not as_bytes:
        x = (x * np.float32(1 / 255)).astype(wide)
    own = networks.from_linen(models.MODELS[name])

    def init(key: jax.Array, x: jax.Array) -> Any:
        return jax.tree.map(lambda leaf: leaf.astype(wide), own.init(key, x))

    run = functools.partial(
        flow.sweep,
        jax.random.key(0),
        own._replace(init=init),  # still an adapted model, whose training is rewritten
        (x, y),
        optimizer=optax.adam(workload.LEARNING_RATE),
        epochs=epochs,
        batch_size=workload.BATCH_SIZE,
        seeds=2 if tiny else 50,
        progress=False,
        **options,
    )

    def answer() -> Any:
        found = run(measure_at=[1 if tiny else COMPARED_STEPS])
        return [found[each].values for each in ("loss", "i_x", "i_y")]

    return Work(lambda: run().loss.values, answer)


def of_arrays(wrap: Wrap, function: Callable[..., Any], *arrays: np.ndarray) -> Work:
    wide = (a.astype(jnp.result_type(float)) if a.dtype.kind == "f" else a for a in arrays)
    job = jitted(wrap(function), *wide)
    return Work(job, lambda: [job()])


def gibbs(tiny: bool, wrap: Wrap) -> Work:
    data = rows_estimators.relu_layer((2, 600) if tiny else (50, 60_000))
    return of_arrays(
        wrap, jax.vmap(rows_estimators.two_values(information.gibbs), (0, None)), *data
    )


def remote_kde(tiny: bool, wrap: Wrap) -> Work:
    layer = rows_estimators.KDE_LAYERS["remote"]
    data = rows_estimators.relu_layer((600 if tiny else 60_000,), *layer)
    return of_arrays(wrap, rows_estimators.two_values(information.kde), *data)


def gaussian_mean(tiny: bool, wrap: Wrap) -> Work:
    size, depth = 64 if tiny else 16_384, rows_multiscale.DEPTH

    def solve(hessian: jax.Array, linear: jax.Array) -> Any:
        found, _ = rows_multiscale.solve(
            gaussian.Quadratic(hessian, linear),
            gaussian.from_covariance(jnp.zeros(size), 1.0),
            multiscale.schedule(1.0, rows_multiscale.ALPHA, depth),
            gaussian.decimation([size // depth] * depth),
        )
        return found

    work = of_arrays(wrap, solve, *rows_multiscale.quadratic(size))
    return work._replace(answer=lambda: [work.timed().mean])


WORK = {
    **{name: functools.partial(sweep, name) for name in ("mlp", "lenet", "resnet", "transformer")},
    "gibbs": gibbs,
    "kde-remote": remote_kde,
    "gaussian": gaussian_mean,
}
