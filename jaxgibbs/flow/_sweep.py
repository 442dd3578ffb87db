"""Many seeds, driven from the host in vmapped groups."""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import optax

from jaxgibbs import _checks, _memory, information
from jaxgibbs.flow import _progress, _result
from jaxgibbs.flow._groups import Groups, compile_groups
from jaxgibbs.flow._job import Job, make_job
from jaxgibbs.flow._measure import Measurement
from jaxgibbs.flow._steps import steps_to_measure
from jaxgibbs.networks import Network

if TYPE_CHECKING:
    import xarray as xr

# Progress and Ctrl-C are noticed only between calls to the device.
_SECONDS_PER_CALL = 0.25


class DivergenceWarning(RuntimeWarning):
    """Some seeds of a sweep diverged, so a mean over seeds covers only the others."""


def sweep(
    key: jax.Array,
    net: Network,
    train: tuple[Any, Any],
    *,
    optimizer: optax.GradientTransformation,
    epochs: int,
    batch_size: int | None,
    seeds: int = 50,
    splits: Mapping[str, tuple[Any, Any]] | None = None,
    estimators: Mapping[str, information.Estimator] | None = None,
    measure_at: Iterable[int] | None = None,
    group_size: int | None = None,
    progress: bool = True,
    notes: Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """Trains many seeds on the cross-entropy, and measures every layer on the way.

    Args:
        key: seed `i` is `run(jax.random.fold_in(key, i), ...)`, with its own initial weights,
            batch order and noise, however the seeds are grouped.
        net: the network.
        train: a pair `(x, y)`, with labels in `range(outputs)`.
        optimizer: an optax optimiser.
        epochs: passes over `train`. Each uses every example once, in a new order.
        batch_size: examples per step; None for all of them. The last batch may be smaller.
        seeds: how many runs.
        splits: the data to measure on, by name; `{"train": train}` by default.
        estimators: by name; `{"gibbs": information.gibbs}` by default. One that takes `key=` is
            given its own for each seed, step, split and layer.
        measure_at: step numbers, where step `n` comes after `n` updates. By default step 0 and
            the end of each epoch. See `log_steps`.
        group_size: seeds per vmapped batch. By default it is chosen for speed and memory.
        progress: whether to show progress on standard error.
        notes: JSON values to keep in the settings, for what a sweep cannot see, such as the
            learning rate inside `optimizer`.

    Returns:
        A Dataset with `i_x`, `i_y` and `i_xbar` in bits over (seed, step, split, layer, estimator),
        `loss` in nats and `accuracy` over (seed, step, split), and `diverged` over seed.

    Raises:
        MemoryError: before training, if even one seed at a time would not fit.

    Warns:
        DivergenceWarning: if a seed's weights or loss stop being finite. Its values are then NaN.

    >>> from jaxgibbs import datasets, networks
    >>> train, _ = datasets.load("synthetic")
    >>> result = sweep(
    ...     jax.random.key(0), networks.mlp((8, 6, 2)), train,
    ...     optimizer=optax.adam(0.01), epochs=3, batch_size=None, seeds=4, progress=False,
    ... )
    >>> dict(result.i_x.sizes)
    {'seed': 4, 'step': 4, 'split': 1, 'layer': 3, 'estimator': 1}
    """
    key = _checks.single_key(key)
    if _checks.is_traced(key):
        raise TypeError("sweep runs on the host. Under jit or vmap, use flow.run.")
    seeds = _checks.whole_number(seeds, "seeds")
    if group_size is not None:
        group_size = _checks.whole_number(group_size, "group_size")
    job = make_job(
        key,
        net,
        train,
        optimizer=optimizer,
        batch_size=batch_size,
        splits=splits,
        estimators=estimators,
    )
    steps = steps_to_measure(measure_at, epochs, job.steps_per_epoch)
    groups = compile_groups(job, key, seeds, group_size)
    # Built before training, so that notes which cannot be saved cost nothing.
    attributes = _result.attributes(
        job, key, epochs=int(epochs), seeds=seeds, group_size=groups.size, notes=notes
    )
    table = _empty_table(groups, seeds, len(steps))

    work = seeds * (int(steps[-1]) + len(steps))
    with _progress.reporting(f"{seeds} seeds", work, enabled=progress) as report:
        _fill(table, job, key, steps, groups, report)

    result = _result.dataset(table, job, steps, attributes)
    if diverged := int(result.diverged.sum()):
        warnings.warn(
            f"{diverged} of {seeds} seeds diverged and hold NaN, which means over seeds skip. "
            "See result.diverged; a lower learning rate may help.",
            DivergenceWarning,
            stacklevel=2,
        )
    return result


def _empty_table(groups: Groups, seeds: int, steps: int) -> Measurement:
    """Host arrays over (seed, step, ...), for the groups to fill."""
    one_step = groups.observe.out_info
    _memory.require(
        _memory.size_in_bytes(one_step) // groups.size * seeds * steps,
        f"A result of {seeds:,} seeds and {steps:,} measured steps",
        "Measure less often, with measure_at=flow.log_steps(...), or use fewer seeds.",
    )
    return jax.tree.map(lambda row: np.empty((seeds, steps, *row.shape[1:]), row.dtype), one_step)


def _fill(
    table: Measurement,
    job: Job,
    key: jax.Array,
    steps: np.ndarray,
    groups: Groups,
    report: Callable[[int], None],
) -> None:
    """Runs each group from start to finish, so that only running groups take memory."""
    seeds = len(table.loss)
    stop = threading.Event()

    def run_group(first_seed: int) -> None:
        # Spare seeds pad the last group, which saves compiling for a second size.
        states = groups.start(job, key, first_seed + np.arange(groups.size, dtype=np.int32))
        count, step, stride = min(groups.size, seeds - first_seed), 0, 1
        for row, target in enumerate(steps.tolist()):
            while step < target:
                if stop.is_set():
                    return
                first, step = step, min(target, step + stride)
                began = time.perf_counter()
                states = groups.advance(job, states, np.int32(first), np.int32(step))
                jax.block_until_ready(states)
                seconds_per_step = (time.perf_counter() - began) / (step - first)
                stride = max(1, int(_SECONDS_PER_CALL / seconds_per_step))
                report(count * (step - first))
            found = jax.device_get(groups.observe(job, states, np.int32(step)))
            for column, values in zip(jax.tree.leaves(table), jax.tree.leaves(found), strict=True):
                column[first_seed : first_seed + count, row] = values[:count]
            report(count)

    pool = ThreadPoolExecutor(groups.concurrent)
    try:
        running = [pool.submit(run_group, first) for first in range(0, seeds, groups.size)]
        for finished in as_completed(running):
            finished.result()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
