"""The information bottleneck curve of a joint table (Lan & Barner, equation 2)."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jax.typing import ArrayLike

from jaxgibbs._core import _checks, _elementary, _memory, _reals
from jaxgibbs._core._guard import Require, guarded

_DEFAULT_CLUSTERS = 128
_ARRAYS_HELD = 6


class BottleneckCurve(NamedTuple):
    """For each beta, the best representation F found. No layer lies above the true curve.

    Attributes:
        beta: the weight on I(Y;F).
        i_x: I(X;F), in bits.
        i_y: I(Y;F), in bits.
        converged: whether that beta's iteration came to rest. Every point is attainable anyway.
    """

    beta: jax.Array
    i_x: jax.Array
    i_y: jax.Array
    converged: jax.Array


def bottleneck_curve(
    joint: ArrayLike,
    betas: ArrayLike | None = None,
    *,
    clusters: int | None = None,
    iterations: int = 2000,
) -> BottleneckCurve:
    """Minimises `I(X;F) - beta I(Y;F)` over channels P(F|X), by the Blahut-Arimoto iteration.

    The iteration finds local minima. So each beta is given the best of all the runs' channels, or
    the one that ignores X.

    Args:
        joint: (values of X, values of Y), probabilities or counts.
        betas: positive numbers. By default there are 50 from 1 to 1,000, closest together near 1.
        clusters: how many values F has. As many as X suffice; by default that, up to 128
            or twice the values of Y, whichever is more.
        iterations: the most steps that one beta is given.

    Returns:
        A `BottleneckCurve`, with one point for each beta.

    Examples:
        The label is one of the input's two bits, so the curve turns at (1, 1):

        >>> curve = bottleneck_curve([[1, 0], [1, 0], [0, 1], [0, 1]], [0.5, 2])
        >>> curve.i_x.round(3).tolist(), curve.i_y.round(3).tolist()
        ([0.0, 1.0], [0.0, 1.0])
    """
    joint = _reals.array(joint, "joint")
    if joint.ndim != 2 or joint.size == 0:
        raise ValueError(f"joint must be a table over (X, Y), but has shape {joint.shape}.")
    betas = _reals.array(0.99 + np.geomspace(0.01, 999.01) if betas is None else betas, "betas")
    if betas.ndim > 1 or betas.size == 0:
        raise ValueError(f"betas must be one or more numbers, but has shape {betas.shape}.")
    clusters = max(_DEFAULT_CLUSTERS, 2 * joint.shape[1]) if clusters is None else clusters
    clusters = min(_checks.whole_number(clusters, "clusters"), len(joint))
    dtype = _reals.dtype_of(joint)
    _memory.require_on_device(
        _ARRAYS_HELD * len(joint) * clusters * dtype.itemsize,
        f"A channel from {len(joint):,} values to {clusters:,} clusters",
        "Use fewer clusters.",
    )
    iterations = _checks.whole_number(iterations, "iterations")
    arrays = _reals.cast((joint, betas.reshape(-1)), dtype)
    return _bottleneck_curve(*arrays, iterations, clusters=clusters)


@guarded
def _bottleneck_curve(
    require: Require, joint: jax.Array, betas: jax.Array, iterations: Any, *, clusters: int
) -> BottleneckCurve:
    require((joint >= 0) & (joint < jnp.inf), "joint holds a negative, infinite or NaN entry.")
    require(joint.sum() > 0, "joint is all zeros.")
    require((betas > 0) & (betas < jnp.inf), "betas must be positive and finite: {}.", betas)
    joint = joint / joint.sum()
    p_x, p_y, label_given_x = joint.sum(axis=1), joint.sum(axis=0), _normalized(joint)
    limits = jnp.finfo(joint.dtype)

    def channel(beta: jax.Array, table: jax.Array) -> jax.Array:
        """The best P(F|X) for a joint table of (F, Y)."""
        log_mass = jnp.log(table.sum(axis=1))
        log_label = jnp.log(jnp.maximum(_normalized(table), limits.tiny))
        return jax.nn.softmax(log_mass[None] + beta * (label_given_x @ log_label.T), axis=1)

    # Some weight on every label lets any input reach any cluster.
    start = (0.9 * _spread_rows(label_given_x, p_x, clusters) + 0.1 * p_y[None]) / clusters

    def solve(beta: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        def moving(state: Any) -> jax.Array:
            return state[1] > 16 * limits.eps

        def update(state: Any) -> Any:
            step, _, table = state
            updated = channel(beta, table).T @ joint
            return step + 1, abs(updated - table).sum(), updated

        state = (0, jnp.array(jnp.inf, joint.dtype), start)
        state = jax.lax.while_loop(lambda s: moving(s) & (s[0] < iterations), update, state)
        found = channel(beta, state[2])
        return _bits(p_x[:, None] * found), _bits(joint.T @ found), ~moving(state)

    i_x, i_y, converged = jax.lax.map(solve, betas)
    i_x, i_y = jnp.pad(i_x, (1, 0)), jnp.pad(i_y, (1, 0))
    best = (i_x[None] - betas[:, None] * i_y[None]).argmin(axis=1)
    return BottleneckCurve(betas, i_x[best], i_y[best], converged)


def _spread_rows(rows: jax.Array, mass: jax.Array, count: int) -> jax.Array:
    """Rows chosen in turn, each the one worst served by those before it."""

    def choose(gaps: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        row = rows[(mass * gaps).argmax()]
        return jnp.minimum(gaps, jnp.square(rows - row[None]).sum(axis=1)), row

    return jax.lax.scan(choose, jnp.full_like(mass, 2), length=count)[1]


def _normalized(table: jax.Array) -> jax.Array:
    mass = table.sum(axis=1, keepdims=True)
    return table / jnp.where(mass > 0, mass, 1)


def _bits(table: jax.Array) -> jax.Array:
    """The mutual information of a table's rows and columns."""
    conditional = table.sum(axis=1) @ entr(_normalized(table)).sum(axis=1)
    return _elementary.nonnegative(entr(table.sum(axis=0)).sum() - conditional) / math.log(2)
