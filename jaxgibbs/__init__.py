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

__all__ = [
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
