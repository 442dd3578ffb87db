"""What a prediction holds, and mixtures of several."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _checks


class ClassPrediction(NamedTuple):
    """A prediction of one class among several. Each array has the shape (examples, ..., classes).

    Attributes:
        mean: the mean of the logits over the posterior.
        variance: the variance of each logit over the posterior.
        log_probabilities: the logarithm of each class's probability, after averaging over the
            posterior.
    """

    mean: jax.Array
    variance: jax.Array
    log_probabilities: jax.Array

    @property
    def probabilities(self) -> jax.Array:
        return jnp.exp(self.log_probabilities)


class LabelPrediction(NamedTuple):
    """A prediction of binary labels. Each array has the shape (examples, ..., labels).

    Attributes:
        mean: the mean of the logits over the posterior.
        variance: the variance of each logit over the posterior.
        log_odds: the log-odds that each label is 1, after averaging over the posterior.
    """

    mean: jax.Array
    variance: jax.Array
    log_odds: jax.Array

    @property
    def probabilities(self) -> jax.Array:
        return jax.nn.sigmoid(self.log_odds)


class RegressionPrediction(NamedTuple):
    """A prediction of real targets. A new target has the variance `variance + noise_variance`.

    Attributes:
        mean: the mean of the outputs over the posterior, of shape (examples, ..., outputs).
        variance: the variance of each output over the posterior, in the same shape.
        noise_variance: the variance of the noise on a target: a scalar, or one value for each
            output.
    """

    mean: jax.Array
    variance: jax.Array
    noise_variance: jax.Array


class RegressionMixture(NamedTuple):
    """The moments of a mixture, as in `RegressionPrediction`. `scores` uses its true density.

    Attributes:
        mean: the mean of the members' means, of shape (examples, ..., outputs).
        variance: the mean of the members' variances plus the variance of their means, in the same
            shape. It leaves out the noise.
        noise_variance: the mean of the members' noise variances.
        members: what was mixed, along a first axis.
    """

    mean: jax.Array
    variance: jax.Array
    noise_variance: jax.Array
    members: RegressionPrediction


Prediction = ClassPrediction | LabelPrediction | RegressionPrediction | RegressionMixture


def mixture(predictions: Sequence[Prediction] | Prediction, *, stacked: bool = False) -> Prediction:
    """The equal mixture of predictions for the same inputs, as from networks of several seeds.

    Probabilities and densities are averaged: `p(y | x) = mean_k p_k(y | x)`. The variance is the
    mean of the members' variances, plus the variance of their means.

    Args:
        predictions: a list of them.
        stacked: says that `predictions` is instead one whose first axis runs over the members, as
            `jax.vmap` returns it. Its shape alone could also be that of a batch of sequences.

    Returns:
        A prediction of the same kind, or a `RegressionMixture` for a regression.

    Examples:
        >>> one, none = jnp.ones((1, 1)), jnp.zeros((1, 1))
        >>> mixed = mixture([RegressionPrediction(m * one, none, 0.1) for m in (1, 3)])
        >>> print(mixed.mean, mixed.variance)
        [[2.]] [[1.]]

    References:
        Eschenhagen et al., *Mixtures of Laplace approximations* (2021).
    """
    _checks.require_flags(stacked=stacked)
    if stacked != isinstance(predictions, Prediction):
        raise TypeError(
            "Give a list of predictions, or else one from jax.vmap together with stacked=True."
        )
    members: Any = predictions if stacked else _stacked(predictions)
    if isinstance(members, RegressionMixture):
        raise TypeError("A mixture of regressions cannot be mixed again. Mix all members at once.")
    if members.mean.ndim < 3:
        raise ValueError("predictions is a single prediction. Give a list of those to mix.")
    return _mixed(members)


def two_classes(of_labels: jax.Array) -> jax.Array:
    """A new last axis, with a class whose logit is 0 before each label's."""
    return jnp.stack([jnp.zeros_like(of_labels), of_labels], axis=-1)


def _stacked(predictions: Any) -> Any:
    members = list(predictions)
    if not members:
        raise ValueError("predictions is empty. Give a list of those to mix.")
    if strays := [each for each in members if not isinstance(each, Prediction)]:
        raise TypeError(
            f"predictions must come from posterior.predict, but one is a "
            f"{type(strays[0]).__name__}."
        )
    if len(forms := {(type(each).__name__, each.mean.shape) for each in members}) > 1:
        raise ValueError(
            f"A mixture needs predictions of one kind for the same inputs, but these are "
            f"{sorted(forms)}."
        )
    return jax.tree.map(lambda *arrays: jnp.stack(jnp.broadcast_arrays(*arrays)), *members)


@jax.jit
def _mixed(members: Any) -> Prediction:
    moments = members.mean.mean(axis=0), members.variance.mean(axis=0) + members.mean.var(axis=0)
    if isinstance(members, RegressionPrediction):
        return RegressionMixture(*moments, members.noise_variance.mean(axis=0), members)
    if isinstance(members, ClassPrediction):
        total = jax.nn.logsumexp(members.log_probabilities, axis=0)
        return ClassPrediction(*moments, jax.nn.log_softmax(total))
    yes, no = (jax.nn.logsumexp(jax.nn.log_sigmoid(s * members.log_odds), axis=0) for s in (1, -1))
    return LabelPrediction(*moments, yes - no)
