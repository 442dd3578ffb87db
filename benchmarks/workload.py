"""The sweep that every library performs: MLP4 on 60,000 images, for many seeds."""

from typing import NamedTuple

import numpy as np

from jaxgibbs import datasets
from row import Options

PIXELS = 784
WIDTHS = (96, 32, 10)
BATCH_SIZE = 128
LEARNING_RATE = 1e-3
SHAPES = list(zip((PIXELS, *WIDTHS), WIDTHS, strict=False))


class Workload(NamedTuple):
    """If `measured`, all layers are measured on all images, at first and after each epoch."""

    x: np.ndarray
    y: np.ndarray
    source: str
    seeds: int
    epochs: int
    measured: bool

    @property
    def passes(self) -> int:
        return self.measured * (1 + self.epochs)

    @property
    def operations(self) -> float:
        """Those of the network's products. The first layer needs no gradient for its inputs."""
        first, *later = (2 * inputs * outputs for inputs, outputs in SHAPES)
        training, measuring = 2 * first + 3 * sum(later), first + sum(later)
        return self.seeds * len(self.x) * (self.epochs * training + self.passes * measuring)

    @property
    def traffic(self) -> float:
        """Each seed reads the images in its own order to train, and all share a read to measure."""
        return self.x.nbytes * (self.seeds * self.epochs + self.passes)


def make(options: Options, *, epochs: int, measured: bool) -> Workload:
    """Random pixels cost the same arithmetic as real ones, and need no download."""
    examples, seeds = options.choose(cpu=(60_000, 50), accelerator=(60_000, 50), tiny=(300, 2))
    if options.images:
        (x, y), _ = datasets.from_idx(options.images)
    else:
        rng = np.random.default_rng(0)
        x, y = rng.random((examples, PIXELS), np.float32), rng.integers(WIDTHS[-1], size=examples)
    source = "real" if options.images else "random"
    return Workload(x[:examples].reshape(-1, PIXELS), y[:examples], source, seeds, epochs, measured)
