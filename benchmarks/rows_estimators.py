"""The estimators, on float32 activations of 96 ReLU units in 10 classes that are on the device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import with_jax
import with_numpy
from jaxgibbs import information
from row import Job, Options, Row, Way, answering, in_torch, jitted

UNITS, CLASSES, WIDTH, VARIANCE, RENYI_BLOCK = 96, 10, 0.5, 0.1, 256
# KDE's work depends on the layer: how far the classes lie apart, and how far each one spreads.
KDE_LAYERS = {
    "mixed": (0.1, 0.1),
    "compact": (1, 0.1),
    "spread": (3, 3),
    "tight": (5, 0.05),
    "remote": (100, 0.05),
}


def relu_layer(shape: tuple[int, ...], apart: float = 1, spread: float = 0.5) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    labels = rng.integers(CLASSES, size=shape[-1], dtype=np.int32)
    layer = spread * rng.standard_normal((*shape, UNITS), np.float32)
    layer += apart * rng.standard_normal((CLASSES, UNITS), np.float32)[labels]
    return np.maximum(layer, 0, out=layer), labels


def two_values(estimator: Callable[..., Any], **options: Any) -> Callable[..., jax.Array]:
    return lambda layer, y: jnp.stack(estimator(layer, y, num_classes=CLASSES, **options)[:2])


def gibbs(options: Options) -> Row:
    shape = options.choose(cpu=(50, 60_000), accelerator=(50, 60_000), tiny=(2, 300))
    layers, labels = on_host = relu_layer(shape)
    data = jax.device_put(on_host)

    def over_seeds(function: Callable[..., jax.Array]) -> Job:
        return answering(jitted(jax.vmap(function, (0, None)), *data))

    others = {
        "plain JAX": Way(lambda: over_seeds(with_jax.gibbs)),
        "PyTorch": Way(in_torch("gibbs", layers, labels)),
        "one read of the array": Way(lambda: jitted(jnp.sum, data[0]), peer=False),
    }
    ours = over_seeds(two_values(information.gibbs))
    return Row(f"{shape[0]} x {shape[1]:,} x {UNITS}", 0, layers.nbytes, ours, others)


def kde(kind: str, options: Options) -> Row:
    examples = options.choose(cpu=10_000, accelerator=60_000, tiny=300)
    data = relu_layer((examples,), *KDE_LAYERS[kind])
    others = {
        "PyTorch in float64": Way(in_torch("kde", *data, VARIANCE, "float64")),
        "PyTorch in float32": Way(in_torch("kde", *data, VARIANCE, "float32"), peer=False),
    }
    ours = answering(jitted(two_values(information.kde, variance=VARIANCE), *data))
    return Row(f"{examples:,} x {UNITS}", examples**2 * UNITS, data[0].nbytes, ours, others)


def noisy_channel(options: Options) -> Row:
    examples = options.choose(cpu=10_000, accelerator=60_000, tiny=300)
    data = relu_layer((examples,))
    estimate = two_values(information.noisy_channel, key=jax.random.key(0), draws=1)
    # One product for the distances of half the pairs, and one for the noise of them all.
    operations = 3 * examples**2 * UNITS
    return Row(f"{examples:,} x {UNITS}", operations, data[0].nbytes, jitted(estimate, *data))


def linear(name: str, options: Options) -> Row:
    """Those whose work is in proportion to the examples."""
    examples = options.choose(cpu=60_000, accelerator=60_000, tiny=300)
    data, settings, others, operations = relu_layer((examples,)), {}, {}, 0
    if name == "binned":
        settings = {"width": WIDTH}
        others = {"NumPy": Way(lambda: functools.partial(with_numpy.binned, *data, WIDTH))}
    if name == "matrix_renyi":
        # Each block takes a product, and two reductions to tridiagonal form.
        operations = examples * RENYI_BLOCK * (UNITS + 8 / 3 * RENYI_BLOCK)
    ours = answering(jitted(two_values(getattr(information, name), **settings), *data))
    return Row(f"{examples:,} x {UNITS}", operations, data[0].nbytes, ours, others)


def correlated(examples: int, side: int) -> list[np.ndarray]:
    a, noise = np.random.default_rng(0).standard_normal((2, examples, side), np.float32)
    return [a, 0.6 * a + 0.8 * noise]


def ksg(examples: int, side: int, options: Options) -> Row:
    data = correlated(options.choose(cpu=examples, accelerator=examples, tiny=300), side)
    others = {
        f"SciPy's k-d tree, on {words}": Way(
            lambda workers=workers: functools.partial(with_numpy.ksg, *data, workers)
        )
        for words, workers in [("one core", 1), ("all cores", -1)]
    }
    ours = answering(lambda: information.ksg(*data))
    return Row(f"{len(data[0]):,} x {side} a side", 0, 2 * data[0].nbytes, ours, others)


def mutual(options: Options) -> Row:
    a, b = correlated(options.choose(cpu=10_000, accelerator=10_000, tiny=100), 25)
    # Neither linear nor weak, so that the network trains for long.
    ours = functools.partial(information.mutual, jax.random.key(0), a, a**2 + b)
    return Row(f"{len(a):,} x 25 a side", 0, 2 * a.nbytes, ours)


def linear_probe(options: Options) -> Row:
    data = relu_layer((options.choose(cpu=10_000, accelerator=60_000, tiny=300),), 0.2)
    others = {"scikit-learn": Way(lambda: with_numpy.cross_validated_probe(*data))}
    ours = functools.partial(information.linear_probe, *data)
    return Row(f"{len(data[0]):,} x {UNITS}", 0, data[0].nbytes, ours, others)


ROWS = {
    "gibbs": gibbs,
    **{f"kde-{kind}": functools.partial(kde, kind) for kind in KDE_LAYERS},
    "noisy_channel": noisy_channel,
    "ksg": functools.partial(ksg, 10_000, 5),
    "ksg-narrow": functools.partial(ksg, 10_000, 1),
    "ksg-long": functools.partial(ksg, 100_000, 3),
    "mutual": mutual,
    "linear_probe": linear_probe,
    **{
        name: functools.partial(linear, name)
        for name in ("binned", "adaptive_binned", "matrix_renyi", "correlations")
    },
}
