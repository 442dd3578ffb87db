"""Grids, streams and many classes, each beside the plain sweep that it should cost no more than."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

import workload
from jaxgibbs import datasets, flow, networks
from row import Job, Options, Row, Way
from rows_sweep import ADAM, NET, ours
from workload import BATCH_SIZE, Workload

RATES = np.geomspace(1e-4, 1e-2, 8)


def sweeping(net: networks.Network, train: Any, **options: Any) -> Job:
    def job() -> None:
        flow.sweep(jax.random.key(0), net, train, epochs=1, progress=False, **options)

    return job


def grid(options: Options) -> Row:
    seeds = options.choose(cpu=10, accelerator=10, tiny=1)
    work = workload.make(options, epochs=1, measured=True)._replace(seeds=seeds * len(RATES))
    study = {"optimizer": optax.adam, "grid": {"learning_rate": RATES}, "seeds": seeds}
    return Row(
        f"{len(RATES)} learning rates x {seeds} seeds: 1 epoch, all measured",
        work.operations,
        work.traffic,
        sweeping(NET, (work.x, work.y), **study, batch_size=BATCH_SIZE),
        {f"{work.seeds} seeds at one rate": Way(lambda: ours(work), peer=False)},
        seconds_per_way=40,
    )


def streamed(work: Workload, repeats: int) -> Row:
    """Each batch is gathered anew, as a shuffling loader would."""

    def shuffled(epoch: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        rng, starts = np.random.default_rng(epoch), range(0, len(work.x), BATCH_SIZE)
        orders = (rng.permutation(len(work.x)) for _ in range(repeats))
        for order, at in itertools.product(orders, starts):
            yield work.x[order[at : at + BATCH_SIZE]], work.y[order[at : at + BATCH_SIZE]]

    return Row(
        f"{work.seeds} seeds, a stream of {repeats * len(work.x):,} images: 1 epoch, all measured",
        repeats * work.operations,
        repeats * work.x.nbytes * (work.epochs + work.passes),
        sweeping(NET, datasets.batches(shuffled), optimizer=ADAM, seeds=work.seeds),
        {"the same as arrays": Way(lambda: ours(work), peer=False)} if repeats == 1 else {},
    )


def stream(options: Options) -> Row:
    return streamed(workload.make(options, epochs=1, measured=True), 1)


def stream_tenfold(options: Options) -> Row:
    return streamed(workload.make(options, epochs=1, measured=True), 10)


def stream_few_seeds(options: Options) -> Row:
    return streamed(workload.make(options, epochs=1, measured=True)._replace(seeds=2), 1)


def classes(options: Options) -> Row:
    examples, width = options.choose(cpu=(2000, 50_000), accelerator=(2000, 50_000), tiny=(20, 50))
    rng, units, seeds = np.random.default_rng(0), 32, 4
    train = (
        rng.normal(size=(examples, units)).astype(np.float32),
        rng.integers(width, size=examples),
    )
    net = networks.mlp((units, width))
    return Row(
        f"{seeds} seeds, {examples:,} examples, {width:,} classes: 1 epoch, all measured",
        seeds * examples * 10 * units * width,
        seeds * examples * width * 4 * 3,
        sweeping(net, train, optimizer=ADAM, batch_size=BATCH_SIZE, seeds=seeds),
    )


ROWS = {
    "grid": grid,
    "stream": stream,
    "stream-tenfold": stream_tenfold,
    "stream-few-seeds": stream_few_seeds,
    "classes": classes,
}
