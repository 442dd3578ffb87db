"""Draws from a posterior: of the weights, and of the outputs that follow from them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _checks, _memory, _rows
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs._training._likelihood import Bernoulli
from jaxgibbs.networks import Variables
from jaxgibbs.posterior import _posterior, _predict, _sizing
from jaxgibbs.posterior._posterior import Posterior, Sampled
from jaxgibbs.posterior._predict import Moments
from jaxgibbs.posterior._predictions import (
    ClassPrediction,
    LabelPrediction,
    Prediction,
    two_classes,
)

# While drawing, for each weight of each draw.
_NUMBERS_PER_DRAW = 4
# Drawing several at once shares the reading of a large covariance between them.
_MOST_DRAWS_AT_ONCE = 64
# The running moments and probabilities, and one draw's terms.
_OUTPUTS_HELD = 8


def sample(key: jax.Array, post: Posterior | Sampled, draws: int) -> Variables:
    """Independent draws of the weights, `w = mean + C^(1/2) z` for standard normal z.

    A posterior from `langevin` gives a random choice of its own draws, with replacement.

    Args:
        key: a random key.
        post: the posterior, whose covariance is C.
        draws: how many.

    Returns:
        Variables whose every leaf has a first axis over the draws. Run them with
        `jax.vmap(net.apply, in_axes=(0, None))`.

    Examples:
        >>> from jaxgibbs import networks, posterior
        >>> net, train = networks.mlp((1,)), ([[-1.0], [1.0]], [-3.0, 3.0])
        >>> variables = net.init(jax.random.key(0), jnp.ones((1, 1)))
        >>> curvature = posterior.gauss_newton(net, variables, train, likelihood="gaussian")
        >>> drawn = sample(jax.random.key(0), posterior.laplace(curvature), 5)
        >>> drawn["params"]["Dense_0"]["kernel"].shape
        (5, 1, 1)

    References:
        Ritter et al., *A scalable Laplace approximation for neural networks* (2018).
    """
    post, draws = _posterior.drawable(post), _checks.whole_number(draws, "draws")
    each = _memory.size_in_bytes(post.model.variables) + _NUMBERS_PER_DRAW * post.weights.nbytes
    what = f"{draws:,} draws of {post.weights.size:,} weights"
    _memory.require_on_device(draws * each, what, "Draw fewer at a time.")
    return _sample(_checks.single_key(key), post, draws=draws)


def sample_outputs(key: jax.Array, post: Posterior, x: Any, draws: int) -> jax.Array:
    """Joint draws of the linearised network's outputs, `f(x, w0) + J (w - w0)` for drawn w.

    Their mean is that of `predict`, and their covariance is `joint_covariance`. With the same key
    and number of draws, each draw is the same function, whatever the inputs.

    Args:
        key: a random key.
        post: the posterior.
        x: a batch of inputs.
        draws: how many. Each costs about two forward passes.

    Returns:
        An array of shape (draws, examples, outputs): logits, or a regression's noiseless outputs.

    Examples:
        >>> from jaxgibbs import networks, posterior
        >>> net, train = networks.mlp((1,)), ([[-1.0], [1.0]], [-3.0, 3.0])
        >>> variables = net.init(jax.random.key(0), jnp.ones((1, 1)))
        >>> curvature = posterior.gauss_newton(net, variables, train, likelihood="gaussian")
        >>> sample_outputs(jax.random.key(0), posterior.laplace(curvature), [[1.0], [2.0]], 5).shape
        (5, 2, 1)

    References:
        Immer et al., *Improving predictions of Bayesian neural nets via local linearization*
        (2021).
    """
    post, draws = _posterior.checked(post), _checks.whole_number(draws, "draws")
    x = _checked_inputs(post, x, 2 * draws, f"{draws:,} draws")
    return _sample_outputs(_checks.single_key(key), post, x, draws=draws)


def predict_by_sampling(
    key: jax.Array, post: Posterior | Sampled, x: Any, *, draws: int = 100, linearized: bool = False
) -> Prediction:
    """The outputs' moments, and the probabilities `mean_k softmax(f(x, w_k))`, over draws w_k.

    Args:
        key: a random key.
        post: the posterior.
        x: a batch of inputs.
        draws: how many. Memory does not grow with them.
        linearized: whether f is the linearised network of `predict`, which then needs no pass for
            each output. The network itself suits `langevin` and `variational`, which are fitted to
            it. A Gauss-Newton posterior is wide along directions that only the linearised network
            ignores, so there the network's own draws can predict very badly.

    Returns:
        A prediction, as from `predict`.

    Examples:
        >>> from jaxgibbs import networks, posterior
        >>> net, train = networks.mlp((1,)), ([[-1.0], [1.0]], [-3.0, 3.0])
        >>> variables = net.init(jax.random.key(0), jnp.ones((1, 1)))
        >>> curvature = posterior.gauss_newton(net, variables, train, likelihood="gaussian")
        >>> post = posterior.gibbs(curvature)
        >>> print(predict_by_sampling(jax.random.key(0), post, [[1.0]], draws=400).mean.round())
        [[2.]]

    References:
        Blundell et al., *Weight uncertainty in neural networks* (2015).
    """
    _checks.require_flags(linearized=linearized)
    post = _posterior.checked(post) if linearized else _posterior.drawable(post)
    draws = _checks.whole_number(draws, "draws", minimum=2)
    x = _checked_inputs(post, x, _OUTPUTS_HELD, "The moments")
    return _predicted(_checks.single_key(key), post, x, draws=draws, linearized=linearized)


def fold(
    key: jax.Array, post: Posterior | Sampled, draws: int, add: Callable[..., Any], state: Any
) -> Any:
    """`add(state, number, key, weights)` for each draw, with its own key, in constant memory."""
    each = _NUMBERS_PER_DRAW * post.weights.size
    at_once = _sizing.automatic_batch(draws, each, _MOST_DRAWS_AT_ONCE)

    def add_group(group: jax.Array, state: Any) -> Any:
        weight_key, own_key = jax.random.split(jax.random.fold_in(key, group))
        weights = post.draw(weight_key, at_once)

        def add_one(index: jax.Array, state: Any) -> Any:
            number, key = group * at_once + index, jax.random.fold_in(own_key, index)
            return jax.lax.cond(
                number < draws, lambda s: add(s, number, key, weights[index]), lambda s: s, state
            )

        return jax.lax.fori_loop(0, at_once, add_one, state)

    return jax.lax.fori_loop(0, -(-draws // at_once), add_group, state)


def _checked_inputs(post: Posterior | Sampled, x: Any, copies: int, what: str) -> Any:
    layout, x = post.model.checked_inputs(x)
    _memory.require_on_device(
        copies * _rows.count(x) * layout.outputs * post.weights.itemsize,
        f"{what} of {layout.outputs:,} outputs for {_rows.count(x):,} examples",
        "Take fewer examples at a time, with the same key.",
    )
    return x


def _outputs(post: Posterior | Sampled, x: Any, weights: jax.Array, linearized: bool) -> jax.Array:
    if not linearized:
        return post.model.at(weights).outputs(x)
    return jnp.add(*post.model.changes(x, weights - post.model.weights))


def _blank(require: Require, post: Posterior | Sampled, x: Any) -> jax.Array:
    """Zeros in the outputs' shape, if the posterior and the inputs are valid."""
    _posterior.require_valid(require, post)
    post.model.require_known_tokens(require, x)
    return jnp.zeros((_rows.count(x), *post.model.layout_for(x).output_shape))


@guarded
def _sample(
    require: Require, key: jax.Array, post: Posterior | Sampled, *, draws: int
) -> Variables:
    _posterior.require_valid(require, post)
    return jax.vmap(lambda weights: post.model.at(weights).variables)(post.draw(key, draws))


@guarded
def _sample_outputs(
    require: Require, key: jax.Array, post: Posterior | Sampled, x: Any, *, draws: int
) -> jax.Array:
    def write(found: jax.Array, number: jax.Array, _: jax.Array, weights: jax.Array) -> jax.Array:
        return found.at[number].set(_outputs(post, x, weights, linearized=True))

    found = fold(key, post, draws, write, _blank(require, post, x)[None].repeat(draws, axis=0))
    _predict.require_finite(require, found.min(axis=0), found.max(axis=0))
    return found


@guarded
def _predicted(
    require: Require,
    key: jax.Array,
    post: Posterior | Sampled,
    x: Any,
    *,
    draws: int,
    linearized: bool,
) -> Prediction:
    logits = two_classes if isinstance(post.model.likelihood, Bernoulli) else jnp.asarray

    def add(state: Any, number: jax.Array, _: jax.Array, weights: jax.Array) -> Any:
        """Welford's running moments."""
        (mean, squares, log_total), outputs = state, _outputs(post, x, weights, linearized)
        moved = mean + (outputs - mean) / (number + 1).astype(float)
        squares += (outputs - mean) * (outputs - moved)
        return moved, squares, jnp.logaddexp(log_total, jax.nn.log_softmax(logits(outputs)))

    zeros = _blank(require, post, x)
    mean, squares, log_total = fold(key, post, draws, add, (zeros, zeros, logits(zeros) - jnp.inf))
    _predict.require_finite(require, mean, squares)
    found = _predict.from_moments(post.model.likelihood, Moments(mean, squares / (draws - 1), None))
    if isinstance(found, ClassPrediction):
        return found._replace(log_probabilities=jax.nn.log_softmax(log_total))
    if isinstance(found, LabelPrediction):
        return found._replace(log_odds=jnp.diff(log_total)[..., 0])
    return found
