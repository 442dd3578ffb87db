"""The part of a result that a figure draws, however the user has narrowed or combined it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxgibbs import information
from jaxgibbs.flow._names import AXES, FLAGS

if TYPE_CHECKING:
    import xarray as xr

_REQUIRED = {"i_x": AXES, "i_y": AXES, "i_xbar": AXES, "loss": AXES[:3]}
_OPTIONAL = {
    **dict.fromkeys(("i_y_shuffled", *information.Ceilings._fields), AXES),
    **dict.fromkeys(("accuracy", "rmse"), AXES[:3]),
}


class Cell(NamedTuple):
    """The result at one label of the hue, with every axis in place and no seed that diverged."""

    label: Any
    data: xr.Dataset
    diverged: int
    never_learned: int

    @property
    def remarks(self) -> str:
        counts = {"diverged": self.diverged, "never learned": self.never_learned}
        said = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
        return f" ({said})" if said else ""


def cells(
    result: xr.Dataset, hue: str | None, diagnostic: str | None = None, **labels: str | None
) -> list[Cell]:
    """One for each label of the hue, or one in all. `labels` select; None stands for the first."""
    import xarray as xr

    if not isinstance(result, xr.Dataset):
        raise TypeError(
            "result must be a Dataset from flow.sweep or flow.collect, "
            f"not a {type(result).__name__}."
        )
    needed = (*AXES, *_REQUIRED, "epoch", "diverged")
    if missing := [name for name in needed if name not in result.variables]:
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
    wanted: Any = _REQUIRED | {n: axes for n, axes in _OPTIONAL.items() if n in result.variables}
    if diagnostic is not None:
        known = [name for name in result.data_vars if name not in (*_REQUIRED, *FLAGS)]
        if diagnostic not in known:
            raise ValueError(f"The result has no diagnostic {diagnostic!r}; it has {known}.")
        own = [axis for axis in result[diagnostic].dims if axis not in (*AXES[:3], hue)]
        if len(own) > 1:
            raise ValueError(f"{diagnostic!r} has the axes {own}. Select from all but one first.")
        wanted[diagnostic] = (*AXES[:3], *own)
    parts = {None: result}
    if hue is not None:
        parts = {n: result.isel({hue: i}) for i, n in enumerate(result[hue].values.tolist())}
    found = [_cell(label, part, wanted, labels) for label, part in parts.items()]
    # After flow.combine, a label may be one that only another sweep has.
    found = [cell for cell in found if cell.data.seed.size or cell.diverged]
    if not found:
        raise ValueError("The result holds only NaN: nothing to draw.")
    if not drawn(found):
        total = sum(cell.diverged for cell in found)
        raise ValueError(f"All {total} seeds diverged: nothing to draw. Try a lower learning rate.")
    return found


def has_classes(found: list[Cell]) -> bool:
    return any(
        cell.data.i_y.notnull().any() or cell.data.i_x.isnull().all() for cell in drawn(found)
    )


def require_classes(found: list[Cell]) -> None:
    if not has_classes(found):
        raise ValueError(
            "This split was measured without classes, so it has only I(X;F). To measure against "
            "some, give it a third array, as in (x, y, classes)."
        )


def drawn(found: list[Cell]) -> list[Cell]:
    return [cell for cell in found if cell.data.seed.size]


def _cell(label: Any, result: xr.Dataset, wanted: Any, labels: dict[str, str | None]) -> Cell:
    import xarray as xr

    def flag(name: str) -> np.ndarray:
        # where and concat leave a flag as floats, and spread it over other axes.
        values = result.get(name, xr.zeros_like(result.diverged)).astype(bool)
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
    measured = data.loss.notnull()
    seeds = ~diverged & measured.any(("step", "split")).values
    data = data.isel(seed=seeds, step=measured.any(("seed", "split")).values)
    for axis, chosen in labels.items():
        known = data[axis].values.tolist()
        if chosen is not None and chosen not in known:
            raise ValueError(f"The result has no {axis} {chosen!r}; it has {known}.")
        data = data.sel({axis: known[0] if chosen is None else chosen})
    return Cell(label, data, int(diverged.sum()), int((flag("never_learned") & seeds).sum()))
