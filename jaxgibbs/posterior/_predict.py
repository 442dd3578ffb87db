"""What a posterior says of each new input, through the linearised network."""

import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _memory, _rows, _sums
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs._training._likelihood import Bernoulli, Categorical, Likelihood, Normal
from jaxgibbs.gaussian import _accuracy
from jaxgibbs.posterior import _float32, _posterior, _sizing, _softmax_integral
from jaxgibbs.posterior._linearize._layout import Layout
from jaxgibbs.posterior._linearize._products import VARIANCES, Within
from jaxgibbs.posterior._posterior import Posterior
from jaxgibbs.posterior._predictions import (
    ClassPrediction,
    LabelPrediction,
    Prediction,
    RegressionPrediction,
    two_classes,
)

# A long step in the weights can cancel in an output. Each term is off by about this many roundings.
_STEP_ROUNDINGS = 4
# A variance that is off by 1% moves a probability by about 0.001, so it may be this much rougher.
_GAPS_LEEWAY = 10
# With many classes, the examples go in parts whose logits have this many covariances in all.
_MOST_COVARIANCES = 2**27

Link = Literal["integral", "probit"]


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

    That network is `f(x, w0) + J (w - w0)`, where `w0` are the weights given to `gauss_newton`, or
    a variational posterior's mean. So its outputs are Gaussian, with the covariance `J C J'` for
    the posterior's covariance C. Each output costs one backward pass.

    Args:
        post: the posterior.
        x: a batch of inputs. Sequences may have another length than in training.
        link: how a classifier's logits give its probabilities. `"integral"` is `E softmax(logits)`
            over the posterior, to within 0.02, by a fixed quasi-Monte Carlo rule. `"probit"` is
            the formula `softmax(mean / sqrt(1 + variance pi / 8))`, which other libraries use. It
            ignores how the logits vary together, and so can be far too unsure.

    Returns:
        A `ClassPrediction`, a `LabelPrediction` or a `RegressionPrediction`, by the likelihood.

    Examples:
        >>> from jaxgibbs import networks, posterior
        >>> net, train = networks.mlp((1,)), ([[-1.0], [1.0]], [-3.0, 3.0])
        >>> variables = net.init(jax.random.key(0), jnp.ones((1, 1)))
        >>> curvature = posterior.gauss_newton(net, variables, train, likelihood="gaussian")
        >>> prediction = predict(posterior.gibbs(curvature), [[3.0]])
        >>> print(f"{prediction.mean[0, 0]:.2f} {prediction.variance[0, 0]:.2f}")
        6.00 3.33

    References:
        Immer et al., *Improving predictions of Bayesian neural nets via local linearization*
        (2021).
    """
    post = _posterior.checked(post)
    require_link(link)
    (layout, x), joint = post.model.checked_inputs(x), is_joint(post, link)
    count, each = _rows.count(x), layout.outputs * layout.output_shape[-1]
    rows = max(_MOST_COVARIANCES // each, 1) if joint else count
    if count <= rows:
        return from_moments(post.model.likelihood, moments(post, x, 0, joint=joint))
    parts = [
        from_moments(
            post.model.likelihood,
            moments(post, _rows.take(x, slice(at, at + rows)), at, joint=joint),
        )
        for at in range(0, count, rows)
    ]
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)


def require_link(link: Any) -> None:
    if link not in ("integral", "probit"):
        raise ValueError(f'link must be "integral" or "probit", but is {link!r}.')


def is_joint(post: Posterior, link: Link) -> bool:
    """Whether the prediction needs the outputs' covariances. Without a spread, probit is exact."""
    return link == "integral" and post.covariance is not None and post.model.noise is None


@functools.partial(jax.jit, static_argnames="points")
def from_moments(likelihood: Likelihood, moments: Moments, points: int | None = None) -> Prediction:
    mean, variance, roots = moments
    if isinstance(likelihood, Normal):
        return RegressionPrediction(mean, variance, likelihood.noise_variance)
    if isinstance(likelihood, Bernoulli):
        pairs = Moments(two_classes(mean), two_classes(variance), roots)
        no, yes = jnp.unstack(from_moments(Categorical(), pairs, points)[2], axis=-1)
        return LabelPrediction(mean, variance, yes - no)
    if roots is None:
        logits = mean * jax.lax.rsqrt(1 + math.pi / 8 * variance)
        return ClassPrediction(mean, variance, jax.nn.log_softmax(logits))
    classes = mean.shape[-1]
    found = _softmax_integral.log_probabilities(
        mean.reshape(-1, classes),
        roots.reshape(-1, classes - 1, classes - 1),
        points or _softmax_integral.points_for(classes),
    )
    return ClassPrediction(mean, variance, found.reshape(mean.shape))


@guarded
def moments(
    require: Require, post: Posterior, x: Any, first: int, *, joint: bool, rough: bool = False
) -> Moments:
    """An error names the first example as `first`. If `rough`, no rounding is refused."""
    _posterior.require_valid(require, post)
    model = post.model
    model.require_known_tokens(require, x)
    if post.covariance is None:
        mean = model.outputs(x)
        require_finite(require, mean, mean, first)
        return Moments(mean, jnp.zeros_like(mean), None)

    # A label's integral needs only its own variance.
    by_label = joint and isinstance(model.likelihood, Bernoulli)
    found, variance_error = _spread(post, model.layout_for(x), x, joint and not by_label)
    mean_error = jnp.zeros_like(found.mean)
    if post.weights_error is not None:
        step = post.weights - model.weights
        error = post.weights_error + _float32.noise(step, _STEP_ROUNDINGS)
        change, mean_error = jax.lax.map(lambda s: model.changes(x, s)[1], jnp.stack([step, error]))
        found = found._replace(mean=found.mean + change)
    if by_label:
        found = found._replace(
            roots=jnp.sqrt(found.variance.clip(jnp.finfo(jnp.result_type(float)).tiny))
        )
    require_finite(require, found.mean, found.variance, first)
    if rough:
        return found
    _float32.require_accurate(require, variance_error, "a predicted variance")
    # A mean can be zero, so it is judged beside its own spread and the other means.
    size = abs(found.mean) + jnp.sqrt(found.variance) + abs(found.mean).mean()
    _float32.require_accurate(require, _accuracy.ratio(abs(mean_error), size), "a predicted mean")
    return found


def _spread(post: Posterior, layout: Layout, x: Any, joint: bool) -> tuple[Moments, jax.Array]:
    """Around the network's own outputs, and with each variance's relative error.

    Each position goes by itself, as if it were an example.
    """
    covariance, count, width = post.covariance, _rows.count(x), layout.output_shape[-1]
    assert covariance is not None

    def rows_of(outputs: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = jax.nn.one_hot(position * width + jnp.arange(width), outputs.size, dtype=float)
        return rows.reshape(width, *outputs.shape), outputs.reshape(-1, width)[position]

    def of_batch(places: jax.Array) -> tuple[Moments, jax.Array]:
        examples, positions = jnp.divmod(places, layout.positions)
        forms, mean = post.model.linearize(rows_of, _rows.take(x, examples), positions)
        products = Within(_with_gaps) if joint else VARIANCES
        found, errors = covariance.moments(post.tempered, forms, products)
        variance, roots = found[:, :width], None
        error = _accuracy.ratio(errors[:, :width], jnp.maximum(variance, 0)).max(axis=1)
        if joint:
            of_gaps = (a[:, width:].reshape(-1, width - 1, width - 1) for a in (found, errors))
            roots, gaps_error = _softmax_integral.roots(*of_gaps)
            error = jnp.maximum(error, gaps_error / _GAPS_LEEWAY)
        return Moments(mean, variance, roots), error

    places = count * layout.positions
    each = _sizing.numbers_per_example(layout, width) + 4 * joint * width**2
    each += width * covariance.numbers_per_row(layout)
    _memory.require_on_device(
        (each + 2 * joint * places * width**2) * post.weights.itemsize,
        f"The variances of {layout.outputs:,} outputs for {count:,} examples",
        "Use fewer examples, or predict_by_sampling(key, post, x, linearized=True), which needs no "
        "pass for each output.",
    )
    rows = _sizing.automatic_batch(places, each)
    (mean, variance, roots), error = _sums.map_over_chunks(of_batch, jnp.arange(places), rows=rows)
    shape = (count, *layout.output_shape)
    return Moments(mean.reshape(shape), variance.reshape(shape), roots), error


def _with_gaps(left: jax.Array, right: jax.Array) -> jax.Array:
    """The variances, and then the gaps' covariances, free of all that the logits share."""
    products = jnp.einsum("iak,ibk->iab", *map(_softmax_integral.gaps, (left, right)))
    return jnp.hstack([VARIANCES.of_rows(left, right), products.reshape(len(left), -1)])


def require_finite(require: Require, mean: jax.Array, variance: jax.Array, first: int = 0) -> None:
    finite = (jnp.isfinite(mean) & jnp.isfinite(variance)).reshape(len(mean), -1).all(axis=1)
    require(finite, "The prediction for example {} is not finite.", first + finite.argmin())
