"""What all estimators return, and the formula that those who count neighbours share."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _elementary, _sums

_ROUNDING_BITS = 1e-5


class Information(NamedTuple):
    """The information in a layer F, in bits.

    Attributes:
        i_x: I(X;F), about the input.
        i_y: I(Y;F), about the label.
        i_xbar: I(Xbar;F) = I(X;F) - I(Y;F), about the input beyond its label.
    """

    i_x: jax.Array
    i_y: jax.Array
    i_xbar: jax.Array


Estimator = Callable[..., Information]
"""`f(activations, labels, *, num_classes)`. A random one takes `key=` too."""


def from_nats(i_y: jax.Array, i_xbar: jax.Array) -> Information:
    """A value below zero by rounding alone becomes 0. One that is truly negative stays."""
    i_y, i_xbar = (
        jnp.where(bits > -_ROUNDING_BITS, _elementary.nonnegative(bits), bits)
        for bits in (i_y / math.log(2), i_xbar / math.log(2))
    )
    return Information(i_x=i_y + i_xbar, i_y=i_y, i_xbar=i_xbar)


def from_neighbors(of_any: jax.Array, of_own: jax.Array, class_size: jax.Array) -> Information:
    """The information in a layer that cannot tell an example from its neighbours.

    Args:
        of_any: (..., examples), how many neighbours each example has, itself included.
        of_own: the same, within the example's own class.
        class_size: (examples,), the size of each example's class.
    """
    class_size = jnp.broadcast_to(class_size.astype(of_own.dtype), of_own.shape)
    log_share, log_own_share = jnp.log(of_any / of_any.shape[-1]), jnp.log(of_own / class_size)
    return from_nats(_sums.mean(log_own_share - log_share), _sums.mean(-log_own_share))
