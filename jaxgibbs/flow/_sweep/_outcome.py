"""What a sweep hands back beside its measurements: its settings, its weights, or why it stopped."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _rows
from jaxgibbs._training._optimizers import is_optimizer
from jaxgibbs.datasets import TableSplit
from jaxgibbs.datasets._stream import BatchError
from jaxgibbs.flow import _result
from jaxgibbs.flow._data import Data
from jaxgibbs.flow._functions import describe, state_names
from jaxgibbs.flow._measurement import Measurement
from jaxgibbs.flow._sweep._driver import Outcome
from jaxgibbs.flow._sweep._groups import Groups
from jaxgibbs.flow._sweep._interrupt import Interrupted
from jaxgibbs.flow._sweep._wave import Saver, as_typed
from jaxgibbs.networks import Variables

if TYPE_CHECKING:
    import xarray as xr

Axes = Mapping[str, np.ndarray]


def settings(
    groups: Groups,
    data: Data,
    train: Any,
    key: jax.Array,
    grid: Axes,
    seeds: int,
    epochs: int,
    per_epoch: int,
) -> dict[str, Any]:
    """What a result records of the training. Of a stream, the number of examples is not known."""
    job, devices, (optimizer, penalty, augment) = groups.job, groups.devices, groups.job.training
    shapes = {
        path: (None if data.train_feed else len(leaf), *leaf.shape[1:])
        for path, leaf in _rows.by_path(job.batches.examples.x).items()
    }
    found = {
        "key": jax.random.key_data(key).tolist(),
        "key_kind": str(jax.random.key_impl(key)),
        "seeds": seeds,
        "grid": grid,
        "epochs": epochs,
        "batch_size": job.batches.size,
        "steps_per_epoch": per_epoch,
        "seeds_share_batches": data.train_feed is not None,
        "train_shape": shapes.get("", shapes),
        "split_examples": {name: split.count for name, split in data.splits.items()},
        "optimizer": None if is_optimizer(optimizer) else describe(optimizer),
        "optimizer_states": state_names(groups.state_shapes.optimizer),
        "penalty": penalty and describe(penalty),
        "augment": augment and describe(augment),
        "group_size": groups.size,
        "device": devices.local[0].device_kind,
        "devices": devices.mesh.size,
        "processes": devices.processes,
        "matmul_precision": job.precision,
        "x64": bool(jax.config.jax_enable_x64),  # type: ignore[attr-defined]
    }
    if data.names is not None:
        found["classes"] = [repr(c) if type(c) is bytes else c for c in data.names.tolist()]
    if isinstance(train, TableSplit):
        found["encoding"] = train.encoding
    return found


def variables(groups: Groups, outcome: Outcome, grid: Axes) -> Variables:
    """On the default device, over (*grid, seed, ...)."""
    models, structure = jax.tree.flatten(groups.state_shapes.variables)
    leaves = [
        as_typed(model, jnp.asarray(_result.by_cell(np.concatenate(parts), grid)))
        for model, *parts in zip(models, *outcome.variables, strict=True)
    ]
    return jax.tree.unflatten(structure, leaves)


def with_every_cell(table: Measurement, cells: int) -> Measurement:
    """After a stop between waves, the last seed is NaN in the cells that it did not reach."""
    widths = [(0, -len(table.loss) % cells)]

    def padded(column: np.ndarray, **how: Any) -> np.ndarray:
        return np.pad(column, widths + [(0, 0)] * (column.ndim - 1), **how)

    if not widths[0][1]:
        return table
    blank = jax.tree.map(lambda a: padded(a, constant_values=a.dtype != bool and np.nan), table)
    ceilings, chance = jax.tree.map(
        lambda a: padded(a, mode="edge"), (table.ceilings, table.chance)
    )
    return dataclasses.replace(blank, ceilings=ceilings, chance=chance)


def stopped(result: xr.Dataset | None, outcome: Outcome, saver: Saver) -> BaseException:
    kept = "The sweep was stopped before it measured a step."
    if result is not None:
        kept = (
            f"The sweep was stopped. What it measured up to step {int(result.step[-1])} is this "
            "exception's `result`."
        )
    way_on, save_failed = saver.way_on()
    if outcome.error is None:
        return Interrupted(f"{kept} {way_on}", result, outcome.signal, save_failed)
    error = BatchError(f"{outcome.error}\n{kept} {way_on}")
    error.result, error.__cause__ = result, outcome.error.__cause__
    return error
