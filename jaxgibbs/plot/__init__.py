"""Figures of a result from `flow.sweep` or `flow.collect`, and of a posterior's predictions.

Each function returns a Matplotlib figure at its printed size. A single panel is one column wide
(3.3 inches), or is drawn on the axes that you pass as `ax`. An overview is two columns wide
(7 inches). Legends lie below the panels, and `labels` and `colors` change the names and the colours
in any figure.

Lines are means over the seeds, and bands span their 10th to 90th percentile. Dotted lines are
ceilings, and dashed lines show the value for shuffled labels. Seeds that diverged are left out at
every step, and so are seeds with NaN in a drawn value. Seeds that never learned stay in. The legend
counts each kind.

To draw part of a result, select it first, as in `result.sel(layer=["logits"])`.
"""

from jaxgibbs.plot._curves import (
    accuracy_curves,
    depth_curves,
    diagnostic_curves,
    information_curves,
    loss_curves,
)
from jaxgibbs.plot._panels import estimator_comparison, overview
from jaxgibbs.plot._plane import information_plane, plane_animation
from jaxgibbs.plot._predictions import regression_band, reliability

__all__ = [
    "accuracy_curves",
    "depth_curves",
    "diagnostic_curves",
    "estimator_comparison",
    "information_curves",
    "information_plane",
    "loss_curves",
    "overview",
    "plane_animation",
    "regression_band",
    "reliability",
]
