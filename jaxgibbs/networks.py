"""Networks as pure functions that return every layer."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxgibbs import _checks

__all__ = ["Network", "mlp"]

Variables = Mapping[str, Any]
Layers = OrderedDict[str, jax.Array]
Activation = Callable[[jax.Array], jax.Array]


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


def mlp(
    widths: Iterable[int],
    *,
    activation: Activation = jax.nn.relu,
    initializer: jax.nn.initializers.Initializer = nn.linear.default_kernel_init,
) -> Network:
    """A multilayer perceptron in Flax. Each input is flattened on the way in.

    Its layers are `"hidden_1"`, `"hidden_2"`, ..., each after its activation, and `"logits"`. Its
    variables have Flax's default names, `Dense_0`, `Dense_1`, ...

    Args:
        widths: the units of each layer. The last is the output, with one unit per class.
        activation: applied to every layer but the last.
        initializer: draws the weights; LeCun truncated normal by default. Biases start at 0.

    >>> net = mlp((96, 32, 10), activation=jax.nn.tanh)
    >>> images = jnp.zeros((5, 28, 28, 1))
    >>> layers = net.apply(net.init(jax.random.key(0), images), images)
    >>> {name: layer.shape for name, layer in layers.items()}
    {'hidden_1': (5, 96), 'hidden_2': (5, 32), 'logits': (5, 10)}
    """
    if not isinstance(widths, Iterable):
        raise TypeError(f"widths must be a sequence, such as (96, 32, 10), but is {widths!r}.")
    widths = tuple(_checks.whole_number(width, "each width") for width in widths)
    if not widths:
        raise ValueError("widths is empty. Give at least the width of the output layer.")
    for name, function, example in [
        ("activation", activation, "jax.nn.tanh"),
        ("initializer", initializer, "jax.nn.initializers.glorot_uniform()"),
    ]:
        if not callable(function):
            raise TypeError(f"{name} must be a function, such as {example}, but is {function!r}.")
    # Partials, unlike closures, show their arguments in a result's settings.
    architecture: dict[str, Any] = {"widths": widths, "activation": activation}
    return Network(
        init=functools.partial(_init_mlp, **architecture, initializer=initializer),
        apply=functools.partial(_apply_mlp, **architecture),
    )


class _MLP(nn.Module):
    widths: tuple[int, ...]
    activation: Activation
    initializer: jax.nn.initializers.Initializer = nn.linear.default_kernel_init

    @nn.compact
    def __call__(self, x: Any) -> Layers:
        dtype = jnp.result_type(float)
        dense = functools.partial(nn.Dense, kernel_init=self.initializer, param_dtype=dtype)
        x = jnp.asarray(x, dtype).reshape(len(x), -1)
        layers = Layers()
        for depth, width in enumerate(self.widths[:-1], start=1):
            x = layers[f"hidden_{depth}"] = self.activation(dense(width)(x))
        layers["logits"] = dense(self.widths[-1])(x)
        return layers


def _init_mlp(key: jax.Array, x: Any, **fields: Any) -> Variables:
    return _MLP(**fields).init(key, x)


def _apply_mlp(variables: Variables, x: Any, **fields: Any) -> Any:
    return _MLP(**fields).apply(variables, x)
