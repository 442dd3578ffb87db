"""Whether a network treats each example alone, as chunks and Jacobians assume."""

import jax
import jax.numpy as jnp

from jaxgibbs._guard import Require
from jaxgibbs.networks._network import Network, Variables

_PROBED_EXAMPLES = 8
# Outputs may differ by this much between batch sizes, since a model may compute in bfloat16.
_MIXING = 0.05


def require_separate_examples(
    require: Require, net: Network, variables: Variables, x: jax.Array, layers: list[str]
) -> None:
    few = x[:: -(-len(x) // _PROBED_EXAMPLES)]
    each = jax.vmap(lambda example: net.apply(variables, example[None]))(few)
    together = net.apply(variables, few)
    for name in layers:
        alone, batched = (jnp.ravel(found[name]).astype(float) for found in (each, together))
        # A norm over a batch of one can divide 0 by 0.
        lost = jnp.isnan(alone).any() & jnp.isfinite(batched).all()
        require(
            ~(lost | (abs(batched - alone).max() > _MIXING * abs(alone).max())),
            "The network's output for an example depends on the others in its batch, as with a "
            "norm over the batch. Each example must stand alone: fix the statistics.",
        )
