"""A batch's mean loss: the likelihood's own, or the user's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _checks, _jaxprs, _reals, _rows, _sums
from jaxgibbs._core._guard import nan_where
from jaxgibbs._training._likelihood import Likelihood

_TRIED_EXAMPLES = 4


def mean_loss(
    likelihood: Likelihood, own: Callable[..., Any] | None, outputs: jax.Array, y: Any
) -> tuple[jax.Array, jax.Array]:
    """The mean over all that is not ignored, and how many examples or positions that is.

    A wrong traced label makes the mean, and its gradient, NaN.
    """
    outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
    losses = likelihood.losses(outputs, y) if own is None else _called(own, outputs, y)
    kept = likelihood.kept(y)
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


def require_ignoring(likelihood: Likelihood, own: Any, shape: tuple[int, ...], y: Any) -> None:
    """Tries a user's loss on a few padded examples, with two different outputs at the padding."""
    if own is None or _checks.holds_traced(y) or likelihood.ignore_label is None:
        return
    y = jax.tree.map(np.asarray, y)
    if (kept := likelihood.kept(y)) is None or kept.shape != shape[: kept.ndim] or kept.all():
        return
    by_example = kept.reshape(len(kept), -1)
    rows = np.r_[
        np.flatnonzero(~by_example.all(axis=1))[:_TRIED_EXAMPLES], by_example.sum(1).argmax()
    ]
    outputs = _reals.signs((len(rows), *shape[1:]), jnp.result_type(float))
    ignored = ~kept[rows].reshape(len(rows), *kept.shape[1:], *[1] * (len(shape) - kept.ndim))
    first, second = (
        mean_loss(likelihood, own, each, jnp.asarray(y[rows]))[0]
        for each in (outputs, jnp.where(ignored, -3 * outputs, outputs))
    )
    if not _checks.is_traced(first) and not np.isclose(first, second, rtol=1e-5, atol=0):
        fault = "is NaN for" if np.isnan(first) else "counts the outputs at"
        raise ValueError(
            f"Your loss {fault} labels that are ignore_label={likelihood.ignore_label}. Return "
            f"one value for each label, in shape {('examples', *kept.shape[1:])}, and those are "
            "left out for you. Or leave them out yourself, with jnp.where."
        )


def _called(own: Callable[..., Any], outputs: jax.Array, y: Any) -> Any:
    try:
        losses = own(outputs, y)
    except Exception as error:
        given = jax.tree.map(lambda each: f"{each.dtype}{list(each.shape)}", (outputs, y))
        error.add_note(
            f"Your loss was given the outputs and targets {given}. Classes arrive as indices, "
            "unless augment returns probabilities. With likelihood=None, targets stay as given."
        )
        raise
    if outputs.size == len(outputs) > 1 and _pairs_all_with_all(own, outputs, y):
        raise ValueError(
            f"Your loss pairs every output with every target, since a shape ({len(outputs)}, 1) "
            f"meets a shape ({len(outputs)},). It is given outputs of shape {outputs.shape} and "
            f"targets of shape {jax.tree.map(jnp.shape, y)}. Use ravel() on both. If you mean "
            "all pairs, say so with jnp.broadcast_to."
        )
    return losses


def _pairs_all_with_all(own: Callable[..., Any], outputs: jax.Array, y: Any) -> bool:
    """Whether a column and a row are broadcast together, which mix outputs with targets."""
    leaves, count = jax.tree.leaves((outputs, y)), _rows.count(outputs)
    jaxpr = _jaxprs.flattened(jax.make_jaxpr(own)(outputs, y), leaves).jaxpr
    of_outputs = _jaxprs.dependents(jaxpr.eqns, jaxpr.invars[:1])
    of_targets = _jaxprs.dependents(jaxpr.eqns, jaxpr.invars[1:])
    for equation in jaxpr.eqns:
        operands = _jaxprs.variables_of(equation.invars)
        shapes = {var.aval.shape for var in operands}
        mixes = not of_outputs.isdisjoint(operands) and not of_targets.isdisjoint(operands)
        if (
            mixes
            and shapes == {(count, 1), (1, count)}
            and equation.primitive.name != "dot_general"
        ):
            return True
    return False
