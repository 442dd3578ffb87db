"""Figures of a result from `flow.sweep` or `flow.collect`, and of a posterior's predictions.

Each function returns its figure, and one that draws a single panel uses `ax` if that is given. In a
result's, lines are means over seeds, and bands span the 10th to the 90th percentile. Dotted lines
are ceilings, and dashed ones the baseline of shuffled labels. Seeds that diverged are left out at
every step, and the legend says how many. It also counts seeds that never learned, which stay in.
`hue=` gives a colour to each label of an axis, such as a grid's. A result may be narrowed first, as
in `result.sel(layer=["logits"])`.
"""

from jaxgibbs.plot._curves import (
    accuracy_curves,
    diagnostic_curves,
    information_curves,
    loss_curves,
)
from jaxgibbs.plot._panels import estimator_comparison, overview
from jaxgibbs.plot._plane import information_plane
from jaxgibbs.plot._predictions import regression_band, reliability

__all__ = [
    "accuracy_curves",
    "diagnostic_curves",
    "estimator_comparison",
    "information_curves",
    "information_plane",
    "loss_curves",
    "overview",
    "regression_band",
    "reliability",
]
