"""Discrete distributions made from others."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _reals
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs._core._reals import TwoParts
from jaxgibbs.discrete import _arguments, _cellwise, _family
from jaxgibbs.discrete._scales import as_step, same_states
from jaxgibbs.discrete._steps import Step, whole


def gibbs(energy: Any, log_prior: Any = None, *, temperature: Any = 1.0) -> jax.Array:
    """The distribution proportional to `prior * exp(-energy / temperature)`, shaped as `energy`.

    It minimises `E[energy] + temperature * KL(p, prior)`. Without a prior, it minimises
    `E[energy] - temperature * entropy(p)`. An energy of +inf forbids a state.

    Args:
        energy: the energy of each state, in an array of any shape.
        log_prior: log-probabilities of the same states, or None for no prior.
        temperature: a positive, finite scalar.

    Returns:
        Normalised log-probabilities, in the shape of `energy`.

    Examples:
        >>> print(jnp.exp(gibbs([0.0, jnp.log(3.0), jnp.inf])).round(2))
        [0.75 0.25 0.  ]
    """
    energy = _arguments.energy(energy)
    if log_prior is not None:
        log_prior = _arguments.distribution(log_prior, "log_prior", energy.rounded, "energy")
    return _gibbs(energy, log_prior, _reals.scalar(temperature, "temperature"))


def marginalize(log_p: Any, step: Any) -> jax.Array:
    """The distribution of the cell that a state falls in.

    Args:
        log_p: the log-probability of each state, in an array of any shape.
        step: how to group the states into cells: an entry of `scales.steps`, an integer array with
            the cell of each state, or the number of leading axes to keep.

    Returns:
        The normalised log-probability of each cell: in the shape of the axes that are kept, or as a
        vector if the step lists each state's cell.

    Examples:
        >>> print(jnp.exp(marginalize(jnp.zeros(4), [0, 0, 0, 1])).round(2))
        [0.75 0.25]
    """
    log_p = _arguments.distribution(log_p, "log_p")
    return _marginalize(log_p, as_step(step, log_p.shape, "log_p"))


def condition(log_p: Any, step: Any, cell: Any) -> jax.Array:
    """The distribution given that the state lies in `cell`.

    Args:
        log_p: the log-probability of each state, in an array of any shape.
        step: how to group the states into cells, as in `marginalize`.
        cell: the flat index of one cell, whose probability must not be zero.

    Returns:
        Normalised log-probabilities in the shape of `log_p`. They are -inf outside the cell.

    Examples:
        >>> print(jnp.exp(condition(jnp.zeros(4), [0, 0, 1, 1], cell=1)).round(2))
        [0.  0.  0.5 0.5]
    """
    log_p = _arguments.distribution(log_p, "log_p")
    cell = _arguments.indices(_reals.scalar(cell, "cell"), "cell")
    return _condition(log_p, as_step(step, log_p.shape, "log_p"), cell)


def concatenate(log_coarse: Any, log_fine: Any, step: Any) -> jax.Array:
    """Draws a cell from `log_coarse`, then a state from `log_fine` given that cell.

    So `concatenate(marginalize(p, step), p, step)` is `p`. `log_fine` must have mass in every cell
    where `log_coarse` has.

    Args:
        log_coarse: the log-probability of each cell.
        log_fine: the log-probability of each state. Only the ratios within each cell matter.
        step: how to group the states into cells, as in `marginalize`.

    Returns:
        Normalised log-probabilities, in the shape of `log_fine`.

    Examples:
        >>> log_coarse = jnp.log(jnp.array([0.5, 0.5]))
        >>> print(jnp.exp(concatenate(log_coarse, jnp.zeros(3), [0, 0, 1])).round(2))
        [0.25 0.25 0.5 ]
    """
    log_fine = _arguments.distribution(log_fine, "log_fine")
    log_coarse = _arguments.distribution(log_coarse, "log_coarse")
    step = as_step(step, log_fine.shape, "log_fine")
    same_states(log_coarse.shape, "log_coarse", step.coarse_shape, "the step's coarse scale")
    return _concatenate(log_coarse, log_fine, step)


def temper(log_p: Any, power: Any) -> jax.Array:
    """The paper's scaled distribution, proportional to `p^power`.

    The power 0 gives the uniform distribution on the states where p has mass.

    Args:
        log_p: the log-probability of each state, in an array of any shape.
        power: a finite scalar, at least 0. Above 1 it sharpens p, and below 1 it flattens p.

    Returns:
        Normalised log-probabilities, in the shape of `log_p`.

    Examples:
        >>> print(jnp.exp(temper(jnp.log(jnp.array([0.9, 0.1])), 0.5)).round(2))
        [0.75 0.25]
    """
    return _temper(_arguments.distribution(log_p, "log_p"), _reals.scalar(power, "power"))


def tilt(log_p: Any, log_q: Any, weight: Any) -> jax.Array:
    """The geometric mixture, proportional to `p^weight q^(1 - weight)`: q at 0, and p at 1.

    Args:
        log_p: the log-probability of each state, in an array of any shape.
        log_q: log-probabilities of the same states: in the shape of `log_p`, or flat.
        weight: the share of p, a scalar from 0 to 1.

    Returns:
        Normalised log-probabilities, in the shape of `log_p`.

    Examples:
        >>> print(jnp.exp(tilt(jnp.log(jnp.array([0.9, 0.1])), jnp.zeros(2), 0.5)).round(2))
        [0.75 0.25]
    """
    log_p = _arguments.distribution(log_p, "log_p")
    log_q = _arguments.distribution(log_q, "log_q", log_p, "log_p")
    return _tilt(log_p, log_q, _reals.scalar(weight, "weight"))


@guarded
def _gibbs(
    require: Require, energy: TwoParts, log_prior: jax.Array | None, temperature: jax.Array
) -> jax.Array:
    beta = 1 / _reals.temperature(require, temperature, _reals.dtype_of((energy, log_prior)))
    level = _family.start(require, energy, log_prior, beta)
    log_p, _ = _family.eliminate(require, level, whole(level.floor.size), beta, jnp.ones_like(beta))
    return log_p.reshape(energy.rounded.shape)


@guarded
def _marginalize(require: Require, log_p: jax.Array, step: Step) -> jax.Array:
    log_p = _arguments.log_probabilities(require, log_p, "log_p")
    return _cellwise.split(log_p, step)[1].reshape(step.coarse_shape)


@guarded
def _condition(require: Require, log_p: jax.Array, step: Step, cell: jax.Array) -> jax.Array:
    conditional, log_mass = _cellwise.split(_arguments.log_weights(require, log_p, "log_p"), step)
    chosen = jnp.arange(log_mass.size) == cell.astype(int)
    last = log_mass.size - 1
    require(chosen.any(), f"cell must be a flat index from 0 to {last}, but is {{}}.", cell)
    require(log_mass[cell] > -jnp.inf, "log_p has no mass in cell {} to condition on.", cell)
    return jnp.where(step.spread(chosen), conditional, -jnp.inf).reshape(log_p.shape)


@guarded
def _concatenate(
    require: Require, log_coarse: jax.Array, log_fine: jax.Array, step: Step
) -> jax.Array:
    coarse, fine = _reals.promote((log_coarse, log_fine))
    coarse = _arguments.log_probabilities(require, coarse, "log_coarse")
    conditional, log_mass = _cellwise.split(_arguments.log_weights(require, fine, "log_fine"), step)
    unrefined = (coarse > -jnp.inf) & (log_mass == -jnp.inf)
    require(
        ~unrefined, "log_coarse has mass in cell {}, but log_fine has none.", unrefined.argmax()
    )
    return _family.refine(coarse, conditional, step).reshape(log_fine.shape)


@guarded
def _temper(require: Require, log_p: jax.Array, power: jax.Array) -> jax.Array:
    normalized = _arguments.log_probabilities(require, log_p, "log_p")
    power = _reals.cast(power, normalized.dtype)
    require((power >= 0) & (power < jnp.inf), "power must be finite and at least 0, not {}.", power)
    return _cellwise.normalize(_cellwise.power(normalized, power)).reshape(log_p.shape)


@guarded
def _tilt(require: Require, log_p: jax.Array, log_q: jax.Array, weight: jax.Array) -> jax.Array:
    p, q = _arguments.pair(require, log_p, log_q)
    weight = _reals.fraction(require, weight, "weight", p.dtype)
    mixed = _cellwise.power(p, weight) + _cellwise.power(q, 1 - weight)
    # At either end, a state that only the other distribution rules out is possible.
    mixed = jnp.where(
        mixed == -jnp.inf, jnp.select([weight == 1, weight == 0], [p, q], mixed), mixed
    )
    require((mixed > -jnp.inf).any(), "log_p and log_q share no state, so their tilt has no mass.")
    return _cellwise.normalize(mixed).reshape(log_p.shape)
