"""Figures of several panels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jaxgibbs.plot import _style, _values
from jaxgibbs.plot._curves import (
    Band,
    accuracy_curves,
    diagnostic_curves,
    information_curves,
    loss_curves,
)
from jaxgibbs.plot._plane import information_plane

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure


def overview(
    result: xr.Dataset,
    *,
    split: str | None = None,
    estimator: str | None = None,
    hue: str | None = None,
    band: Band = "percentiles",
    ceilings: bool = True,
) -> Figure:
    """The information plane beside all five curves, for one estimator.

    Panels that the task has no values for are left out. The arguments are those of
    `information_curves`.
    """
    import matplotlib.pyplot as plt

    # Checked first, so that a wrong name leaves no empty figure open.
    cells = _values.cells(result, hue, split=split, estimator=estimator)
    has_classes = _values.has_classes(cells)
    scores = [name for name in ("accuracy", "rmse") if name in result][:1]
    layout: Any = [["plane", "i_x", "i_y"], ["loss", *(scores or ["."]), "i_xbar"]]
    layout = layout if has_classes else [["i_x", "loss", *scores]]
    size = 14 / 3 * len(layout[0]) + 2 * bool(hue), 3.75 * len(layout)
    figure, axes = plt.subplot_mosaic(layout, figsize=size, layout="constrained")
    options: dict[str, Any] = {"split": split, "estimator": estimator, "ceilings": ceilings}
    if has_classes:
        information_plane(result, **options, hue=hue, ax=axes["plane"])
    for quantity in (each for each in _style.QUANTITIES if each in axes):
        information_curves(result, quantity, **options, hue=hue, band=band, ax=axes[quantity])
    loss_curves(result, hue=hue, band=band, ax=axes["loss"])
    if "accuracy" in axes:
        accuracy_curves(result, hue=hue, band=band, ax=axes["accuracy"])
    if "rmse" in axes:
        diagnostic_curves(result, "rmse", hue=hue, band=band, ax=axes["rmse"])
    if hue is not None:
        # With a line for each label and layer, a legend inside a panel would cover them.
        crowded = [axes[name] for name in (*_style.QUANTITIES, "plane") if name in axes]
        title = _style.caption(cells, hue, band)
        _share_legend(figure, crowded, title=title, loc="outside right upper", fontsize="small")
    return figure


def estimator_comparison(
    result: xr.Dataset,
    *,
    split: str | None = None,
    hue: str | None = None,
    band: Band = "percentiles",
    ceilings: bool = True,
) -> Figure:
    """The estimators side by side: each one's plane, above its I(X;F) and I(Y;F) by epoch.

    Without classes there is only I(X;F). The arguments are those of `information_curves`.
    """
    import matplotlib.pyplot as plt

    cells = _values.cells(result, hue, split=split)
    estimators = cells[0].data.estimator.values.tolist()
    rows = ["plane", "i_x", "i_y"] if _values.has_classes(cells) else ["i_x"]
    size = 2 + 3 * len(estimators), 1 + 2.5 * len(rows)
    figure, grid = plt.subplots(
        len(rows), len(estimators), figsize=size, squeeze=False, layout="constrained"
    )
    for estimator, column in zip(estimators, grid.T, strict=True):
        options: Any = {"split": split, "estimator": estimator, "hue": hue, "ceilings": ceilings}
        for row, ax in zip(rows, column, strict=True):
            if row == "plane":
                information_plane(result, **options, colorbar=estimator == estimators[-1], ax=ax)
            else:
                information_curves(result, row, **options, band=band, ax=ax)
            ax.set_title(estimator if row == rows[0] else "", parse_math=False)
    _share_legend(figure, grid.flat, loc="outside lower center", ncols=2 * len(estimators))
    split_name = _style.literal(cells[0].data.split.item())
    _style.restore_names(
        [figure.suptitle(f"{split_name} split, {_style.caption(cells, hue, band)}")]
    )
    return figure


def _share_legend(figure: Figure, panels: Any, **options: Any) -> None:
    handles: dict[str, Any] = {}
    for ax in panels:
        ax.get_legend().remove()
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True):
            handles.setdefault(label, handle)
    legend = figure.legend(handles=list(handles.values()), **options)
    _style.restore_names([*legend.get_texts(), legend.get_title()])
