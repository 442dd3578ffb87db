"""The gradient of a split's loss, and how it varies from batch to batch."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _rewrite
from jaxgibbs._training._batches import Batches
from jaxgibbs.networks import Layers, Variables
from jaxgibbs.networks._network import leaves_by_path


def moments(loss: Callable[..., Any], params: Any, batches: Batches, key: jax.Array) -> Any:
    """The mean and the variance over one epoch of batches, each weighted by its size.

    `loss(params, batch)` gives the batch's mean loss and that size.
    """

    def add(_: jax.Array, batch: Any, carry: Any) -> Any:
        """Welford's running moments."""
        seen, mean, scatter = carry
        gradient, size = _rewrite.program(jax.grad(loss, has_aux=True))(params, batch)
        share = size / jnp.maximum(seen + size, 1)
        gaps = jax.tree.map(lambda g, m: g.conj().astype(m.dtype) - m, gradient, mean)
        mean = jax.tree.map(lambda m, gap: m + share * gap, mean, gaps)
        scatter = jax.tree.map(lambda s, gap: s + seen * share * abs(gap) ** 2, scatter, gaps)
        return seen + size, mean, scatter

    wide = jnp.result_type(float)
    zeros = jax.tree.map(lambda p: jnp.zeros(p.shape, jnp.promote_types(p.dtype, wide)), params)
    blank = jnp.zeros(()), zeros, jax.tree.map(jnp.real, zeros)
    (seen, mean, scatter), _ = batches.fold(add, blank, lambda _: key, batches.per_epoch)
    return mean, jax.tree.map(lambda each: each / seen, scatter)


def gradient_statistics(
    variables: Variables, layers: Layers, targets: Any, *, gradients: Any, gradient_variances: Any
) -> dict[str, dict[str, jax.Array]]:
    """A probe for the mean and the spread of each layer's batch gradients.

    With `g_b` the gradient of batch `b`'s loss in one layer's weights, and `m` its mean over an
    epoch of batches at fixed weights:

        mean = |m|        spread = sqrt(mean_b |g_b - m|^2)

    Shwartz-Ziv & Tishby (2017) divide both by the norm of the weights, and take the point where
    the spread overtakes the mean as the start of their diffusion phase.

    Args:
        variables: the network's variables. Weights under one module's path make one layer.
        layers: not used.
        targets: not used.
        gradients: the mean gradient, in the form of `variables["params"]`.
        gradient_variances: each weight's variance over the batches, in the same form.

    Returns:
        `mean`, `spread` and `weight_norm`, each by layer. Under the name `"gradient"`, they become
        the variables `gradient_mean` and so on, along an axis `gradient_part`.

    Examples:
        >>> from jaxgibbs import datasets, flow, networks
        >>> train, _ = datasets.load("synthetic")
        >>> net = networks.mlp((8, 2))
        >>> variables = net.init(jax.random.key(0), train[0])
        >>> found = flow.measure(net, variables, train, probes={"gradient": gradient_statistics})
        >>> flow.collect({0: found}).gradient_spread.gradient_part.values.tolist()
        ['Dense_0', 'Dense_1']
    """

    def root_of_sums(tree: Any, power: int) -> dict[str, jax.Array]:
        sums: dict[str, Any] = defaultdict(float)
        for path, leaf in leaves_by_path(tree).items():
            sums[path.rpartition("/")[0] or path or "params"] += (
                abs(leaf).astype(float) ** power
            ).sum()
        return {name: jnp.sqrt(total) for name, total in sums.items()}

    return {
        "mean": root_of_sums(gradients, 2),
        "spread": root_of_sums(gradient_variances, 1),
        "weight_norm": root_of_sums(variables["params"], 2),
    }
