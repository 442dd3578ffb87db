"""Fitting a Laplace posterior and predicting with it, beside laplace-torch and laplax.

Each way runs in a process of its own, so its first call includes all tracing and compilation.
"""

import argparse
import itertools
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import timing
import with_laplace

WAYS = [
    "jaxgibbs dense",
    "laplace-torch dense",
    "laplax dense",
    "jaxgibbs kronecker",
    "laplace-torch kronecker",
    "jaxgibbs diagonal",
    "laplace-torch diagonal",
    "jaxgibbs kernel",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", nargs="+", default=[""], help="ways whose names hold these words")
parser.add_argument("--widths", type=int, nargs="+", default=[64, 48, 10])
parser.add_argument("--examples", type=int, default=1200)
parser.add_argument("--new", type=int, default=597, help="examples to predict")
parser.add_argument("--alpha", type=float, default=0.0, help="the peers have only 0")
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--way", help=argparse.SUPPRESS)
options = parser.parse_args()


def problem() -> tuple[list[Any], Any, Any, Any]:
    """A tanh network's kernels and biases, training inputs and labels, and new inputs."""
    rng, widths = np.random.default_rng(0), options.widths
    layers = [
        (np.float32(2 * rng.normal(size=(m, n)) / np.sqrt(m)), np.float32(rng.normal(size=n) / 10))
        for m, n in itertools.pairwise(widths)
    ]
    x = rng.random((options.examples + options.new, widths[0]), np.float32)
    y = rng.integers(widths[-1], size=options.examples)
    return layers, x[: options.examples], y, x[options.examples :]


if options.way:
    library, structure = options.way.split()
    prepare = getattr(with_laplace, library.replace("-", "_"))
    job, times = prepare(*problem(), structure, options.alpha), []
    for _ in range(1 + options.repeats):
        began = time.perf_counter()
        probabilities = np.asarray(job())
        times.append(time.perf_counter() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    confidence = probabilities.max(axis=1).mean()
    print(
        f"| {options.way} | {times[0]:.2f} | {min(times[1:]):.2f} | {peak:.2f} | {confidence:.5f} |"
    )
else:
    timing.print_header("way", "first call (s)", "later (s)", "peak (GB)", "mean confidence")
    for way in WAYS:
        if any(word in way for word in options.only):
            sys.stdout.flush()
            subprocess.run(
                [sys.executable, Path(__file__), *sys.argv[1:], "--way", way], check=True
            )
