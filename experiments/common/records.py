"""An experiment's figure, and the small tables behind it."""

from collections.abc import Iterable, Mapping

import jax
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from common.options import Options, Size


def half_width(values: np.ndarray) -> float:
    """Of the 95% interval for their mean."""
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def share_legend(figure: Figure, axes: Iterable[Axes]) -> None:
    """One legend below the figure, for panels that were drawn without their own."""
    handles = {}
    for ax in axes:
        handles |= {handle.get_label(): handle for handle in ax.get_legend_handles_labels()[0]}
    figure.legend(handles=handles.values(), loc="outside lower center", ncols=len(handles))


def save_figure(options: Options, name: str, figure: Figure, title: str, size: Size | str) -> None:
    """The title says how much was run, so that the figure can travel alone."""
    if isinstance(size, Size):
        size = f"{size.seeds} seeds, {size.epochs} epochs"
    figure.suptitle(f"{title} ({size}; {jax.devices()[0].device_kind})")
    # A figure of printed size needs more dots to the inch than a wide one.
    figure.savefig(options.output / f"{name}.png", dpi=max(90, 1200 // figure.get_figwidth()))


def save_table(options: Options, name: str, table: pd.DataFrame) -> None:
    # Five digits tell one mistake in 60,000 from none.
    path = options.output / f"{name}.csv"
    table.to_csv(path, index=False, float_format="%.5g", lineterminator="\n")


def save_curves(
    options: Options, name: str, results: Mapping[str, xr.Dataset], *, start: bool = False
) -> None:
    """Writes the means over seeds, and as NAME-seeds each seed's end, and its `start` if asked."""
    rows = pd.concat(_rows(network, result) for network, result in results.items())
    axes = ["network", *(axis for axis in ("estimator", "layer") if axis in rows), "epoch"]
    means = rows.drop(columns="seed").groupby(axes, sort=False).mean(skipna=False)
    save_table(options, name, means.reset_index())
    ends = rows[(rows.epoch == rows.epoch.max()) | (start & (rows.epoch == 0))]
    save_table(options, f"{name}-seeds", ends.set_index([*axes, "seed"]).reset_index())


def _rows(network: str, result: xr.Dataset) -> pd.DataFrame:
    by_epoch = result.swap_dims(step="epoch").reset_coords(drop=True)
    return by_epoch.to_dataframe().reset_index().assign(network=network)
