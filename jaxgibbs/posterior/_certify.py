"""Certificates: bounds on the true error that hold with a stated probability."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgibbs import bounds
from jaxgibbs._core import _checks, _reals
from jaxgibbs._core._examples import Examples
from jaxgibbs.bounds import _pac_bayes
from jaxgibbs.posterior import _data, _error, _monte_carlo, _posterior
from jaxgibbs.posterior._posterior import Posterior


class Certificate(NamedTuple):
    """Print it for the statement that it makes.

    Attributes:
        bound: on the chance that a network drawn from the posterior misclassifies a new example.
        error: the Monte Carlo estimate of that chance on the given examples.
        kl: the divergence from the prior, in nats.
        prior_cost: what was added to `kl`, in nats, for choosing the prior.
        delta: the whole probability that the bound fails, over the examples and the draws.
        examples: how many there were.
        draws: how many independent draws estimated the error.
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
            f"{rounded_up(self.bound)}, if the {self.examples:,} examples and "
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
    draws: int | None = None,
    delta: Any = 0.05,
    examples_per_draw: int | None = None,
    independent_prior: bool = False,
    priors: int = 1,
) -> Certificate:
    """A PAC-Bayes-kl bound on the true error of a classifier drawn from the posterior.

    With probability `1 - delta`, `kl(error || bound) <= (KL + log(2 sqrt(n) / delta)) / n`.

    The posterior may depend on the examples in any way, and the prior in none, except through its
    variance: that is always paid for, however it was chosen. The Monte Carlo estimate is paid for
    too, out of `delta`, and the bound is rounded upward, as is the divergence.

    Args:
        key: a random key, for the draws.
        post: a classifier's posterior.
        train: the n examples that it was fitted to, as a pair or a stream.
        draws: how many networks estimate the error. By default up to a million where draws are
            cheap, as for a diagonal or Kronecker posterior, and otherwise 1,000.
        delta: the probability that the bound fails.
        examples_per_draw: how many random examples each draw is tested on. Only the number of
            draws tightens the estimate, so by default all draws together get about a million.
        independent_prior: declares that the frozen weights, the batch statistics and the prior's
            mean were all fixed without these examples. If there are any, it is required.
        priors: the number of candidates, listed before seeing these examples, from which the
            architecture, the groups and the prior's mean were chosen. You may certify each once,
            and report the best. It costs `log(priors)`.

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
    _error.require_classifier(post.model, "certify")
    _checks.require_flags(independent_prior=independent_prior)
    if not independent_prior:
        _require_bare_prior(post)
    examples = _data.in_memory(post.model, train, "train")
    if examples_per_draw is not None:
        examples_per_draw = _checks.whole_number(examples_per_draw, "examples_per_draw")
    terms = Terms.checked(delta, draws, priors)
    return certified(key, post, examples, terms, _variance_cost(post), examples_per_draw)


class Terms(NamedTuple):
    """The options that every certificate has."""

    delta: Any
    draws: int | None
    priors: int

    @classmethod
    def checked(cls, delta: Any, draws: Any, priors: Any) -> "Terms":
        bounds.pac_bayes_kl(0.0, 0.0, 1, delta=delta)  # refuses a wrong delta at once
        draws = None if draws is None else _checks.whole_number(draws, "draws")
        return cls(_reals.scalar(delta, "delta"), draws, _checks.whole_number(priors, "priors"))


def certified(
    key: jax.Array,
    post: Posterior,
    examples: Examples,
    terms: Terms,
    variance_cost: float,
    examples_per_draw: int | None = None,
) -> Certificate:
    kl, cost = _posterior.kl_by_scale(post)[0], variance_cost + math.log(terms.priors)
    error, draws = _monte_carlo.error(key, post, examples, terms.draws, examples_per_draw)
    charged = (kl + cost) * (1 + (post.covariance.kl_error if post.covariance else 0))
    # Each candidate may have had its own estimate, and all of those must hold at once.
    count, for_estimate = float(len(examples.y)), math.log(terms.priors)
    bound = _pac_bayes.bound(error, charged, count, terms.delta, float(draws), for_estimate)
    return Certificate(bound, error, kl, cost, terms.delta, len(examples.y), draws)


def rounded_up(bound: Any) -> float:
    return math.ceil(1e4 * float(bound)) / 1e4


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


def _variance_cost(post: Posterior) -> float:
    """Nats that pay for its prior variances, whatever they are and however they were found.

    They are `-log` of a fixed distribution over all choices: 1/2 for the default of 1, 1/4 for one
    variance shared by all scales, and 1/4 for one each. Round numbers are the likelier ones.
    """
    variances = post.prior_variance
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
