"""What targets a task takes, their loss, and its expansion in one example's outputs."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgibbs._core import _checks, _examples, _labels, _reals, _sums
from jaxgibbs._core._examples import Examples
from jaxgibbs._core._guard import nan_where
from jaxgibbs.networks._probabilities import ADVICE_FOR_ONE_OUTPUT


class Local(NamedTuple):
    """The loss is `loss - residual'(root t) + |root t|^2 / 2`, to second order in a change t."""

    loss: jax.Array
    root: jax.Array
    residual: jax.Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Categorical:
    def rank(self, outputs: int) -> int:
        return outputs - 1

    def targets(self, labels: Any, outputs: int, split: str) -> jax.Array:
        if outputs < 2:
            raise ValueError(
                "The categorical likelihood needs one logit for each class, but the network has "
                f'one output. For regression, pass likelihood="gaussian". {ADVICE_FOR_ONE_OUTPUT}'
            )
        limit = f"the output layer of width {outputs}"
        return jnp.asarray(_labels.class_indices(labels, outputs, f"The {split} labels", limit))

    def loss(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses * nan_where(labels == _labels.INVALID, losses.dtype)

    def expand(self, logits: jax.Array, label: jax.Array) -> Local:
        """As a chain of questions: is it class k, given that it is none before k?

        That gives a root with one row fewer than there are classes, and never takes 1 - p.
        """
        classes = jnp.arange(len(logits))
        asked = classes[:-1]
        log_p = jax.nn.log_softmax(logits)
        later = jnp.where(classes[None, :] > asked[:, None], log_p[None, :], -jnp.inf)
        log_later = jax.nn.logsumexp(later, axis=1)
        log_reached = jnp.logaddexp(log_p[:-1], log_later)
        log_yes, log_no = log_p[:-1] - log_reached, log_later - log_reached
        # A floor far below rounding keeps the residual finite. The gradient is exact despite it.
        log_weight = jnp.maximum(log_yes + log_later, 3 * jnp.log(jnp.finfo(logits.dtype).eps))
        contrasts = jnp.eye(len(logits), dtype=later.dtype)[:-1] - jax.nn.softmax(later, axis=1)
        surprise = jnp.where(asked == label, jnp.exp(log_no), -jnp.exp(log_yes))
        loss = self.loss(logits, label)
        return Local(
            loss,
            jnp.exp(log_weight / 2)[:, None] * contrasts,
            jnp.where(asked <= label, surprise, 0) * jnp.exp(-log_weight / 2) + 0 * loss,
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Normal:
    noise_variance: Any

    def rank(self, outputs: int) -> int:
        return outputs

    def targets(self, targets: Any, outputs: int, split: str) -> jax.Array:
        y = _examples.checked_rows(targets, f"The {split} targets")
        if y.shape[1:] != (outputs,) and (y.ndim, outputs) != (1, 1):
            raise ValueError(
                f"The {split} targets have shape {y.shape}, but the network has {outputs} outputs, "
                f"so they need shape (examples, {outputs})."
            )
        return y.reshape(len(y), outputs).astype(float)

    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        spread = jnp.sqrt(self.noise_variance)
        return -jax.scipy.stats.norm.logpdf(targets, outputs, spread).sum(axis=-1)

    def expand(self, outputs: jax.Array, target: jax.Array) -> Local:
        scale = jax.lax.rsqrt(self.noise_variance)
        root = scale * jnp.eye(len(outputs), dtype=outputs.dtype)
        return Local(self.loss(outputs, target), root, scale * (target - outputs))


Likelihood = Categorical | Normal


def make_likelihood(name: Any, noise_variance: Any) -> Likelihood:
    if name == "gaussian":
        variance = 1.0 if noise_variance is None else noise_variance
        return Normal(_reals.cast(_reals.positive(variance, "noise_variance"), float))
    if name != "categorical":
        raise ValueError(f'likelihood must be "categorical" or "gaussian", but is {name!r}.')
    if noise_variance is not None:
        raise ValueError('noise_variance needs likelihood="gaussian".')
    return Categorical()


def mean_loss(loss: Callable[..., Any], outputs: jax.Array, y: jax.Array) -> jax.Array:
    """Of a likelihood's loss or the user's. A wrong traced label makes it and its gradient NaN."""
    outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
    losses = loss(outputs, y)
    if not isinstance(losses, jax.Array) or losses.shape[:1] not in ((), y.shape):
        raise TypeError(
            "loss(logits, labels) must return each example's loss, or their mean, "
            f"but for {len(y)} examples it returned {jax.tree.map(jnp.shape, losses)} as its shape."
        )
    return _sums.mean(losses.astype(outputs.dtype)) * nan_where((y == _labels.INVALID).any())


def checked_examples(likelihood: Likelihood, x: Any, y: Any, outputs: int, split: str) -> Examples:
    targets = likelihood.targets(y, outputs, split)
    _checks.same_length(x, targets, f"The {split} inputs")
    return Examples(x, targets)
