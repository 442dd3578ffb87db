"""Numbers that describe discrete distributions."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _elementary, _reals
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs._core._reals import TwoParts
from jaxgibbs.discrete import _arguments, _cellwise
from jaxgibbs.discrete._cellwise import on_support, total
from jaxgibbs.discrete._scales import same_states
from jaxgibbs.discrete._steps import whole


def entropy(log_p: Any) -> jax.Array:
    """The Shannon entropy `-sum p log p`, in nats.

    Args:
        log_p: the log-probability of each state, in an array of any shape.

    Returns:
        The entropy in nats, a scalar.

    Examples:
        >>> print(f"{entropy(jnp.log(jnp.array([0.5, 0.5, 0.0]))):.4f}")
        0.6931
    """
    return _entropy(_arguments.distribution(log_p, "log_p"))


def kl(log_p: Any, log_q: Any) -> jax.Array:
    """The relative entropy `sum p log(p / q)`, in nats: infinite if p has mass where q has none.

    Args:
        log_p: the log-probability of each state, in an array of any shape.
        log_q: log-probabilities of the same states: in the shape of `log_p`, or flat.

    Returns:
        The divergence of p from q in nats, a scalar.

    Examples:
        >>> log_p = jnp.log(jnp.array([0.75, 0.25]))
        >>> print(f"{kl(log_p, jnp.zeros(2)):.4f}")
        0.1308
    """
    log_p = _arguments.distribution(log_p, "log_p")
    return _kl(log_p, _arguments.distribution(log_q, "log_q", log_p, "log_p"))


def renyi_entropy(log_p: Any, order: Any) -> jax.Array:
    """`log(sum p^order) / (1 - order)`, in nats, with its limits at orders 0, 1 and infinity.

    Args:
        log_p: the log-probability of each state, in an array of any shape.
        order: a scalar from 0 to infinity. Order 1 gives `entropy`.

    Returns:
        The entropy in nats, a scalar.

    Examples:
        >>> log_p = jnp.log(jnp.array([0.75, 0.25]))
        >>> print(f"{renyi_entropy(log_p, 2.0):.4f}")
        0.4700
    """
    return _renyi_entropy(_arguments.distribution(log_p, "log_p"), _reals.scalar(order, "order"))


def renyi_divergence(log_p: Any, log_q: Any, order: Any) -> jax.Array:
    """`log(sum p^order q^(1 - order)) / (order - 1)`, in nats, with its limits at 0, 1 and inf.

    Args:
        log_p: the log-probability of each state, in an array of any shape.
        log_q: log-probabilities of the same states: in the shape of `log_p`, or flat.
        order: a scalar from 0 to infinity. Order 1 gives `kl`.

    Returns:
        The divergence of p from q in nats, a scalar.

    Examples:
        >>> log_p = jnp.log(jnp.array([0.75, 0.25]))
        >>> print(f"{renyi_divergence(log_p, jnp.zeros(2), 2.0):.4f}")
        0.2231
    """
    log_p = _arguments.distribution(log_p, "log_p")
    log_q = _arguments.distribution(log_q, "log_q", log_p, "log_p")
    return _renyi_divergence(log_p, log_q, _reals.scalar(order, "order"))


def log_density(log_p: Any, states: Any) -> jax.Array:
    """The log-probabilities of states, which are flat indices as `sample` returns them.

    Args:
        log_p: the log-probability of each state, in an array of any shape.
        states: integers in an array of any shape, each an index into the flattened `log_p`.

    Returns:
        Normalised log-probabilities in nats, in the shape of `states`.

    Examples:
        >>> log_p = jnp.log(jnp.array([0.75, 0.25]))
        >>> print(jnp.exp(log_density(log_p, [1, 1, 0])).round(2))
        [0.25 0.25 0.75]
    """
    log_p = _arguments.distribution(log_p, "log_p")
    return _log_density(log_p, _arguments.indices(states, "each state"))


def mean_energy(log_p: Any, energy: Any) -> jax.Array:
    """The mean `sum p energy`. States of zero probability add nothing, whatever their energy.

    Args:
        log_p: the log-probability of each state, in an array of any shape.
        energy: the energy of each state: in the shape of `log_p`, or flat.

    Returns:
        A scalar, in the units of the energy.

    Examples:
        >>> log_p = jnp.log(jnp.array([0.75, 0.25]))
        >>> print(f"{mean_energy(log_p, [0.0, 8.0]):.4f}")
        2.0000
    """
    log_p, energy = _arguments.distribution(log_p, "log_p"), _arguments.energy(energy)
    same_states(energy.rounded.shape, "energy", log_p.shape, "log_p")
    return _mean_energy(log_p, energy)


def entropy_of(log_p: jax.Array) -> jax.Array:
    return total(jnp.exp(log_p) * on_support(log_p, -log_p))


def kl_of(log_p: jax.Array, log_q: jax.Array) -> jax.Array:
    # Each term of p log(p / q) - p + q is second order in the ratio, so that none cancel.
    unmatched = (log_p > -jnp.inf) & (log_q == -jnp.inf)
    log_ratio = on_support(log_p, on_support(log_q, log_q) - log_p)
    close = (abs(log_ratio) < 1) & (log_p > -jnp.inf)
    p = jnp.exp(log_p)
    terms = jnp.where(
        close,
        p * _elementary.expm1_excess(jnp.where(close, log_ratio, 0)),
        jnp.exp(log_q) - p * (1 + log_ratio),
    )
    return jnp.where(unmatched.any(), jnp.inf, total(terms))


def mean_energy_of(log_p: jax.Array, energy: TwoParts) -> jax.Array:
    log_p, values = log_p.ravel(), energy.value.ravel()
    infinite = values == jnp.inf
    mean = total(jnp.exp(log_p) * jnp.where(infinite, 0, values))
    return jnp.where((infinite & (log_p > -jnp.inf)).any(), jnp.inf, mean)


@guarded
def _entropy(require: Require, log_p: jax.Array) -> jax.Array:
    return entropy_of(_arguments.log_probabilities(require, log_p, "log_p"))


@guarded
def _kl(require: Require, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
    return kl_of(*_arguments.pair(require, log_p, log_q))


@guarded
def _renyi_entropy(require: Require, log_p: jax.Array, order: jax.Array) -> jax.Array:
    log_p = _arguments.log_probabilities(require, log_p, "log_p")
    order = _reals.renyi_order(require, order, log_p.dtype)
    return _elementary.nonnegative(-_renyi(log_p, jnp.zeros_like(log_p), order))


@guarded
def _renyi_divergence(
    require: Require, log_p: jax.Array, log_q: jax.Array, order: jax.Array
) -> jax.Array:
    log_p, log_q = _arguments.pair(require, log_p, log_q)
    order = _reals.renyi_order(require, order, log_p.dtype)
    return _elementary.nonnegative(_renyi(log_p, log_q, order))


def _renyi(log_p: jax.Array, log_q: jax.Array, order: jax.Array) -> jax.Array:
    """The soft minimum of log(p / q) under p, at the inverse temperature 1 - order."""
    infinite = (order >= 1) & ((log_p > -jnp.inf) & (log_q == -jnp.inf)).any()
    beta = jnp.where(infinite, 1, 1 - order)
    log_ratio = on_support(log_p, log_p - on_support(log_q, log_q))
    log_terms = _cellwise.power(log_p, order) + _cellwise.power(log_q, beta)
    _, value = _cellwise.soft_minimum(log_ratio, log_p, log_terms, beta, whole(log_p.size))
    return jnp.where(infinite, jnp.inf, value[0])


@guarded
def _log_density(require: Require, log_p: jax.Array, states: jax.Array) -> jax.Array:
    log_p = _arguments.log_probabilities(require, log_p, "log_p")
    require(
        (states >= 0) & (states < log_p.size),
        f"Each state must be a flat index from 0 to {log_p.size - 1}, but states is {{}}.",
        states,
    )
    return log_p[states]


@guarded
def _mean_energy(require: Require, log_p: jax.Array, energy: TwoParts) -> jax.Array:
    log_p, energy = _reals.promote((log_p, energy))
    log_p = _arguments.log_probabilities(require, log_p, "log_p")
    return mean_energy_of(log_p, _arguments.energies(require, energy))
