"""Trying a network on the user's data, before any number is drawn from it."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _reals, _rows
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs._core._sums import chunk_rows
from jaxgibbs.networks import _lookups, _probabilities, _separate
from jaxgibbs.networks._network import Network, Variables

_TRIED_EXAMPLES = 64
# Weights that all start below this would hide the branch behind them.
_NEARLY_ZERO = 0.01


@guarded
def passes_trial(
    require: Require,
    variables: Variables | None,
    inputs: Mapping[str, Any],
    *,
    net: Network,
    classifies: bool,
    separate_layers: tuple[str, ...],
    smallest_batch: int,
) -> jax.Array:
    """Raises if the network's numbers would mislead. Under a trace it returns False instead.

    Args:
        variables: None stands for those that training will make.
        inputs: by the name of their split.
        classifies: whether the outputs will be read as logits.
        separate_layers: those that will be computed in parts, so must treat each example alone.
        smallest_batch: the examples in the smallest of those parts, 1 or 2.
    """
    x = max(inputs.values(), key=_rows.count)
    true = net.init(jax.random.key(0), _rows.first(x)) if variables is None else variables
    if variables is None:
        variables = {**true, "params": jax.tree.map(_stand_in, true["params"])}
    for split, each in inputs.items():
        _lookups.require_inside_tables(require, net, variables, each, f"The {split} inputs")
    rows = chunk_rows(_rows.values_per_row(jax.eval_shape(net.apply, variables, x)))
    tried = min(_TRIED_EXAMPLES, max(rows // 8 * 2, 4))
    few = _rows.take(x, np.linspace(0, _rows.count(x) - 1, tried).astype(int))
    if classifies:
        # A small split is only ever run whole, so the model may depend on its length.
        sample = x if _rows.count(x) <= rows else few
        _probabilities.require_logits(require, net, variables, true["params"], sample)
    if separate_layers:
        alike = [each for each in inputs.values() if _rows.shaped(each, 1) == _rows.shaped(x, 1)]
        extremes = jax.tree.map(_extremes, *alike)
        _separate.require_separate_examples(
            require, net, variables, few, extremes, separate_layers, smallest_batch
        )
    return jnp.array(True)


def _extremes(*splits: jax.Array) -> jax.Array:
    ends = jnp.stack([end(each, 0) for each in splits for end in (jnp.min, jnp.max)])
    return jnp.stack([ends.min(0), ends.max(0)])


def _stand_in(initial: jax.Array) -> jax.Array:
    """Weights that hide no branch. Drawing the true matrices would also take seconds to compile."""
    if not jnp.issubdtype(initial.dtype, jnp.floating) or not initial.size:
        return initial
    signs = _reals.signs(initial.shape, initial.dtype)
    if initial.ndim > 1:
        return signs / (initial.size / initial.shape[-1]) ** 0.5
    signs = jnp.where(initial == 0, signs, jnp.sign(initial))
    return jnp.where(abs(initial).max() < _NEARLY_ZERO, signs / 2, initial)
