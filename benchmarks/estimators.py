"""Times the estimators on float32 activations of 96 units, beside NumPy.

Prints three Markdown tables. Ours are whole calls on NumPy arrays, with every check.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import with_numpy
from jaxgibbs import information
from timing import best_times, compiled, print_header

UNITS, CLASSES, WIDTH, VARIANCE = 96, 10, 0.5, 0.1
# KDE's work depends on the layer: how far the classes lie apart, and how far each one spreads.
KDE_LAYERS = {
    "compact": (1, 0.1),
    "spread out": (3, 3),
    "tight clusters": (5, 0.05),
    "tight, remote clusters": (100, 0.05),
}
ESTIMATORS = {
    "gibbs": information.gibbs,
    "binned": functools.partial(information.binned, width=WIDTH),
    "adaptive_binned": information.adaptive_binned,
    "matrix_renyi": information.matrix_renyi,
    "kde": functools.partial(information.kde, variance=VARIANCE),
    "noisy_channel": functools.partial(information.noisy_channel, key=jax.random.key(0)),
    "correlations": information.correlations,
}


def relu_layer(examples: int, apart: float = 1, spread: float = 0.5) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    labels = rng.integers(CLASSES, size=examples, dtype=np.int32)
    centers = apart * rng.normal(size=(CLASSES, UNITS))
    linear = centers[labels] + spread * rng.normal(size=(examples, UNITS))
    return np.maximum(linear, 0).astype(np.float32), labels


def race(functions: list[Callable[..., Any]], data: Any, repeats: int) -> tuple[Any, Any]:
    """Each one's milliseconds, and how far its bits lie from those of the last."""
    jobs = [functools.partial(function, *data) for function in functions]
    bits = np.array([job()[:2] for job in jobs], float)
    return best_times(jobs, repeats), abs(bits - bits[-1]).max(axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    examples, repeats = options.examples, options.repeats
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, numpy {np.__version__}")

    print_header("estimator", "ours (ms)", "NumPy (ms)", "times faster", "difference (bits)")
    for name, kind, peer in [
        ("gibbs", "plain", with_numpy.gibbs_plain),
        ("gibbs", "tuned", with_numpy.gibbs_tuned),
        ("binned", "tuned", functools.partial(with_numpy.binned, width=WIDTH)),
    ]:
        (ours, theirs), errors = race([ESTIMATORS[name], peer], relu_layer(examples), 3 * repeats)
        cells = f"{ours:.1f} | {theirs:.1f} | {theirs / ours:.1f} | {errors[0]:.0e}"
        print(f"| {name}, beside {kind} NumPy | {cells} |")

    peers_of_kde = ("tiled float32", "tiled float64", "blocked float64")
    times = (f"{name} (ms)" for name in ("ours", *peers_of_kde))
    print_header("KDE's layer", *times, "our error (bits)", "float32's error (bits)")
    ways = [
        ESTIMATORS["kde"],
        functools.partial(with_numpy.kde_tiled, variance=VARIANCE, dtype=np.float32),
        functools.partial(with_numpy.kde_tiled, variance=VARIANCE, dtype=np.float64),
        functools.partial(with_numpy.kde_blocked, variance=VARIANCE),
    ]
    for name, shape in KDE_LAYERS.items():
        found, errors = race(ways, relu_layer(examples, *shape), repeats)
        cells = " | ".join(f"{each:,.0f}" for each in found)
        print(f"| {name} | {cells} | {errors[0]:.0e} | {errors[1]:.0e} |", flush=True)

    sizes = (examples, 10 * examples)
    print_header("function", *(f"{size:,} rows (ms)" for size in sizes), "memory at most (MB)")
    for name, estimator in ESTIMATORS.items():
        function = functools.partial(estimator, num_classes=CLASSES)
        programs = [compiled(function, *jax.device_put(relu_layer(size))) for size in sizes]
        quadratic = name in ("kde", "noisy_channel")
        found = best_times([job for job, _, _ in programs], 1 if quadratic else repeats)
        cells = " | ".join(f"{each:,.1f}" for each in found)
        print(f"| {name} | {cells} | {programs[-1][2] / 1e6:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
