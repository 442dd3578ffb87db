"""Gaussian posteriors over the weights of a trained network, their predictions and certificates.

`gauss_newton` expands the loss once. `laplace`, `gibbs` and `tune` turn that into a `Posterior`,
and `variational` trains one on the true loss. Losses and divergences are in nats.
"""

from jaxgibbs.posterior._certify import Certificate, certify
from jaxgibbs.posterior._curvature import Curvature, gauss_newton
from jaxgibbs.posterior._grid_search import Trial
from jaxgibbs.posterior._posterior import (
    Posterior,
    gibbs,
    kl_by_scale,
    laplace,
    log_evidence,
    plain,
    sample,
)
from jaxgibbs.posterior._predict import (
    ClassPrediction,
    LabelPrediction,
    RegressionPrediction,
    predict,
    predict_by_sampling,
)
from jaxgibbs.posterior._scores import (
    ClassScores,
    RegressionScores,
    Reliability,
    reliability,
    scores,
)
from jaxgibbs.posterior._tune import Tuned, tune
from jaxgibbs.posterior._variational import variational

__all__ = [
    "Certificate",
    "ClassPrediction",
    "ClassScores",
    "Curvature",
    "LabelPrediction",
    "Posterior",
    "RegressionPrediction",
    "RegressionScores",
    "Reliability",
    "Trial",
    "Tuned",
    "certify",
    "gauss_newton",
    "gibbs",
    "kl_by_scale",
    "laplace",
    "log_evidence",
    "plain",
    "predict",
    "predict_by_sampling",
    "reliability",
    "sample",
    "scores",
    "tune",
    "variational",
]
