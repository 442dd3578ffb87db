"""Gaussian distributions and quadratic energies, with the same verbs as `discrete`.

A distribution is a `Gaussian`. One built from a vector of variances stays diagonal wherever the
answer is, and holds no matrix. Entropies and divergences are in nats. A distribution that rounding
would make wrong by more than 1% is refused.

A `step` says how to coarsen. It is an entry of `scales.steps`, a matrix of full row rank, a list of
the coordinates to keep, or the number of leading coordinates to keep.
"""

from jaxgibbs.gaussian._construct import from_covariance, from_precision, gibbs
from jaxgibbs.gaussian._distribution import Gaussian, log_density, sample
from jaxgibbs.gaussian._energies import LeastSquares, Quadratic
from jaxgibbs.gaussian._measures import entropy, kl, mean_energy, renyi_divergence, renyi_entropy
from jaxgibbs.gaussian._scales import Scales, average_pooling, coarsening, decimation
from jaxgibbs.gaussian._verbs import concatenate, condition, marginalize, temper, tilt

__all__ = [
    "Gaussian",
    "LeastSquares",
    "Quadratic",
    "Scales",
    "average_pooling",
    "coarsening",
    "concatenate",
    "condition",
    "decimation",
    "entropy",
    "from_covariance",
    "from_precision",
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
