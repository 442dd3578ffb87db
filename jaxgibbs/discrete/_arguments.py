"""Users' distributions and energies: shapes are checked outside compiled code, values inside."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _checks, _reals
from jaxgibbs._core._guard import Require
from jaxgibbs._core._reals import TwoParts
from jaxgibbs.discrete import _cellwise
from jaxgibbs.discrete._scales import same_states


def states(value: Any, name: str) -> Any:
    array = _reals.array(value, name)
    if array.size == 0:
        raise ValueError(f"{name} holds no states: its shape is {array.shape}.")
    return array


def distribution(value: Any, name: str, like: Any = None, like_name: str = "") -> Any:
    """Log-weights, over the same states as the array `like` if that is given."""
    array = states(value, name)
    if like is not None:
        same_states(array.shape, name, like.shape, like_name)
    if not _checks.is_traced(array) and array.size > 1:
        concrete = np.asarray(array)
        if concrete.flat[0] >= 0 and concrete.min() >= 0 and abs(concrete.sum() - 1) < 1e-5:
            raise ValueError(
                f"{name} looks like probabilities, but must be log-probabilities: take its "
                "logarithm. If these really are log-weights, subtract 1 from them all."
            )
    if _reals.is_wide(array) and np.isfinite(peak := array.max()):
        return array - float(peak)  # an offset changes nothing, but would crowd out digits
    return array


def energy(value: Any) -> TwoParts:
    return _reals.two_parts(states(value, "energy"))


def log_weights(require: Require, values: jax.Array, name: str) -> jax.Array:
    """Flat, and as given."""
    values = _reals.promote(values.ravel())
    require(values < jnp.inf, f"{name} holds NaN or +inf, which no log-probability can be.")
    require((values > -jnp.inf).any(), f"{name} has no mass: every log-probability is -inf.")
    return values


def log_probabilities(require: Require, values: jax.Array, name: str) -> jax.Array:
    """Flat, and normalised."""
    return _cellwise.normalize(log_weights(require, values, name))


def pair(require: Require, log_p: jax.Array, log_q: jax.Array) -> tuple[jax.Array, jax.Array]:
    log_p, log_q = _reals.promote((log_p, log_q))
    return log_probabilities(require, log_p, "log_p"), log_probabilities(require, log_q, "log_q")


def energies(require: Require, energy: TwoParts) -> TwoParts:
    """Flat, with +inf as the only value that is not finite."""
    rounded = energy.rounded.ravel()
    require(~jnp.isnan(rounded), "energy holds NaN.")
    require(rounded != -jnp.inf, "energy has no minimum: it holds -inf. +inf forbids a state.")
    return TwoParts(rounded, jnp.broadcast_to(energy.lost.ravel(), rounded.shape))


def indices(value: Any, name: str) -> Any:
    array = _reals.array(value, name)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must be a flat index, an integer, but has dtype {array.dtype}.")
    if _reals.is_wide(array) and (abs(array) > np.iinfo(np.int32).max).any():
        raise ValueError(f"{name} must be a flat index, but one is as large as {abs(array).max()}.")
    return array
