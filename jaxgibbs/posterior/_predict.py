"""What a posterior says of new inputs: through the linearised network, or through draws."""

import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _checks, _memory, _sums
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs._training._likelihood import Bernoulli, Categorical, Likelihood, Normal
from jaxgibbs.gaussian import _accuracy
from jaxgibbs.posterior import _batches, _jacobian, _posterior, _refusal, _softmax_integral
from jaxgibbs.posterior._covariance import Point
from jaxgibbs.posterior._posterior import Posterior

# Drawing several at once shares the reading of a large covariance between them.
_MOST_DRAWS_AT_ONCE = 64
# A long step in the weights can cancel in an output. Each term is off by about this many roundings.
_STEP_ROUNDINGS = 4
# A variance that is off by 1% moves a probability by about 0.001, so it may be this much rougher.
_GAPS_LEEWAY = 10
# With many classes, the examples go in parts whose logits have this many covariances in all.
_MOST_COVARIANCES = 2**27

Link = Literal["integral", "probit"]


class ClassPrediction(NamedTuple):
    """Each of shape (examples, classes). `mean` and `variance` are those of the logits."""

    mean: jax.Array
    variance: jax.Array
    log_probabilities: jax.Array

    @property
    def probabilities(self) -> jax.Array:
        return jnp.exp(self.log_probabilities)


class LabelPrediction(NamedTuple):
    """Each of shape (examples, labels). `mean` and `variance` are those of the logits.

    `log_odds` are those of a label's being 1, after averaging over the posterior.
    """

    mean: jax.Array
    variance: jax.Array
    log_odds: jax.Array

    @property
    def probabilities(self) -> jax.Array:
        return jax.nn.sigmoid(self.log_odds)


class RegressionPrediction(NamedTuple):
    """`mean` and `variance` are the outputs', of shape (examples, outputs).

    A new target has the variance `variance + noise_variance`.
    """

    mean: jax.Array
    variance: jax.Array
    noise_variance: jax.Array


Prediction = ClassPrediction | LabelPrediction | RegressionPrediction


class Moments(NamedTuple):
    """The outputs' means and variances and, for the integral, the roots of `_softmax_integral`."""

    mean: jax.Array
    variance: jax.Array
    roots: jax.Array | None

    def scaled(self, factor: jax.Array) -> "Moments":
        """With every covariance multiplied by the factor."""
        roots = None if self.roots is None else jnp.sqrt(factor) * self.roots
        return Moments(self.mean, factor * self.variance, roots)


def predict(post: Posterior, x: Any, *, link: Link = "integral") -> Prediction:
    """The exact mean and variance of each output of the linearised network.

    It is linearised at the weights given to `gauss_newton`, or at a variational posterior's mean.

    Args:
        post: the posterior.
        x: a batch of inputs.
        link: how a classifier's logits give its probabilities. `"integral"` is `E softmax(logits)`
            over the posterior, to within 0.02, by a fixed quasi-Monte Carlo rule. `"probit"` is
            the formula `softmax(mean / sqrt(1 + variance pi / 8))`, which other libraries use. It
            ignores how the logits vary together, and so can be far too unsure.

    Returns:
        A `ClassPrediction`, a `LabelPrediction` or a `RegressionPrediction`, by the likelihood.

    Examples:
        >>> from jaxgibbs import networks, posterior
        >>> net, x = networks.mlp((2,)), jnp.array([[-1.0], [1.0]])
        >>> curvature = posterior.gauss_newton(net, net.init(jax.random.key(0), x), (x, [0, 1]))
        >>> predict(posterior.laplace(curvature), x).probabilities.shape
        (2, 2)
    """
    post = _posterior.checked(post)
    require_link(link)
    x, joint = post.model.checked_inputs(x, "The inputs"), is_joint(post, link)
    rows = max(_MOST_COVARIANCES // post.model.layout.outputs**2, 1) if joint else len(x)
    if len(x) <= rows:
        return from_moments(post.model.likelihood, moments(post, x, 0, joint=joint))
    parts = [
        from_moments(post.model.likelihood, moments(post, x[at : at + rows], at, joint=joint))
        for at in range(0, len(x), rows)
    ]
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)


def require_link(link: Any) -> None:
    if link not in ("integral", "probit"):
        raise ValueError(f'link must be "integral" or "probit", but is {link!r}.')


def is_joint(post: Posterior, link: Link) -> bool:
    """Whether the prediction needs the outputs' covariances. Without a spread, probit is exact."""
    has_spread = not isinstance(post.covariance, Point)
    return link == "integral" and has_spread and not isinstance(post.model.likelihood, Normal)


def predict_by_sampling(key: jax.Array, post: Posterior, x: Any, *, draws: int = 100) -> Prediction:
    """The moments of the outputs, and the mean probabilities, over draws of the network itself.

    It suits `variational`, which is trained on such draws. A Gauss-Newton posterior is wide along
    directions that only the linearised network ignores, so its draws can predict very badly.
    """
    post, draws = _posterior.checked(post), _checks.whole_number(draws, "draws", minimum=2)
    x = post.model.checked_inputs(x, "The inputs")
    return _predict_by_sampling(_checks.single_key(key), post, x, draws=draws)


@functools.partial(jax.jit, static_argnames="points")
def from_moments(likelihood: Likelihood, moments: Moments, points: int | None = None) -> Prediction:
    mean, variance, roots = moments
    if isinstance(likelihood, Normal):
        return RegressionPrediction(mean, variance, likelihood.noise_variance)
    if isinstance(likelihood, Bernoulli):
        pairs = Moments(
            two_classes(mean),
            two_classes(variance),
            None if roots is None else roots.reshape(-1, 1, 1),
        )
        no, yes = from_moments(Categorical(), pairs, points).log_probabilities.T
        return LabelPrediction(mean, variance, (yes - no).reshape(mean.shape))
    if roots is None:
        logits = mean * jax.lax.rsqrt(1 + math.pi / 8 * variance)
        return ClassPrediction(mean, variance, jax.nn.log_softmax(logits))
    points = points or _softmax_integral.points_for(mean.shape[1])
    return ClassPrediction(mean, variance, _softmax_integral.log_probabilities(mean, roots, points))


def two_classes(of_labels: jax.Array) -> jax.Array:
    """Each label as an example of its own, with a class whose logit is 0 before it."""
    return jnp.pad(of_labels.reshape(-1, 1), [(0, 0), (1, 0)])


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
def moments(require: Require, post: Posterior, x: jax.Array, first: int, *, joint: bool) -> Moments:
    """`first` is the number by which an error names the first example."""
    _posterior.require_valid(require, post)
    post.model.require_known_tokens(require, x)
    model, outputs = post.model, post.model.layout.outputs
    # A label's integral needs only its own variance.
    by_label = joint and isinstance(model.likelihood, Bernoulli)
    joint = joint and not by_label
    _memory.require_on_device(
        2 * joint * len(x) * outputs**2 * post.weights.itemsize,
        f"The covariances of {outputs:,} logits for {len(x):,} examples",
        'Use fewer examples, or link="probit".',
    )

    def of_batch(x: jax.Array) -> tuple[Moments, list[jax.Array]]:
        blocks, mean = _jacobian.linearize(model, lambda z: (jnp.eye(outputs), z), x)
        mean_error = jnp.zeros_like(mean)
        if post.weights_error is not None:
            step = post.weights - model.weights
            steps = jnp.stack([step, post.weights_error + _refusal.noise(step, _STEP_ROUNDINGS)])
            change, mean_error = _jacobian.times(_jacobian.summed(blocks), steps).reshape(
                2, *mean.shape
            )
            mean += change
        pair = _with_gaps if joint else _jacobian.same_rows
        found, errors = post.covariance.moments(post.tempered, blocks, pair)
        variance, roots = found[:, :outputs], None
        variance_error = _accuracy.ratio(errors[:, :outputs], jnp.maximum(variance, 0)).max(axis=1)
        if joint:
            of_gaps = (
                a[:, outputs:].reshape(-1, outputs - 1, outputs - 1) for a in (found, errors)
            )
            roots, gaps_error = _softmax_integral.roots(*of_gaps)
            variance_error = jnp.maximum(variance_error, gaps_error / _GAPS_LEEWAY)
        if by_label:
            roots = jnp.sqrt(jnp.maximum(variance, jnp.finfo(variance.dtype).tiny))
        return Moments(mean, variance, roots), [mean_error, variance_error]

    numbers = _jacobian.numbers_per_example(model.layout, outputs) + 4 * joint * outputs**2
    rows = _batches.automatic_batch(len(x), numbers + outputs * post.covariance.numbers_per_row)
    found, (mean_error, variance_error) = _sums.map_over_chunks(of_batch, x, rows=rows)
    _require_finite(require, found.mean, found.variance, first)
    _refusal.require_accurate(require, variance_error, "a predicted variance")
    # A mean can be zero, so it is judged beside its own spread and the other means.
    size = abs(found.mean) + jnp.sqrt(found.variance) + abs(found.mean).mean()
    _refusal.require_accurate(require, _accuracy.ratio(abs(mean_error), size), "a predicted mean")
    return found


def _with_gaps(left: jax.Array, right: jax.Array) -> jax.Array:
    """The variances, and then the gaps' covariances, free of all that the logits share."""
    products = jnp.einsum("iak,ibk->iab", *map(_softmax_integral.gaps, (left, right)))
    return jnp.hstack([_jacobian.same_rows(left, right), products.reshape(len(left), -1)])


@guarded
def _predict_by_sampling(
    require: Require, key: jax.Array, post: Posterior, x: jax.Array, *, draws: int
) -> Prediction:
    _posterior.require_valid(require, post)
    post.model.require_known_tokens(require, x)

    logits = two_classes if isinstance(post.model.likelihood, Bernoulli) else jnp.asarray

    def add(state: Any, _: jax.Array, model: Any) -> Any:
        """Welford's running moments."""
        count, mean, squares, log_total = state
        outputs = model.outputs(x)
        moved = mean + (outputs - mean) / (count + 1)
        squares += (outputs - mean) * (outputs - moved)
        return (
            count + 1,
            moved,
            squares,
            jnp.logaddexp(log_total, jax.nn.log_softmax(logits(outputs))),
        )

    zeros = jnp.zeros((len(x), post.model.layout.outputs))
    blank = jnp.zeros(()), zeros, zeros, logits(zeros) - jnp.inf
    _, mean, squares, log_total = fold_draws(key, post, draws, add, blank)
    _require_finite(require, mean, squares)
    prediction = from_moments(post.model.likelihood, Moments(mean, squares / (draws - 1), None))
    if isinstance(prediction, ClassPrediction):
        return prediction._replace(log_probabilities=jax.nn.log_softmax(log_total))
    if isinstance(prediction, LabelPrediction):
        return prediction._replace(log_odds=jnp.diff(log_total).reshape(mean.shape))
    return prediction


def _require_finite(require: Require, mean: jax.Array, variance: jax.Array, first: int = 0) -> None:
    finite = (jnp.isfinite(mean) & jnp.isfinite(variance)).all(axis=1)
    require(finite, "The prediction for example {} is not finite.", first + finite.argmin())
