"""A classifier's error, and what it takes to train on a bound for it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import logit

from jaxgibbs import bounds
from jaxgibbs._core._guard import nan_where
from jaxgibbs._training._likelihood import Categorical
from jaxgibbs.posterior._model import Model

# The logits' spread in the smooth error. At 3 it is too far from the count, and at 20 too noisy.
_SHARPNESS = 10.0
# The bound's slope is infinite at an error of 0, and where the bound is 1.
_STEEPEST = 5.0


def require_classifier(model: Model, name: str) -> None:
    if not isinstance(model.likelihood, Categorical):
        raise ValueError(
            f"{name} bounds a classifier's error, and needs the categorical likelihood. "
            "For a loss of your own in [0, 1], use sample, kl_by_scale and bounds.pac_bayes_kl."
        )
    if model.layout.output_shape[:-1] or model.likelihood.ignore_label is not None:
        raise ValueError(
            f"{name} needs one label for each example, and none that is ignored, since an "
            "example's positions are not independent. For a loss of your own on whole sequences, "
            "use sample, kl_by_scale and bounds.pac_bayes_kl."
        )


def are_wrong(logits: jax.Array, y: jax.Array) -> jax.Array:
    return (logits.argmax(axis=1) != y) | jnp.isnan(logits).any(axis=1)


def smoothed(logits: jax.Array, y: jax.Array) -> jax.Array:
    """The mean of `1 - softmax(logits)[y]`, in [0, 1]. Like the error, it ignores their scale."""
    centered = logits - logits.mean(axis=1, keepdims=True)
    mean_square = (centered**2).mean()
    sharp = _SHARPNESS * centered * jax.lax.rsqrt(mean_square + (mean_square == 0))
    right = jnp.take_along_axis(jax.nn.softmax(sharp), y[:, None], axis=1)
    return (1 - right.mean()) * nan_where((y < 0).any(), right.dtype)


def slope(error: Any, kl: Any, count: int) -> jax.Array:
    """How much `kl / count` may rise for each unit by which the error falls, at the same bound.

    That is `logit(bound) - logit(error)`, by the derivative of `kl(error, bound)`.
    """
    bound = bounds.pac_bayes_kl(jnp.clip(error, 0, 1), jnp.maximum(kl, 0), count)
    return jnp.fmin(logit(bound) - logit(error), _STEEPEST)
