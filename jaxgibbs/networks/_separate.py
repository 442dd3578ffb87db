"""Whether a network treats each example alone, as chunks and Jacobians assume."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _jaxprs, _rows
from jaxgibbs._core._guard import Require
from jaxgibbs.networks._network import Network, Variables

# Shares of a layer's range over the examples. Beside other examples the arithmetic is the same,
# unless a maximum over the batch steadies a softmax. In a smaller batch it all rounds differently.
_BESIDE_OTHERS, _IN_SMALLER_BATCH = 1e-4, 5e-3


def require_separate_examples(
    require: Require,
    net: Network,
    variables: Variables,
    x: Any,
    extremes: Any,
    layers: Sequence[str],
    smallest_batch: int,
) -> None:
    """Compares the examples `x` with the same beside other examples, and in smaller batches.

    The `extremes` are the least and the greatest of each input over all the data. They stand in
    for the rare example that would decide a maximum over the batch.
    """
    apply, count = functools.partial(net.apply, variables), _rows.count(x)
    # A random half, since a regular one could miss a model that pairs rows regularly.
    kept = np.random.RandomState(0).rand(count) < 0.5
    pool = jax.tree.map(lambda *parts: jnp.concatenate(parts), x, extremes)
    swapped = [np.where(kept, np.arange(count), other) for other in (0, count, count + 1)]
    in_each = jax.lax.map(apply, _rows.take(pool, np.stack([np.arange(count), *swapped])))
    apart = jax.vmap(apply)(_rows.take(x, np.arange(count).reshape(-1, smallest_batch)))
    rounding = max(8 * _coarsest_rounding(jax.make_jaxpr(apply)(x)), 1e-4)
    for name in layers:
        together, *beside_others = in_each[name].reshape(4, count, -1).astype(float)
        alone = apart[name].reshape(count, -1).astype(float)
        sizes = jnp.nan_to_num(abs(together), posinf=0)
        extent = jnp.nan_to_num(jnp.ptp(together, axis=0), posinf=0).max()
        slack = _BESIDE_OTHERS * extent + float(jnp.finfo(jnp.float32).eps) * sizes
        mixed = jnp.array([(abs(together - each) > slack)[kept] for each in beside_others]).any()
        mixed |= (abs(together - alone) > _IN_SMALLER_BATCH * extent + rounding * sizes.max()).any()
        # A norm over a small batch can divide 0 by 0.
        mixed |= jnp.isnan(alone).any() & jnp.isfinite(together).all()
        require(
            ~mixed,
            "The network's output for an example depends on the others in its batch, as with a "
            "norm over the batch. Each example must stand alone: fix the statistics.",
        )


def _coarsest_rounding(traced: Any) -> float:
    """A model may compute in bfloat16, whatever it returns."""
    results = (var for each in _jaxprs.all_equations(traced.jaxpr) for var in each.outvars)
    dtypes = {var.aval.dtype for var in results if hasattr(var.aval, "dtype")}
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    return max((float(jnp.finfo(dtype).eps) for dtype in floats), default=0)
