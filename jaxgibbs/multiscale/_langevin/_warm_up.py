"""Bringing the chains to equilibrium, in rounds that each choose the settings anew."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.multiscale._langevin._dynamics import FRICTION, Settings, State, Target, advance

ROUNDS = 20
# In place of a setting, so that given and found ones share a program.
FOUND = np.inf
# The step times the highest frequency. Beyond 2 the dynamics are unstable.
_REACH = 0.5
# Curvature is read from the change of the force over this share of a width.
_NUDGE, _NUDGES, _POWER_STEPS = 0.3, 6, 6
# The heat that the batches' noise may add, in the first round and from the middle one on.
_FIRST_NOISE, _LAST_NOISE = 2.0, 0.05
# The ratio may cause this error, or more if the slowest scale would not get this much time.
_TEMPERATURE_ERROR, _LEAST_TIME, _MOST_RATIO = 0.01, 120, 0.3
# A chain this hot, whose energy has risen, is taken to be unstable.
_UNSTABLE = 100


class Given(NamedTuple):
    """The settings that the user has fixed. `FOUND` leaves one to the warm-up."""

    step_size: Any
    ratio: Any


class _Round(NamedTuple):
    states: State
    settings: Settings
    caution: jax.Array
    squared_forces: jax.Array


def warm_up(
    target: Target,
    given: Given,
    keys: jax.Array,
    states: State,
    forces: jax.Array,
    length: int,
    later: int,
) -> tuple[State, Settings]:
    """Runs `ROUNDS` rounds of that `length` in steps, to prepare for so many `later` steps."""
    dtype, first_momenta = states.position.dtype, states.momentum

    def one_round(last: _Round, number: jax.Array) -> tuple[_Round, None]:
        own = jax.vmap(jax.random.fold_in, (0, None))(keys, number)
        widths = _widths(target, own, last.states.position, last.settings.widths)
        noise = jnp.zeros(len(target.sizes), dtype)
        if target.batches > 1:
            # The forces over a whole round show what a few batches miss, such as a rare input.
            widths = jnp.minimum(widths, jax.lax.rsqrt(last.squared_forces / target.batches))
            speeds = last.settings.ratio ** target.levels.astype(dtype)
            noise = speeds * target.mean_by_scale(widths**2 * last.squared_forces)
        stiffness = _stiffness(target, own, last.states.position, widths)
        early = jnp.maximum(1 - 2 * number.astype(dtype) / ROUNDS, 0)
        allowed = _LAST_NOISE * (_FIRST_NOISE / _LAST_NOISE) ** early
        step_size = jnp.minimum(
            _REACH * jax.lax.rsqrt(stiffness), 2 * FRICTION * allowed / noise.max()
        )
        step_size = jnp.where(given.step_size == FOUND, last.caution * step_size, given.step_size)
        settings = Settings(jnp.asarray(step_size, dtype), last.settings.ratio, widths)
        first = number * length
        run = functools.partial(advance, target, settings, first=first, last=first + length)
        states, felt = jax.vmap(run)(keys, last.states)
        failed = jax.vmap(functools.partial(_is_unstable, target))(own, last.states, states)
        # Such a chain goes back, and all go on more carefully.
        states = State(
            jnp.where(failed[:, None], last.states.position, states.position),
            jnp.where(failed[:, None], first_momenta, states.momentum),
        )
        caution = jnp.where(failed.any(), last.caution / 2, jnp.minimum(1.2 * last.caution, 1))
        ratio = _next_ratio(
            target, settings, felt.excess - step_size * noise[None] / (2 * FRICTION), later
        )
        # Until the chains have settled, their temperatures say nothing of the ratio.
        is_due = (given.ratio == FOUND) & (number >= ROUNDS // 4)
        settings = settings._replace(ratio=jnp.where(is_due, ratio, settings.ratio).astype(dtype))
        squares = jnp.where(failed.any(), last.squared_forces, felt.squared_forces.mean(axis=0))
        return _Round(states, settings, caution, squares), None

    ratio = jnp.where(
        given.ratio == FOUND, jnp.where(target.levels[0], _MOST_RATIO, 1), given.ratio
    )
    one = jnp.ones((), dtype)
    settings = Settings(one, jnp.asarray(ratio, dtype), jnp.ones_like(states.position[0]))
    found = jax.lax.scan(
        one_round,
        _Round(states, settings, one, jnp.square(forces).mean(axis=0)),
        jnp.arange(ROUNDS),
    )[0]
    return found.states, found.settings


def _next_ratio(target: Target, settings: Settings, excess: jax.Array, later: int) -> jax.Array:
    """Too high a ratio lets heat flow from the slower scales into the fastest."""
    errors = jnp.where(target.levels > 0, -excess.mean(axis=0), excess.mean(axis=0))
    errors -= excess.std(axis=0) / len(excess) ** 0.5  # one round is short, and so noisy
    error = jnp.nan_to_num(jnp.where(target.shares > 0, errors, 0).max(), nan=jnp.inf)
    wanted = settings.ratio * jnp.clip(_TEMPERATURE_ERROR / jnp.maximum(error, 1e-6), 0.3, 1.3)
    # A scale that feels no force starts in equilibrium, so it needs no time.
    slowest = jnp.where(target.shares > 0, target.levels, 0).max().astype(wanted.dtype)
    least = jnp.where(slowest > 0, (_LEAST_TIME / (later * settings.step_size)) ** (1 / slowest), 0)
    ratio = jnp.minimum(jnp.maximum(wanted, least), _MOST_RATIO)
    return jnp.where(target.levels[0], ratio, 1)


def _bend(
    target: Target, position: jax.Array, batch: Any, widths: jax.Array, way: jax.Array
) -> Any:
    """The curvature times a direction, in widths. A difference also sees the kinks of a ReLU."""
    ends = position[None] + _NUDGE * jnp.stack([way, -way]) * widths[None]
    ahead, behind = jax.lax.map(lambda end: target.force(end, batch), ends)
    return widths * (behind - ahead) / (2 * _NUDGE)


def _widths(target: Target, keys: jax.Array, positions: jax.Array, widths: jax.Array) -> jax.Array:
    """Such that each row of the curvature has length 1. None is wider than the prior."""

    def of_chain(key: jax.Array, position: jax.Array, widths: jax.Array) -> jax.Array:
        signs = jax.random.rademacher(key, position.shape, position.dtype)
        return _bend(target, position, target.batch(key), widths, signs)

    def refine(turn: jax.Array, widths: jax.Array) -> jax.Array:
        own = jax.vmap(jax.random.fold_in, (0, None))(keys, turn)
        bends = jax.vmap(of_chain, (0, 0, None))(own, positions, widths)
        rows = jnp.nan_to_num(jnp.sqrt(jnp.square(bends).mean(axis=0)), nan=1e8, posinf=1e8)
        # One that is far too wide shrinks at once. Else it moves slowly, since the rows are noisy.
        change = jnp.where(rows > 16, (rows / 4) ** -0.5, jnp.maximum(rows, 0.1) ** -0.125)
        return jnp.minimum(widths * change, 1)

    return jax.lax.fori_loop(0, _NUDGES, refine, widths)


def _stiffness(
    target: Target, keys: jax.Array, positions: jax.Array, widths: jax.Array
) -> jax.Array:
    """The greatest curvature at any chain, in widths."""

    def of_chain(key: jax.Array, position: jax.Array) -> jax.Array:
        def power(_: jax.Array, way: jax.Array) -> jax.Array:
            return _bend(target, position, target.batch(key), widths, way / jnp.linalg.norm(way))

        way = jax.random.normal(key, position.shape, position.dtype)
        return jnp.linalg.norm(jax.lax.fori_loop(0, _POWER_STEPS, power, way))

    return jnp.maximum(jnp.nanmax(jax.vmap(of_chain)(keys, positions)), 1)


def _is_unstable(target: Target, key: jax.Array, before: State, after: State) -> jax.Array:
    positions, batch = jnp.stack([before.position, after.position]), target.batch(key)
    start, end = jax.lax.map(lambda each: target.energy(each, batch) + each @ each / 2, positions)
    heat = jnp.square(after.momentum).mean()
    return ~jnp.isfinite(end + heat) | ((heat > _UNSTABLE) & (end > start))
