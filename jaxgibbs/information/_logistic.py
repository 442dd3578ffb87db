"""Logistic regressions for all folds at once, along a path of ridge penalties.

A step of conjugate gradients takes two products with the features, since its line search needs only
the logits. Each penalty starts from the solution for the one before.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs.information._folds import FOLDS
from jaxgibbs.information._principal import principal_axes

# Of the mean loss, for features of variance 1. The first leaves only the classes' frequencies.
_FIRST_PENALTY, _PENALTY_RATIO, _PENALTIES = 100.0, 10**-0.5, 19
_MOST_STEPS, _MOST_AXES = 30, 256
# In nats for each example. A step that gains less ends a fit. A path ends so far past its best.
_SETTLED, _OVERFITTED = 2e-5, 0.02


class _Fit(NamedTuple):
    """Over (folds, classes, features or examples). The last feature is the constant 1."""

    weights: jax.Array
    logits: jax.Array
    log_probs: jax.Array
    loss: jax.Array


class _Search(NamedTuple):
    steps: jax.Array
    gain: jax.Array
    direction: jax.Array
    gradient: jax.Array
    slope: jax.Array
    trust: jax.Array


def held_out_path(
    features: jax.Array, labels: jax.Array, folds: jax.Array, num_classes: int
) -> tuple[jax.Array, jax.Array]:
    """Over (folds, penalties): the held-out examples' summed loss in nats, and how many are right.

    The features are standardised. A penalty that the path did not reach has a huge loss.
    """
    (count, width), dtype = features.shape, features.dtype
    variances, axes = principal_axes(features, min(_MOST_AXES, count))
    x = jnp.column_stack([features, jnp.ones(count, dtype)])
    targets = jax.nn.one_hot(labels, num_classes, dtype=dtype, axis=0)[None]
    held_out = jax.nn.one_hot(folds, FOLDS, dtype=dtype, axis=0)[:, None]
    shares = (1 - held_out) / _total(1 - held_out)
    penalized = (jnp.arange(width + 1) < width).astype(dtype)[None, None]
    # Half an example of each class, so that one which a fold lacks is not impossible there.
    frequencies = (shares * targets).sum(axis=2, keepdims=True) + 0.5 / count
    frequencies /= _total(frequencies)

    def fit_at(weights: jax.Array, logits: jax.Array) -> _Fit:
        log_probs = jax.nn.log_softmax(logits, axis=1)
        return _Fit(weights, logits, log_probs, -_total(shares * targets * log_probs))

    def solved(fit: _Fit, penalty: jax.Array) -> _Fit:
        probs = jnp.exp(fit.log_probs)
        curvature = (shares * probs * (1 - probs)).sum() / (FOLDS * num_classes) + 1e-8
        # The Hessian, were all examples equally uncertain. Past the axes, the least one serves.
        along, beyond = 1 / (curvature * variances + penalty), variances[0] * curvature + penalty

        def preconditioned(gradient: jax.Array) -> jax.Array:
            own = gradient[..., :-1]
            if len(along) == width:
                own = (own @ axes * along[None, None]) @ axes.T
            else:
                own = (own @ axes * (along - 1 / beyond)[None, None]) @ axes.T + own / beyond
            return jnp.concatenate([own, gradient[..., -1:] / curvature], axis=2)

        def objective(fit: _Fit) -> jax.Array:
            return fit.loss + penalty / 2 * _total(penalized * fit.weights**2)

        def step(state: tuple[_Fit, _Search]) -> tuple[_Fit, _Search]:
            (fit, last), probs = state, jnp.exp(state[0].log_probs)
            gradient = (shares * (probs - targets)) @ x + penalty * penalized * fit.weights
            steepest = preconditioned(gradient)
            slope = _total(gradient * steepest)
            memory = jnp.maximum(slope - _total(last.gradient * steepest), 0) / last.slope
            direction = memory * last.direction - steepest
            change = direction @ x.T
            deviations = change - (probs * change).sum(axis=1, keepdims=True)
            bend = _total(shares * probs * deviations**2) + penalty * _total(
                penalized * direction**2
            )
            length = -last.trust * _total(gradient * direction) / jnp.maximum(bend, 1e-30)
            tried = fit_at(fit.weights + length * direction, fit.logits + length * change)
            gain = objective(fit) - objective(tried)
            # Newton's step can overshoot. The next is then shorter, and forgets the direction.
            taken = gain > -_SETTLED
            return jax.tree.map(lambda new, old: jnp.where(taken, new, old), tried, fit), _Search(
                last.steps + 1,
                abs(gain).max(),
                jnp.where(taken, direction, 0),
                gradient,
                jnp.maximum(slope, 1e-30),
                jnp.where(taken, jnp.minimum(2 * last.trust, 1), last.trust / 4),
            )

        def goes_on(state: tuple[_Fit, _Search]) -> jax.Array:
            return (state[1].steps < _MOST_STEPS) & (state[1].gain > _SETTLED)

        zeros, ones = jnp.zeros_like(fit.weights), jnp.ones_like(fit.loss)
        start = _Search(jnp.int32(0), ones.max(), zeros, zeros, ones, ones)
        return jax.lax.while_loop(goes_on, step, (fit, start))[0]

    def next_penalty(path: tuple[jax.Array, _Fit, jax.Array]) -> tuple[jax.Array, _Fit, jax.Array]:
        index, fit, table = path
        fit = solved(fit, _FIRST_PENALTY * _PENALTY_RATIO ** index.astype(dtype))
        # A little of the frequencies is mixed in, so that one outlier cannot ruin the bound.
        probs = jnp.exp(fit.log_probs) * (1 - 1 / count) + frequencies / count
        losses = -jnp.log((targets * probs).sum(axis=1))
        hits = (fit.logits.argmax(axis=1) == labels[None]).astype(dtype)
        found = (jnp.stack([losses, hits]) * held_out[None, :, 0]).sum(axis=2)
        return index + 1, fit, table.at[..., index].set(found)

    def goes_on(path: tuple[jax.Array, _Fit, jax.Array]) -> jax.Array:
        losses = path[2][0].sum(axis=0) / count
        return (path[0] < _PENALTIES) & (losses[path[0] - 1] <= losses.min() + _OVERFITTED)

    biases = jnp.log(frequencies)
    start = fit_at((1 - penalized) * biases, jnp.broadcast_to(biases, (FOLDS, num_classes, count)))
    blank = jnp.full((2, FOLDS, _PENALTIES), 100 * count, dtype)
    losses, hits = jax.lax.while_loop(goes_on, next_penalty, (jnp.int32(0), start, blank))[2]
    return losses, hits


def _total(values: jax.Array) -> jax.Array:
    """For each fold."""
    return values.sum(axis=(1, 2), keepdims=True)
