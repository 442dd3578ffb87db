"""Measurements as a labelled Dataset that says how it was made."""

from __future__ import annotations

import functools
import importlib.metadata
import json
import math
import platform
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxgibbs.flow._files import FORMAT_VERSION
from jaxgibbs.flow._measurement import Measurement
from jaxgibbs.flow._names import AXES

if TYPE_CHECKING:
    import xarray as xr

_LIBRARIES = ("jaxgibbs", "jax", "jaxlib", "flax", "optax", "numpy", "xarray")
_NAMES_AND_UNITS = {
    "i_x": ("I(X;F)", "bits"),
    "i_y": ("I(Y;F)", "bits"),
    "i_xbar": ("I(Xbar;F)", "bits"),
    "i_y_shuffled": ("I(Y;F) for shuffled labels", "bits"),
    "loss": ("cross-entropy", "nats"),
    "accuracy": ("accuracy", "fraction"),
    "rmse": ("root mean squared error", "those of the targets"),
}
_FLAG_NAMES = {
    "diverged": "a weight or the loss was not finite at a measured step",
    "never_learned": "at the last step it was no better than a constant prediction",
}
# A run has learned if one of its errors is this much below that of chance.
_LEAST_GAIN = 0.01
_CEILING_NAMES = {
    "log_examples": "log of the examples",
    "log_units": "log of the units",
    "h_y": "H(Y)",
    "i_x_ceiling": "the most that I(X;F) can be",
    "i_y_ceiling": "the most that I(Y;F) can be",
}


class DivergenceWarning(RuntimeWarning):
    """Some seeds diverged, so a mean over seeds covers only the others."""


def dataset(
    table: Measurement,
    steps: np.ndarray,
    epochs: np.ndarray,
    splits: Sequence[str],
    grid: Mapping[str, np.ndarray],
    attrs: Mapping[str, Any],
) -> xr.Dataset:
    """Labels a table of arrays over (run, step, split, ...), and warns of what could mislead."""
    import xarray as xr

    settings = json.loads(table.settings)
    labels = {
        name: {"long_name": long, "units": unit} for name, (long, unit) in _NAMES_AND_UNITS.items()
    }
    labels["spread"] = {"long_name": "spread"}
    if settings["loss"]:
        labels["loss"] = {"long_name": "loss"}
    elif settings["likelihood"] == "gaussian":
        labels["loss"]["long_name"] = "negative log-likelihood"
    own_axes = dict(table.axes)
    chance = {n: each for n, each in table.chance.items() if n != "loss" or not settings["loss"]}

    def variable(name: str, values: Any) -> tuple[Any, ...]:
        axes = AXES[: values.ndim]
        if name in own_axes:
            axes = (*AXES[:3], *(axis for axis, _ in own_axes[name]))
        return (*grid, *axes), by_cell(values, grid), labels.get(name, {})

    # A user's own diagnostic or axis keeps its name.
    taken = {*grid, *table.diagnostics}
    labels = {name: each for name, each in labels.items() if name not in taken}
    measured = {name: getattr(table, name) for name in labels} | table.diagnostics
    measured["diverged"] = table.diverged.any(axis=(1, 2))
    if table.loss is not None:
        finite = ~np.isnan(table.loss).any(axis=(1, 2))
        measured["never_learned"] = _never_learned(table, steps) & finite
    labels |= json.loads(table.descriptions)
    labels |= {name: {"long_name": long} for name, long in _FLAG_NAMES.items()}
    variables = {name: variable(name, each) for name, each in measured.items() if each is not None}
    # These dtypes are the ones that NetCDF gives back.
    coordinates = {
        **grid,
        "seed": np.arange(variables["i_x"][1].shape[len(grid)], dtype=np.int32),
        "step": ("step", steps, {"long_name": "optimiser updates made"}),
        "epoch": ("step", epochs),
        "split": np.array(splits, object),
        "layer": np.array(table.layers, object),
        "width": ("layer", np.array(table.widths, np.int32), {"long_name": "units in the layer"}),
        "estimator": np.array(table.estimators, object),
        **{n: np.array(own, object) for axes in own_axes.values() for n, own in axes if own},
        **{name: _constant(name, values) for name, values in table.ceilings._asdict().items()},
        **{f"chance_{n}": _constant(f"chance_{n}", values) for n, values in chance.items()},
    }
    if "positions" not in taken:
        long_name = {"long_name": "how the layer's positions were measured"}
        coordinates["positions"] = "layer", np.array(table.positions, object), long_name
    result = xr.Dataset(variables, coordinates, attrs)
    if "loss" in result:
        _warn_of_training(result, list(grid))
    _warn_of_refusals(result, list(grid))
    return result


def by_cell(values: np.ndarray, grid: Mapping[str, np.ndarray]) -> np.ndarray:
    """From (run, ...) to (*grid, seed, ...)."""
    cells = tuple(map(len, grid.values()))
    values = values.reshape(len(values) // math.prod(cells), *cells, *values.shape[1:])
    return np.moveaxis(values, 0, len(cells))


def _never_learned(table: Measurement, steps: np.ndarray) -> np.ndarray:
    """For each run, whether at the last step no score on any split beats chance."""
    if not table.chance:
        # Of a user's own loss, only a fall from the untrained network's can be judged.
        first, last = table.loss[:, 0], table.loss[:, -1]
        learned = (last < first - _LEAST_GAIN * abs(first)).any(axis=1) | (steps[0] > 0)
        return ~learned & (steps[-1] > 0)
    beats, can_tell = [], []
    for name, chance in table.chance.items():
        score = (
            table.log_loss
            if name == "loss" and table.log_loss is not None
            else getattr(table, name)
        )
        errors = score[:, -1], chance[:, -1]
        own, of_chance = (1 - each for each in errors) if name == "accuracy" else errors
        beats.append(own < (1 - _LEAST_GAIN) * of_chance)
        can_tell.append(of_chance > 0)  # on a split of one class, nothing can beat chance
    return ~np.any(beats, axis=(0, 2)) & np.any(can_tell, axis=(0, 2)) & (steps[-1] > 0)


def _constant(name: str, values: Any) -> xr.Variable:
    """A coordinate that depends on the data, and not on the weights."""
    import xarray as xr

    attrs = {"long_name": f"{name.removeprefix('chance_')} of the best constant prediction"}
    if name in _CEILING_NAMES:
        attrs = {"long_name": _CEILING_NAMES[name], "units": "bits"}
    ceiling = xr.Variable(AXES[: values.ndim], values, attrs)
    # A user's loop may measure other examples for each seed or step. Those axes then stay.
    for axis in ("seed", "step", "split") if name == "log_units" else ("seed", "step"):
        if ceiling.broadcast_equals(first := ceiling.isel({axis: 0})):
            ceiling = first
    return ceiling.copy()


def _warn_of_training(result: xr.Dataset, grid: list[str]) -> None:
    runs, total = [*grid, "seed"], f"{result.diverged.size} {'runs' if grid else 'seeds'}"
    if diverged := int(result.diverged.sum()):
        advice = "a lower learning rate may help."
        untrained = result.loss.isel(step=0).isnull().all(runs) & (result.step[0] == 0)
        if splits := result.split.values[untrained.values].tolist():
            advice = f"the splits {splits} give NaN before any training: check inputs and loss."
        warnings.warn(
            f"{diverged} of {total} diverged and hold NaN, which means over seeds "
            f"skip. See result.diverged; {advice}",
            DivergenceWarning,
            stacklevel=4,
        )
    learned = ~result.never_learned & result.loss.notnull().all(("step", "split"))
    if (result.never_learned.any("seed") & learned.any("seed")).any():
        warnings.warn(
            f"{int(result.never_learned.sum())} of {total} never learned, while others did, so a "
            "mean over seeds mixes two outcomes. See result.never_learned.",
            RuntimeWarning,
            stacklevel=4,
        )


def _warn_of_refusals(result: xr.Dataset, grid: list[str]) -> None:
    reached = result.loss.notnull() if "loss" in result else True
    refused = (result.i_x.isnull() & reached & ~result.diverged).any([*grid, *AXES[:3]])
    for estimator in result.estimator.values[refused.any("layer").values]:
        layers = result.layer.values[refused.sel(estimator=estimator).values].tolist()
        warnings.warn(
            f"Estimator {estimator!r} refused the layers {layers} at some steps, and holds NaN "
            "there, as for activations beyond its range. Called on them directly, it says why.",
            RuntimeWarning,
            stacklevel=4,
        )


def attributes(
    measured: str, settings: Mapping[str, Any], notes: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The format version, settings and library versions. NetCDF holds no dicts, hence JSON.

    Args:
        measured: the `settings` of the measurements.
        settings: what the caller knows of the training.
        notes: the user's own.
    """
    everything = {**settings, **json.loads(measured), "notes": notes or {}}
    return {
        "format_version": np.int32(FORMAT_VERSION),
        "settings": json.dumps(everything, default=_as_json),
        "versions": json.dumps(versions()),
    }


_version = functools.cache(importlib.metadata.version)


def versions() -> dict[str, str]:
    installed = {name: _version(name) for name in _LIBRARIES}
    return {"python": platform.python_version(), **installed}


def _as_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        return value.tolist()
    raise TypeError(f"notes must hold numbers, strings, lists and dicts, but hold {value!r}.")
