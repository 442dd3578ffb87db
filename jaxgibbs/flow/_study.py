"""Many seeds, on all devices, driven from the host."""

from __future__ import annotations

import functools
import os
import zlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import optax

from jaxgibbs import datasets, information
from jaxgibbs._core import _checks, _memory
from jaxgibbs.flow import _files, _result
from jaxgibbs.flow._checkpoint import _identity, _saver
from jaxgibbs.flow._job import make_job
from jaxgibbs.flow._plan import Function, Measuring
from jaxgibbs.flow._steps import steps_to_measure
from jaxgibbs.flow._sweep import _interrupt
from jaxgibbs.flow._sweep._devices import Devices, choose_devices
from jaxgibbs.flow._sweep._driver import drive
from jaxgibbs.flow._sweep._sizing import Groups, compile_groups
from jaxgibbs.flow._sweep._wave import Saver
from jaxgibbs.networks import Network

if TYPE_CHECKING:
    import xarray as xr


def sweep(
    key: jax.Array,
    net: Network,
    train: tuple[Any, Any],
    *,
    optimizer: optax.GradientTransformation,
    epochs: int,
    batch_size: int | None,
    seeds: int = 50,
    loss: Function | None = None,
    penalty: Function | None = None,
    splits: Mapping[str, tuple[Any, Any]] | None = None,
    layers: Iterable[str] | None = None,
    estimators: Mapping[str, information.Estimator] | None = None,
    baseline: bool | None = None,
    diagnostics: Mapping[str, Function] | None = None,
    probes: Mapping[str, Function] | None = None,
    measure_at: Iterable[int] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    trust_checkpoint: bool = False,
    devices: Iterable[Any] | None = None,
    group_size: int | None = None,
    progress: bool = True,
    notes: Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """Trains many seeds, and measures their layers on the way.

    Args:
        key: seed `i` is `run(jax.random.fold_in(key, i), ...)`, with its own initial weights,
            batch order and noise, however the seeds are grouped and sharded.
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
            given its own for each seed, step, split and layer, unless you have bound one.
            Gibbs streams over the examples. Any other is given a whole layer at once.
        baseline: whether to estimate I(Y;F) for shuffled labels too, as `i_y_shuffled`. By
            default, yes unless Gibbs is the only estimator.
        diagnostics: by name, functions called like estimators on each measured layer, such as
            `information.correlations`. Each returns a number, or a NamedTuple or dict of them.
        probes: by name, functions `probe(variables, layers, labels)` that return the same, for
            the whole network.
        measure_at: step numbers, where step `n` comes after `n` updates. By default step 0 and
            the end of each epoch. See `log_steps`.
        checkpoint: a folder to save in as the sweep goes. The same call then goes on from there,
            and with more `epochs` it extends a finished sweep.
        trust_checkpoint: vouches that your functions are the checkpoint's, where that cannot be
            shown: after an upgrade of JAX, Flax or optax, with a Python callback, or in format 1.
            A difference that is seen is still refused.
        devices: those to spread the seeds over. By default all, on every host under
            `jax.distributed`, where each process must make the same call and gets the whole result.
        group_size: seeds per vmapped batch on a device. By default chosen for speed and memory.
        progress: whether to show progress on standard error.
        notes: JSON values to keep in the settings, for what a sweep cannot see, such as the
            learning rate inside `optimizer`.

    Returns:
        A Dataset with `i_x`, `i_y` and `i_xbar` in bits over (seed, step, split, layer, estimator),
        `loss` and `accuracy` over (seed, step, split), and `diverged` over seed. Its coordinates
        include the `information.Ceilings`.

    Raises:
        MemoryError: before training, if even one seed at a time would not fit.
        ValueError: if the checkpoint is damaged, or cannot be shown to be this sweep's.
        OSError: if another sweep holds the checkpoint, or a new one cannot be written.
        Interrupted: on Ctrl-C or SIGTERM, after saving. Its `result` holds what was measured.

    Warns:
        DivergenceWarning: if a seed's weights or loss stop being finite. Its values are then NaN.
        RuntimeWarning: if an estimator refuses a layer's values, and so gives NaN. Or if a later
            save fails: the sweep goes on, and returns its result.

    Examples:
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
    folder = None if checkpoint is None else _saver.checked_folder(checkpoint)
    if not isinstance(trust_checkpoint, bool):
        raise TypeError(f"trust_checkpoint must be True or False, but is {trust_checkpoint!r}.")
    # A sweep lays out its own mesh, whatever the rest of the program uses.
    with jax.set_mesh(None), _interrupt.deferred() as stop:
        measuring = Measuring(loss, layers, estimators, baseline, diagnostics, probes)
        job = make_job(key, net, train, optimizer, batch_size, measuring, splits, penalty)
        steps = steps_to_measure(measure_at, epochs, job.batches.per_epoch)
        placement = choose_devices(devices, job.batches.examples.x, seeds)
        facts = _identity.facts(job, key, seeds) if folder or placement.processes > 1 else {}
        _require_same_call(
            placement, facts | {"measure_at": str(steps.tolist())}, folder, group_size
        )
        groups = compile_groups(job, key, seeds, group_size, placement)
        _require_room_for_result(groups, seeds, len(steps))
        # Built before training, so that notes which cannot be saved cost nothing.
        settings = {
            "key": jax.random.key_data(key).tolist(),
            "key_kind": str(jax.random.key_impl(key)),
            "seeds": seeds,
            "epochs": int(epochs),
            "group_size": groups.size,
            "device": placement.local[0].device_kind,
            "devices": placement.mesh.size,
            "processes": placement.processes,
        }
        if isinstance(train, datasets.NumberedSplit) and train.classes is not None:
            settings["classes"] = [
                repr(c) if type(c) is bytes else c for c in train.classes.tolist()
            ]
        attributes = functools.partial(_result.attributes, job.plan.settings(), notes=notes)
        settings |= job.settings(key)
        attrs = attributes(settings)

        saver = Saver()
        if folder:
            identity = _identity.of(job, key, facts)
            saver = _saver.Checkpoint(folder, identity, groups, trust_checkpoint)
        with saver.opened(steps):
            table, signal = drive(groups, seeds, steps, saver, stop, progress=progress)

    if not table.loss.size:
        raise _stopped(None, signal, saver)
    if table.loss.shape[:2] != (seeds, len(steps)):
        steps, attrs = steps[: table.loss.shape[1]], attributes(settings | {"interrupted": True})
    result = _result.dataset(table, steps, steps / job.batches.per_epoch, job.split_names, attrs)
    if not placement.leads:
        result.encoding[_files.WRITTEN_ELSEWHERE] = True
    if signal:
        raise _stopped(result, signal, saver)
    return result


def _require_same_call(devices: Devices, facts: dict[str, str], folder: Any, size: Any) -> None:
    """Hosts that disagree would hang, or fill one result with the seeds of different sweeps."""
    facts = facts | {"checkpoint": str(folder is None), "group_size": str(size)}
    shared = devices.on_leader(lambda: list(facts))
    checksums = devices.of_each([zlib.crc32(facts.get(name, "").encode()) for name in shared])
    differing = [name for name, row in zip(shared, checksums.T, strict=True) if np.ptp(row)]
    if differing:
        raise ValueError(
            f"The processes differ in {', '.join(differing)}. Each must make the same call, with "
            "all of the data. For a separate sweep in each, pass devices=jax.local_devices()."
        )


def _require_room_for_result(groups: Groups, seeds: int, steps: int) -> None:
    each = _memory.size_in_bytes(groups.measurement_shapes) // groups.seeds * steps
    way_out = "Measure less often, with measure_at=flow.log_steps(...)"
    # The table is copied as its steps are picked and its waves joined, and again as it is saved.
    what = f"A result of {seeds:,} seeds and {steps:,} measured steps"
    _memory.require(3 * each * seeds, what, f"{way_out}, or use fewer seeds.")
    if each > _files.MOST_BYTES_IN_A_PIECE:
        raise ValueError(f"{what} could not be saved, since each seed has over 2 GiB. {way_out}.")


def _stopped(result: xr.Dataset | None, signal: int, saver: Saver) -> _interrupt.Interrupted:
    kept = "The sweep was stopped before it measured a step."
    if result is not None:
        kept = (
            f"The sweep was stopped. What it measured up to step {int(result.step[-1])} is this "
            "exception's `result`."
        )
    if not isinstance(saver, _saver.Checkpoint):
        way_on = "To be able to go on after a stop, run it with checkpoint=<a folder>."
    elif saver.failures:
        failure = [*saver.failures.values()][-1]
        way_on = f"{failure} The same call will go on from the save before that."
    else:
        way_on = f"It is saved in {saver.folder}: to go on, make the same call again."
    return _interrupt.Interrupted(
        f"{kept} {way_on}", result, signal, bool(getattr(saver, "failures", None))
    )
