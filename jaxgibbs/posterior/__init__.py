"""Posteriors over the weights of a trained network, their predictions and certificates.

`gauss_newton` expands the loss once. `laplace`, `gibbs` and `tune` turn that into a `Posterior`,
and `variational` trains one on the true loss. `langevin` samples the posterior with no Gaussian
approximation. Losses and divergences are in nats.
"""

from jaxgibbs.posterior._certify import Certificate, certify
from jaxgibbs.posterior._curvature import Curvature, gauss_newton
from jaxgibbs.posterior._density import LogDensity, log_density
from jaxgibbs.posterior._draws import predict_by_sampling, sample, sample_outputs
from jaxgibbs.posterior._files import load, save
from jaxgibbs.posterior._grid_search import Trial
from jaxgibbs.posterior._joint import joint_covariance
from jaxgibbs.posterior._langevin import langevin
from jaxgibbs.posterior._learned_prior import SplitCertificate, split_and_certify
from jaxgibbs.posterior._posterior import Posterior, Sampled, kl_by_scale, log_evidence
from jaxgibbs.posterior._predict import predict
from jaxgibbs.posterior._predictions import (
    ClassPrediction,
    LabelPrediction,
    RegressionMixture,
    RegressionPrediction,
    mixture,
)
from jaxgibbs.posterior._scores import (
    ClassScores,
    RegressionScores,
    Reliability,
    reliability,
    scores,
)
from jaxgibbs.posterior._solve import gibbs, laplace, plain
from jaxgibbs.posterior._tune import Tuned, tune
from jaxgibbs.posterior._variational import variational

__all__ = [
    "Certificate",
    "ClassPrediction",
    "ClassScores",
    "Curvature",
    "LabelPrediction",
    "LogDensity",
    "Posterior",
    "RegressionMixture",
    "RegressionPrediction",
    "RegressionScores",
    "Reliability",
    "Sampled",
    "SplitCertificate",
    "Trial",
    "Tuned",
    "certify",
    "gauss_newton",
    "gibbs",
    "joint_covariance",
    "kl_by_scale",
    "langevin",
    "laplace",
    "load",
    "log_density",
    "log_evidence",
    "mixture",
    "plain",
    "predict",
    "predict_by_sampling",
    "reliability",
    "sample",
    "sample_outputs",
    "save",
    "scores",
    "split_and_certify",
    "tune",
    "variational",
]
