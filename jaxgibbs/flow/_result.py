"""Measurements as a labelled Dataset that says how it was made."""

from __future__ import annotations

import importlib.metadata
import json
import platform
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxgibbs.flow._files import FORMAT_VERSION
from jaxgibbs.flow._measure import Measurement
from jaxgibbs.flow._plan import AXES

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
}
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
    attrs: Mapping[str, Any],
) -> xr.Dataset:
    """Labels a table of arrays over (seed, step, split, ...), and warns of any NaN in it."""
    import xarray as xr

    labels = {
        name: {"long_name": long, "units": unit} for name, (long, unit) in _NAMES_AND_UNITS.items()
    }
    if json.loads(table.settings)["loss"]:
        labels["loss"] = {"long_name": "loss"}
    measured = {name: getattr(table, name) for name in labels} | table.diagnostics
    variables: dict[str, Any] = {
        name: (AXES[: values.ndim], values, labels.get(name, {}))
        for name, values in measured.items()
        if values is not None
    }
    flag_name = {"long_name": "a weight or the loss was not finite at a measured step"}
    variables["diverged"] = ("seed", table.diverged.any(axis=(1, 2)), flag_name)
    # These dtypes are the ones that NetCDF gives back.
    coordinates = {
        "seed": np.arange(len(table.loss), dtype=np.int32),
        "step": ("step", steps, {"long_name": "optimiser updates made"}),
        "epoch": ("step", epochs),
        "split": np.array(splits, object),
        "layer": np.array(table.layers, object),
        "width": ("layer", np.array(table.widths, np.int32), {"long_name": "units in the layer"}),
        "estimator": np.array(table.estimators, object),
        **{name: _ceiling(name, values) for name, values in table.ceilings._asdict().items()},
    }
    result = xr.Dataset(variables, coordinates, attrs)
    _warn_of_nan(result)
    return result


def _ceiling(name: str, values: np.ndarray) -> xr.Variable:
    import xarray as xr

    attrs = {"long_name": _CEILING_NAMES[name], "units": "bits"}
    ceiling = xr.Variable(AXES[: values.ndim], values, attrs)
    # A user's loop may measure other examples for each seed or step. Those axes then stay.
    for axis in ("seed", "step", "split") if name == "log_units" else ("seed", "step"):
        if ceiling.broadcast_equals(first := ceiling.isel({axis: 0})):
            ceiling = first
    return ceiling.copy()


def _warn_of_nan(result: xr.Dataset) -> None:
    if diverged := int(result.diverged.sum()):
        advice = "a lower learning rate may help."
        untrained = result.loss.isel(step=0).isnull().all("seed") & (result.step[0] == 0)
        if splits := result.split.values[untrained.values].tolist():
            advice = f"the splits {splits} give NaN before any training, so check their inputs."
        warnings.warn(
            f"{diverged} of {result.seed.size} seeds diverged and hold NaN, which means over seeds "
            f"skip. See result.diverged; {advice}",
            DivergenceWarning,
            stacklevel=4,
        )
    refused = (result.i_x.isnull() & ~result.diverged).any(("seed", "step", "split"))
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


def versions() -> dict[str, str]:
    installed = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"python": platform.python_version(), **installed}


def _as_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        return value.tolist()
    raise TypeError(f"notes must hold numbers, strings, lists and dicts, but hold {value!r}.")
