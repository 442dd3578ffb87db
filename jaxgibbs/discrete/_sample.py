"""Draws from a discrete distribution, accurate and cheap for any number of states."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _checks, _reals
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.discrete import _arguments, _cellwise
from jaxgibbs.discrete._steps import LeadingAxes

_BRANCHES = 16


def sample(key: jax.Array, log_p: Any, shape: Any = ()) -> jax.Array:
    """Independent states, as flat indices in an array of `shape`.

    `jnp.unravel_index(states, log_p.shape)` gives their coordinates. Under a trace, an invalid
    distribution gives -1.

    Args:
        key: a JAX random key.
        log_p: the log-probability of each state, in an array of any shape.
        shape: the number of draws, or the shape of an array of them. The default is one draw.

    Returns:
        Integers in an array of `shape`, each an index into the flattened `log_p`.

    Examples:
        >>> log_p = jnp.log(jnp.array([[0.0, 0.0], [1.0, 0.0]]))  # one state is certain
        >>> print(sample(jax.random.key(0), log_p, 3))
        [2 2 2]
    """
    log_p = _arguments.distribution(log_p, "log_p")
    roots = jnp.zeros(_reals.sample_shape(shape), int)
    return _descend(_checks.single_key(key), log_p, roots)


@guarded
def _descend(require: Require, key: jax.Array, log_p: jax.Array, nodes: jax.Array) -> jax.Array:
    """Walks down a tree over the states.

    One categorical draw would cost draws x states, and a float32 cumulative sum cannot tell ten
    million states apart.
    """
    log_mass, tree = _arguments.log_weights(require, log_p, "log_p"), []
    while log_mass.size > 1:
        padded = jnp.pad(log_mass, (0, -log_mass.size % _BRANCHES), constant_values=-jnp.inf)
        shape = (padded.size // _BRANCHES, _BRANCHES)
        conditional, log_mass = _cellwise.split(padded, LeadingAxes(shape, 1))
        tree.append(conditional.reshape(shape))
    noise = jax.random.gumbel(key, (len(tree), *nodes.shape, _BRANCHES), log_mass.dtype)
    for children, gumbels in zip(reversed(tree), noise, strict=True):
        nodes = nodes * _BRANCHES + (children[nodes] + gumbels).argmax(axis=-1)
    return nodes
