"""The memory of one Linux process over many sweeps, each with a new optimiser."""

import argparse
import warnings
from pathlib import Path

import jax
import optax
import psutil

from jaxgibbs import datasets, flow, networks

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sweeps", type=int, default=300)
sweeps = parser.parse_args().sweeps

warnings.filterwarnings("ignore", ".* never learned")
net, (train, _) = networks.mlp((8, 6, 2)), datasets.load("synthetic")
print("| sweeps | memory (GB) | memory maps |\n| --- | --- | --- |")
for number in range(1, sweeps + 1):
    options = {"optimizer": optax.adam(1e-4 * number), "epochs": 1, "batch_size": None}
    flow.sweep(jax.random.key(0), net, train, **options, seeds=2, progress=False)
    if number in (1, 10, 30, sweeps) or number % 100 == 0:
        maps = Path("/proc/self/maps").read_bytes().count(b"\n")
        print(
            f"| {number} | {psutil.Process().memory_info().rss / 1e9:.2f} | {maps:,} |", flush=True
        )
