"""The contract that every network meets."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

Variables = Mapping[str, Any]
Layers = OrderedDict[str, jax.Array]


class Network(NamedTuple):
    """A network as pure functions. Only `variables["params"]` is learned.

    Attributes:
        init: `init(key, x) -> variables`.
        apply: `apply(variables, x) -> layers`, in evaluation mode, where no example affects
            another. `layers` is an `OrderedDict` of activations with `"logits"` last.
        train: optional `train(key, variables, x) -> (logits, variables)`, with dropout on and
            statistics updated. Without it, training uses `apply`.
    """

    init: Callable[[jax.Array, Any], Variables]
    apply: Callable[[Variables, Any], Layers]
    train: Callable[[jax.Array, Variables, Any], tuple[jax.Array, Variables]] | None = None
