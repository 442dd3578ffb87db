"""Multiscale entropies and the distributions that optimise them (Asadi & Abbe, 2020).

Every function but `langevin` serves both families: `scales`, from `discrete` or `gaussian`, says
which.
Temperatures run from the finest scale to the coarsest, as an array or a `Schedule`.
"""

from jaxgibbs.multiscale._entropies import (
    entropy,
    entropy_by_scale,
    kl_by_scale,
    marginals,
    relative_entropy,
)
from jaxgibbs.multiscale._langevin._chains import Bias, Chains, MixingWarning
from jaxgibbs.multiscale._langevin._of_energy import langevin
from jaxgibbs.multiscale._schedule import Schedule, schedule
from jaxgibbs.multiscale._solve import Solution, max_entropy, min_relative_entropy

__all__ = [
    "Bias",
    "Chains",
    "MixingWarning",
    "Schedule",
    "Solution",
    "entropy",
    "entropy_by_scale",
    "kl_by_scale",
    "langevin",
    "marginals",
    "max_entropy",
    "min_relative_entropy",
    "relative_entropy",
    "schedule",
]
