"""What a layer knows of the input and of the label.

An estimator is a function `f(activations, labels, *, num_classes) -> Information`.
"""

from jaxgibbs.information._estimator import Estimator, Information
from jaxgibbs.information._gibbs import (
    Entropies,
    GibbsState,
    gibbs,
    gibbs_entropies,
    gibbs_log_probs,
    gibbs_state,
)

__all__ = [
    "Entropies",
    "Estimator",
    "GibbsState",
    "Information",
    "gibbs",
    "gibbs_entropies",
    "gibbs_log_probs",
    "gibbs_state",
]
