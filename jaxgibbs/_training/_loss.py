"""A batch's mean loss: the likelihood's own, or the user's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _sums
from jaxgibbs._core._guard import nan_where
from jaxgibbs._training._likelihood import Likelihood


def mean_loss(
    likelihood: Likelihood, own: Callable[..., Any] | None, outputs: jax.Array, y: Any
) -> tuple[jax.Array, jax.Array]:
    """The mean over all that is not ignored, and how many examples or positions that is.

    A wrong traced label makes the mean, and its gradient, NaN.
    """
    outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
    losses, kept = (own or likelihood.losses)(outputs, y), likelihood.kept(y)
    if not isinstance(losses, jax.Array) or losses.shape[:1] not in ((), outputs.shape[:1]):
        raise TypeError(
            "loss(outputs, targets) must return each example's loss, or their mean, but for "
            f"{len(outputs)} examples it returned {jax.tree.map(jnp.shape, losses)} as its shape."
        )
    losses = losses.astype(outputs.dtype)
    factor = nan_where(likelihood.is_wrong(y))
    if kept is None:
        count = losses.size if losses.ndim else len(outputs)
        return _sums.mean(losses) * factor, jnp.asarray(count, losses.dtype)
    if not losses.ndim:
        return losses * factor, kept.sum(dtype=losses.dtype)
    # The loss may have summed some of the labels' axes, or may have more of its own.
    shared = losses.shape[: kept.ndim]
    if kept.shape[: len(shared)] != shared:
        raise TypeError(
            f"loss returned shape {losses.shape} for labels of shape {kept.shape}, so it is "
            "unclear which of its values to ignore. Return one for each label, or their mean."
        )
    kept = kept.reshape(*shared, -1).any(axis=-1)
    losses = jnp.where(kept, losses.reshape(*shared, -1).mean(axis=-1), 0)
    count = kept.sum(dtype=losses.dtype)
    return _sums.mean(losses) * (kept.size / jnp.maximum(count, 1)) * factor, count
