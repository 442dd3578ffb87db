"""A batch's way through a network in training: its augmentation, dropout and statistics."""

from collections.abc import Callable
from typing import Any

import jax

from jaxgibbs._core import _checks, _rewrite, _rows
from jaxgibbs._core._examples import Examples
from jaxgibbs._training._likelihood import Likelihood
from jaxgibbs.networks import Network, Variables
from jaxgibbs.networks._network import ModuleNetwork

AUGMENT = 2**31 - 1
"""Folded into a step's key. Flax folds in hashes, and a user's own `train` usually splits it."""


def in_training(
    net: Network, key: jax.Array, variables: Variables, x: Any
) -> tuple[jax.Array, Variables]:
    """The outputs, and the variables with their statistics updated."""
    if net.train is None:
        return net.apply(variables, x)["logits"], variables
    # An adapted model is under jit already, so tracing it once more can break nothing.
    train = _rewrite.model(net.train) if isinstance(net, ModuleNetwork) else net.train
    outputs, updated = train(key, variables, x)
    if not isinstance(outputs, jax.Array):
        raise TypeError("net.train must return (logits, variables), not all layers.")
    return outputs, updated


def augmented(
    augment: Callable[..., Any],
    key: jax.Array,
    batch: Examples,
    net: Network,
    variables: Variables,
    likelihood: Likelihood,
) -> Examples:
    found = augment(key, *batch)
    if not isinstance(found, tuple | list) or len(found) != 2:
        raise TypeError(f"augment must return a pair (x, y), not a {type(found).__name__}.")
    x, y = found
    shape = jax.eval_shape(net.apply, variables, x)["logits"].shape
    y = y if y is batch.y else likelihood.augmented(y, shape[1:])
    _checks.same_length(range(shape[0]), range(_rows.count(y)), "The augmented inputs")
    return Examples(x, y)
