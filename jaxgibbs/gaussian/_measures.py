"""Numbers that describe Gaussians."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _elementary, _reals
from jaxgibbs._core._guard import IllConditionedError, Require, guarded
from jaxgibbs.gaussian import _accuracy, _distribution, _energies, _roots
from jaxgibbs.gaussian._distribution import LOG_TWO_PI, Gaussian, checked
from jaxgibbs.gaussian._energies import Energy


def entropy(p: Gaussian) -> jax.Array:
    """The differential entropy `log det(2 pi e covariance) / 2`, in nats.

    Args:
        p: a `Gaussian`.

    Returns:
        The entropy in nats, a scalar. It can be negative.

    Examples:
        >>> from jaxgibbs.gaussian import from_covariance
        >>> print(f"{entropy(from_covariance([0.0], [1.0])):.4f}")
        1.4189
    """
    return renyi_entropy(p, 1.0)


def kl(p: Gaussian, q: Gaussian) -> jax.Array:
    """The relative entropy `E_p[log(p / q)]`, in nats.

    Args:
        p: a `Gaussian`.
        q: a `Gaussian` with as many coordinates as `p`.

    Returns:
        The divergence of p from q in nats, a scalar.

    Examples:
        >>> from jaxgibbs.gaussian import from_covariance
        >>> p, q = from_covariance([1.0], [1.0]), from_covariance([0.0], [1.0])
        >>> print(f"{kl(p, q):.4f}")
        0.5000
    """
    return _kl(checked(p, "p"), checked(q, "q", p.mean.size, "p"))


def renyi_entropy(p: Gaussian, order: Any) -> jax.Array:
    """`log(integral of p^order) / (1 - order)`, in nats, with its limits at 0, 1 and infinity.

    Args:
        p: a `Gaussian`.
        order: a scalar from 0 to infinity. Order 1 gives `entropy`.

    Returns:
        The entropy in nats, a scalar. It is infinite at order 0.

    Examples:
        >>> from jaxgibbs.gaussian import from_covariance
        >>> print(f"{renyi_entropy(from_covariance([0.0], [1.0]), 2.0):.4f}")
        1.2655
    """
    return _renyi_entropy(checked(p, "p"), _reals.scalar(order, "order"))


def renyi_divergence(p: Gaussian, q: Gaussian, order: Any) -> jax.Array:
    """`log(integral of p^order q^(1 - order)) / (order - 1)`, in nats, and its limits at 1 and inf.

    Above order 1 it is infinite unless `order cov(q) + (1 - order) cov(p)` is positive definite.
    Unless both are diagonal, second derivatives are NaN where two variance ratios are equal.

    Args:
        p: a `Gaussian`.
        q: a `Gaussian` with as many coordinates as `p`.
        order: a scalar from 0 to infinity. Order 1 gives `kl`.

    Returns:
        The divergence of p from q in nats, a scalar.

    Examples:
        >>> from jaxgibbs.gaussian import from_covariance
        >>> p, q = from_covariance([1.0], [1.0]), from_covariance([0.0], [1.0])
        >>> print(f"{renyi_divergence(p, q, 2.0):.4f}")
        1.0000
    """
    p, q = checked(p, "p"), checked(q, "q", p.mean.size, "p")
    return _renyi_divergence(p, q, _reals.scalar(order, "order"))


def mean_energy(p: Gaussian, energy: Energy) -> jax.Array:
    """The mean of the energy under p.

    Args:
        p: a `Gaussian`.
        energy: a `Quadratic` or a `LeastSquares`, with as many coordinates as `p`.

    Returns:
        A scalar, in the units of the energy.

    Examples:
        >>> from jaxgibbs.gaussian import Quadratic, from_covariance
        >>> print(f"{mean_energy(from_covariance([1.0], [4.0]), Quadratic([2.0])):.4f}")
        5.0000
    """
    energy = _energies.checked(energy)
    return _mean_energy(checked(p, "p", _energies.size(energy), "energy"), energy)


def entropy_of(p: Gaussian) -> jax.Array:
    return p.mean.size * (1 + LOG_TWO_PI) / 2 - _roots.log_determinant(p.precision_root)


def kl_terms(p: Gaussian, q: Gaussian) -> jax.Array:
    """The chain rule's terms: the divergence of each coordinate given those before it."""
    shift, deviation, log_stretch = _relative(p, q)
    terms = shift**2 + _elementary.expm1_excess(2 * log_stretch)
    if deviation.ndim == 2:
        terms += (jnp.tril(deviation, -1) ** 2).sum(axis=1)
    return terms / 2


def rounding_terms(p: Gaussian) -> jax.Array:
    """About how large `kl_terms` is between p and p with its entries rounded."""
    p = jax.lax.stop_gradient(p)
    second_moments = _distribution.variance_of(p.precision_root) + p.mean**2
    return (4 * jnp.finfo(p.mean.dtype).eps) ** 2 * _roots.times(
        p.precision_root**2, second_moments
    )


def mean_energy_of(p: Gaussian, energy: Energy) -> jax.Array:
    energy = _energies.prepared(Require(), energy, p.mean.dtype)
    at_mean = _energies.value_at_zero(_energies.recentered(energy, p.mean))
    return at_mean + _energies.mean_curvature(energy, p.precision_root) / 2


def _relative(p: Gaussian, q: Gaussian) -> tuple[jax.Array, jax.Array, jax.Array]:
    """p in q's white coordinates: its mean, its Cholesky factor A less I, and log diag(A).

    Working from differences makes all three exactly zero wherever p and q agree.
    """
    own, other = p.precision_root, q.precision_root
    own_diagonal, other_diagonal = _roots.diagonal(own), _roots.diagonal(other)
    stretch = other_diagonal / own_diagonal
    close = abs(stretch - 1) < 0.5
    excess = jnp.where(close, (other_diagonal - own_diagonal) / own_diagonal, 0)
    log_stretch = jnp.where(close, jnp.log1p(excess), jnp.log(stretch))
    difference = other - own if own.ndim == other.ndim else _roots.dense(other) - _roots.dense(own)
    deviation = _roots.solve(own, difference, transpose=True)
    return _roots.times(other, p.mean - q.mean), deviation, log_stretch


@guarded
def _kl(require: Require, p: Gaussian, q: Gaussian) -> jax.Array:
    return kl_terms(*_distribution.pair(require, p, q)).sum()


@guarded
def _renyi_entropy(require: Require, p: Gaussian, order: jax.Array) -> jax.Array:
    p = _distribution.prepared(require, p, "p", _reals.dtype_of(p))
    order = _reals.renyi_order(require, order, p.mean.dtype)
    return entropy_of(p) + p.mean.size * (_log_ratio(order, order - 1) - 1) / 2


@guarded
def _renyi_divergence(require: Require, p: Gaussian, q: Gaussian, order: jax.Array) -> jax.Array:
    p, q = _distribution.pair(require, p, q)
    order = _reals.renyi_order(require, order, p.mean.dtype)
    shift, deviation, log_stretch = _relative(p, q)
    # In q's white coordinates p has covariance AA', and the mixture is order I + (1 - order) AA'.
    if deviation.ndim == 1:
        axes = factor = stretches = jnp.exp(log_stretch)
    else:
        factor = jnp.tril(deviation, -1) + jnp.diag(jnp.exp(log_stretch))
        axes, stretches, _ = jnp.linalg.svd(factor)
    excess = stretches**2 - 1
    mixture = jnp.where(order < 1, order + (1 - order) * stretches**2, 1 + (1 - order) * excess)
    finite = (mixture > 0).all()
    order, mixture = jnp.where(finite, order, 1), jnp.where(finite, mixture, 1)
    spread = (excess * _log_ratio(mixture, (1 - order) * excess)).sum() / 2 - log_stretch.sum()
    distance = order * shift @ _solve_mixture(factor, order, axes, mixture, shift) / 2
    return jnp.where(finite, _elementary.nonnegative(spread + distance), jnp.inf)


def _log_ratio(value: jax.Array, excess: jax.Array) -> jax.Array:
    """log(value) / excess, where excess is value - 1."""
    close = abs(excess) < 0.5
    near = _elementary.log1p_ratio(jnp.where(close, excess, 0))
    return jnp.where(close, near, jnp.log(value) / jnp.where(close, 1, excess))


def _solve_mixture(
    factor: jax.Array, order: jax.Array, axes: jax.Array, eigenvalues: jax.Array, vector: jax.Array
) -> jax.Array:
    """Solves by singular vectors, but keeps derivatives from them, which are NaN at a tie."""
    if factor.ndim == 1:
        return vector / eigenvalues
    axes = jax.lax.stop_gradient(axes)
    return jax.lax.custom_linear_solve(
        lambda x: order * x + (1 - order) * (factor @ (x @ factor)),
        vector,
        lambda _, right: axes @ (right @ axes / eigenvalues),
        symmetric=True,
    )


@guarded
def _mean_energy(require: Require, p: Gaussian, energy: Energy) -> jax.Array:
    dtype, given_dtype = _reals.dtype_of((p, energy)), _reals.dtype_of(energy[0])
    p = _distribution.prepared(require, p, "p", dtype)
    energy = _energies.prepared(require, energy, dtype)
    value, variances = mean_energy_of(p, energy), _distribution.variance_of(p.precision_root)
    error = _energies.value_error(energy, p.mean, variances, given_dtype)
    # A mean can be zero, so one within the energy's own spread is judged against that.
    slopes = _energies.slope(_energies.recentered(energy, p.mean)) * jnp.sqrt(variances)
    spread = abs(_energies.mean_curvature(energy, p.precision_root)) + _accuracy.norm(slopes)
    require(
        error <= _accuracy.TOLERANCE * (abs(value) + spread),
        f"The energy's terms cancel too far for {given_dtype}: its mean is {{}}, "
        f"give or take {{}}. {_accuracy.way_out(given_dtype)}",
        value,
        error,
        error=IllConditionedError,
    )
    return value
