"""Figures of several panels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jaxgibbs.plot import _style, _values
from jaxgibbs.plot._curves import accuracy_curves, information_curves, loss_curves
from jaxgibbs.plot._plane import information_plane

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure


def overview(
    result: xr.Dataset,
    *,
    split: str | None = None,
    estimator: str | None = None,
    ceilings: bool = True,
) -> Figure:
    """The information plane beside all five curves, for one estimator."""
    import matplotlib.pyplot as plt

    # Checked first, so that a wrong name leaves no empty figure open.
    _values.select(_values.usable(result)[0], split=split, estimator=estimator)
    layout: Any = [["plane", "i_x", "i_y"], ["loss", "accuracy", "i_xbar"]]
    figure, axes = plt.subplot_mosaic(layout, figsize=(14, 7.5), layout="constrained")
    options: dict[str, Any] = {"split": split, "estimator": estimator, "ceilings": ceilings}
    information_plane(result, **options, ax=axes["plane"])
    for quantity in _style.QUANTITIES:
        information_curves(result, quantity, **options, ax=axes[quantity])
    loss_curves(result, ax=axes["loss"])
    accuracy_curves(result, ax=axes["accuracy"])
    return figure


def estimator_comparison(
    result: xr.Dataset, *, split: str | None = None, ceilings: bool = True
) -> Figure:
    """The estimators side by side: each one's plane, above its I(X;F) and I(Y;F) by epoch.

    `split` defaults to the first in the result.
    """
    import matplotlib.pyplot as plt

    usable, seeds = _values.usable(result)
    selected = _values.select(usable, split=split)
    estimators = selected.estimator.values.tolist()
    figure, grid = plt.subplots(
        3,
        len(estimators),
        figsize=(2 + 3 * len(estimators), 8.5),
        squeeze=False,
        layout="constrained",
    )
    for estimator, (plane, of_input, of_label) in zip(estimators, grid.T, strict=True):
        options: dict[str, Any] = {"split": split, "estimator": estimator, "ceilings": ceilings}
        information_plane(result, **options, colorbar=estimator == estimators[-1], ax=plane)
        information_curves(result, "i_x", **options, ax=of_input)
        information_curves(result, "i_y", **options, ax=of_label)
        for ax, title in [(plane, estimator), (of_input, ""), (of_label, "")]:
            ax.set_title(title, parse_math=False)
            ax.get_legend().remove()
    handles = plane.get_legend_handles_labels()[0]
    handles += of_label.get_legend_handles_labels()[0][selected.layer.size :]
    legend = figure.legend(handles=handles, loc="outside lower center", ncols=2 * len(estimators))
    _style.restore_names(legend.get_texts())
    figure.suptitle(f"{selected.split.item()} split, {seeds}", parse_math=False)
    return figure
