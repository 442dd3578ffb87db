"""How good predictions are, and how honest their confidence is."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _checks, _guard, _reals, _sums
from jaxgibbs._training._likelihood import Normal
from jaxgibbs.posterior import _model
from jaxgibbs.posterior._predictions import (
    ClassPrediction,
    LabelPrediction,
    Prediction,
    RegressionMixture,
    RegressionPrediction,
    two_classes,
)

# Probabilities in half precision, or written with three digits, miss 1 by about this.
_SUM_TOLERANCE = 0.02
_LIKELIHOODS = {ClassPrediction: "categorical", LabelPrediction: "bernoulli"}


class ClassScores(NamedTuple):
    """Means over the labels that count: one for each example, or for each of its positions.

    Attributes:
        nll: the negative log-probability of the label, in nats. It is summed over an example's
            binary labels, where the other scores take their mean.
        brier: the squared distance from the one-hot label, summed over the classes.
        calibration_error: the mean gap between confidence and accuracy, over `reliability`'s bins.
        accuracy: the share of labels for which the likeliest class is the right one.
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


def scores(
    prediction: Any,
    targets: Any,
    *,
    bins: int = 15,
    ignore_label: int | None = None,
    likelihood: str | None = None,
) -> Scores:
    """Scores a prediction against the labels or targets of its inputs.

    The NLL is the mean of `-log p(y | x)`. The calibration error is the mean of
    `|claimed - observed|` over the bins of `reliability`, weighed by their shares.

    Args:
        prediction: from `predict`, `predict_by_sampling` or `mixture`. Or plain probabilities from
            any source: of shape (examples, ..., classes), or (examples,) for a label's being 1.
        targets: in any form that `gauss_newton` takes.
        bins: for the calibration error.
        ignore_label: a target that does not count.
        likelihood: "bernoulli" reads plain probabilities as those of several binary labels.

    Returns:
        `ClassScores` or `RegressionScores`.

    Examples:
        >>> print(*(f"{score:.3f}" for score in scores([[0.8, 0.2], [0.8, 0.2]], [0, 1])))
        0.916 0.680 0.300 0.500

    References:
        Guo et al., *On calibration of modern neural networks* (2017).
    """
    checked = _checked(prediction, targets, ignore_label, likelihood)
    return _scores(*checked, _checks.whole_number(bins, "bins"))


def reliability(
    prediction: Any,
    targets: Any,
    *,
    bins: int = 15,
    ignore_label: int | None = None,
    likelihood: str | None = None,
) -> Reliability:
    """How often predictions come true, against how often they claim to.

    For classes, it is the accuracy within equal bins of `max_y p(y | x)`. For a regression, it is
    the share of targets inside the central interval, at equally spaced levels.

    Args:
        prediction: as in `scores`.
        targets: as in `scores`.
        bins: the number of bins or levels.
        ignore_label: as in `scores`.
        likelihood: as in `scores`.

    Returns:
        A `Reliability`.

    Examples:
        >>> print(reliability([[0.8, 0.2], [0.8, 0.2]], [0, 1], bins=2).observed)
        [nan 0.5]

    References:
        Guo et al., *On calibration of modern neural networks* (2017).
    """
    checked = _checked(prediction, targets, ignore_label, likelihood)
    return _reliability(*checked, _checks.whole_number(bins, "bins"))


def mean_nll(prediction: Prediction, y: jax.Array, likelihood: Any) -> jax.Array:
    """Over the rows that `flow` has a loss for, less those with no target that counts."""
    if isinstance(prediction, ClassPrediction):
        losses = likelihood.losses(prediction.log_probabilities, y)
    elif isinstance(prediction, LabelPrediction):
        # A probability of exactly 0 or 1 costs nothing if it is right, and else without end.
        certain = jnp.isinf(prediction.log_odds)
        wrong = certain & _kept(likelihood, y) & (y != (prediction.log_odds > 0))
        losses = likelihood.losses(jnp.clip(prediction.log_odds, -1e30, 1e30), y)
        losses = jnp.where(wrong.any(), jnp.inf, losses)
    else:
        means, variances = _members(prediction)
        each = jax.vmap(lambda m, v: Normal(v).terms(m, y))
        terms = jnp.where(_kept(likelihood, y)[None], each(means, variances), 0)
        rows = terms.reshape(len(means), *y.shape[: 1 + likelihood.positions(y.shape[1:])], -1)
        losses = -jax.nn.logsumexp(-rows.sum(axis=-1), axis=0, b=1 / len(means))
    return _mean(losses, _kept(likelihood, y).reshape(*losses.shape, -1).any(axis=-1))


def _checked(
    prediction: Any, targets: Any, ignore_label: Any, name: Any
) -> tuple[Prediction, jax.Array, Any]:
    if not isinstance(prediction, Prediction):
        prediction = _from_probabilities(prediction, name)
    own = _LIKELIHOODS.get(type(prediction), "gaussian")
    if name not in (None, own):
        raise ValueError(f"likelihood is {name!r}, but this is a {own} prediction. Leave it out.")
    likelihood = _model.chosen_likelihood(own, ignore_label)
    try:
        y = likelihood.targets(targets, prediction.mean.shape[1:], "given")
        _checks.same_length(prediction.mean, y, "The predictions")
    except ValueError as error:
        if prediction.mean.ndim > 2:
            error.add_note(
                "If prediction holds several, as vmap returns them, use vmap or mixture."
            )
        raise
    return prediction, y, likelihood


def _from_probabilities(given: Any, likelihood: Any) -> Prediction:
    if (isinstance(given, tuple) and hasattr(given, "_fields")) or not hasattr(given, "__len__"):
        raise TypeError(
            "prediction must come from posterior.predict, or be an array of probabilities, "
            f"but is of type {type(given).__name__}."
        )
    p = _checks.on_host(_checks.real_rows(given, "The probabilities"))
    p = p[:, None] if p.ndim == 1 else p
    of_labels = likelihood == "bernoulli" or (likelihood is None and p.shape[-1] == 1)
    outside = ~((p >= 0) & (p <= 1))
    unsummed = (abs(p.sum(axis=-1, keepdims=True) - 1) > _SUM_TOLERANCE) & (not of_labels)
    if not _checks.is_traced(p) and outside.any():
        raise ValueError(
            f"Probabilities must lie between 0 and 1, but one is {p[outside][0]}. If these are "
            "logits, apply a softmax or a sigmoid first."
        )
    if not _checks.is_traced(p) and unsummed.any():
        raise ValueError(
            "Each row of probabilities must sum to 1, but one sums to "
            f"{p.sum(axis=-1)[unsummed[..., 0]][0]:.3g}. For several binary labels, pass "
            'likelihood="bernoulli".'
        )
    # The logarithm comes first, since float32 could round a probability to 0 or 1.
    library: Any = jnp if _checks.is_traced(p) else np
    with np.errstate(divide="ignore"):
        p = library.where(outside | unsummed, np.nan, p.astype(float))
        logits = library.log(p) - (library.log1p(-p) if of_labels else 0)
    logits = _reals.cast(logits, float)
    kind = LabelPrediction if of_labels else ClassPrediction
    return kind(logits, jnp.zeros_like(logits), logits)


def _kept(likelihood: Any, y: jax.Array) -> jax.Array:
    return jnp.ones(y.shape, bool) if (kept := likelihood.kept(y)) is None else kept


def _mean(terms: jax.Array, kept: jax.Array) -> jax.Array:
    terms = jnp.where(kept, terms, 0)
    # An infinite term would turn the accurate mean into NaN.
    mean = jnp.where(jnp.isinf(terms.sum()), terms.sum(), _sums.mean(terms))
    return mean / kept.mean(dtype=terms.dtype)


def _members(prediction: RegressionPrediction | RegressionMixture) -> tuple[jax.Array, jax.Array]:
    """Each Gaussian's mean and its variance with the noise, along a first axis."""
    if isinstance(prediction, RegressionMixture):
        members = prediction.members
    else:
        members = jax.tree.map(lambda array: jnp.asarray(array)[None], prediction)
    return members.mean, jax.vmap(lambda v, noise: v + jnp.broadcast_to(noise, v.shape))(
        *members[1:]
    )


def _as_classes(prediction: Prediction, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Rows of probabilities and their labels. Each binary label is a classification of its own."""
    if isinstance(prediction, LabelPrediction):
        p = (
            two_classes(prediction.probabilities)
            .at[..., 0]
            .set(jax.nn.sigmoid(-prediction.log_odds))
        )
        return p.reshape(-1, 2), (y > 0.5).astype(jnp.int32).ravel()
    return jnp.exp(prediction[2]).reshape(y.size, -1), y.ravel()


@functools.partial(jax.jit, static_argnames="bins")
def _scores(prediction: Prediction, y: jax.Array, likelihood: Any, bins: int) -> Scores:
    claimed, observed, share = _reliability(prediction, y, likelihood, bins)
    calibration_error = (share * abs(jnp.where(share == 0, 0, claimed - observed))).sum()
    nll, kept = mean_nll(prediction, y, likelihood), _kept(likelihood, y).ravel()
    if isinstance(likelihood, Normal):
        rmse = jnp.sqrt(_mean((prediction.mean - y).ravel() ** 2, kept))
        return RegressionScores(nll, rmse, calibration_error)
    factor, (p, y) = _nan_if_wrong(prediction, y, likelihood), _as_classes(prediction, y)
    brier = ((p - jax.nn.one_hot(y, p.shape[1], dtype=p.dtype)) ** 2).sum(axis=1)
    accuracy = (p.argmax(axis=1) == y).mean(dtype=p.dtype, where=kept)
    return ClassScores(nll, factor * _mean(brier, kept), calibration_error, factor * accuracy)


@functools.partial(jax.jit, static_argnames="bins")
def _reliability(prediction: Prediction, y: jax.Array, likelihood: Any, bins: int) -> Reliability:
    dtype, factor = prediction.mean.dtype, _nan_if_wrong(prediction, y, likelihood)
    kept = _kept(likelihood, y).reshape(1, -1)
    if isinstance(prediction, RegressionPrediction | RegressionMixture):
        (means, variances), levels = (
            _members(prediction),
            (jnp.arange(bins, dtype=dtype) + 0.5) / bins,
        )
        needed = abs(jax.lax.erf((y[None] - means) / jnp.sqrt(2 * variances)).mean(axis=0))
        covered = (needed.reshape(1, -1) <= levels[:, None]).mean(axis=1, dtype=dtype, where=kept)
        return Reliability(levels, factor * covered, jnp.full(bins, 1 / bins, dtype))
    p, y = _as_classes(prediction, y)
    confidence, right = p.max(axis=1), (p.argmax(axis=1) == y).astype(dtype)
    place = jnp.clip(jnp.ceil(confidence * bins).astype(int) - 1, 0, bins - 1)
    members = jnp.where(kept, jax.nn.one_hot(place, bins, dtype=dtype, axis=0), 0)
    counts = members.sum(axis=1)
    claimed, observed = (
        _sums.nonnegative_sum(members * each[None, :]).value / counts
        for each in (confidence, right)
    )
    return Reliability(claimed, factor * observed, factor * counts / counts.sum())


def _nan_if_wrong(prediction: Prediction, y: jax.Array, likelihood: Any) -> jax.Array:
    """Counts and comparisons would turn what was spoiled under a trace into a plausible number."""
    spoiled = jnp.isnan(y).any() | jnp.isnan(prediction.mean + prediction.variance).any()
    return _guard.nan_where(spoiled | likelihood.is_wrong(y), prediction.mean.dtype)
