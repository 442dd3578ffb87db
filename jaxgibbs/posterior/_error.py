"""A drawn classifier's error: its estimate for a certificate, and a smooth form to train on."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import logit

from jaxgibbs import bounds
from jaxgibbs._core import _rewrite, _rows, _sums
from jaxgibbs._core._examples import Examples
from jaxgibbs._core._guard import Require, guarded, nan_where
from jaxgibbs._core._reals import TwoParts
from jaxgibbs._training._likelihood import Categorical
from jaxgibbs.posterior import _draws, _posterior, _sizing
from jaxgibbs.posterior._model import Model
from jaxgibbs.posterior._noise import Noisy
from jaxgibbs.posterior._posterior import Posterior
from jaxgibbs.posterior._structures._explicit import Explicit

# Keeps the draws apart from anything else that was made from the same key, such as the posterior.
_OWN_STREAM = 0x63657274
# By default the draws together take about this many examples, and at most this many random numbers.
_TESTS, _NORMALS, _LEAST_DRAWS = 10**6, 2**30, 1000
# How many examples go through the network side by side.
_TESTS_AT_ONCE = 512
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


def estimated(
    key: jax.Array, post: Posterior, examples: Examples, draws: int | None, each: int | None
) -> tuple[jax.Array, int]:
    """The mean over independent draws of their error on `each` random examples, and their number.

    Every draw's error lies in [0, 1] and has the posterior's error on all examples as its mean.
    """
    count, noisy = len(examples.y), _noisy(post, examples)
    if draws is None:
        cheap = min(_NORMALS // noisy.normals(each or 1), _TESTS // (each or 1)) if noisy else 0
        draws = max(cheap, _LEAST_DRAWS)
    each = each or min(math.ceil(_TESTS / draws), count)
    at_units = bool(noisy and each <= _TESTS_AT_ONCE and noisy.normals(each) <= post.weights.size)
    return _mean(key, post, examples, draws=draws, each=each, at_units=at_units), draws


def _noisy(post: Posterior, examples: Examples) -> Noisy | None:
    if not isinstance(post.covariance, Explicit) or post.covariance.root.ndim != 1:
        return None
    return Noisy.of(post.model.at(post.weights), post.covariance, examples.x)


@guarded
def _mean(
    require: Require,
    key: jax.Array,
    post: Posterior,
    examples: Examples,
    *,
    draws: int,
    each: int,
    at_units: bool,
) -> jax.Array:
    _posterior.require_valid(require, post)
    post.model.require_known_tokens(require, examples.x)
    require(
        ~post.model.likelihood.is_wrong(examples.y), "The train labels do not fit the output layer."
    )
    key, count = jax.random.fold_in(key, _OWN_STREAM), len(examples.y)

    def error(key: jax.Array, outputs: Any) -> jax.Array:
        x, y = examples
        if each != count:
            x, y = _rows.take(examples, jax.random.randint(key, (each,), 0, count))
        return are_wrong(outputs(x), y).mean(dtype=float)

    if at_units and (noisy := _noisy(post, examples)):

        def of_draw(number: jax.Array) -> jax.Array:
            rows, noise = jax.random.split(jax.random.fold_in(key, number))
            return error(rows, lambda x: noisy.outputs(noise, x))

        def of_draws(numbers: jax.Array) -> TwoParts:
            return TwoParts.of(_rewrite.program(jax.vmap(of_draw))(numbers).sum())

        held = each * post.model.layout.activations + 2 * noisy.normals(each)
        at_once = _sizing.automatic_batch(draws, 16 * held, _TESTS_AT_ONCE // each)
        total = _sums.sum_over_chunks(of_draws, jnp.arange(draws), rows=at_once)
    else:

        def add(total: TwoParts, _: jax.Array, key: jax.Array, weights: jax.Array) -> TwoParts:
            return _sums.add_totals(total, TwoParts.of(error(key, post.model.at(weights).outputs)))

        total = _draws.fold(key, post, draws, add, TwoParts.of(jnp.zeros(())))
    return jnp.minimum(total.value / draws, 1)
