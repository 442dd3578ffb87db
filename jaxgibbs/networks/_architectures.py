"""The two papers' architectures, in Flax."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxgibbs._core import _checks
from jaxgibbs.networks._network import Layers, ModuleNetwork, Network, Variables

Activation = Callable[[jax.Array], jax.Array]


def mlp(
    widths: Iterable[int],
    *,
    activation: Activation = jax.nn.relu,
    initializer: jax.nn.initializers.Initializer = nn.linear.default_kernel_init,
) -> Network:
    """A multilayer perceptron in Flax. Each input is flattened on the way in.

    The arrays of a dict of inputs go side by side, in the sorted order of their names.

    Its layers are `"hidden_1"`, `"hidden_2"`, ..., each after its activation, and `"logits"`. Its
    variables have Flax's default names, `Dense_0`, `Dense_1`, ...

    Args:
        widths: the units of each layer. The last is the output, with one unit per class or target.
        activation: applied to every layer but the last.
        initializer: draws the weights; LeCun truncated normal by default. Biases start at 0.

    Returns:
        A `Network` that computes `h_l = activation(h_(l-1) W_l + b_l)`, from `h_0 = x`.

    Examples:
        >>> net = mlp((96, 32, 10), activation=jax.nn.tanh)
        >>> images = jnp.zeros((5, 28, 28, 1))
        >>> layers = net.apply(net.init(jax.random.key(0), images), images)
        >>> {name: layer.shape for name, layer in layers.items()}
        {'hidden_1': (5, 96), 'hidden_2': (5, 32), 'logits': (5, 10)}
    """
    widths = _checks.whole_numbers(widths, "widths", "(96, 32, 10)")
    for name, function, example in [
        ("activation", activation, "jax.nn.tanh"),
        ("initializer", initializer, "jax.nn.initializers.glorot_uniform()"),
    ]:
        if not callable(function):
            raise TypeError(f"{name} must be a function, such as {example}, but is {function!r}.")
    # Partials, unlike closures, show their arguments in a result's settings.
    architecture: dict[str, Any] = {"widths": widths, "activation": activation}
    return ModuleNetwork(
        init=functools.partial(_init_mlp, **architecture, initializer=initializer),
        apply=functools.partial(_apply_mlp, **architecture),
    )


def residual(depth: int, *, weight_variance: float = 0.1) -> Network:
    """Asadi & Abbe's residual network in Flax: `h_l = h_(l-1) + tanh(W_l h_(l-1))`, from `h_0 = x`.

    Every layer is as wide as the flattened input, and none has a bias, so zero weights give the
    identity. Layers are named as in `mlp`. The kernel of `Dense_0` is the transpose of `W_1`.

    Args:
        depth: the number of weight matrices.
        weight_variance: of the independent normal weights that `init` draws.

    Returns:
        A `Network`.

    Examples:
        >>> net, x = residual(3, weight_variance=0), jnp.array([[1.0, 2.0]])
        >>> net.apply(net.init(jax.random.key(0), x), x)["logits"].tolist()
        [[1.0, 2.0]]
    """
    depth = _checks.whole_number(depth, "depth")
    if not 0 <= weight_variance < math.inf:
        raise ValueError(f"weight_variance must be finite and at least 0, not {weight_variance}.")
    return ModuleNetwork(
        init=functools.partial(_init_residual, depth=depth, weight_variance=weight_variance),
        apply=functools.partial(_apply_residual, depth=depth),
    )


def _flattened(x: Any) -> jax.Array:
    if isinstance(x, Mapping):
        return jnp.hstack([_flattened(each) for each in jax.tree.leaves(x)])
    return jnp.asarray(x, jnp.result_type(float)).reshape(len(x), -1)


class _MLP(nn.Module):
    widths: tuple[int, ...]
    activation: Activation
    initializer: jax.nn.initializers.Initializer = nn.linear.default_kernel_init

    @nn.compact
    def __call__(self, x: Any) -> Layers:
        dtype = jnp.result_type(float)
        dense = functools.partial(nn.Dense, kernel_init=self.initializer, param_dtype=dtype)
        x = _flattened(x)
        layers = Layers()
        for depth, width in enumerate(self.widths[:-1], start=1):
            x = layers[f"hidden_{depth}"] = self.activation(dense(width)(x))
        layers["logits"] = dense(self.widths[-1])(x)
        return layers


def _init_mlp(key: jax.Array, x: Any, **fields: Any) -> Variables:
    return _MLP(**fields).init(key, x)


def _apply_mlp(variables: Variables, x: Any, **fields: Any) -> Any:
    return _MLP(**fields).apply(variables, x)


class _Residual(nn.Module):
    depth: int
    weight_variance: float = 0.0

    @nn.compact
    def __call__(self, x: Any) -> Layers:
        dtype = jnp.result_type(float)
        x = _flattened(x)
        normal = jax.nn.initializers.normal(math.sqrt(self.weight_variance))
        layers = Layers()
        for name in [*(f"hidden_{depth}" for depth in range(1, self.depth)), "logits"]:
            dense = nn.Dense(x.shape[1], use_bias=False, kernel_init=normal, param_dtype=dtype)
            x = layers[name] = x + jnp.tanh(dense(x))
        return layers


def _init_residual(key: jax.Array, x: Any, **fields: Any) -> Variables:
    return _Residual(**fields).init(key, x)


def _apply_residual(variables: Variables, x: Any, **fields: Any) -> Any:
    return _Residual(**fields).apply(variables, x)
