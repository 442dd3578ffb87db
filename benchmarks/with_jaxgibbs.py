"""Whole calls to flow.sweep, with their checks, initialisation and Dataset."""

from collections.abc import Callable

import jax
import optax

from jaxgibbs import flow, networks
from workload import BATCH_SIZE, LEARNING_RATE, WIDTHS, Workload


def sweep(work: Workload, *, epochs: int, measured: bool = True) -> Callable[[], object]:
    """Measures after each epoch, or once if there is none."""
    key, net, optimizer = jax.random.key(0), networks.mlp(WIDTHS), optax.adam(LEARNING_RATE)
    per_epoch = flow.steps_per_epoch(len(work.x), BATCH_SIZE)
    return lambda: flow.sweep(
        key,
        net,
        (work.x, work.y),
        optimizer=optimizer,
        epochs=epochs,
        batch_size=BATCH_SIZE,
        seeds=work.seeds,
        # A sweep always measures, but one example costs next to nothing.
        splits=None if measured else {"one": (work.x[:1], work.y[:1])},
        measure_at=[per_epoch * epoch for epoch in range(1, epochs + 1)] or [0],
        progress=False,
    )
