"""Distributions over finite sets, held as arrays of log-probabilities.

A whole array is one distribution, whatever its shape: use `jax.vmap` for several. `-inf` marks a
state of zero probability. Log-weights that do not sum to one are normalised. A state, or a cell, is
named by its flat index. Entropies and divergences are in nats.

A `step` says how to coarsen. It is an entry of `scales.steps`, an integer array with the cell of
each state, or the number of leading axes to keep.
"""

from jaxgibbs.discrete._measures import (
    entropy,
    kl,
    log_density,
    mean_energy,
    renyi_divergence,
    renyi_entropy,
)
from jaxgibbs.discrete._sample import sample
from jaxgibbs.discrete._scales import Scales, coarsening, decimation
from jaxgibbs.discrete._verbs import concatenate, condition, gibbs, marginalize, temper, tilt

__all__ = [
    "Scales",
    "coarsening",
    "concatenate",
    "condition",
    "decimation",
    "entropy",
    "gibbs",
    "kl",
    "log_density",
    "marginalize",
    "mean_energy",
    "renyi_divergence",
    "renyi_entropy",
    "sample",
    "temper",
    "tilt",
]
