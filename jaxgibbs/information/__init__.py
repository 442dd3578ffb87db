"""What a layer knows of the input and of the label, and whether that number can be trusted.

An estimator is a function `f(activations, labels, *, num_classes) -> Information`.
`linear_probe` bounds what the activations themselves know of the label. `ksg` and `mutual` compare
two continuous variables.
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
from jaxgibbs.information._ksg import ksg
from jaxgibbs.information._linear_probe import ProbeScores, linear_probe
from jaxgibbs.information._matrix_renyi import matrix_renyi
from jaxgibbs.information._mutual._estimate import MutualInformation, mutual
from jaxgibbs.information._noisy_channel import noisy_channel
from jaxgibbs.information._temperature import spread
from jaxgibbs.information._weights import WeightConditions, weight_conditions

__all__ = [
    "BottleneckCurve",
    "Ceilings",
    "Correlations",
    "Entropies",
    "Estimator",
    "GibbsState",
    "Information",
    "MutualInformation",
    "ProbeScores",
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
    "ksg",
    "linear_probe",
    "matrix_renyi",
    "mutual",
    "noisy_channel",
    "spread",
    "weight_conditions",
]
