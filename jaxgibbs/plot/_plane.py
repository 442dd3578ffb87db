"""The information plane, still and animated."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from jaxgibbs import information
from jaxgibbs._core import _checks
from jaxgibbs.plot import _layout, _paths, _scales, _wording
from jaxgibbs.plot._appearance import Colors, Labels
from jaxgibbs.plot._view import View

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.animation import FuncAnimation
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MILLISECONDS_A_FRAME = 100


def information_plane(
    result: xr.Dataset,
    *,
    split: str | None = None,
    estimator: str | None = None,
    hue: str | None = None,
    join_layers: bool = False,
    ceilings: bool = True,
    bottleneck: information.BottleneckCurve | None = None,
    colorbar: bool = True,
    labels: Labels = None,
    colors: Colors = None,
    legend: bool = True,
    ax: Axes | None = None,
) -> Figure:
    """Draws each layer's mean path through the plane of I(X;F) and I(Y;F), shaded by epoch.

    A large marker ends each path, and small dots show where the single seeds end. A cross shows
    where the path ends for shuffled labels, if that was measured. A result with one step has no
    paths, so its layers are always joined.

    Args:
        result: a Dataset from `flow.sweep`, `flow.combine` or `flow.collect`.
        split: the split to draw. The default is the first in the result.
        estimator: the estimator to draw. The default is the first in the result.
        hue: an axis, such as a grid's, whose labels each get a colour.
        join_layers: whether to join the layers at each epoch with a line in that epoch's colour, as
            Shwartz-Ziv & Tishby (2017) do.
        ceilings: whether to draw, dotted, the values that I(X;F) and I(Y;F) cannot pass.
        bottleneck: a curve from `information.bottleneck_curve` to draw as well.
        colorbar: whether to explain the epochs' colours with a bar.
        labels: new names for layers, splits, estimators, variables, the hue and its labels, as in
            `{"hidden_1": "first layer"}`.
        colors: a dict from layers, splits or labels of the hue to their colours. It may also be a
            list of colours, or a colour map such as `"plasma"`.
        legend: whether to put a legend below the panel.
        ax: the axes to draw on. The default is a new figure, one column wide.

    Returns:
        The figure.

    Examples:
        >>> import jax
        >>> from jaxgibbs import datasets, flow, networks, plot
        >>> net, (train, _) = networks.mlp((8, 6, 2)), datasets.load("synthetic")
        >>> found = flow.measure(net, net.init(jax.random.key(0), train[0]), train)
        >>> result = flow.collect({0: found, 5: found})
        >>> figure = plot.information_plane(result, join_layers=True)
        >>> print(figure.get_figwidth())
        3.3
    """
    view = _view(result, split, estimator, hue, bottleneck, labels, colors)
    panel = _layout.Panel(ax)
    _paths.draw(
        panel.ax,
        view,
        join_layers=join_layers,
        ceilings=ceilings,
        colorbar=colorbar,
        bottleneck=bottleneck,
    )
    _wording.add_keys(panel.ax, view, ["layer"])
    facts = _wording.facts(view).values()
    return panel.finish(_paths.SUBJECT, facts, _wording.caption(view), legend=legend)


def plane_animation(
    result: xr.Dataset,
    *,
    frames: int = 50,
    split: str | None = None,
    estimator: str | None = None,
    hue: str | None = None,
    join_layers: bool = False,
    ceilings: bool = True,
    bottleneck: information.BottleneckCurve | None = None,
    colorbar: bool = True,
    labels: Labels = None,
    colors: Colors = None,
    legend: bool = True,
    ax: Axes | None = None,
) -> FuncAnimation:
    """Animates the information plane, so that the layers and their seeds move through training.

    Each frame is `information_plane` up to one measured epoch, on axes that stay fixed.

    Args:
        result: a Dataset from `flow.sweep`, `flow.combine` or `flow.collect`.
        frames: the most frames to make. They are spread evenly along the colour bar, and include
            the first and the last epoch.
        split: the split to draw. The default is the first in the result.
        estimator: the estimator to draw. The default is the first in the result.
        hue: an axis, such as a grid's, whose labels each get a colour.
        join_layers: whether to join the layers at each epoch with a line in that epoch's colour, as
            Shwartz-Ziv & Tishby (2017) do.
        ceilings: whether to draw, dotted, the values that I(X;F) and I(Y;F) cannot pass.
        bottleneck: a curve from `information.bottleneck_curve` to draw as well.
        colorbar: whether to explain the epochs' colours with a bar.
        labels: new names for layers, splits, estimators, variables, the hue and its labels, as in
            `{"hidden_1": "first layer"}`.
        colors: a dict from layers, splits or labels of the hue to their colours. It may also be a
            list of colours, or a colour map such as `"plasma"`.
        legend: whether to put a legend below the panel.
        ax: the axes to draw on. The default is a new figure, one column wide.

    Returns:
        A Matplotlib animation at ten frames a second. `save("plane.gif", writer="pillow")` writes
        it without ffmpeg, and `to_jshtml()` gives a player for a notebook.

    Examples:
        >>> import jax
        >>> from jaxgibbs import datasets, flow, networks, plot
        >>> net, (train, _) = networks.mlp((8, 6, 2)), datasets.load("synthetic")
        >>> found = flow.measure(net, net.init(jax.random.key(0), train[0]), train)
        >>> result = flow.collect({0: found, 5: found})
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     plot.plane_animation(result, frames=2).save(f"{folder}/plane.gif", writer="pillow")
    """
    from matplotlib.animation import FuncAnimation

    view = _view(result, split, estimator, hue, bottleneck, labels, colors)
    epochs = _spread_evenly(view.values("epoch"), _checks.whole_number(frames, "frames", minimum=2))
    if len(epochs) < 2:
        raise ValueError("The result has only one step, so there is nothing to animate.")
    panel = _layout.Panel(ax)
    show = _paths.draw(
        panel.ax,
        view,
        join_layers=join_layers,
        ceilings=ceilings,
        colorbar=colorbar,
        bottleneck=bottleneck,
    )
    # Single seeds stray further on their way than where they end.
    points = np.stack([view.values("i_x"), view.values("i_y")], axis=1)
    panel.ax.update_datalim(points)
    panel.ax.autoscale_view()
    _wording.add_keys(panel.ax, view, ["layer"])
    longest = max((f"{epoch:.6g}" for epoch in epochs), key=len)
    subject, facts = f"{_paths.SUBJECT} at epoch {longest}", _wording.facts(view).values()
    figure = panel.finish(subject, facts, _wording.caption(view), legend=legend)
    before, _, after = panel.ax.get_title().partition(longest)

    def frame(epoch: float) -> list[Artist]:
        show(epoch)
        panel.ax.title.set_text(f"{before}{epoch:.6g}{after}")
        return []

    # Laid out anew for each frame, the axes would tremble.
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    return FuncAnimation(figure, frame, epochs, interval=_MILLISECONDS_A_FRAME)


def _view(
    result: xr.Dataset,
    split: str | None,
    estimator: str | None,
    hue: str | None,
    bottleneck: information.BottleneckCurve | None,
    labels: Labels,
    colors: Colors,
) -> View:
    view = View.of(result, "layer", hue, None, labels, colors).at(split=split, estimator=estimator)
    view.require_classes()
    if not isinstance(bottleneck, information.BottleneckCurve | None):
        raise TypeError("bottleneck must be a result of information.bottleneck_curve.")
    return view.without(view.gaps("i_x", "i_y"))


def _spread_evenly(epochs: np.ndarray, count: int) -> list[float]:
    """Up to `count` of the epochs, at about equal distances along their colour bar."""
    epochs = np.unique(epochs)
    if len(epochs) > count:
        places = np.asarray(_scales.epoch_norm(epochs)(epochs))
        targets = np.linspace(places[0], places[-1], count)
        epochs = epochs[np.unique(abs(places - targets[:, None]).argmin(axis=1))]
    return epochs.tolist()
