"""Many seeds, driven from the host in vmapped groups."""

from __future__ import annotations

import threading
import time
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
from jaxgibbs.flow._loss import Loss
from jaxgibbs.flow._measure import Measurement
from jaxgibbs.flow._plan import Diagnostic, Probe
from jaxgibbs.flow._steps import steps_to_measure
from jaxgibbs.networks import Network

if TYPE_CHECKING:
    import xarray as xr

# Progress and Ctrl-C are noticed only between calls to the device.
_SECONDS_PER_CALL = 0.25


def sweep(
    key: jax.Array,
    net: Network,
    train: tuple[Any, Any],
    *,
    optimizer: optax.GradientTransformation,
    epochs: int,
    batch_size: int | None,
    seeds: int = 50,
    loss: Loss | None = None,
    penalty: Probe | None = None,
    splits: Mapping[str, tuple[Any, Any]] | None = None,
    layers: Iterable[str] | None = None,
    estimators: Mapping[str, information.Estimator] | None = None,
    baseline: bool | None = None,
    diagnostics: Mapping[str, Diagnostic] | None = None,
    probes: Mapping[str, Probe] | None = None,
    measure_at: Iterable[int] | None = None,
    group_size: int | None = None,
    progress: bool = True,
    notes: Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """Trains many seeds, and measures their layers on the way.

    Args:
        key: seed `i` is `run(jax.random.fold_in(key, i), ...)`, with its own initial weights,
            batch order and noise, however the seeds are grouped.
        net: the network.
        train: a pair `(x, y)`, with labels in `range(outputs)`.
        optimizer: an optax optimiser.
        epochs: passes over `train`. Each uses every example once, in a new order.
        batch_size: examples per step; None for all of them. The last batch may be smaller.
        seeds: how many runs.
        loss: `loss(logits, labels)`, with labels as class indices, gives each example's loss or
            their mean. It is trained on and reported. By default the cross-entropy.
        penalty: `penalty(variables, layers, labels)` gives a number that is added to each batch's
            loss in training, and is not reported. Its layers are those of evaluation mode.
        splits: the data to measure on, by name; `{"train": train}` by default.
        layers: the names of those to measure; all by default.
        estimators: by name; `{"gibbs": information.gibbs}` by default. One that takes `key=` is
            given its own for each seed, step, split and layer. Gibbs streams over the examples.
            Any other is given a whole layer at once.
        baseline: whether to estimate I(Y;F) for shuffled labels too, as `i_y_shuffled`. By
            default, yes unless Gibbs is the only estimator.
        diagnostics: by name, functions called like estimators on each measured layer, such as
            `information.correlations`. Each returns a number, or a NamedTuple or dict of them.
        probes: by name, functions `probe(variables, layers, labels)` that return the same, for
            the whole network.
        measure_at: step numbers, where step `n` comes after `n` updates. By default step 0 and
            the end of each epoch. See `log_steps`.
        group_size: seeds per vmapped batch. By default it is chosen for speed and memory.
        progress: whether to show progress on standard error.
        notes: JSON values to keep in the settings, for what a sweep cannot see, such as the
            learning rate inside `optimizer`.

    Returns:
        A Dataset with `i_x`, `i_y` and `i_xbar` in bits over (seed, step, split, layer, estimator),
        `loss` and `accuracy` over (seed, step, split), and `diverged` over seed. Its coordinates
        include the `information.Ceilings`.

    Raises:
        MemoryError: before training, if even one seed at a time would not fit.

    Warns:
        DivergenceWarning: if a seed's weights or loss stop being finite. Its values are then NaN.
        RuntimeWarning: if an estimator refuses a layer's values, and so gives NaN.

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
        loss=loss,
        penalty=penalty,
        splits=splits,
        layers=layers,
        estimators=estimators,
        baseline=baseline,
        diagnostics=diagnostics,
        probes=probes,
    )
    steps = steps_to_measure(measure_at, epochs, job.steps_per_epoch)
    groups = compile_groups(job, key, seeds, group_size)
    # Built before training, so that notes which cannot be saved cost nothing.
    settings = {
        "key": jax.random.key_data(key).tolist(),
        "key_kind": str(jax.random.key_impl(key)),
        "seeds": seeds,
        "epochs": int(epochs),
        "group_size": groups.size,
    }
    attributes = _result.attributes(job.plan.settings(), settings | job.settings(key), notes)
    table = _empty_table(groups, seeds, len(steps))

    work = seeds * (int(steps[-1]) + len(steps))
    with _progress.reporting(f"{seeds} seeds", work, enabled=progress) as report:
        _fill(table, job, key, steps, groups, report)

    return _result.dataset(table, steps, steps / job.steps_per_epoch, job.split_names, attributes)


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
