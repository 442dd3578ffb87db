"""From the measurements of a user's own loop to the Dataset that a sweep gives."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxgibbs._core import _checks
from jaxgibbs.flow import _result
from jaxgibbs.flow._measurement import Measurement
from jaxgibbs.flow._run import History

if TYPE_CHECKING:
    import xarray as xr

Run = Mapping[int, Measurement | Mapping[str, Measurement]] | History | Measurement


class _Table(NamedTuple):
    values: Measurement  # over (seed, step, split, ...)
    steps: tuple[int, ...]
    epochs: tuple[float, ...]
    splits: tuple[str, ...]


def collect(
    runs: Run | Sequence[Run], *, steps_per_epoch: int = 1, notes: Mapping[str, Any] | None = None
) -> xr.Dataset:
    """Labels your own measurements as the Dataset of a sweep, which `plot` and `save` take.

    Args:
        runs: one seed's results of `measure` or `measure_activations`, as `{step: measurement}` for
            the split `"train"` or as `{step: {split: measurement}}`. A single measurement stands
            for step 0. It may also be the History of a `run`. For several seeds, give a list of
            any of these, or values that were vmapped over the seeds.
        steps_per_epoch: how many steps make an epoch. A History knows its own.
        notes: JSON values to keep in the settings.

    Returns:
        A Dataset with the variables and axes that `sweep` gives.

    Examples:
        >>> from jaxgibbs import datasets, flow, networks
        >>> train, _ = datasets.load("synthetic")
        >>> net = networks.mlp((8, 6, 2))
        >>> found = flow.measure(net, net.init(jax.random.key(0), train[0]), train)
        >>> collect({0: found, 50: found}, steps_per_epoch=10).epoch.values.tolist()
        [0.0, 5.0]
    """
    steps_per_epoch = _checks.whole_number(steps_per_epoch, "steps_per_epoch")
    if isinstance(runs, Sequence) and runs and type(runs[0]) is Measurement:
        raise TypeError(
            "A list of measurements could be one for each step or one for each seed. For steps, "
            "pass dict(enumerate(found)), and for seeds [{0: each} for each in found]."
        )
    by_seed: Any = runs if isinstance(runs, Sequence) and runs else [runs]
    first, *others = tables = [
        _of_history(run) if isinstance(run, History) else _of_loop(run, steps_per_epoch)
        for run in by_seed
    ]
    for seed, other in enumerate(others, start=1):
        if other[1:] != first[1:]:
            raise ValueError(
                f"Runs 0 and {seed} differ in where they were measured: steps {first.steps} on "
                f"{first.splits}, against steps {other.steps} on {other.splits}."
            )
    values = _joined([table.values for table in tables], np.concatenate, axis=0)
    attributes = _result.attributes(values.settings, {"seeds": len(values.i_x)}, notes)
    steps = np.array(first.steps, np.int32)
    return _result.dataset(values, steps, np.array(first.epochs), first.splits, {}, attributes)


def _of_history(history: History) -> _Table:
    history = _with_seed_axis(history, history.diverged.ndim)
    fields = {field.name: getattr(history, field.name) for field in dataclasses.fields(Measurement)}
    fields["diverged"] = history.diverged[:, None, None]
    steps, epochs = history.step[0], history.epoch[0]
    # A History's epochs are rounded to float32, and a sweep's are not.
    steps_per_epoch = round(steps[-1] / float(epochs[-1])) if steps[-1] else 1
    exact = tuple(steps / steps_per_epoch)
    return _Table(Measurement(**fields), tuple(steps.tolist()), exact, history.splits)


def _of_loop(run: Any, steps_per_epoch: int) -> _Table:
    run = {0: run} if isinstance(run, Measurement) else run
    if not (isinstance(run, Mapping) and run):
        raise TypeError(
            "A run must be a dict from step numbers to results of flow.measure, with at least one. "
            "For a list of them, one for each epoch, pass dict(enumerate(measurements))."
        )
    by_step = {
        _checks.whole_number(step, "A step", minimum=0): (
            {"train": found} if isinstance(found, Measurement) else found
        )
        for step, found in run.items()
    }
    steps = tuple(sorted(by_step))
    rows = []
    for step in steps:
        by_split = by_step[step]
        _checks.require_names(by_split, f"Step {step}", '{"train": flow.measure(...)}')
        splits = tuple(by_step[steps[0]])
        if set(by_split) != set(splits):
            raise ValueError(
                f"Step {step} has the splits {list(by_split)}, but step {steps[0]} has {splits}."
            )
        if any(type(found) is not Measurement for found in by_split.values()):
            raise TypeError(f"Step {step} must hold only results of flow.measure.")
        row = [_with_seed_axis(by_split[name], by_split[name].diverged.ndim) for name in splits]
        rows.append(_joined(row, np.stack, axis=1))
    epochs = tuple(step / steps_per_epoch for step in steps)
    return _Table(_joined(rows, np.stack, axis=1), steps, epochs, splits)


def _with_seed_axis(found: Any, batch_axes: int) -> Any:
    if _checks.holds_traced(found):
        raise TypeError("collect runs on the host. Call it outside jit and vmap.")
    if batch_axes > 1:
        raise ValueError(f"A run has {batch_axes} vmapped axes, but only one can be the seeds.")
    return jax.tree.map(lambda leaf: np.asarray(leaf)[... if batch_axes else None], found)


def _joined(parts: list[Measurement], join: Any, *, axis: int) -> Measurement:
    structure: Any = jax.tree.structure(parts[0])
    for part in parts:
        if structure != jax.tree.structure(part):
            one, other = (
                f"layers {each.layers}, baseline {each.i_y_shuffled is not None}, {each.settings}"
                for each in (parts[0], part)
            )
            raise ValueError(
                f"All measurements must have the same network and options, but one has {one}, "
                f"and another has {other}."
            )
    return jax.tree.map(lambda *leaves: join(leaves, axis), *parts)
