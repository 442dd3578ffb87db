"""`langevin`, for any differentiable energy on vectors."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgibbs import gaussian
from jaxgibbs._core import _checks, _fingerprint, _lapack, _reals
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.gaussian import _distribution, _roots
from jaxgibbs.gaussian._scales import Linear
from jaxgibbs.multiscale import _schedule
from jaxgibbs.multiscale._langevin import _chains
from jaxgibbs.multiscale._langevin._chains import Chains, Run
from jaxgibbs.multiscale._langevin._dynamics import Target
from jaxgibbs.multiscale._langevin._warm_up import Given

_MORE_STEPS = "Take more steps."


def langevin(
    key: jax.Array,
    energy: Callable[[jax.Array], jax.Array],
    prior: gaussian.Gaussian,
    temperatures: Any,
    scales: gaussian.Scales,
    *,
    chains: int = 16,
    steps: int = 20_000,
    draws: int = 500,
    step_size: ArrayLike | None = None,
    ratio: ArrayLike | None = None,
    start: ArrayLike | None = None,
    check_bias: bool = False,
) -> Chains:
    """Draws from the distribution that minimises `E[energy] + sum_i s_i KL_i`, for any energy.

    It is the answer of `min_relative_entropy`, without the need for a quadratic energy. With
    `rho_l` the finest temperature `s_1` over the total at scale l, that scale feels the force

        -rho_l grad_l energy / s_1 + grad_l log prior

    and moves `ratio` times as fast as the next finer one. It thus feels the mean force over the
    finer scales, which is what the optimum asks. The law is exact in the limit of a small step size
    and a small ratio, and at alpha 0 for any ratio. The dynamics have momentum and a diagonal
    preconditioner.

    The first 30% of the steps find those settings, and are not kept. The slowest scale is
    `ratio^(depth - 1)` times as fast as the finest, so many scales need very many steps.

    Args:
        key: a random key.
        energy: a differentiable function from a vector to a scalar.
        prior: a `Gaussian`.
        temperatures: the `s_i`, finest first, or a `Schedule`. Only the first must be positive.
        scales: from `gaussian`.
        chains: how many, as one vmapped batch.
        steps: for each chain. Memory does not grow with them.
        draws: how many to keep of each chain, evenly spaced.
        step_size: in units where a typical coordinate has frequency 1. By default it is a quarter
            of the longest stable step.
        ratio: in (0, 1]. By default it is such that the slower scales' temperatures are right to
            1%, or if the steps are too few for that, the least at which they can mix.
        start: one vector, or one for each chain. By default they are drawn from the prior.
        check_bias: whether to run again at twice the step size and the ratio, for `bias`.

    Returns:
        `Chains`, whose `draws` have the shape (chains, draws, size). Check its `mixed`.

    Warns:
        MixingWarning: if chains diverged, have not mixed, or ran over 10% off their temperature.

    Examples:
        >>> from jaxgibbs import multiscale
        >>> found = langevin(
        ...     jax.random.key(0), lambda w: (w[1] * jnp.tanh(w[0]) - 1.5) ** 2 / 2,
        ...     gaussian.from_covariance(0.0, jnp.ones(2)), multiscale.schedule(0.25, 0.5, 2),
        ...     gaussian.decimation((1, 1)), chains=64,
        ... )
        >>> found.draws.shape, f"{found.energies.mean():.1f}"
        ((64, 500, 2), '0.3')
    """
    if not isinstance(scales, gaussian.Scales):
        raise TypeError("scales must come from gaussian, as in gaussian.decimation((10, 10)).")
    size, key = scales.sizes[0], _checks.single_key(key)
    prior = _distribution.checked(prior, "prior", size, "the finest scale")
    if not callable(energy):
        raise TypeError(
            f"energy must be a function of a vector, but is a {type(energy).__name__}. "
            "A quadratic one has an exact answer, from min_relative_entropy."
        )
    vector = jax.ShapeDtypeStruct((size,), jnp.result_type(float))
    if (shape := jnp.shape(jax.eval_shape(energy, vector))) != ():
        raise ValueError(f"energy must return a scalar, but returns shape {shape}.")
    steps = _checks.whole_number(steps, "steps")
    run = _chains.planned(chains, steps, draws, check_bias, size, _MORE_STEPS)
    if start is not None:
        start = _reals.array(start, "start")
        if np.shape(start) not in [(size,), (run.chains, size)]:
            raise ValueError(
                f"start must have shape {(size,)} or {(run.chains, size)}, not {np.shape(start)}."
            )
    found = _langevin(
        key,
        prior,
        _schedule.checked(temperatures, scales.depth),
        scales,
        _chains.checked_settings(step_size, ratio),
        start,
        energy=energy,
        trace=_fingerprint.of_trace(energy, vector),
        run=run,
    )
    _chains.warn_of_doubts(found, _MORE_STEPS)
    return found


@guarded
def _langevin(
    require: Require,
    key: jax.Array,
    prior: gaussian.Gaussian,
    temperatures: Any,
    scales: gaussian.Scales,
    given: Given,
    start: Any,
    *,
    energy: Callable[[jax.Array], jax.Array],
    trace: str,  # compiles anew if the energy reads a Python value that has changed
    run: Run,
) -> Chains:
    dtype, size = jnp.result_type(float), scales.sizes[0]
    prior = _distribution.prepared(require, prior, "prior", dtype)
    schedule = _schedule.as_schedule(require, temperatures, dtype)
    # The prior's root is a lower triangle, so whitening keeps leading coordinates to themselves.
    basis = _roots.inverse(prior.precision_root)
    if not scales.is_decimation:
        basis = _nested(basis, scales)

    def point(position: jax.Array) -> jax.Array:
        return prior.mean + (basis * position if basis.ndim == 1 else basis @ position)

    def fold(_: jax.Array, update: Any, state: Any, first: Any, last: Any) -> Any:
        return jax.lax.fori_loop(first, last, lambda step, s: update(step, None, s), state)

    sizes = np.diff([0, *scales.sizes[::-1]])
    target = Target(
        sizes=tuple(sizes[sizes > 0].tolist()),
        shares=jnp.hstack([1.0, schedule.tilts]).cumprod()[::-1][sizes > 0],
        energy=lambda position, _: energy(point(position)) / schedule.temperature,
        batches=1,
        batch=lambda key: None,
        fold=fold,
        summaries=lambda position: jnp.append(energy(point(position)), point(position)),
    )
    starting, key = jax.random.split(key)
    positions = jax.random.normal(starting, (run.chains, size), dtype)
    if start is not None:
        offsets = jnp.broadcast_to(start, positions.shape).astype(dtype) - prior.mean[None]
        # Every basis here is the inverse of the prior's root, times a rotation.
        white = functools.partial(_roots.times, prior.precision_root)
        positions = white(offsets) if scales.is_decimation else white(offsets) @ white(basis.T).T
    found = _chains.sample(require, target, given, key, positions, run)
    return found._replace(draws=jax.vmap(jax.vmap(point))(found.draws))


def _nested(basis: jax.Array, scales: gaussian.Scales) -> jax.Array:
    """The basis, turned so that each coarser scale depends only on its leading coordinates."""
    basis = jnp.diag(basis) if basis.ndim == 1 else basis
    coarse = basis
    for step in scales.steps:
        coarse = step.matrix @ coarse if isinstance(step, Linear) else coarse[: step.kept]
        turn = _lapack.qr(coarse.T, True)[0]
        basis = basis.at[:, : len(turn)].set(basis[:, : len(turn)] @ turn)
        coarse = coarse @ turn[:, : step.kept]
    return basis
