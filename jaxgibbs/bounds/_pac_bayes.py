"""The PAC-Bayes-kl bound (Langford & Seeger, 2001; Maurer, 2004)."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _elementary, _reals
from jaxgibbs._core._guard import Require, guarded

_HALVINGS = 120
# Generous counts of the roundings in the binary divergence and its budget, and in the last sum.
_BUDGET_ROUNDINGS, _SUM_ROUNDINGS = 256, 4


def pac_bayes_kl(
    empirical_error: Any, kl: Any, n: Any, *, delta: Any = 0.05, draws: Any = None
) -> jax.Array:
    """The largest risk p with `kl(empirical_error, p) <= (KL + log(2 sqrt(n) / delta)) / n`.

    With probability `1 - delta` over n independent examples, it bounds the true risk of a
    randomised predictor, for a loss in [0, 1] and a prior that does not depend on those examples.
    It is rounded upward. For a prior chosen from k, add `log(k)` to `kl`.

    Args:
        empirical_error: the predictor's mean loss on the examples.
        kl: its divergence from the prior, in nats.
        n: the number of examples.
        delta: the probability that the bound may fail, strictly between 0 and 1.
        draws: if that error is only the mean over this many independent draws of the predictor.
            Half of `delta` then pays for raising it to a bound, by the same inversion with the
            budget `log(4 / delta) / draws`.

    Returns:
        The bound on the true risk, a scalar from `empirical_error` to 1.

    Examples:
        >>> print(f"{pac_bayes_kl(0.1, 500.0, 10_000):.4f}")
        0.2213
    """
    given = {"empirical_error": empirical_error, "kl": kl, "n": n, "delta": delta}
    error, kl, n, delta = (1.0 * _reals.scalar(value, name) for name, value in given.items())
    draws = None if draws is None else 1.0 * _reals.scalar(draws, "draws")
    return bound(error, kl, n, delta, draws, 0.0)


@guarded
def bound(
    require: Require, error: Any, kl: Any, n: Any, delta: Any, draws: Any, log_estimates: float
) -> jax.Array:
    """`log_estimates` pays for choosing the error among several Monte Carlo estimates."""
    error = _reals.fraction(require, error, "empirical_error", float)
    kl, n, delta, draws = _reals.cast((kl, n, delta, draws), float)
    require(kl >= 0, "kl must not be negative or NaN, but is {}.", kl)
    require((delta > 0) & (delta < 1), "delta must lie between 0 and 1, but is {}.", delta)
    for name, count in [
        ("n, the number of examples,", n),
        ("draws", 1 if draws is None else draws),
    ]:
        require(
            (count >= 1) & jnp.isfinite(count), f"{name} must be at least 1, but is {{}}.", count
        )
    if draws is not None:
        delta /= 2
        error = _largest_risk(error, (jnp.log(2.0) - jnp.log(delta) + log_estimates) / draws)
    return _largest_risk(error, (kl + jnp.log(2 * jnp.sqrt(n)) - jnp.log(delta)) / n)


def _largest_risk(error: jax.Array, budget: jax.Array) -> jax.Array:
    """By bisection, from above. The derivative is the implicit one."""
    eps = jnp.finfo(error.dtype).eps
    budget *= 1 + _BUDGET_ROUNDINGS * eps
    fixed_error, fixed_budget = jax.lax.stop_gradient((error, budget))

    def halve(_: int, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = ends
        middle = (low + high) / 2
        outside = _binary_kl(fixed_error, middle) > fixed_budget
        return jnp.where(outside, low, middle), jnp.where(outside, middle, high)

    _, gap = jax.lax.fori_loop(0, _HALVINGS, halve, (0 * fixed_error, 1 - fixed_error))
    risk = (fixed_error + gap) * (1 + _SUM_ROUNDINGS * eps)
    vacuous = risk >= 1
    risk, gap = jnp.where(vacuous, 0.75, risk), jnp.where(vacuous, 0.25, gap)
    # The slope in the error is infinite at 0, where it is taken at the least normal number.
    inner = jnp.clip(fixed_error, jnp.finfo(error.dtype).tiny, risk)
    odds = jax.scipy.special.logit(risk) - jax.scipy.special.logit(inner)
    push = jnp.where(vacuous, 0, budget + odds * error)
    push -= jax.lax.stop_gradient(push)
    return jnp.where(vacuous, 1, risk + push * risk * (1 - risk) / gap)


def _binary_kl(error: jax.Array, gap: jax.Array) -> jax.Array:
    """`kl(error, error + gap)`, as two terms that are never negative, so that nothing cancels."""

    def term(mass: jax.Array, change: jax.Array) -> jax.Array:
        ratio = change / mass
        return jnp.where(ratio < 1e30, mass * _elementary.expm1_excess(jnp.log1p(ratio)), change)

    return term(error, gap) + term(1 - error, -gap)
