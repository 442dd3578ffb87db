"""The part of a result that a figure draws, however the user has narrowed or combined it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxgibbs import information
from jaxgibbs.flow._names import AXES, FLAGS

if TYPE_CHECKING:
    import xarray as xr

QUANTITIES = ("i_x", "i_y", "i_xbar")
_AXES_OF = {
    **dict.fromkeys((*QUANTITIES, "i_y_shuffled", *information.Ceilings._fields), AXES),
    **dict.fromkeys(("loss", "accuracy", "rmse"), AXES[:3]),
    "positions": ("layer",),
}


class Cell(NamedTuple):
    """The result at one label of the hue, with every axis in place and no seed that diverged."""

    label: Any
    data: xr.Dataset
    diverged: int
    estimators: dict[str, str]
    # Seeds with a NaN in what is drawn: those that are left out, and those that had to stay.
    incomplete: int = 0
    with_gaps: int = 0


def check(result: xr.Dataset, hue: str | None) -> None:
    import xarray as xr

    if not isinstance(result, xr.Dataset):
        raise TypeError(
            "result must be a Dataset from flow.sweep or flow.collect, "
            f"not a {type(result).__name__}."
        )
    if missing := [name for name in (*AXES, *QUANTITIES, "epoch") if name not in result.variables]:
        raise ValueError(f"The result lacks {missing}. Plot a sweep's result before reducing it.")
    if hue is not None and hue not in result.i_x.dims:
        raise ValueError(f"hue must be one of the axes {list(result.i_x.dims)}, but is {hue!r}.")
    if extra := [axis for axis in result.i_x.dims if axis not in (*AXES, hue)]:
        raise ValueError(
            f"The result has the extra axes {extra}. Give one a colour with hue={extra[0]!r}, and "
            "select one label of any other with result.sel."
        )
    if result.i_x.size == 0:
        raise ValueError("The result is empty: nothing to draw.")


def own_axis(result: xr.Dataset, name: str, hue: str | None) -> list[str]:
    """The axis that a diagnostic has beside the seed, the step and the split, if it has one."""
    known = [each for each in result.data_vars if each not in (*QUANTITIES, "loss", *FLAGS)]
    if name not in known:
        raise ValueError(f"The result has no diagnostic {name!r}; it has {known}.")
    own = [str(axis) for axis in result[name].dims if axis not in (*AXES[:3], hue)]
    if len(own) > 1:
        raise ValueError(f"{name!r} has the axes {own}. Select from all but one first.")
    return own


def layer_diagnostics(result: xr.Dataset) -> list[str]:
    """The names of the diagnostics that are one number for each layer."""
    needed, allowed = set(result.layer.dims), set(result.i_x.dims) - {"estimator"}
    return [
        str(name)
        for name, values in result.data_vars.items()
        if name not in (*_AXES_OF, *FLAGS) and needed <= set(values.dims) <= allowed
    ]


def cells(
    result: xr.Dataset, hue: str | None, diagnostics: Mapping[str, Sequence[str]]
) -> list[Cell]:
    """One for each label of the hue, or one in all. `diagnostics` come with their own axes."""
    wanted = {name: axes for name, axes in _AXES_OF.items() if name in result.variables}
    wanted |= {name: (*AXES[:3], *own) for name, own in diagnostics.items()}
    parts = {None: result}
    if hue is not None:
        parts = {n: result.isel({hue: i}) for i, n in enumerate(result[hue].values.tolist())}
    found = [_cell(label, part, wanted) for label, part in parts.items()]
    # After flow.combine, a label may be one that only another sweep has.
    found = [cell for cell in found if cell.data.seed.size or cell.diverged]
    if not found:
        raise ValueError("The result holds only NaN: nothing to draw.")
    if not any(cell.data.seed.size for cell in found):
        total = sum(cell.diverged for cell in found)
        raise ValueError(f"All {total} seeds diverged: nothing to draw. Try a lower learning rate.")
    return found


def select(cell: Cell, axis: str, label: Any) -> Cell:
    """None stands for the last step, and for the first label of any other axis."""
    known = cell.data[axis].values.tolist()
    if not known:  # all seeds diverged before the first step
        return cell
    if label is None:
        label = known[-1 if axis == "step" else 0]
    if label not in known:
        listed = known if len(known) <= 30 else f"{len(known)}, from {known[0]} to {known[-1]}"
        raise ValueError(f"The result has no {axis} {label!r}; it has {listed}.")
    return cell._replace(data=cell.data.isel({axis: known.index(label)}))


def gaps(cell: Cell, names: Sequence[str]) -> np.ndarray:
    """For each seed, whether one of these variables is NaN where another seed has a value."""
    found = np.zeros(cell.data.seed.size, bool)
    for name in {*names, *["i_y_shuffled"] * ("i_y" in names)} & set(cell.data):
        missing = np.isnan(cell.data[name].values)
        found |= (missing & ~missing.all(axis=0)).any(axis=tuple(range(1, missing.ndim)))
    return found


def without(cell: Cell, seeds: np.ndarray) -> Cell:
    """As for a diverged seed, at every step: a mean over changing seeds would show false jumps."""
    if seeds.all():
        return cell._replace(with_gaps=len(seeds))
    return cell._replace(data=cell.data.isel(seed=~seeds), incomplete=int(seeds.sum()))


def _cell(label: Any, result: xr.Dataset, wanted: dict[str, Any]) -> Cell:
    import xarray as xr

    def flag(name: str) -> np.ndarray:
        # where and concat leave a flag as floats, and spread it over other axes.
        values = result.get(name, xr.zeros_like(result.seed)).astype(bool)
        return np.atleast_1d(values.any(set(values.dims) - {"seed"}).values)

    every_axis = dict.fromkeys(axis for axes in wanted.values() for axis in axes)
    coordinates: dict[str, Any] = {axis: np.atleast_1d(result[axis].values) for axis in every_axis}
    # Selecting one label drops an axis and concat adds some, so each variable gets its own back.
    restored = {}
    for name, axes in wanted.items():
        values = result[name].variable
        values = values.isel({axis: 0 for axis in values.dims if axis not in axes})
        restored[name] = values.set_dims({axis: len(coordinates[axis]) for axis in axes})
    coordinates["epoch"] = ("step", np.atleast_1d(result.epoch.values))
    data, diverged = xr.Dataset(restored, coordinates), flag("diverged")
    # After flow.combine, a sweep has NaN for the seeds and steps that only others have.
    measured = data.i_x.notnull().any(AXES[2:])
    if "loss" in data:
        measured |= data.loss.notnull().any("split")
    seeds = ~diverged & measured.any("step").values
    data = data.isel(seed=seeds, step=measured.any("seed").values)
    data = data.assign_coords(never_learned=("seed", flag("never_learned")[seeds]))
    return Cell(label, data, int(diverged.sum()), _estimators(result))


def _estimators(result: xr.Dataset) -> dict[str, str]:
    """What each estimator is, as in "gibbs(temperature=2.0)", where the settings tell."""
    # flow.combine moves each sweep's own settings to a coordinate.
    settings = (
        result.settings.item() if "settings" in result.coords else result.attrs.get("settings")
    )
    described = json.loads(settings).get("estimators") if isinstance(settings, str) else None
    return described if isinstance(described, dict) else {}
