"""What a posterior says of new inputs: through the linearised network, or through draws."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs import _checks, _sums
from jaxgibbs._guard import Require, guarded
from jaxgibbs.gaussian import _accuracy
from jaxgibbs.posterior import _batches, _jacobian, _posterior, _refusal
from jaxgibbs.posterior._likelihood import Likelihood, Normal
from jaxgibbs.posterior._posterior import Posterior

# Drawing several at once shares the reading of a large covariance between them.
_MOST_DRAWS_AT_ONCE = 64
# A long step in the weights can cancel in an output. Each term is off by about this many roundings.
_STEP_ROUNDINGS = 4


class ClassPrediction(NamedTuple):
    """Each of shape (examples, classes). `mean` and `variance` are those of the logits."""

    mean: jax.Array
    variance: jax.Array
    log_probabilities: jax.Array

    @property
    def probabilities(self) -> jax.Array:
        return jnp.exp(self.log_probabilities)


class RegressionPrediction(NamedTuple):
    """`mean` and `variance` are the outputs', of shape (examples, outputs).

    A new target has the variance `variance + noise_variance`.
    """

    mean: jax.Array
    variance: jax.Array
    noise_variance: jax.Array


Prediction = ClassPrediction | RegressionPrediction


def predict(post: Posterior, x: Any) -> Prediction:
    """The exact mean and variance of each output of the linearised network.

    It is linearised at the weights given to `gauss_newton`, or at a variational posterior's mean.
    Class probabilities are the probit approximation, `softmax(mean / sqrt(1 + variance pi / 8))`.
    """
    post = _posterior.checked(post)
    return _predict(post, post.model.checked_inputs(x, "The inputs"))


def predict_by_sampling(key: jax.Array, post: Posterior, x: Any, *, draws: int = 100) -> Prediction:
    """The moments of the outputs, and the mean probabilities, over draws of the network itself.

    It suits `variational`, which is trained on such draws. A Gauss-Newton posterior is wide along
    directions that only the linearised network ignores, so its draws can predict very badly.
    """
    post, draws = _posterior.checked(post), _checks.whole_number(draws, "draws", minimum=2)
    x = post.model.checked_inputs(x, "The inputs")
    return _predict_by_sampling(_checks.single_key(key), post, x, draws=draws)


def from_moments(likelihood: Likelihood, mean: jax.Array, variance: jax.Array) -> Prediction:
    if isinstance(likelihood, Normal):
        return RegressionPrediction(mean, variance, likelihood.noise_variance)
    logits = mean * jax.lax.rsqrt(1 + math.pi / 8 * variance)
    return ClassPrediction(mean, variance, jax.nn.log_softmax(logits))


def fold_draws(key: jax.Array, post: Posterior, draws: int, add: Any, state: Any) -> Any:
    """`add(state, key, model)` for each draw, with a key of its own, in constant memory."""
    each = _posterior.NUMBERS_PER_DRAW * post.weights.size
    at_once = _batches.automatic_batch(draws, each, _MOST_DRAWS_AT_ONCE)

    def add_group(group: jax.Array, state: Any) -> Any:
        weight_key, own_key = jax.random.split(jax.random.fold_in(key, group))
        weights = post.draw(weight_key, at_once)

        def add_one(state: Any, index: jax.Array) -> tuple[Any, None]:
            new = add(state, jax.random.fold_in(own_key, index), post.model.at(weights[index]))
            wanted = group * at_once + index < draws
            return jax.tree.map(lambda a, b: jnp.where(wanted, a, b), new, state), None

        return jax.lax.scan(add_one, state, jnp.arange(at_once))[0]

    return jax.lax.fori_loop(0, -(-draws // at_once), add_group, state)


@guarded
def _predict(require: Require, post: Posterior, x: jax.Array) -> Prediction:
    _posterior.require_valid(require, post)
    model, outputs = post.model, post.model.layout.outputs

    def of_batch(x: jax.Array) -> list[jax.Array]:
        blocks, at_weights = _jacobian.linearize(model, lambda z: (jnp.eye(outputs), z), x)
        change = error = jnp.zeros(at_weights.size)
        if post.weights_error is not None:
            step = post.weights - model.weights
            steps = jnp.stack([step, post.weights_error + _refusal.noise(step, _STEP_ROUNDINGS)])
            change, error = _jacobian.times(_jacobian.summed(blocks), steps)
        found = at_weights.ravel() + change, error, *post.spread.variances(post.objective, blocks)
        return [each.reshape(at_weights.shape) for each in found]

    numbers = _jacobian.numbers_per_example(model.layout, outputs)
    rows = _batches.automatic_batch(len(x), numbers + outputs * post.spread.numbers_per_row)
    mean, error, variance, variance_error = _sums.map_over_chunks(of_batch, x, rows=rows)
    _require_finite(require, mean, variance)
    _refusal.require_accurate(require, variance_error, "a predicted variance")
    # A mean can be zero, so it is judged beside its own spread and the other means.
    size = abs(mean) + jnp.sqrt(variance) + abs(mean).mean()
    _refusal.require_accurate(require, _accuracy.ratio(abs(error), size), "a predicted mean")
    return from_moments(model.likelihood, mean, variance)


@guarded
def _predict_by_sampling(
    require: Require, key: jax.Array, post: Posterior, x: jax.Array, *, draws: int
) -> Prediction:
    _posterior.require_valid(require, post)

    def add(state: Any, _: jax.Array, model: Any) -> Any:
        """Welford's running moments."""
        count, mean, squares, log_total = state
        outputs = model.outputs(x)
        moved = mean + (outputs - mean) / (count + 1)
        squares += (outputs - mean) * (outputs - moved)
        return count + 1, moved, squares, jnp.logaddexp(log_total, jax.nn.log_softmax(outputs))

    zeros = jnp.zeros((len(x), post.model.layout.outputs))
    blank = jnp.zeros(()), zeros, zeros, zeros - jnp.inf
    _, mean, squares, log_total = fold_draws(key, post, draws, add, blank)
    _require_finite(require, mean, squares)
    prediction = from_moments(post.model.likelihood, mean, squares / (draws - 1))
    if isinstance(prediction, ClassPrediction):
        return prediction._replace(log_probabilities=jax.nn.log_softmax(log_total))
    return prediction


def _require_finite(require: Require, mean: jax.Array, variance: jax.Array) -> None:
    finite = (jnp.isfinite(mean) & jnp.isfinite(variance)).all(axis=1)
    require(finite, "The prediction for example {} is not finite.", finite.argmin())
