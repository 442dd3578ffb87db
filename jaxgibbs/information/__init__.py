"""What a layer knows of the input and of the label, and whether that number can be trusted.

An estimator is a function `f(activations, labels, *, num_classes) -> Information`.
"""

from jaxgibbs.information._adaptive_binned import adaptive_binned
from jaxgibbs.information._binned import binned
from jaxgibbs.information._bottleneck import BottleneckCurve, bottleneck_curve
from jaxgibbs.information._ceilings import Ceilings, ceilings
from jaxgibbs.information._correlation import Correlations, correlation_matrix, correlations
from jaxgibbs.information._estimator import Estimator, Information
from jaxgibbs.information._gibbs import (
    Entropies,
    GibbsState,
    gibbs,
    gibbs_entropies,
    gibbs_log_probs,
    gibbs_state,
)
from jaxgibbs.information._kde import kde
from jaxgibbs.information._matrix_renyi import matrix_renyi
from jaxgibbs.information._noisy_channel import noisy_channel
from jaxgibbs.information._weights import WeightConditions, weight_conditions

__all__ = [
    "BottleneckCurve",
    "Ceilings",
    "Correlations",
    "Entropies",
    "Estimator",
    "GibbsState",
    "Information",
    "WeightConditions",
    "adaptive_binned",
    "binned",
    "bottleneck_curve",
    "ceilings",
    "correlation_matrix",
    "correlations",
    "gibbs",
    "gibbs_entropies",
    "gibbs_log_probs",
    "gibbs_state",
    "kde",
    "matrix_renyi",
    "noisy_channel",
    "weight_conditions",
]
