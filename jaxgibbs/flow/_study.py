"""A whole study in one call: many seeds in each cell of a grid, on all devices."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from types import EllipsisType
from typing import Any

import jax

from jaxgibbs import information
from jaxgibbs._core import _checks
from jaxgibbs.flow import _files, _grid, _result
from jaxgibbs.flow._checkpoint import _identity, _saver
from jaxgibbs.flow._job import Training, make_job
from jaxgibbs.flow._layers import Positions
from jaxgibbs.flow._plan import Function, Measuring
from jaxgibbs.flow._steps import steps_to_measure
from jaxgibbs.flow._sweep import _interrupt, _outcome, _requirements
from jaxgibbs.flow._sweep._devices import choose_devices
from jaxgibbs.flow._sweep._driver import drive
from jaxgibbs.flow._sweep._sizing import compile_groups
from jaxgibbs.flow._sweep._wave import Saver
from jaxgibbs.networks import Network


def sweep(
    key: jax.Array,
    net: Network,
    train: Any,
    *,
    optimizer: Any,
    epochs: int,
    batch_size: int | EllipsisType | None = ...,
    seeds: int = 50,
    grid: Mapping[str, Any] | None = None,
    likelihood: str | None = "categorical",
    ignore_label: int | str | None = None,
    loss: Function | None = None,
    penalty: Function | None = None,
    augment: Function | None = None,
    splits: Mapping[str, Any] | None = None,
    layers: Iterable[str] | None = None,
    positions: Positions = "flatten",
    views: Mapping[str, Function] | None = None,
    estimators: Mapping[str, information.Estimator] | None = None,
    baseline: bool | None = None,
    diagnostics: Mapping[str, Function] | None = None,
    probes: Mapping[str, Function] | None = None,
    measure_at: Iterable[int] | None = None,
    return_variables: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    trust_checkpoint: bool = False,
    devices: Iterable[Any] | None = None,
    group_size: int | None = None,
    progress: bool = True,
    notes: Mapping[str, Any] | None = None,
) -> Any:
    """Trains many seeds for each choice of settings, and measures their layers on the way.

    Args:
        key: seed `i` is `run(jax.random.fold_in(key, i), ...)`. It has its own initial weights,
            batch order and noise, and the same ones in every cell of the grid, however the runs
            are grouped and sharded.
        net: the network.
        train: a pair `(x, y)`, or a stream from `datasets.batches`. The inputs `x` are an array,
            or a dict or other pytree of arrays, with one row for each example. All seeds share a
            stream's batches.
        optimizer: an optax optimiser. With a grid, it may be a function that makes one from the
            grid's values, such as `optax.adam` itself.
        epochs: how many passes over `train`. Each uses every example once, in a new order.
        batch_size: the examples in each step, or None for all of them. The last batch may be
            smaller. Leave it out for a stream.
        seeds: how many runs in each cell.
        grid: lists of numbers by name. Every combination is a cell, and all cells share one
            compiled program. Each of `optimizer`, `loss`, `penalty` and `augment` that has an
            argument of that name is given the cell's value.
        likelihood: what the outputs mean, and so the default loss. `"categorical"` takes logits,
            and classes as whole numbers from 0, one-hot rows or strings. Logits of shape
            (examples, positions, classes) take one label for each position, and each position is
            then measured as an example. `"bernoulli"` takes a logit for each target from 0 to 1.
            `"gaussian"` takes the means of targets whose noise has variance 1. With None, the
            targets reach your `loss` untouched.
        ignore_label: a label, such as that of padding, which is neither trained on nor measured.
        loss: `loss(outputs, y)` gives each example's loss or their mean, and is both trained on
            and reported. Classes reach it as indices. The default is the negative log-likelihood.
        penalty: `penalty(variables, layers, y)` gives a number that is added to each batch's loss
            in training, and is not reported. Its layers are those of evaluation mode.
        augment: `augment(key, x, y)` returns a changed training batch `(x, y)`. Each seed and step
            has its own key. For mixup, it may return class probabilities as `y`.
        splits: the data to measure on, by name; the default is `{"train": train}`. Each has one of
            the forms of `train`. A third array, as in `(x, y, classes)`, holds classes to measure
            against in place of the targets. Without any classes, only I(X;F) is measured.
        layers: the names of the layers and views to measure; the default is all.
        positions: how to measure a layer that has pixels or tokens beside its units. `"flatten"`
            takes each unit at each position as a unit, so its values depend on the number of
            positions. `"mean"` averages over the positions. `"each"` takes every position as an
            example, with its example's label.
        views: further things to measure, as functions `view(layers)` by name. One token of a layer
            is `{"first": lambda layers: layers["block"][:, 0]}`. A view is also given `inputs`, if
            it has an argument of that name.
        estimators: functions by name; the default is `{"gibbs": information.gibbs}`. One that takes
            `key=` is given its own for each seed, step, split and layer, unless you have bound one.
            Gibbs, at any temperature, goes through the examples in chunks. Any other is given a
            whole layer at once.
        baseline: whether to estimate I(Y;F) for shuffled labels too, as `i_y_shuffled`. By default
            it does so unless Gibbs is the only estimator.
        diagnostics: functions by name, such as `information.linear_probe`, which are called like
            estimators on each measured layer. Each returns a number or an array, or a NamedTuple or
            dict of those. `against` makes one that compares with the targets or another layer.
        probes: functions `probe(variables, layers, y)` by name, which return the same for the whole
            network. A probe is also given `inputs`, `gradients` and `gradient_variances`, if it has
            arguments of those names. See `gradient_statistics`.
        measure_at: step numbers, where step `n` comes after `n` updates. The default is step 0 and
            the end of each epoch. See `log_steps`.
        return_variables: whether to return every run's variables after the last epoch too.
        checkpoint: a folder to save in as the sweep goes. The same call then goes on from there,
            and with more `epochs` it extends a finished sweep.
        trust_checkpoint: vouches that your functions are the checkpoint's, where that cannot be
            shown: after an upgrade of JAX, Flax or optax, with a Python callback, or in format 1.
            A difference that is seen is still refused.
        devices: those to spread the runs over. The default is all, on every host under
            `jax.distributed`, where each process must make the same call and gets the whole result.
        group_size: the runs in one vmapped batch on a device. By default it is chosen for speed and
            memory.
        progress: whether to show progress on standard error.
        notes: JSON values to keep in the settings, for what a sweep cannot see, such as the
            learning rate inside `optimizer`.

    Returns:
        An xarray Dataset. It has `i_x`, `i_y` and `i_xbar` in bits over (seed, step, split, layer,
        estimator), `spread` over (seed, step, split, layer), `loss` and either `accuracy` or `rmse`
        over (seed, step, split), and the flags `diverged` and `never_learned` over seed. The grid's
        axes come in front of all these.

        With `return_variables`, a pair of that and the variables, whose arrays have the grid's
        axes and the seed in front.

    Raises:
        MemoryError: before training, if the result or even one run at a time would not fit.
        ValueError: if the checkpoint is damaged, or cannot be shown to be this sweep's.
        OSError: if another sweep holds the checkpoint, or a new one cannot be written.
        Interrupted: on Ctrl-C or SIGTERM, after saving. Its `result` holds what was measured.
        BatchError: if a stream's batch is wrong, after saving. It has a `result` too.

    Warns:
        DivergenceWarning: if a seed's weights or loss stop being finite. Its values are then NaN.
        RuntimeWarning: if only some seeds never learned, if an estimator refuses a layer's values
            and so gives NaN, or if a later save fails. The sweep still returns its result.

    Examples:
        >>> import optax
        >>> from jaxgibbs import datasets, networks
        >>> train, _ = datasets.load("synthetic")
        >>> result = sweep(
        ...     jax.random.key(0), networks.mlp((8, 6, 2)), train,
        ...     optimizer=optax.adam, grid={"learning_rate": [0.01, 0.001]},
        ...     epochs=30, batch_size=None, seeds=4, progress=False,
        ... )
        >>> dict(result.loss.sizes)
        {'learning_rate': 2, 'seed': 4, 'step': 31, 'split': 1}
    """
    key = _checks.single_key(key)
    if _checks.is_traced(key):
        raise TypeError("sweep runs on the host. Under jit or vmap, use flow.run.")
    seeds = _checks.whole_number(seeds, "seeds")
    if group_size is not None:
        group_size = _checks.whole_number(group_size, "group_size")
    folder = None if checkpoint is None else _saver.checked_folder(checkpoint)
    _checks.require_flags(trust_checkpoint=trust_checkpoint, return_variables=return_variables)
    training = Training(optimizer, penalty, augment)
    measuring = Measuring(
        likelihood,
        ignore_label,
        loss,
        layers,
        estimators,
        baseline,
        diagnostics,
        probes,
        positions,
        views,
    )
    axes = _grid.checked_axes(grid, training._asdict() | {"loss": loss})
    runs = _grid.count_runs(axes, seeds)

    # A sweep lays out its own mesh, whatever the rest of the program uses.
    with jax.set_mesh(None), _interrupt.deferred() as stop:
        cells = _grid.Grid.of(axes)
        job, data = make_job(key, net, train, batch_size, splits, training, measuring, cells)
        per_epoch = len(data.train_feed.stream) if data.train_feed else job.batches.per_epoch
        steps = steps_to_measure(measure_at, epochs, per_epoch)
        weights_at = int(epochs) * per_epoch if return_variables else None
        placement = choose_devices(devices, jax.tree.leaves(job.batches)[0], runs)
        facts = {}
        if folder or placement.processes > 1:
            purpose = "going on from a checkpoint" if folder else "a sweep on several hosts"
            facts = _identity.facts(job, data, key, seeds, purpose)
        others = {"measure_at": steps.tolist(), "checkpoint": folder is None}
        others |= {"group_size": group_size, "return_variables": weights_at}
        _requirements.require_same_call(placement, facts | others)
        groups = compile_groups(job, key, data, runs, group_size, placement)
        _requirements.require_room_for_result(groups, axes, runs, len(steps), return_variables)
        # Built before training, so that notes which cannot be saved cost nothing.
        settings = _outcome.settings(groups, data, train, key, axes, seeds, int(epochs), per_epoch)
        attributes = functools.partial(_result.attributes, job.plan.settings(), notes=notes)
        attributes(settings)

        saver = Saver()
        if folder:
            identity = _identity.of(job, key, facts)
            saver = _saver.Checkpoint(folder, identity, groups, trust_checkpoint)
        label = f"{seeds} seeds{f' in each of {cells.cells} cells' * bool(axes)}"
        label += ", sharing the stream's batches" * bool(data.train_feed)
        with saver.opened(steps, weights_at):
            outcome = drive(
                groups, runs, steps, weights_at, saver, stop, label if progress else None
            )
        cut_short = outcome.signal or outcome.error
        if return_variables and not cut_short:
            variables = _outcome.variables(groups, outcome, axes)

    result = None
    if outcome.table.loss.size:
        table = _outcome.with_every_cell(outcome.table, cells.cells)
        if outcome.table.loss.shape[:2] != (runs, len(steps)):
            steps, settings = steps[: table.loss.shape[1]], settings | {"interrupted": True}
        labels = steps, steps / per_epoch, job.split_names, axes
        result = _result.dataset(table, *labels, attributes(settings))
        if not placement.leads:
            result.encoding[_files.WRITTEN_ELSEWHERE] = True
    if cut_short:
        raise _outcome.stopped(result, outcome, saver)
    return (result, variables) if return_variables else result
