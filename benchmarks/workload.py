"""The job that every way performs: one epoch of MLP4 on MNIST-sized data, for many seeds."""

from typing import NamedTuple

import numpy as np

PIXELS = 784
WIDTHS = (96, 32, 10)
BATCH_SIZE = 128
LEARNING_RATE = 1e-3
SHAPES = list(zip((PIXELS, *WIDTHS), WIDTHS, strict=False))


class Workload(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    seeds: int


def make(examples: int, seeds: int) -> Workload:
    """Random pixels cost the same arithmetic as real ones, and need no download."""
    rng = np.random.default_rng(0)
    x = rng.random((examples, PIXELS), np.float32)
    return Workload(x, rng.integers(WIDTHS[-1], size=examples), seeds)
