"""Lan & Barner's networks, and how they are trained."""

import functools
from typing import Any

import jax
import numpy as np
import optax

from common.options import Options, Size
from jaxgibbs import datasets, flow, networks

KEY = jax.random.key(0)
ON_SYNTHETIC: dict[str, Any] = {"optimizer": optax.adam(0.01), "batch_size": None}
ON_IMAGES: dict[str, Any] = {"optimizer": optax.adam(0.001), "batch_size": 128}

_UNIFORM = jax.nn.initializers.glorot_uniform()
# Tables 4, 5 and 7. The paper has no MLP7.
MLP = {
    "MLP1": networks.mlp((8, 6, 2), initializer=_UNIFORM),
    "MLP2": networks.mlp((8, 6, 2), initializer=_UNIFORM, activation=jax.nn.tanh),
    "MLP3": networks.mlp((1, 6, 2), initializer=_UNIFORM),
    "MLP4": networks.mlp((96, 32, 10)),
    "MLP5": networks.mlp((96, 32, 10), activation=jax.nn.tanh),
    "MLP6": networks.mlp((32, 96, 10)),
    "MLP8": networks.mlp((256, 128, 96, 10)),
    "MLP9": networks.mlp((256, 128, 96, 10), activation=jax.nn.tanh),
    "MLP10": networks.mlp((96, 128, 256, 10)),
}


@functools.cache
def with_softmax(net: networks.Network) -> networks.Network:
    """The same network with the layer "softmax", which is the paper's output layer."""

    def apply(variables: networks.Variables, x: jax.Array) -> networks.Layers:
        layers = net.apply(variables, x)
        layers["softmax"] = jax.nn.softmax(layers["logits"])
        layers.move_to_end("logits")
        return layers

    return networks.Network(net.init, apply)


def steps_per_epoch(train: datasets.Split) -> int:
    return flow.steps_per_epoch(len(train[0]), ON_IMAGES["batch_size"])


def round_steps(epochs: int, per_epoch: int) -> np.ndarray:
    """About six a decade: round numbers of steps within the first epoch, and then of epochs."""
    rounded = np.outer(10 ** np.arange(5), [1, 1.5, 2, 3, 5, 7]).ravel().astype(int)
    whole = np.append(rounded[rounded < epochs], [0, epochs])
    return np.union1d(rounded[rounded < per_epoch], whole * per_epoch)


def sweep(
    options: Options, name: str, net: networks.Network, train: Any, size: Size, **settings: Any
) -> Any:
    """A sweep that goes on from where it last stopped. Scripts that use one name share it."""
    print(f"{name}: {size.seeds} seeds, {size.epochs} epochs", flush=True)
    checkpoint = options.resume / f"{name}-{size.seeds}-seeds-{size.epochs}-epochs"
    return flow.sweep(KEY, net, train, **size._asdict(), checkpoint=checkpoint, **settings)


def of_seed(variables: networks.Variables, seed: int) -> networks.Variables:
    return jax.tree.map(lambda leaf: leaf[seed], variables)
