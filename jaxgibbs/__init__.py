"""Gibbs measures for neural networks, in JAX."""

from jaxgibbs import datasets, flow, information, networks, plot

__all__ = ["datasets", "flow", "information", "networks", "plot"]
