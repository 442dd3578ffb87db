"""What all panels share: axes, scales, labels, colours, and the lines of ceilings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs.plot._values import Cell, drawn

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.text import Text

QUANTITIES = {"i_x": "$I(X;F)$", "i_y": "$I(Y;F)$", "i_xbar": r"$I(\bar{X};F)$"}
_CEILING_NAMES = {"h_y": "$H(Y)$", "log_examples": "log examples", "log_units": "log units"}
_MARKERS = "osD^vP<>Xh"
_INVISIBLE = "\N{ZERO WIDTH SPACE}"


def axes(ax: Axes | None) -> tuple[Figure, Axes]:
    import matplotlib.pyplot as plt

    if ax is None:
        return plt.subplots(layout="constrained")
    figure: Any = ax.figure
    return figure.figure, ax  # the outermost figure, should ax lie in a subfigure


def colors(count: int) -> list[Any]:
    """Matplotlib's own until they would repeat, and then a gradient."""
    import matplotlib

    if count <= 10:
        return [f"C{index}" for index in range(count)]
    return list(matplotlib.colormaps["turbo"](np.linspace(0.05, 0.95, count)))


def literal(name: Any) -> str:
    """A user's name as a label. Matplotlib would hide `_fc2`, and read `$a$` as mathematics."""
    text = str(name)
    if text.startswith("_") or "$" in text:
        return _INVISIBLE + text.replace("$", r"\$")
    return text


def restore_names(texts: Iterable[Text]) -> None:
    """Once they are placed, `literal` labels can hold the names themselves."""
    for text in texts:
        if _INVISIBLE in (label := text.get_text()):
            name = label.replace(_INVISIBLE, "").replace(r"\$", "$")
            text.set(text=name, parse_math=False, usetex=False)


def legend(ax: Axes, title: str) -> None:
    columns = -(-len(ax.get_legend_handles_labels()[0]) // 8)
    made = ax.legend(title=title, fontsize="small", title_fontsize="small", ncols=columns)
    restore_names([*made.get_texts(), made.get_title(), ax.title, ax.yaxis.label])


def log_scale(epochs: np.ndarray) -> dict[str, Any]:
    """Options for a log scale that reaches down to 0, or none if the epochs span too little."""
    first = min(epochs[epochs > 0], default=1)
    # Starting at a power of ten keeps the first tick clear of the one at 0.
    start = 10 ** np.floor(np.log10(first))
    return {"linthresh": start, "linscale": 0.4} if epochs.max() > 30 * first else {}


def label(quantity: str) -> str:
    return f"{QUANTITIES[quantity]} (bits)"


def title(cells: list[Cell], hue: str | None) -> str:
    data = cells[0].data
    return literal(", ".join(f"{data[n].item()} {n}" for n in ("estimator", "split") if n != hue))


def epochs(cells: list[Cell]) -> np.ndarray:
    return np.concatenate([cell.data.epoch.values for cell in cells])


def lines(
    cells: list[Cell], axis: str, hue: str | None, name: str = "i_x"
) -> Iterator[tuple[Cell, str | None, int, Any, str | None]]:
    """Each line's cell, its label in the legend, its place on the axis, its colour and marker."""
    for cell, own_color in zip(cells, colors(len(cells)), strict=True):
        labels = cell.data[axis].values
        for index, color in enumerate(colors(len(labels)) if cell.data.seed.size else []):
            if hue is None:
                yield cell, literal(labels[index]), index, color, None
            elif cell.data[name].isel({axis: index}).notnull().any():
                yield cell, None, index, own_color, marker(index) if len(labels) > 1 else None


def marker(index: int) -> str:
    return _MARKERS[index % len(_MARKERS)]


def add_keys(ax: Axes, cells: list[Cell], axis: str, hue: str | None) -> None:
    """With a hue, the legend explains the colours and the markers apart."""
    if hue is None:
        return
    for cell, color in zip(cells, colors(len(cells)), strict=True):
        name = f"{cell.label:.6g}" if isinstance(cell.label, float) else cell.label
        ax.plot([], [], color=color, label=literal(f"{name}{cell.remarks}"))
    labels = cells[0].data[axis].values
    for index, name in enumerate(labels if len(labels) > 1 else []):
        ax.plot([], [], marker(index), color="0.35", markersize=5, label=literal(name))


def caption(cells: list[Cell], hue: str | None, band: str | None = None) -> str:
    """The legend's title. Without a hue, it counts only the seeds that are drawn."""
    counts = sorted({cell.data.seed.size + cell.diverged * bool(hue) for cell in cells})
    seeds = f"{' to '.join(map(str, sorted({counts[0], counts[-1]})))} seed{'s' * (counts[-1] > 1)}"
    text = f"{hue}, {seeds} each" if hue else seeds + cells[0].remarks
    return literal(text + "\n95% interval of the mean" * (band == "confidence"))


def draw_ceilings(ax: Axes, cells: list[Cell], quantity: str, *, vertical: bool = False) -> None:
    """One named line for each ceiling: in its layer's colour, or grey if several share it."""
    import xarray as xr

    if not {"i_x_ceiling", "i_y_ceiling", *_CEILING_NAMES} <= set(cells[0].data.data_vars):
        return
    highest = xr.concat(
        [cell.data.max(("seed", "step")).reset_coords(drop=True) for cell in drawn(cells)],
        "layer",
        data_vars="all",
    )
    ceilings = highest[f"{quantity}_ceiling"].values
    for bits in np.unique(ceilings[np.isfinite(ceilings)]):
        (layers,) = np.nonzero(ceilings == bits)
        is_own = len(layers) == 1 and cells[0].label is None
        color = colors(len(ceilings))[layers[0]] if is_own else "0.35"
        of_layer = highest.isel(layer=layers[0])
        names = [
            text
            for name, text in _CEILING_NAMES.items()
            if np.isclose(of_layer[name], bits) and (name != "h_y" or quantity == "i_y")
        ]
        line = (ax.axvline if vertical else ax.axhline)(bits, color=color, linestyle=":", zorder=0)
        line.set_gid("ceiling")
        place: dict[str, Any] = (
            {"xy": (0, 0), "xytext": (-2, 3), "rotation": 90, "ha": "right", "va": "bottom"}
            if vertical
            else {"xy": (0, 0), "xytext": (3, 1), "ha": "left", "va": "bottom"}
        )
        text = names[0] if names else "estimator's limit"
        if cells[0].label is not None and len(owners := set(highest.layer.values[layers])) == 1:
            text += f" of {literal(owners.pop())}" * (text == "log units")
        ax.annotate(text, xycoords=line, textcoords="offset points", color=color, size=8, **place)
    # Zoomed in on a saturated estimate, its faint wiggles would pass for a finding.
    ax.update_datalim([(0, 0)], updatex=vertical, updatey=not vertical)
    ax.autoscale_view()
