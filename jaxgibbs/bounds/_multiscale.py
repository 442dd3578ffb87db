"""Asadi & Abbe's bounds in expectation, under the standing assumptions of this package."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _checks, _reals
from jaxgibbs._core._guard import Require, guarded


def layer_change(input_norm: Any, depth: int) -> jax.Array:
    """Lemma 1: `|h_l - h_(l-1)| <= e |x| / d` at every layer l.

    Assumes the residual network, with spectral norms of at most `1 / d`.

    Args:
        input_norm: the norm `|x|` of the network's input, or a bound on it.
        depth: d, the number of layers.

    Returns:
        The bound on how far one layer moves its input, a scalar.

    Examples:
        >>> print(f"{layer_change(1.0, depth=4):.3f}")
        0.680
    """
    norm = _nonnegative(input_norm, "input_norm")
    return math.e * norm / _checks.whole_number(depth, "depth")


def generalization_gap(
    kl_by_scale: Any, n: Any, *, input_norm: Any, target_norm: Any, temperatures: Any = None
) -> jax.Array:
    """Theorem 4: the mean of population less training risk is at most `c sum_i sqrt(KL_i)`.

    Here `c = C / (d sqrt n)`. It holds for any learner under the standing assumptions, where `KL_i`
    is the *mean over training sets* of the posterior's divergence from the prior at scale i.

    With `temperatures`, the `s_i` or a schedule, this is the looser
    `sum_i s_i KL_i + c^2 / (4 s_i)`. `multiscale.min_relative_entropy` on the mean loss
    minimises the training risk plus that.

    Args:
        kl_by_scale: the d divergences `KL_i`, in nats, finest scale first. They must never grow.
        n: the number of training examples.
        input_norm: R, the largest norm that an input can have.
        target_norm: B, the largest norm that a target can have.
        temperatures: d values, finest scale first, or a `multiscale.Schedule`. None gives the
            tighter bound.

    Returns:
        The bound, a scalar in the units of the loss.

    Examples:
        >>> print(f"{generalization_gap([4.0, 1.0], 10_000, input_norm=1.0, target_norm=1.0):.3f}")
        0.429
    """
    kls = _divergences(kl_by_scale)
    rate = _rate(n, input_norm, target_norm, kls) / len(kls)
    if temperatures is None:
        return rate * _root(kls).sum()
    temperatures = getattr(temperatures, "temperatures", temperatures)
    temperatures = _nonnegative(temperatures, "temperatures", kls.shape).astype(kls.dtype)
    charged = jnp.where(kls == 0, 0, temperatures) * jnp.where(temperatures == 0, 0, kls)
    return (charged + rate**2 / (4 * temperatures)).sum()


def optimal_temperatures(
    kl_by_scale: Any, n: Any, *, input_norm: Any, target_norm: Any
) -> jax.Array:
    """The temperatures `C / (2 d sqrt(n KL_i))` that minimise `excess_risk`, for the mean loss.

    Assumes what `excess_risk` does: the divergences are a comparator's, not the posterior's own.
    A scale with no divergence gets an infinite temperature. The solvers accept that at all but the
    finest, where it would mean that the comparator is the prior.

    Args:
        kl_by_scale: the comparator's d divergences from the prior, in nats, finest scale first.
        n: the number of training examples.
        input_norm: R, the largest norm that an input can have.
        target_norm: B, the largest norm that a target can have.

    Returns:
        The d temperatures, finest scale first.

    Examples:
        >>> best = optimal_temperatures([4.0, 1.0], 10_000, input_norm=1.0, target_norm=1.0)
        >>> print(best.round(3))
        [0.036 0.071]
    """
    kls = _divergences(kl_by_scale)
    rate = _rate(n, input_norm, target_norm, kls) / len(kls)
    return jnp.where(kls == 0, jnp.inf, rate / (2 * jnp.sqrt(jnp.where(kls == 0, 1, kls))))


def excess_risk(
    kl_by_scale: Any, n: Any, *, input_norm: Any, target_norm: Any, slack: Any = 0.0
) -> jax.Array:
    """Theorems 5 and 6: how far the multiscale Gibbs posterior's mean risk can exceed another's.

    Under the standing assumptions, take a comparator that does not depend on the examples, with
    the divergences `kl_by_scale` from the prior. At `optimal_temperatures`, the posterior's mean
    population risk exceeds the comparator's by at most `C / (d sqrt n) sum_i sqrt(KL_i)`.

    Args:
        kl_by_scale: the comparator's d divergences from the prior, in nats, finest scale first.
        n: the number of training examples.
        input_norm: R, the largest norm that an input can have.
        target_norm: B, the largest norm that a target can have.
        slack: how far the comparator's risk may lie above the least possible. It is added, which
            gives Theorem 6: the excess over the best weights, for a comparator that is uniform on
            those within `slack` of the best. The least over several slacks is a bound too.

    Returns:
        The bound, a scalar in the units of the loss.

    Examples:
        >>> print(f"{excess_risk([4.0, 1.0], 10_000, input_norm=1.0, target_norm=1.0):.3f}")
        0.429
    """
    gap = generalization_gap(kl_by_scale, n, input_norm=input_norm, target_norm=target_norm)
    return gap + _nonnegative(slack, "slack").astype(gap.dtype)


def single_scale(kl: Any, n: Any, *, input_norm: Any, target_norm: Any) -> jax.Array:
    """The paper's bound `C sqrt(KL / n)` for the ordinary Gibbs posterior, at its best temperature.

    Assumes what `excess_risk` does.

    Args:
        kl: the comparator's divergence from the prior at the finest scale, in nats.
        n: the number of training examples.
        input_norm: R, the largest norm that an input can have.
        target_norm: B, the largest norm that a target can have.

    Returns:
        The bound on the excess risk, a scalar in the units of the loss.

    Examples:
        >>> print(f"{single_scale(4.0, 10_000, input_norm=1.0, target_norm=1.0):.3f}")
        0.572
    """
    kl = _nonnegative(kl, "kl")
    return _rate(n, input_norm, target_norm, kl) * _root(kl)


def hoeffding(kl: Any, n: Any, *, input_norm: Any, target_norm: Any) -> jax.Array:
    """`(e R + B)^2 sqrt(KL / 2n)`: what `single_scale` bounds, from the loss's range alone.

    It assumes the same, and is the tighter of the two whenever `B < 3 e R`.

    Args:
        kl: the comparator's divergence from the prior at the finest scale, in nats.
        n: the number of training examples.
        input_norm: R, the largest norm that an input can have.
        target_norm: B, the largest norm that a target can have.

    Returns:
        The bound on the excess risk, a scalar in the units of the loss.

    Examples:
        >>> print(f"{hoeffding(4.0, 10_000, input_norm=1.0, target_norm=1.0):.3f}")
        0.196
    """
    kl = _nonnegative(kl, "kl")
    n, output_norm, target_norm = _setting(n, input_norm, target_norm, kl)
    return (output_norm + target_norm) ** 2 * _root(kl / (2 * n))


def data_processing_gain(kl_by_scale: Any) -> jax.Array:
    """`sqrt(KL_1) - sqrt(KL_i)` at each scale i. Assumes only that the scales are nested.

    Args:
        kl_by_scale: the d divergences `KL_i`, in nats, finest scale first. They must never grow.

    Returns:
        The d gains, finest scale first, in square roots of nats. The first is 0.

    Examples:
        >>> print(data_processing_gain([9.0, 4.0, 0.0]))
        [0. 1. 3.]
    """
    roots = _root(_divergences(kl_by_scale))
    return jnp.where(roots >= roots[0], 0, roots[0] - roots)


def excess_risk_gain(kl_by_scale: Any, n: Any, *, input_norm: Any, target_norm: Any) -> jax.Array:
    """Theorem 5: `single_scale` less `excess_risk`: the summed gains times `C / (d sqrt n)`.

    Assumes what `excess_risk` does. It compares two bounds, not two risks, and it overstates the
    gain wherever `hoeffding` is tighter than `single_scale`.

    Args:
        kl_by_scale: the comparator's d divergences from the prior, in nats, finest scale first.
        n: the number of training examples.
        input_norm: R, the largest norm that an input can have.
        target_norm: B, the largest norm that a target can have.

    Returns:
        How much lower the multiscale bound is, a scalar in the units of the loss.

    Examples:
        >>> print(f"{excess_risk_gain([4.0, 1.0], 10_000, input_norm=1.0, target_norm=1.0):.3f}")
        0.143
    """
    gains = data_processing_gain(kl_by_scale)
    return _rate(n, input_norm, target_norm, gains) * gains.mean()


def teacher_student_gain(kl_per_layer: Any, *, depth: int, teacher_depth: int) -> jax.Array:
    """The summed data-processing gain of a deep student: `sqrt(q) d^1.5 (M - 2/3) / M^1.5`.

    Assumes a prior that is independent across layers, and a teacher in the last `d / M` layers,
    each costing `q = kl_per_layer` nats while the others cost nothing. It is the limit for a deep
    teacher, and exceeds the exact `data_processing_gain(...).sum()` by under `sqrt(q d / M) / 2`.

    Args:
        kl_per_layer: q, the divergence from the prior of each of the teacher's layers, in nats.
        depth: d, the number of the student's layers.
        teacher_depth: `d / M`, the number of the teacher's layers. It is at most `depth`.

    Returns:
        The gain summed over the scales, a scalar in square roots of nats.

    Examples:
        >>> print(f"{teacher_student_gain(1.0, depth=12, teacher_depth=9):.1f}")
        18.0
    """
    depth = _checks.whole_number(depth, "depth")
    if _checks.whole_number(teacher_depth, "teacher_depth") > depth:
        raise ValueError(f"teacher_depth is {teacher_depth}, more than the student's {depth}.")
    total = _nonnegative(kl_per_layer, "kl_per_layer") * teacher_depth
    return _root(total) * (depth - 2 * teacher_depth / 3)


def _root(kl: jax.Array) -> jax.Array:
    """The square root, flat at a divergence of zero, so that it spoils no other derivative."""
    return jnp.where(kl == 0, 0, jnp.sqrt(jnp.where(kl == 0, 1, kl)))


def _rate(n: Any, input_norm: Any, target_norm: Any, like: jax.Array) -> jax.Array:
    """C / sqrt(n)."""
    n, output_norm, target_norm = _setting(n, input_norm, target_norm, like)
    return 2 * output_norm * (output_norm + target_norm) * jnp.sqrt(2 / n)


def _setting(n: Any, input_norm: Any, target_norm: Any, like: jax.Array) -> tuple[jax.Array, ...]:
    """n, and the largest norms of an output and of a target."""
    norms = (
        math.e * _nonnegative(input_norm, "input_norm"),
        _nonnegative(target_norm, "target_norm"),
    )
    return _reals.cast((_examples(1.0 * _reals.scalar(n, "n")), *norms), like.dtype)


def _divergences(kl_by_scale: Any) -> jax.Array:
    kls = _reals.array(kl_by_scale, "kl_by_scale")
    if kls.ndim != 1 or kls.size == 0:
        raise ValueError(
            f"kl_by_scale must hold one divergence per layer, but has shape {kls.shape}. "
            "Use jax.vmap for several."
        )
    return _falling(_nonnegative(kls, "kl_by_scale", kls.shape))


def _nonnegative(value: Any, name: str, shape: tuple[int, ...] = ()) -> jax.Array:
    array = _reals.array(value, name)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but has shape {array.shape}.")
    return _nonnegative_check(name)(array)


@functools.cache
def _nonnegative_check(name: str) -> Callable[[jax.Array], jax.Array]:
    @guarded
    def check(require: Require, value: jax.Array) -> jax.Array:
        require(value >= 0, f"{name} must not be negative or NaN, but is {{}}.", value)
        return _reals.promote(value)

    return check


@guarded
def _falling(require: Require, kls: jax.Array) -> jax.Array:
    # The margin is for divergences that are equal but for rounding.
    require(
        kls[1:] <= 1.001 * kls[:-1] + 1e-6,
        "kl_by_scale must run from the finest scale to the coarsest, and so never grow, but is {}.",
        kls,
    )
    return kls


@guarded
def _examples(require: Require, n: jax.Array) -> jax.Array:
    require(n >= 1, "n, the number of examples, must be at least 1, but is {}.", n)
    return n
