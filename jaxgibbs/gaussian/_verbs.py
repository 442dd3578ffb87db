"""Gaussians made from others."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _reals
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.gaussian import _accuracy, _distribution, _roots
from jaxgibbs.gaussian._distribution import Gaussian, checked, prepared
from jaxgibbs.gaussian._scales import Chosen, Leading, Linear, Step, as_step


def marginalize(p: Gaussian, step: Any) -> Gaussian:
    """The distribution of the coordinates that `step` keeps, or of their image under its matrix.

    Args:
        p: a `Gaussian`.
        step: an entry of `scales.steps`, a matrix of full row rank, a list of the coordinates to
            keep, or the number of leading coordinates to keep.

    Returns:
        A `Gaussian` over the kept coordinates, in the order that `step` lists them, or with one
        coordinate for each row of the matrix.

    Examples:
        >>> from jaxgibbs.gaussian import from_covariance
        >>> kept = marginalize(from_covariance([1.0, 2.0, 3.0], [4.0, 9.0, 1.0]), 2)
        >>> print(kept.mean.round(4), kept.variance.round(4))
        [1. 2.] [4. 9.]
    """
    return _marginalize(checked(p, "p"), as_step(step, p.mean.size, "p"))


def condition(p: Gaussian, step: Any, values: Any) -> Gaussian:
    """The distribution of the other coordinates, given `values` for those that `step` keeps.

    `step` cannot be a matrix: given a linear constraint, a Gaussian has no density.

    Args:
        p: a `Gaussian`.
        step: the coordinates that are given: a list of them, a number of leading ones, or a step of
            `decimation`. It must leave at least one out.
        values: one value for each given coordinate, in the order of `step`, or one scalar for all.

    Returns:
        A `Gaussian` over the other coordinates, in their original order.

    Examples:
        >>> from jaxgibbs.gaussian import from_covariance
        >>> p = from_covariance(0.0, [[1.0, 0.5], [0.5, 1.0]])
        >>> second = condition(p, 1, [2.0])
        >>> print(second.mean.round(4), second.variance.round(4))
        [1.] [0.75]
    """
    p, values = checked(p, "p"), _reals.array(values, "values")
    step = as_step(step, p.mean.size, "p")
    if isinstance(step, Linear):
        raise TypeError(
            "Given a linear map's value, a Gaussian has no density. Complete the map to a square "
            "matrix, marginalize by that, and condition on the leading coordinates."
        )
    if step.kept == p.mean.size:
        raise ValueError(f"step keeps all {step.kept} coordinates, which leaves none to describe.")
    if values.shape not in [(), (step.kept,)]:
        raise ValueError(
            f"values has shape {values.shape}, but step keeps {step.kept} coordinates."
        )
    return _condition(p, step, values)


def concatenate(coarse: Gaussian, fine: Gaussian, step: Any) -> Gaussian:
    """Draws the coarse coordinates from `coarse`, then the rest from `fine` given those.

    So `concatenate(marginalize(p, step), p, step)` is `p`.

    Args:
        coarse: a `Gaussian` over the coarse coordinates.
        fine: a `Gaussian` over all the coordinates.
        step: what gives the coarse coordinates, as in `marginalize`.

    Returns:
        A `Gaussian` over the coordinates of `fine`, whose marginal under `step` is `coarse`.

    Examples:
        >>> from jaxgibbs.gaussian import from_covariance
        >>> fine = from_covariance(0.0, [[1.0, 0.5], [0.5, 1.0]])
        >>> joined = concatenate(from_covariance([2.0], [4.0]), fine, 1)
        >>> print(joined.mean.round(4), joined.variance.round(4))
        [2. 1.] [4.   1.75]
    """
    step = as_step(step, checked(fine, "fine").mean.size, "fine")
    return _concatenate(checked(coarse, "coarse", step.kept, "the step's result"), fine, step)


def temper(p: Gaussian, power: Any) -> Gaussian:
    """The paper's scaled distribution, proportional to `p^power`.

    Args:
        p: a `Gaussian`.
        power: a positive, finite scalar.

    Returns:
        A `Gaussian` with the same mean, and the covariance divided by `power`.

    Examples:
        >>> from jaxgibbs.gaussian import from_covariance
        >>> print(temper(from_covariance(0.0, [4.0, 1.0]), 4.0).variance.round(4))
        [1.   0.25]
    """
    return _temper(checked(p, "p"), _reals.scalar(power, "power"))


def tilt(p: Gaussian, q: Gaussian, weight: Any) -> Gaussian:
    """The geometric mixture, proportional to `p^weight q^(1 - weight)`: q at 0, and p at 1.

    Args:
        p: a `Gaussian`.
        q: a `Gaussian` with as many coordinates as `p`.
        weight: the share of p, a scalar from 0 to 1.

    Returns:
        A `Gaussian` whose precision is `weight` times that of p, plus `1 - weight` times that of q.

    Examples:
        >>> from jaxgibbs.gaussian import from_covariance
        >>> p, q = from_covariance([1.0], [1.0]), from_covariance([0.0], [1.0])
        >>> mixed = tilt(p, q, 0.25)
        >>> print(mixed.mean.round(4), mixed.variance.round(4))
        [0.25] [1.]
    """
    p, q = checked(p, "p"), checked(q, "q", p.mean.size, "p")
    return _tilt(p, q, _reals.scalar(weight, "weight"))


def marginal(require: Require, p: Gaussian, step: Step) -> Gaussian:
    if isinstance(step, Leading):
        return Gaussian(p.mean[: step.kept], _roots.leading(p.precision_root, step.kept))
    matrix = step.matrix.astype(p.mean.dtype)
    factor, _ = _roots.align(_roots.solve(p.precision_root, matrix, transpose=True), complete=False)
    return _sound(require, Gaussian(matrix @ p.mean, _roots.inverse(factor)))


def _sound(require: Require, p: Gaussian) -> Gaussian:
    _accuracy.require_sound_root(require, p.precision_root, "The result")
    _accuracy.require_in_range(require, p.precision_root, "The result")
    return p


def _reordered(p: Gaussian, order: Any) -> Gaussian:
    order = np.asarray(order)
    root = p.precision_root[..., order]
    return Gaussian(p.mean[order], root if p.is_diagonal else _roots.orthogonalize(root)[1])


def _kept_first(require: Require, p: Gaussian, name: str, step: Any) -> tuple[Gaussian, Any]:
    p = prepared(require, p, name, _reals.dtype_of(p))
    if isinstance(step, Chosen):
        return _sound(require, _reordered(p, step.order)), Leading(p.mean.size, step.kept)
    return p, step


@guarded
def _marginalize(require: Require, p: Gaussian, step: Step | Chosen) -> Gaussian:
    return marginal(require, *_kept_first(require, p, "p", step))


@guarded
def _condition(
    require: Require, p: Gaussian, step: Leading | Chosen, values: jax.Array
) -> Gaussian:
    p, values = _reals.promote((p, values))
    p, kept = _kept_first(require, p, "p", step)[0], step.kept
    require(jnp.isfinite(values), "values holds NaN or infinity.")
    if p.is_diagonal:
        return Gaussian(p.mean[kept:], p.precision_root[kept:])
    coupling, root = p.precision_root[kept:, :kept], p.precision_root[kept:, kept:]
    return Gaussian(p.mean[kept:] - _roots.solve(root, coupling @ (values - p.mean[:kept])), root)


@guarded
def _concatenate(
    require: Require, coarse: Gaussian, fine: Gaussian, step: Step | Chosen
) -> Gaussian:
    coarse, fine = _reals.promote((coarse, fine))
    coarse = prepared(require, coarse, "coarse", coarse.mean.dtype)
    fine, ordered = _kept_first(require, fine, "fine", step)
    if isinstance(ordered, Linear) or not coarse.is_diagonal:
        _distribution.require_memory(4, fine.mean.size, fine.mean.dtype, "Concatenating")
    if isinstance(ordered, Linear):
        return _sound(require, _along_map(coarse, fine, ordered))
    joined = _along_leading(coarse, fine)
    if isinstance(step, Chosen):
        return _sound(require, _reordered(joined, np.argsort(step.order)))
    return joined


def _along_leading(coarse: Gaussian, fine: Gaussian) -> Gaussian:
    kept, root, head = coarse.mean.size, fine.precision_root, coarse.precision_root
    mean = fine.mean.at[:kept].set(coarse.mean)
    if fine.is_diagonal and coarse.is_diagonal:
        return Gaussian(mean, root.at[:kept].set(head))
    root = _roots.dense(root)
    pull = _roots.solve(root[kept:, kept:], root[kept:, :kept] @ (coarse.mean - fine.mean[:kept]))
    return Gaussian(mean.at[kept:].add(-pull), root.at[:kept, :kept].set(_roots.dense(head)))


def _along_map(coarse: Gaussian, fine: Gaussian, step: Linear) -> Gaussian:
    matrix, root = step.matrix.astype(fine.mean.dtype), fine.precision_root
    # In fine's white coordinates, the first rows of the rotation carry all that the map sees.
    factor, rotation = _roots.align(_roots.solve(root, matrix, transpose=True), complete=True)
    seen, unseen = rotation[: step.kept], rotation[step.kept :]
    shift = _roots.solve(root, _roots.solve(factor, coarse.mean - matrix @ fine.mean) @ seen)
    rows = [_roots.product(coarse.precision_root, matrix), _roots.product(unseen, root)]
    return Gaussian(fine.mean + shift, _roots.orthogonalize(jnp.vstack(rows))[1])


@guarded
def _temper(require: Require, p: Gaussian, power: jax.Array) -> Gaussian:
    p = prepared(require, p, "p", _reals.dtype_of(p))
    power = _reals.cast(power, p.mean.dtype)
    require((power > 0) & (power < jnp.inf), "power must be positive and finite, not {}.", power)
    root = jnp.sqrt(power) * p.precision_root
    _accuracy.require_in_range(require, root, "The result")
    return Gaussian(p.mean, root)


@guarded
def _tilt(require: Require, p: Gaussian, q: Gaussian, weight: jax.Array) -> Gaussian:
    p, q = _distribution.pair(require, p, q)
    weight = _reals.fraction(require, weight, "weight", p.mean.dtype)
    shares, roots = (weight, 1 - weight), [p.precision_root, q.precision_root]
    if p.is_diagonal != q.is_diagonal:
        roots = [_roots.dense(root) for root in roots]
    # Adding precisions squares their condition, and the square roots of the shares have no
    # derivative at the ends. So a fixed root of the sum comes first, and the sum is taken after it.
    scaled = jax.lax.stop_gradient(
        [jnp.sqrt(s) * root for s, root in zip(shares, roots, strict=True)]
    )
    rough = (
        jnp.hypot(*scaled) if roots[0].ndim == 1 else _roots.orthogonalize(jnp.vstack(scaled))[1]
    )
    first, second = (_roots.solve(rough, root, transpose=True) for root in roots)
    mixed = weight * _roots.product(first.T, first) + shares[1] * _roots.product(second.T, second)
    correction = _roots.cholesky(mixed)
    root = _roots.product(correction, rough)

    def pull(share: jax.Array, each: Gaussian, relative: jax.Array, origin: jax.Array) -> jax.Array:
        offset = _roots.times(each.precision_root, each.mean - origin)
        force = share * _roots.times(relative, offset, transpose=True)
        return _roots.solve(root, _roots.solve(correction, force, transpose=True))

    # The second round removes the rounding of the first, which is that of the larger mean.
    mean = jnp.zeros_like(p.mean)
    for _ in range(2):
        mean += pull(shares[0], p, first, mean) + pull(shares[1], q, second, mean)
    return _sound(require, Gaussian(mean, root))
