"""A distribution seen at every scale: its marginals, and their entropies and divergences."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs import discrete, gaussian
from jaxgibbs._core import _elementary, _reals
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.multiscale import _schedule
from jaxgibbs.multiscale._families import Scales, family_of

# A temperature this many times the finest would make a divergence's rounding visible.
_OVERWHELMING = 1e3


def marginals(p: Any, scales: Scales) -> tuple[Any, ...]:
    """The distribution at each scale, finest first.

    Args:
        p: log-probabilities for discrete scales, or a `Gaussian` for Gaussian ones.
        scales: the `Scales`, from `discrete` or `gaussian`.

    Returns:
        A tuple of `scales.depth` distributions: normalised log-probabilities, or each a `Gaussian`.
        The first is `p` itself.

    Examples:
        >>> from jaxgibbs import discrete
        >>> [each.shape for each in marginals(jnp.zeros((2, 3)), discrete.decimation((2, 3)))]
        [(2, 3), (2,)]
    """
    p = family_of(scales).as_distribution(p, "p", scales)
    if isinstance(scales, gaussian.Scales):
        return tuple(itertools.accumulate(scales.steps, gaussian.marginalize, initial=p))
    normalized = discrete.temper(p, 1.0)
    return tuple(itertools.accumulate(scales.steps, discrete.marginalize, initial=normalized))


def entropy_by_scale(p: Any, scales: Scales) -> jax.Array:
    """The entropy in nats at each scale, finest first: Shannon's, or a Gaussian's differential.

    Args:
        p: log-probabilities for discrete scales, or a `Gaussian` for Gaussian ones.
        scales: the `Scales`, from `discrete` or `gaussian`.

    Returns:
        The entropies in nats, of shape `(scales.depth,)`.

    Examples:
        >>> from jaxgibbs import discrete
        >>> scales = discrete.decimation((2, 2))
        >>> print(entropy_by_scale(jnp.zeros((2, 2)), scales).round(3))
        [1.386 0.693]
    """
    return _entropy_by_scale(family_of(scales).as_distribution(p, "p", scales), scales)


def kl_by_scale(p: Any, q: Any, scales: Scales) -> jax.Array:
    """`KL(p, q)` in nats at each scale, finest first. It never grows from one to the next.

    Args:
        p: log-probabilities for discrete scales, or a `Gaussian` for Gaussian ones.
        q: a distribution of the same kind, over the same states or coordinates.
        scales: the `Scales`, from `discrete` or `gaussian`.

    Returns:
        The divergences in nats, of shape `(scales.depth,)`.

    Examples:
        >>> from jaxgibbs import discrete
        >>> p, q = jnp.log(jnp.array([[1.0, 0.0], [0.0, 0.0]])), jnp.zeros((2, 2))
        >>> print(kl_by_scale(p, q, discrete.decimation((2, 2))).round(3))
        [1.386 0.693]
    """
    return _kl_by_scale(*_pair(p, q, scales), scales)


def entropy(p: Any, temperatures: Any, scales: Scales) -> jax.Array:
    """The multiscale entropy: `entropy_by_scale`, weighted by the temperatures and summed.

    Args:
        p: log-probabilities for discrete scales, or a `Gaussian` for Gaussian ones.
        temperatures: one weight of at least 0 for each scale, finest first, or a `Schedule`.
        scales: the `Scales`, from `discrete` or `gaussian`.

    Returns:
        The weighted sum of the entropies in nats, a scalar.

    Examples:
        >>> from jaxgibbs import discrete
        >>> scales = discrete.decimation((2, 2))
        >>> print(f"{entropy(jnp.zeros((2, 2)), [1.0, 2.0], scales):.3f}")
        2.773
    """
    p = family_of(scales).as_distribution(p, "p", scales)
    return _entropy(p, _schedule.checked(temperatures, scales.depth), scales)


def relative_entropy(p: Any, q: Any, temperatures: Any, scales: Scales) -> jax.Array:
    """The multiscale relative entropy: `kl_by_scale`, weighted by the temperatures and summed.

    A huge or infinite temperature, as near alpha 1, is a constraint that p and q agree at that
    scale. It adds nothing where they agree to within rounding.

    Args:
        p: log-probabilities for discrete scales, or a `Gaussian` for Gaussian ones.
        q: a distribution of the same kind, over the same states or coordinates.
        temperatures: one weight of at least 0 for each scale, finest first, or a `Schedule`.
        scales: the `Scales`, from `discrete` or `gaussian`.

    Returns:
        The weighted sum of the divergences in nats, a scalar.

    Examples:
        >>> from jaxgibbs import discrete
        >>> p, q = jnp.log(jnp.array([[1.0, 0.0], [0.0, 0.0]])), jnp.zeros((2, 2))
        >>> print(f"{relative_entropy(p, q, [1.0, 2.0], discrete.decimation((2, 2))):.3f}")
        2.773
    """
    p, q = _pair(p, q, scales)
    return _relative_entropy(p, q, _schedule.checked(temperatures, scales.depth), scales)


def _pair(p: Any, q: Any, scales: Scales) -> tuple[Any, Any]:
    checked = functools.partial(family_of(scales).as_distribution, scales=scales)
    return checked(p, "p"), checked(q, "q")


def _weighted_sum(weights: jax.Array, values: jax.Array) -> jax.Array:
    """Zero times infinity is zero here, whichever is which."""
    nothing = ((weights == 0) & jnp.isinf(values)) | (jnp.isinf(weights) & (values == 0))
    return (jnp.where(nothing, 0, weights) * jnp.where(nothing, 0, values)).sum()


@guarded
def _entropy_by_scale(require: Require, p: Any, scales: Scales) -> jax.Array:
    return family_of(scales).entropy_by_scale(require, _reals.promote(p), scales)


@guarded
def _kl_by_scale(require: Require, p: Any, q: Any, scales: Scales) -> jax.Array:
    return family_of(scales).kl_by_scale(require, *_reals.promote((p, q)), scales)[0]


@guarded
def _entropy(require: Require, p: Any, temperatures: Any, scales: Scales) -> jax.Array:
    entropies = family_of(scales).entropy_by_scale(require, _reals.promote(p), scales)
    return _weighted_sum(_schedule.as_weights(require, temperatures, entropies.dtype), entropies)


@guarded
def _relative_entropy(
    require: Require, p: Any, q: Any, temperatures: Any, scales: Scales
) -> jax.Array:
    kls, rounding = family_of(scales).kl_by_scale(require, *_reals.promote((p, q)), scales)
    weights = _schedule.as_weights(require, temperatures, kls.dtype)
    agree = (kls <= rounding) & (weights > _OVERWHELMING * weights[0])
    total = _weighted_sum(weights, jnp.where(agree, 0, kls))
    if isinstance(temperatures, _schedule.Schedule):
        # The terms that were dropped do have a slope in the tilts, but rounding has lost it.
        tilts = temperatures.tilts.astype(total.dtype)
        total *= _elementary.rough_ones(tilts, agree[1:]).prod()
    return total
