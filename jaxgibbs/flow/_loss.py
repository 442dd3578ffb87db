"""The loss: the cross-entropy, or the user's own."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from jaxgibbs import _labels, _sums
from jaxgibbs._guard import spoiler

Loss = Callable[[jax.Array, jax.Array], jax.Array]


def mean_loss(loss: Loss | None, logits: jax.Array, y: jax.Array) -> jax.Array:
    """A wrong traced label makes it, and its gradient, NaN."""
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    losses = (loss or optax.softmax_cross_entropy_with_integer_labels)(logits, y)
    if not isinstance(losses, jax.Array) or losses.shape[:1] not in ((), y.shape):
        raise TypeError(
            "loss(logits, labels) must return each example's loss, or their mean, "
            f"but for {len(y)} examples it returned {jax.tree.map(jnp.shape, losses)} as its shape."
        )
    return _sums.mean(losses.astype(logits.dtype)) * spoiler((y == _labels.INVALID).any())
