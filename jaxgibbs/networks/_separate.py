"""Whether a network treats each example alone, as chunks and Jacobians assume."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._guard import Require
from jaxgibbs.networks._network import Network, Variables

_PROBED_EXAMPLES = 8
# Outputs may differ by this much between batch sizes, since a model may compute in bfloat16.
_MIXING = 0.05


def require_separate_examples(
    require: Require,
    net: Network,
    variables: Variables,
    x: jax.Array,
    layers: list[str],
    *,
    batch_size: int,
) -> None:
    """Compares a few examples together with the same in batches of 1 or 2."""
    few = x[np.linspace(0, len(x) - 1, _PROBED_EXAMPLES).astype(int)]
    apply = functools.partial(net.apply, variables)
    apart, together = jax.vmap(apply)(few.reshape(-1, batch_size, *x.shape[1:])), apply(few)
    for name in layers:
        alone, batched = (jnp.ravel(found[name]).astype(float) for found in (apart, together))
        # A norm over a small batch can divide 0 by 0.
        lost = jnp.isnan(alone).any() & jnp.isfinite(batched).all()
        require(
            ~(lost | (abs(batched - alone).max() > _MIXING * abs(alone).max())),
            "The network's output for an example depends on the others in its batch, as with a "
            "norm over the batch. Each example must stand alone: fix the statistics.",
        )
