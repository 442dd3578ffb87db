"""Gibbs measures for neural networks, in JAX."""

from jaxgibbs import (
    bounds,
    datasets,
    discrete,
    flow,
    gaussian,
    information,
    multiscale,
    networks,
    plot,
    posterior,
)
from jaxgibbs._core._guard import IllConditionedError

__all__ = [
    "IllConditionedError",
    "bounds",
    "datasets",
    "discrete",
    "flow",
    "gaussian",
    "information",
    "multiscale",
    "networks",
    "plot",
    "posterior",
]
