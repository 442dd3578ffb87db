"""The contract that every network meets."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax

Variables = Mapping[str, Any]
"""A network's arrays by collection, with those that are learned under `"params"`."""
Layers = OrderedDict[str, jax.Array]
"""Activations by name, in the order of computation, with `"logits"` last."""


class Network(NamedTuple):
    """A network as pure functions. Only `variables["params"]` is learned.

    Attributes:
        init: `init(key, x) -> variables`.
        apply: `apply(variables, x) -> layers`, in evaluation mode, where no example affects
            another. `layers` is an `OrderedDict` of activations with `"logits"` last.
        train: optional `train(key, variables, x) -> (logits, variables)`, with dropout on and
            statistics updated. Without it, training uses `apply`.

    Examples:
        A linear model with two outputs:

        >>> net = Network(
        ...     init=lambda key, x: {"params": jax.random.normal(key, (x.shape[1], 2))},
        ...     apply=lambda variables, x: OrderedDict(logits=x @ variables["params"]),
        ... )
        >>> x = jax.numpy.ones((5, 3))
        >>> net.apply(net.init(jax.random.key(0), x), x)["logits"].shape
        (5, 2)
    """

    init: Callable[[jax.Array, Any], Variables]
    apply: Callable[[Variables, Any], Layers]
    train: Callable[[jax.Array, Variables, Any], tuple[jax.Array, Variables]] | None = None


class ModuleNetwork(Network):
    """One made of a library's modules, whose weights are named by module."""


def with_channels(net: Network, channels: Mapping[str, Collection[int]]) -> Network:
    """Notes the layers that may have their units first, unlike Flax's, and their numbers."""
    vars(net.apply)["channels"] = channels
    return net


def channels_first(net: Network, shapes: Mapping[str, tuple[int, ...]]) -> tuple[str, ...]:
    """The layers whose units come ahead of their positions."""
    noted = getattr(net.apply, "channels", {})
    # A name that repeats is numbered, as in "block:out[1]".
    return tuple(
        name
        for name, shape in shapes.items()
        if len(shape) > 2 and shape[1] in noted.get(name, noted.get(name.rpartition("[")[0], ()))
    )


def checked_network(net: Any) -> Network:
    if not isinstance(net, Network):
        raise TypeError(
            f"net must be a networks.Network, such as networks.mlp((96, 32, 10)), "
            f"but is a {type(net).__name__}. Adapt a Flax model with networks.from_linen or "
            "networks.from_nnx, or an Equinox model with networks.from_equinox."
        )
    return net


def require_params(variables: Any) -> None:
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise TypeError(
            'variables must be a mapping with the learned weights under "params". '
            "For an NNX model, use networks.nnx_variables(model)."
        )


def layer_shapes(net: Network, variables: Variables, x: Any) -> dict[str, tuple[int, ...]]:
    """Found without computing anything."""
    require_params(variables)
    layers = jax.eval_shape(net.apply, variables, x)
    # JAX sorts the keys of a plain dict, which would lose the order of the layers.
    if not isinstance(layers, OrderedDict) or list(layers)[-1:] != ["logits"]:
        found = f" of {list(layers)}" if isinstance(layers, Mapping) else ""
        raise TypeError(
            'net.apply must return an OrderedDict of layers with "logits" last, '
            f"but returned a {type(layers).__name__}{found}."
        )
    return {name: layer.shape for name, layer in layers.items()}


def leaves_by_path(tree: Any) -> dict[str, Any]:
    """A box that names a weight's axes is no part of its path."""

    def is_box(node: Any) -> bool:
        return isinstance(node, nn.meta.AxisMetadata)

    bare = jax.tree.map(lambda n: jax.tree.leaves(n)[0] if is_box(n) else n, tree, is_leaf=is_box)
    found = jax.tree.leaves_with_path(bare)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in found}
