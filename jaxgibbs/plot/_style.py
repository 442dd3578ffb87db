"""What all panels share: axes, scales, labels, colours, and the lines of ceilings."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.text import Text

QUANTITIES = {"i_x": "$I(X;F)$", "i_y": "$I(Y;F)$", "i_xbar": r"$I(\bar{X};F)$"}
_CEILING_NAMES = {"h_y": "$H(Y)$", "log_examples": "log examples", "log_units": "log units"}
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
    restore_names([*made.get_texts(), ax.title, ax.yaxis.label])


def log_scale(epochs: np.ndarray) -> dict[str, Any]:
    """Options for a log scale that reaches down to 0, or none if the epochs span too little."""
    first = min(epochs[epochs > 0], default=1)
    # Starting at a power of ten keeps the first tick clear of the one at 0.
    start = 10 ** np.floor(np.log10(first))
    return {"linthresh": start, "linscale": 0.4} if epochs.max() > 30 * first else {}


def label(quantity: str) -> str:
    return f"{QUANTITIES[quantity]} (bits)"


def title(result: xr.Dataset) -> str:
    return literal(f"{result.estimator.item()} estimator, {result.split.item()} split")


def draw_ceilings(ax: Axes, result: xr.Dataset, quantity: str, *, vertical: bool = False) -> None:
    """One named line for each ceiling: in its layer's colour, or grey if layers share it."""
    if not {"i_x_ceiling", "i_y_ceiling", *_CEILING_NAMES} <= set(result.data_vars):
        return
    highest = result.max(("seed", "step"))
    ceilings = highest[f"{quantity}_ceiling"].values
    for bits in np.unique(ceilings[np.isfinite(ceilings)]):
        (layers,) = np.nonzero(ceilings == bits)
        color = colors(len(ceilings))[layers[0]] if len(layers) == 1 else "0.35"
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
        ax.annotate(text, xycoords=line, textcoords="offset points", color=color, size=8, **place)
    # Zoomed in on a saturated estimate, its faint wiggles would pass for a finding.
    ax.update_datalim([(0, 0)], updatex=vertical, updatey=not vertical)
    ax.autoscale_view()
