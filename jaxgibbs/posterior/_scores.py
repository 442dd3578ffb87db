"""How good predictions are, and how honest their confidence is."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _checks, _guard, _labels, _sums
from jaxgibbs._training._likelihood import Bernoulli, Categorical, Normal
from jaxgibbs.posterior._predict import (
    ClassPrediction,
    LabelPrediction,
    Prediction,
    RegressionPrediction,
    two_classes,
)


class ClassScores(NamedTuple):
    """Means over the examples, and for binary labels over those too.

    Attributes:
        nll: the negative log-probability of the label, in nats. It is summed over binary labels.
        brier: the squared distance from the one-hot label, summed over the classes.
        calibration_error: the mean gap between confidence and accuracy, over `reliability`'s bins.
    """

    nll: jax.Array
    brier: jax.Array
    calibration_error: jax.Array
    accuracy: jax.Array


class RegressionScores(NamedTuple):
    """Means over the examples, with the observation noise added to the variance.

    Attributes:
        nll: the negative log-density of the target, summed over the outputs, in nats.
        rmse: over all outputs.
        calibration_error: the mean gap between a central interval's level and its coverage.
    """

    nll: jax.Array
    rmse: jax.Array
    calibration_error: jax.Array


Scores = ClassScores | RegressionScores


class Reliability(NamedTuple):
    """How often predictions come true, against how often they claim to. Each has one entry per bin.

    Attributes:
        claimed: the mean confidence in the likeliest class, or a central interval's level.
        observed: the accuracy, or the interval's coverage. Both are NaN for an empty bin.
        share: the bin's weight in the calibration error.
    """

    claimed: jax.Array
    observed: jax.Array
    share: jax.Array


def scores(prediction: Prediction, targets: Any, *, bins: int = 15) -> Scores:
    """Scores a prediction against the labels or targets of its inputs.

    Examples:
        >>> logits = jnp.log(jnp.array([[0.8, 0.2], [0.8, 0.2]]))
        >>> prediction = ClassPrediction(logits, 0 * logits, logits)
        >>> print(*(f"{score:.3f}" for score in scores(prediction, [0, 1])))
        0.916 0.680 0.300 0.500
    """
    return _scores(prediction, _checked(prediction, targets), _checks.whole_number(bins, "bins"))


def reliability(prediction: Prediction, targets: Any, *, bins: int = 15) -> Reliability:
    """For classes, over equal bins of confidence. For regression, at equally spaced levels."""
    y = _checked(prediction, targets)
    return _reliability(prediction, y, _checks.whole_number(bins, "bins"))


def mean_nll(prediction: Prediction, y: jax.Array) -> jax.Array:
    if isinstance(prediction, ClassPrediction):
        return _sums.mean(Categorical().loss(prediction.log_probabilities, y))
    if isinstance(prediction, LabelPrediction):
        return _sums.mean(Bernoulli().loss(prediction.log_odds, y))
    return _sums.mean(Normal(_target_variance(prediction)).loss(prediction.mean, y))


def _checked(prediction: Any, targets: Any) -> jax.Array:
    if not isinstance(prediction, Prediction):
        raise TypeError(
            "prediction must come from posterior.predict, "
            f"but is of type {type(prediction).__name__}."
        )
    if prediction.mean.ndim != 2:
        raise ValueError(
            f"prediction holds several, of shape {prediction.mean.shape}. Use jax.vmap."
        )
    kinds: Any = {
        ClassPrediction: Categorical,
        LabelPrediction: Bernoulli,
        RegressionPrediction: Normal,
    }
    likelihood = kinds[type(prediction)]()
    y = likelihood.targets(targets, prediction.mean.shape[1:], "given")
    _checks.same_length(prediction.mean, y, "The predictions")
    return y


def _as_classes(
    prediction: Prediction, y: jax.Array
) -> tuple[ClassPrediction | RegressionPrediction, jax.Array]:
    """Each binary label counts as a classification of its own."""
    if not isinstance(prediction, LabelPrediction):
        return prediction, y
    mean, variance, log_odds = map(two_classes, prediction)
    classes = jnp.where(jnp.isnan(y), _labels.INVALID, (y > 0.5).astype(jnp.int32)).ravel()
    return ClassPrediction(mean, variance, jax.nn.log_softmax(log_odds)), classes


def _target_variance(prediction: RegressionPrediction) -> jax.Array:
    return prediction.variance + prediction.noise_variance


@functools.partial(jax.jit, static_argnames="bins")
def _scores(prediction: Prediction, y: jax.Array, bins: int) -> Scores:
    claimed, observed, share = _reliability(prediction, y, bins)
    calibration_error = (share * abs(jnp.where(share == 0, 0, claimed - observed))).sum()
    nll = mean_nll(prediction, y)
    prediction, y = _as_classes(prediction, y)
    if isinstance(prediction, RegressionPrediction):
        rmse = jnp.sqrt(_sums.mean((prediction.mean - y) ** 2))
        return RegressionScores(nll, rmse, calibration_error)
    p = prediction.probabilities
    brier = ((p - jax.nn.one_hot(y, p.shape[1], dtype=p.dtype)) ** 2).sum(axis=1)
    accuracy = (p.argmax(axis=1) == y).mean(dtype=p.dtype)
    factor = _nan_if_wrong(prediction, y)
    return ClassScores(nll, factor * _sums.mean(brier), calibration_error, factor * accuracy)


@functools.partial(jax.jit, static_argnames="bins")
def _reliability(prediction: Prediction, y: jax.Array, bins: int) -> Reliability:
    prediction, y = _as_classes(prediction, y)
    dtype, factor = prediction.mean.dtype, _nan_if_wrong(prediction, y)
    if isinstance(prediction, RegressionPrediction):
        levels = (jnp.arange(bins, dtype=dtype) + 0.5) / bins
        needed = jax.lax.erf(abs(y - prediction.mean) / jnp.sqrt(2 * _target_variance(prediction)))
        covered = (needed.reshape(1, -1) <= levels[:, None]).mean(axis=1, dtype=dtype)
        return Reliability(levels, factor * covered, jnp.full(bins, 1 / bins, dtype))
    p = prediction.probabilities
    confidence, right = p.max(axis=1), (p.argmax(axis=1) == y).astype(dtype)
    place = jnp.clip(jnp.ceil(confidence * bins).astype(int) - 1, 0, bins - 1)
    members = jax.nn.one_hot(place, bins, dtype=dtype, axis=0)
    counts = members.sum(axis=1)
    claimed, observed = (
        _sums.nonnegative_sum(members * each[None, :]).value / counts
        for each in (confidence, right)
    )
    return Reliability(claimed, factor * observed, factor * counts / len(y))


def _nan_if_wrong(prediction: Prediction, y: jax.Array) -> jax.Array:
    """Counts and comparisons would turn what was spoiled under a trace into a plausible number."""
    wrong = y == _labels.INVALID if isinstance(prediction, ClassPrediction) else jnp.isnan(y)
    spoiled = wrong.any() | jnp.isnan(prediction.mean + prediction.variance).any()
    return _guard.nan_where(spoiled, prediction.mean.dtype)
