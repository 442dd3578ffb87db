"""Certificates on MNIST and Fashion-MNIST, with data-free priors and with learnt ones.

Each holds with probability 0.95, from the 60,000 training images. Test images only check them.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pandas as pd

from common import records, wavelets
from common.options import parse
from jaxgibbs import flow, networks, posterior

# The data-free models were chosen by their certificates, so each pays for a family that holds it:
# any that is described by 60 bits. The features take 44: 4 for the angles, 12 for the two widths,
# 5 for the cells, 4 for the side, 6 for the oscillation, 4 for the slant, 4 for the pooling's
# width, 3 for the power and 2 for the normalisation. A network's sizes and kinds take fewer.
DATA_FREE_PRIORS = 2**60
# Listed before the first run: 32 and 64 channels or half as many, and 12 epochs or twice as many.
LEARNT_PRIORS = 4


class ShallowCNN(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        h = nn.avg_pool(nn.relu(nn.Conv(16, (7, 7), strides=2)(x)), (2, 2), (2, 2))
        return nn.Dense(10)(h.reshape(len(x), -1))


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        def finished(h: jax.Array) -> jax.Array:
            return nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(h))

        for channels in (32, 64):
            x = finished(nn.max_pool(nn.Conv(channels, (3, 3))(x), (2, 2), (2, 2)))
        x = nn.Dropout(0.3, deterministic=not train)(x.reshape(len(x), -1))
        return nn.Dense(10)(nn.Dropout(0.3, deterministic=not train)(finished(nn.Dense(128)(x))))


def shifted(key: jax.Array, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Moves the batch by up to two pixels."""
    padded = jnp.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)])
    return jax.lax.dynamic_slice(padded, (0, *jax.random.randint(key, 2, 0, 5), 0), x.shape), y


DATA_FREE: dict[str, tuple[networks.Network, Callable[[Any], Any]]] = {
    "wavelets and a last layer": (networks.mlp((10,)), wavelets.features),
    "CNN": (networks.from_linen(ShallowCNN()), jnp.asarray),
    "MLP": (networks.mlp((32, 10)), jnp.asarray),
}

options = parse(__doc__)
start_key, train_key, certify_key, test_key = jax.random.split(jax.random.key(0), 4)
draws = options.choose(None, quick=1000)


def test_error(post: posterior.Posterior, net: networks.Network, x: Any, y: Any) -> float:
    """Of drawn networks, each on a hundredth of the test images."""
    parts = math.gcd(len(y), 100)

    def guesses(both: tuple[networks.Variables, jax.Array]) -> jax.Array:
        return net.apply(*both)["logits"].argmax(axis=1)

    drawn = posterior.sample(test_key, post, parts)
    return float(
        (jax.lax.map(guesses, (drawn, x.reshape(parts, -1, *x.shape[1:]))).ravel() != y).mean()
    )


def row(found: posterior.Certificate, test_error: float, test_set_bound: float) -> list[Any]:
    print(f"{found}\nTest error: {test_error:.4f}\n", flush=True)
    bound, test_set_bound = jnp.ceil(1e4 * jnp.array([found.bound, test_set_bound])).tolist()
    numbers = float(found.error), test_error, float(found.kl), found.prior_cost
    return [bound / 1e4, test_set_bound / 1e4, *numbers, found.examples, found.draws]


def certificates(data: str) -> Iterator[list[Any]]:
    (x, y), test = options.load(data)
    epochs = options.size(paper=(1, 20)).epochs
    for name, (net, prepared) in list(DATA_FREE.items())[: options.choose(None, quick=1)]:
        train = prepared(x), y
        post = posterior.variational(
            train_key,
            net,
            net.init(start_key, train[0][:1]),
            train,
            optimizer=optax.adam(
                optax.cosine_decay_schedule(0.03, epochs * flow.steps_per_epoch(len(y), 250))
            ),
            epochs=epochs,
            batch_size=250,
            objective="bound",
            structure="kronecker",
        )
        found = posterior.certify(certify_key, post, train, draws=draws, priors=DATA_FREE_PRIORS)
        error = test_error(post, net, prepared(test[0]), test[1])
        yield [data, "data-free", name, *row(found, error, math.nan)]

    net, epochs = networks.from_linen(CNN()), options.size(paper=(1, 12)).epochs
    steps = max(epochs * math.ceil(0.7 * len(y) / 128), 10)
    learnt = posterior.split_and_certify(
        train_key,
        net,
        (x, y),
        optimizer=optax.adamw(optax.cosine_onecycle_schedule(steps, 0.005), weight_decay=0.05),
        epochs=epochs,
        batch_size=128,
        augment=shifted if data == "mnist" else None,
        draws=draws,
        priors=LEARNT_PRIORS,
    )
    error = test_error(learnt.posterior, net, *test)
    yield [data, "learnt", "CNN", *row(learnt.certificate, error, learnt.test_set_bound)]


rows = [
    each
    for data in ["mnist", "fashion_mnist"][: options.choose(2, quick=1)]
    for each in certificates(data)
]
columns = ["data", "prior", "model", "bound", "test_set_bound", "train_error", "test_error"]
table = pd.DataFrame(rows, columns=[*columns, "kl", "prior_cost", "examples", "draws"])
records.save_table(options, "certificate", table)
