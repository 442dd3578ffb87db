"""The part of a result that a figure draws, however the user has narrowed or combined it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs import information
from jaxgibbs.flow._plan import AXES

if TYPE_CHECKING:
    import xarray as xr

_REQUIRED = {"i_x": AXES, "i_y": AXES, "i_xbar": AXES, "loss": AXES[:3], "accuracy": AXES[:3]}
# Results in format 1 have none of these.
_OPTIONAL = dict.fromkeys(("i_y_shuffled", *information.Ceilings._fields), AXES)


def usable(result: xr.Dataset, diagnostic: str | None = None) -> tuple[xr.Dataset, str]:
    """The seeds that did not diverge, with every axis in place, and a caption that counts them."""
    import xarray as xr

    if not isinstance(result, xr.Dataset):
        raise TypeError(
            "result must be a Dataset from flow.sweep or flow.collect, "
            f"not a {type(result).__name__}."
        )
    needed = (*AXES, *_REQUIRED, "epoch", "diverged")
    if missing := [name for name in needed if name not in result.variables]:
        raise ValueError(f"The result lacks {missing}. Plot a sweep's result before reducing it.")
    if extra := [axis for axis in result.i_x.dims if axis not in AXES]:
        raise ValueError(f"The result has the extra axes {extra}. Select one label of each first.")
    # where and concat leave the flag as floats, and spread it over other axes.
    diverged = result.diverged.astype(bool).any(set(result.diverged.dims) - {"seed"})
    kept, total = ~np.atleast_1d(diverged.values), result.seed.size
    if result.i_x.size == 0:
        raise ValueError("The result is empty: nothing to draw.")
    if not kept.any():
        raise ValueError(f"All {total} seeds diverged: nothing to draw. Try a lower learning rate.")

    wanted = _REQUIRED | {
        name: axes for name, axes in _OPTIONAL.items() if name in result.variables
    }
    if diagnostic is not None:
        known = [name for name in result.data_vars if name not in (*wanted, "diverged")]
        if diagnostic not in known:
            raise ValueError(f"The result has no diagnostic {diagnostic!r}; it has {known}.")
        wanted[diagnostic] = AXES[: 4 if "layer" in result[diagnostic].dims else 3]
    coordinates: dict[str, Any] = {axis: np.atleast_1d(result[axis].values) for axis in AXES}
    # Selecting one label drops an axis and concat adds some, so each variable gets its own back.
    restored = {}
    for name, axes in wanted.items():
        values = result[name].variable
        values = values.isel({axis: 0 for axis in values.dims if axis not in axes})
        restored[name] = values.set_dims({axis: len(coordinates[axis]) for axis in axes})
    coordinates["epoch"] = ("step", np.atleast_1d(result.epoch.values))
    caption = f"{total} seed{'s' * (total > 1)}"
    if not kept.all():
        caption = f"{kept.sum()} seeds ({total - kept.sum()} diverged)"
    return xr.Dataset(restored, coordinates).isel(seed=kept), caption


def select(result: xr.Dataset, **labels: str | None) -> xr.Dataset:
    for axis, label in labels.items():
        known = result[axis].values.tolist()
        if label is not None and label not in known:
            raise ValueError(f"The result has no {axis} {label!r}; it has {known}.")
        result = result.sel({axis: known[0] if label is None else label})
    return result
