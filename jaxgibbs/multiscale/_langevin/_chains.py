"""Running a batch of chains, and saying how far to trust them."""

import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _checks, _memory, _reals
from jaxgibbs._core._guard import Require
from jaxgibbs.multiscale._langevin import _mixing, _warm_up
from jaxgibbs.multiscale._langevin._dynamics import Settings, State, Target, advance
from jaxgibbs.multiscale._langevin._warm_up import FOUND, ROUNDS, Given

_WARM_UP_SHARE, _LEAST_DRAWS = 0.3, 8
_MOST_R_HAT, _LEAST_EFFECTIVE, _MOST_TEMPERATURE_ERROR = 1.05, 100, 0.1
# A chain whose mean squared momentum passes this has diverged.
_DIVERGED = 1e4
# For each coordinate of each chain, beside its draws.
_WORKING_COPIES = 16


class MixingWarning(RuntimeWarning):
    """The chains have diverged, have not mixed, or ran at the wrong temperature."""


class Bias(NamedTuple):
    """How the judged quantities change at twice the step size and twice the ratio.

    Where a change is well beyond its standard error, the bias is of about that size or less.

    Attributes:
        mean: the change of each mean, in standard deviations of the distribution.
        spread: the relative change of each standard deviation.
        standard_error: of either change, roughly.
    """

    mean: jax.Array
    spread: jax.Array
    standard_error: jax.Array


class Chains(NamedTuple):
    """Draws from Langevin dynamics, with their diagnostics.

    Attributes:
        draws: (chains, kept, size). A chain that diverged is NaN.
        energies: (chains, kept), the energy of each draw. A network's is its loss, less constants.
        r_hat: split R-hat, for the energy and then for each of the other judged quantities. Those
            are the coordinates, or for a network its predictions. It is 1 where the chains agree.
        effective_size: for the same, how many independent draws all chains together are worth.
        diverged: (chains,), whether each one blew up.
        temperature_errors: for each scale, in the coordinates' order, how much hotter it ran than
            it should, as a share. A variance is typically off by as much. Too high a ratio cools
            the slower scales, and too long a step or too small a batch heats any scale.
        step_size: as given or found, in units where a typical coordinate has frequency 1.
        ratio: as given or found, of each scale's speed to that of the next finer one.
        bias: a `Bias` if `check_bias` was set, and otherwise None.
    """

    draws: jax.Array
    energies: jax.Array
    r_hat: jax.Array
    effective_size: jax.Array
    diverged: jax.Array
    temperature_errors: jax.Array
    step_size: jax.Array
    ratio: jax.Array
    bias: Bias | None

    @property
    def mixed(self) -> jax.Array:
        """Whether none diverged, each R-hat is below 1.05, and each effective size is over 100."""
        settled = (self.r_hat < _MOST_R_HAT) & (self.effective_size > _LEAST_EFFECTIVE)
        return settled.all(axis=-1) & ~self.diverged.any(axis=-1)

    def to_arviz(self) -> dict[str, dict[str, Any]]:
        """ArviZ's groups `posterior` and `sample_stats`, as arrays over (chain, draw, ...)."""
        energies = np.asarray(self.energies)
        diverging = np.broadcast_to(np.asarray(self.diverged)[:, None], energies.shape)
        return {
            "posterior": {"w": np.asarray(self.draws)},
            "sample_stats": {"potential_energy": energies, "diverging": diverging},
        }


class Run(NamedTuple):
    """What decides the program. The lengths are the steps in a round, and between draws."""

    chains: int
    draws: int
    round_length: int
    thinning: int
    check_bias: bool


def planned(chains: Any, steps: int, draws: Any, check_bias: Any, size: int, way_out: str) -> Run:
    """`way_out` says how to get more steps."""
    chains = _checks.whole_number(chains, "chains")
    draws = _checks.whole_number(draws, "draws", minimum=_LEAST_DRAWS)
    _checks.require_flags(check_bias=check_bias)
    length = int(_WARM_UP_SHARE * steps) // ROUNDS
    if length == 0:
        least = -int(-ROUNDS // _WARM_UP_SHARE)
        raise ValueError(f"The chains need at least {least} steps, but have {steps}. {way_out}")
    later = steps - length * ROUNDS
    run = Run(chains, min(draws, later), length, max(later // draws, 1), check_bias)
    _memory.require_on_device(
        chains * size * (3 * run.draws + _WORKING_COPIES) * jnp.result_type(float).itemsize,
        f"{chains:,} chains with {run.draws:,} draws of {size:,} coordinates",
        "Keep fewer with draws=, or run fewer chains.",
    )
    return run


def checked_settings(step_size: Any, ratio: Any) -> Given:
    given = {"step_size": step_size, "ratio": ratio}
    return Given(**{n: FOUND if v is None else _reals.positive(v, n) for n, v in given.items()})


def sample(
    require: Require, target: Target, given: Given, key: jax.Array, start: jax.Array, run: Run
) -> Chains:
    """From positions over (chains, size). The draws are in the target's own coordinates."""
    require(given.step_size > 0, "step_size must be positive, but is {}.", given.step_size)
    in_range = (given.ratio > 0) & ((given.ratio <= 1) | (given.ratio == FOUND))
    require(in_range, "ratio must lie in (0, 1], but is {}.", given.ratio)
    key, drawing = jax.random.split(key)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(run.chains))
    is_prior = target.by_coordinate(target.shares)[None] == 0
    drawn, momenta = jax.random.normal(drawing, (2, *start.shape), start.dtype)
    start = jnp.where(is_prior, drawn, start)
    forces = jax.vmap(lambda key, position: target.force(position, target.batch(key)))(keys, start)
    require(jnp.isfinite(forces), "The energy's gradient is not finite where the chains start.")
    later = run.draws * run.thinning
    states = State(start, momenta)
    states, settings = _warm_up.warm_up(
        target, given, keys, states, forces, run.round_length, later
    )

    def kept(settings: Settings, first: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        def of_chain(key: jax.Array, state: State) -> Any:
            def draw(state: State, step: jax.Array) -> tuple[State, Any]:
                state, felt = advance(target, settings, key, state, step, step + run.thinning)
                is_sound = jnp.square(state.momentum).mean() < _DIVERGED
                state = state._replace(position=jnp.where(is_sound, state.position, jnp.nan))
                return state, (state.position, target.summaries(state.position), felt.excess)

            return jax.lax.scan(draw, state, first + jnp.arange(run.draws) * run.thinning)[1]

        return jax.vmap(of_chain)(keys, states)

    draws, summaries, excess = kept(settings, ROUNDS * run.round_length)
    diverged = ~jnp.isfinite(summaries).all(axis=(1, 2))
    r_hat, sizes = _diagnosed(summaries)
    bias = None
    if run.check_bias:
        step_size, ratio = 2 * settings.step_size, jnp.minimum(2 * settings.ratio, 1)
        coarse = Settings(step_size, ratio, settings.widths)
        others = kept(coarse, ROUNDS * run.round_length + later)[1]
        bias = _bias(summaries, sizes, others)
    return Chains(
        draws=jnp.where(diverged[:, None, None], jnp.nan, draws),
        energies=summaries[..., 0],
        r_hat=r_hat,
        effective_size=sizes,
        diverged=diverged,
        temperature_errors=jnp.nanmean(jnp.where(diverged[:, None], jnp.nan, excess.mean(1)), 0),
        step_size=settings.step_size,
        ratio=settings.ratio,
        bias=bias,
    )


def warn_of_doubts(found: Chains, more_steps: str) -> None:
    if _checks.holds_traced(found):
        return
    warn = functools.partial(warnings.warn, category=MixingWarning, stacklevel=3)
    worst = float(abs(found.temperature_errors).max())
    if count := int(found.diverged.sum()):
        warn(
            f"{count} of {len(found.diverged)} chains diverged, and hold NaN. "
            f"Pass a step_size below {float(found.step_size):.3g}."
        )
    elif not found.mixed:
        warn(
            f"The chains have not mixed: R-hat is up to {float(found.r_hat.max()):.3g}, and the "
            f"least effective size is {float(found.effective_size.min()):.0f}. {more_steps}"
        )
    if worst > _MOST_TEMPERATURE_ERROR:
        warn(
            f"A scale's temperature was off by {worst:.0%}, so the draws are biased. Pass a ratio "
            f"below {float(found.ratio):.3g} or a step_size below {float(found.step_size):.3g}."
        )


def _diagnosed(summaries: jax.Array) -> tuple[jax.Array, jax.Array]:
    def both(values: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _mixing.r_hat(values), _mixing.effective_size(values)

    return jax.lax.map(both, jnp.moveaxis(summaries, 2, 0))


def _bias(summaries: jax.Array, sizes: jax.Array, others: jax.Array) -> Bias:
    spread, theirs = (each.std(axis=(0, 1)) for each in (summaries, others))
    unit = jnp.where(spread == 0, 1, spread)
    shift = others.mean(axis=(0, 1)) - summaries.mean(axis=(0, 1))
    error = jnp.sqrt(1 / sizes + 1 / _diagnosed(others)[1])
    return Bias(shift / unit, (theirs - spread) / unit, error)
