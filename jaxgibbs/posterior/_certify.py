"""Certificates: bounds on the true error that hold with a stated probability."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs import bounds
from jaxgibbs._core import _checks, _reals, _rows, _sums
from jaxgibbs._core._examples import Examples
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs._core._reals import TwoParts
from jaxgibbs._training._likelihood import Categorical
from jaxgibbs.posterior import _data, _draws, _posterior
from jaxgibbs.posterior._posterior import Posterior

# Keeps the draws apart from anything else that was made from the same key, such as the posterior.
_OWN_STREAM = 0x63657274


class Certificate(NamedTuple):
    """Print it for the statement that it makes.

    Attributes:
        bound: on the chance that a network drawn from the posterior misclassifies a new example.
        error: the Monte Carlo estimate of that chance on the given examples.
        kl: the divergence from the prior, in nats.
        prior_cost: what was added to `kl`, in nats, for choosing the prior.
        delta: the whole probability that the bound fails, over the examples and the draws.
    """

    bound: jax.Array
    error: jax.Array
    kl: jax.Array
    prior_cost: Any
    delta: Any
    examples: Any
    draws: Any

    def __str__(self) -> str:
        if np.ndim(self.bound) or _checks.holds_traced(self):
            return repr(self)
        return (
            f"With probability at least 1 - {float(self.delta):.6g}, a network drawn afresh from "
            "the posterior misclassifies a new example with probability at most "
            f"{math.ceil(1e4 * float(self.bound)) / 1e4}, if the {self.examples:,} examples and "
            "the new one are independent draws from one distribution.\n"
            f"Error on those examples: {self.error:.4f}, from {self.draws:,} draws. "
            f"KL: {self.kl:,.1f} nats, and {self.prior_cost:.1f} for the choice of prior.\n"
            "It does not cover the mean network, an average of draws, or linearised predictions."
        )


def certify(
    key: jax.Array,
    post: Posterior,
    train: Any,
    *,
    draws: int = 1000,
    delta: Any = 0.05,
    examples_per_draw: int | None = None,
    independent_prior: bool = False,
    priors: int = 1,
) -> Certificate:
    """A PAC-Bayes-kl bound on the true error of a classifier drawn from the posterior.

    With probability `1 - delta`, `kl(error || bound) <= (KL + log(2 sqrt(n) / delta)) / n`.

    The posterior may depend on the examples in any way, and the prior in none, except through its
    variance: that is always paid for, however it was chosen. The Monte Carlo estimate is paid for
    too, out of `delta`, and the bound is rounded upward.

    Args:
        key: a random key, for the draws.
        post: a classifier's posterior.
        train: the n examples that it was fitted to, as a pair or a stream.
        draws: how many networks estimate the error.
        delta: the probability that the bound fails.
        examples_per_draw: tests each draw on this many random examples, not on all. Only the
            number of draws tightens the estimate, so this buys more of them.
        independent_prior: declares that the frozen weights, the batch statistics and the prior's
            mean were all fixed without these examples. If there are any, it is required.
        priors: the number of candidates, listed before seeing these examples, from which the
            architecture, the groups and the prior's mean were chosen. It costs `log(priors)`.

    Returns:
        A `Certificate`. Print it for the statement that it makes.

    Examples:
        >>> from jaxgibbs import networks, posterior
        >>> net, y = networks.mlp((2,)), np.arange(1000) % 2
        >>> x = 4.0 * y[:, None] - 2
        >>> variables = {"params": {"Dense_0": {"kernel": np.eye(1, 2, 1), "bias": np.zeros(2)}}}
        >>> post = posterior.laplace(posterior.gauss_newton(net, variables, (x, y)))
        >>> print(certify(jax.random.key(0), post, (x, y)).bound < 0.1)
        True

    References:
        Pérez-Ortiz et al., *Tighter risk certificates for neural networks* (2021).
    """
    key, post = _checks.single_key(key), _posterior.checked(post)
    if not isinstance(post.model.likelihood, Categorical):
        raise ValueError(
            "certify bounds a classifier's error, and needs the categorical likelihood. "
            "For a loss of your own in [0, 1], use sample, kl_by_scale and bounds.pac_bayes_kl."
        )
    if post.model.layout.output_shape[:-1] or post.model.likelihood.ignore_label is not None:
        raise ValueError(
            "certify needs one label for each example, and none that is ignored, since an "
            "example's positions are not independent. For a loss of your own on whole sequences, "
            "use sample, kl_by_scale and bounds.pac_bayes_kl."
        )
    if not isinstance(independent_prior, bool):
        raise TypeError(f"independent_prior must be True or False, but is {independent_prior!r}.")
    if not independent_prior:
        _require_bare_prior(post)
    examples, draws = (
        _data.in_memory(post.model, train, "train"),
        _checks.whole_number(draws, "draws"),
    )
    if examples_per_draw is not None:
        examples_per_draw = _checks.whole_number(examples_per_draw, "examples_per_draw")
    cost = _variance_cost(post.prior_variance) + math.log(_checks.whole_number(priors, "priors"))
    count, delta = len(examples.y), _reals.scalar(delta, "delta")
    bounds.pac_bayes_kl(0.0, 0.0, count, delta=delta, draws=draws)  # refuses a wrong delta at once

    kl = _posterior.kl_by_scale(post)[0]
    error = _error(key, post, examples, draws=draws, examples_per_draw=examples_per_draw)
    charged = (kl + cost) * (1 + (post.covariance.kl_error if post.covariance else 0))
    bound = bounds.pac_bayes_kl(error, charged, count, delta=delta, draws=draws)
    return Certificate(bound, error, kl, cost, delta, count, draws)


def _require_bare_prior(post: Posterior) -> None:
    parts = list(post.model.layout.fixed)
    parts = parts if len(parts) < 6 else [*parts[:4], f"{len(parts) - 4} more arrays"]
    if post.tempered.prior_mean is not None:
        parts.append("the given prior_mean")
    if parts:
        raise ValueError(
            f"The prior includes {', '.join(parts)}. If any of that has seen these examples, "
            "the bound is false. If it was all fixed without them, say so with "
            "independent_prior=True. Otherwise certify on examples that it has never seen."
        )


def _variance_cost(variances: jax.Array) -> float:
    """Nats that pay for these prior variances, whatever they are and however they were found.

    They are `-log` of a fixed distribution over all choices: 1/2 for the default of 1, 1/4 for one
    variance shared by all scales, and 1/4 for one each. Round numbers are the likelier ones.
    """
    limits = np.finfo(variances.dtype)
    decades = math.ceil(math.log10(limits.max)) - math.floor(math.log10(limits.tiny))

    def cost(digits: int) -> float:
        return math.log(2**digits * 9 * 10 ** (digits - 1) * decades)

    if _checks.is_traced(variances):
        return math.log(4) + len(variances) * cost(limits.precision + 3)
    values = np.asarray(variances)
    if (values == 1).all():
        return math.log(2)
    values = values[:1] if (values == values[0]).all() else values
    mantissas = (np.format_float_scientific(value).partition("e")[0] for value in values)
    return math.log(4) + sum(cost(len(each.replace(".", ""))) for each in mantissas)


@guarded
def _error(
    require: Require,
    key: jax.Array,
    post: Posterior,
    examples: Examples,
    *,
    draws: int,
    examples_per_draw: int | None,
) -> jax.Array:
    _posterior.require_valid(require, post)
    post.model.require_known_tokens(require, examples.x)
    require(
        ~post.model.likelihood.is_wrong(examples.y), "The train labels do not fit the output layer."
    )

    def add(total: TwoParts, _: jax.Array, key: jax.Array, weights: jax.Array) -> TwoParts:
        x, y = examples
        if examples_per_draw is not None:
            rows = jax.random.randint(key, (examples_per_draw,), 0, len(y))
            x, y = _rows.take(examples, rows)
        logits = post.model.at(weights).outputs(x)
        wrong = (logits.argmax(axis=1) != y) | jnp.isnan(logits).any(axis=1)
        return _sums.add_totals(total, TwoParts.of(wrong.sum().astype(float) / len(y)))

    key = jax.random.fold_in(key, _OWN_STREAM)
    total = _draws.fold(key, post, draws, add, TwoParts.of(jnp.zeros(())))
    return jnp.minimum(total.value / draws, 1)
