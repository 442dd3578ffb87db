"""Small work, whose time is mostly that of compiling it."""

import os
import subprocess
import sys
import tempfile

import jax
import numpy as np
import optax

from jaxgibbs import datasets, flow, information, networks
from row import Options, Row

# Two products to train, and one to measure, in the first layer of 8 units.
OPERATIONS_PER_EPOCH = 3 * 2 * 256 * 1024 * 8


def tiny_sweep(options: Options) -> Row:
    (train, _), seeds, epochs = datasets.load("synthetic"), 4, 20
    net, adam = networks.mlp((8, 6, 2)), optax.adam(0.01)

    def ours() -> None:
        how = {"optimizer": adam, "epochs": epochs, "batch_size": None, "seeds": seeds}
        flow.sweep(jax.random.key(0), net, train, **how, progress=False)

    work = f"MLP1, {seeds} seeds: {epochs} epochs, all measured"
    return Row(work, seeds * epochs * OPERATIONS_PER_EPOCH, train[0].nbytes, ours)


def command(options: Options) -> Row:
    """Its first run finds no compiled programs, and the later ones find them all."""
    folder, epochs = (
        tempfile.TemporaryDirectory(),
        options.choose(cpu=1000, accelerator=1000, tiny=2),
    )
    words = [sys.executable, "-m", "jaxgibbs", "flow", "--overwrite", "--epochs", str(epochs)]

    def ours() -> None:
        variables = os.environ | {"XDG_CACHE_HOME": folder.name}
        subprocess.run(words, cwd=folder.name, env=variables, capture_output=True, check=True)

    work = f"`jaxgibbs flow` from start to exit: MLP1, 50 seeds, {epochs:,} epochs"
    return Row(work, 50 * epochs * OPERATIONS_PER_EPOCH, 256 * 1024 * 4, ours, seconds_per_way=20)


def new_lengths(options: Options) -> Row:
    rng, calls = np.random.default_rng(0), options.choose(cpu=100, accelerator=100, tiny=2)
    layer, labels = rng.standard_normal((2000, 96), np.float32), np.arange(2000) % 10
    lengths = iter(rng.permutation(np.arange(200, len(layer))))

    def ours() -> None:
        for _, rows in zip(range(calls), lengths, strict=False):
            information.gibbs(layer[:rows], labels[:rows]).i_x.block_until_ready()

    work = f"{calls} batches of 96 units, each of a new length from 200 to 2,000"
    return Row(work, 0, calls * layer.nbytes / 2, ours)


ROWS = {"tiny-sweep": tiny_sweep, "command": command, "gibbs-lengths": new_lengths}
