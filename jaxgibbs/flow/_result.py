"""A sweep's measurements as a labelled Dataset that says how it was made."""

from __future__ import annotations

import functools
import importlib.metadata
import inspect
import json
import platform
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxgibbs.flow._files import FORMAT_VERSION
from jaxgibbs.flow._job import Job
from jaxgibbs.flow._measure import Measurement

if TYPE_CHECKING:
    import xarray as xr

_AXES = ("seed", "step", "split", "layer", "estimator")
_LIBRARIES = ("jaxgibbs", "jax", "jaxlib", "flax", "optax", "numpy", "xarray")
_NAMES_AND_UNITS = {
    "i_x": ("I(X;F)", "bits"),
    "i_y": ("I(Y;F)", "bits"),
    "i_xbar": ("I(Xbar;F)", "bits"),
    "loss": ("cross-entropy", "nats"),
    "accuracy": ("accuracy", "fraction"),
}


def dataset(
    table: Measurement, job: Job, steps: np.ndarray, attrs: Mapping[str, Any]
) -> xr.Dataset:
    """Labels a table of arrays over (seed, step, split, ...)."""
    import xarray as xr

    variables: dict[str, Any] = {}
    for name, (long_name, units) in _NAMES_AND_UNITS.items():
        values = getattr(table, name)
        variables[name] = (_AXES[: values.ndim], values, {"long_name": long_name, "units": units})
    flag_name = {"long_name": "a weight or the loss was not finite at a measured step"}
    variables["diverged"] = ("seed", table.diverged.any(axis=(1, 2)), flag_name)
    # These dtypes are the ones that NetCDF gives back.
    coordinates = {
        "seed": np.arange(len(table.loss), dtype=np.int32),
        "step": ("step", steps, {"long_name": "optimiser updates made"}),
        "epoch": ("step", steps / job.steps_per_epoch),
        "split": np.array(job.split_names, object),
        "layer": np.array(table.layers, object),
        "width": ("layer", np.array(job.widths, np.int32), {"long_name": "units in the layer"}),
        "estimator": np.array(table.estimators, object),
    }
    return xr.Dataset(variables, coordinates, attrs)


def attributes(
    job: Job,
    key: jax.Array,
    *,
    epochs: int,
    seeds: int,
    group_size: int,
    notes: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """The format version, settings and library versions. NetCDF holds no dicts, hence JSON."""
    settings = {
        "key": jax.random.key_data(key).tolist(),
        "key_kind": str(jax.random.key_impl(key)),
        "seeds": seeds,
        "epochs": epochs,
        "batch_size": job.batch_size,
        "steps_per_epoch": job.steps_per_epoch,
        "train_shape": job.train.x.shape,
        "split_examples": {n: len(s.x) for n, s in zip(job.split_names, job.splits, strict=True)},
        "network": _describe(job.net.init),
        "optimizer_states": _state_names(jax.eval_shape(job.start, key).optimizer),
        "estimators": {name: _describe(estimator) for name, estimator in job.estimators},
        "group_size": group_size,
        "device": next(iter(job.train.x.devices())).device_kind,
        "x64": bool(jax.config.jax_enable_x64),  # type: ignore[attr-defined]
        "notes": notes or {},
    }
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {
        "format_version": np.int32(FORMAT_VERSION),
        "settings": json.dumps(settings, default=_as_json),
        "versions": json.dumps({"python": platform.python_version(), **versions}),
    }


def _as_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        return value.tolist()
    raise TypeError(f"notes must hold numbers, strings, lists and dicts, but hold {value!r}.")


def _describe(value: Any) -> str:
    """A function's name with the arguments bound to it, free of memory addresses."""
    if isinstance(value, functools.partial):
        arguments = [_describe(argument) for argument in value.args]
        arguments += [f"{name}={_describe(bound)}" for name, bound in value.keywords.items()]
        return f"{_describe(value.func)}({', '.join(arguments)})"
    if inspect.ismethod(value):
        return f"{type(value.__self__).__name__}.{value.__name__}"
    if callable(value):
        return getattr(value, "__qualname__", type(value).__name__).split(".<locals>")[0]
    return repr(value)


def _state_names(state: Any) -> list[str]:
    """The kinds of state that an optimiser keeps, which is all that it tells of itself."""
    if not isinstance(state, tuple):
        return []
    own = [type(state).__name__] if hasattr(state, "_fields") else []
    return own + [name for part in state for name in _state_names(part)]
