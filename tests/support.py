"""Small data, and slow references in float64 that share no code with the package."""

import contextlib
import functools
import gzip
import struct
from collections import OrderedDict

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr
from scipy import special

from jaxgibbs import datasets, flow, information, networks

KEY = jax.random.key(0)
# Shared objects let tests reuse each other's compiled programs.
NET = networks.mlp((7, 5, 3), activation=jax.nn.tanh)
ADAM = optax.adam(0.02)


@contextlib.contextmanager
def optimizing():
    """Compiles as for users. That is the quicker way for a test that runs long."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


def blobs(examples, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=examples)
    return (rng.normal(size=(examples, 4)) + 2 * np.eye(4)[y]).astype(np.float32), y


TRAIN, TEST = blobs(50), blobs(21, seed=1)
IMAGES = TRAIN[0].reshape(50, 2, 2, 1)
SMALL = {"optimizer": ADAM, "epochs": 3, "batch_size": 16, "splits": {"train": TRAIN, "test": TEST}}
ONE_STEP = {"optimizer": optax.sgd(1.0), "epochs": 1, "batch_size": None}
NAMES = np.array(["cat", "dog", "émeu"])


def second_layer(variables, layers, labels):
    return information.weight_conditions(layers["hidden_1"], **variables["params"]["Dense_1"])


EVERYTHING = {
    "splits": {"train": TRAIN},
    "layers": ["logits", "hidden_1"],
    "estimators": {
        "gibbs": information.gibbs,
        "bins": functools.partial(information.binned, width=0.01),
    },
    "diagnostics": {"r": information.correlations},
    "probes": {"second": second_layer},
}


def small_sweep(**changes):
    options = SMALL | {"seeds": 5, "group_size": 2, "progress": False}
    return flow.sweep(KEY, NET, TRAIN, **options | changes)


IN_TWO = [(TRAIN[0][at::2], TRAIN[1][at::2]) for at in range(2)]


def streamed_grid(loader):
    study = {"optimizer": optax.adam, "grid": {"learning_rate": [0.01, 0.1]}, "seeds": 3}
    options = {"epochs": 3, "return_variables": True, "progress": False}
    return flow.sweep(KEY, NET, datasets.batches(loader), **study, **options)


def assert_same_steps(shorter, part_of_longer):
    """Whether a seed has learned is judged at the end of each sweep."""
    xr.testing.assert_equal(
        *(each.drop_vars("never_learned") for each in (shorter, part_of_longer))
    )


def linear(*shape):
    """It starts at zero, so one step of descent gives the gradient."""
    return networks.Network(
        lambda key, x: {"params": jnp.zeros((4, np.prod(shape, dtype=int)))},
        lambda v, x: OrderedDict(logits=(x @ v["params"]).reshape(*x.shape[:-1], *shape)),
    )


def bits(found):
    return np.transpose([found.i_x, found.i_y, found.i_xbar])[0]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path: path.read_bytes() for path in files}


class Noisy(nn.Module):
    """Trains with random numbers and running statistics."""

    rate: float = 0.2
    momentum: float = 0.9

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=self.momentum)(nn.Dense(6)(x))
        return nn.Dense(3)(nn.Dropout(self.rate, deterministic=not train)(nn.tanh(x)))


def compact(function):
    return type("Model", (nn.Module,), {"__call__": nn.compact(function)})()


def reference_bits(activations, labels):
    """I(X;F), I(Y;F) and their difference, as divergences of joint tables from their margins."""

    def mutual_information(joint):
        independent = joint.sum(axis=1, keepdims=True) * joint.sum(axis=0, keepdims=True)
        return special.rel_entr(joint, np.maximum(independent, 1e-300)).sum() / np.log(2)

    labels = np.asarray(labels)
    joint = special.softmax(np.asarray(activations, np.float64), axis=1) / len(labels)
    i_x = mutual_information(joint)
    i_y = mutual_information(np.array([joint[labels == y].sum(axis=0) for y in np.unique(labels)]))
    return np.array([i_x, i_y, i_x - i_y])


def reference_layers(variables, x, activation=np.tanh):
    params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), variables["params"])
    layers = [np.reshape(x, (len(x), -1))]
    for depth in range(len(params)):
        linear = layers[-1] @ params[f"Dense_{depth}"]["kernel"] + params[f"Dense_{depth}"]["bias"]
        layers.append(linear if depth == len(params) - 1 else activation(linear))
    return layers[1:]


def idx_bytes(array, code=0x08):
    header = struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_idx_folder(folder, separator="-", suffix=".gz"):
    """Writes a tiny set named like MNIST, and returns its raw splits."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, splits = np.random.default_rng(0), []
    for prefix, examples in [("train", 20), ("t10k", 10)]:
        images = rng.integers(256, size=(examples, 4, 5), dtype=np.uint8)
        labels = np.arange(examples, dtype=np.uint8) % 10
        for kind, array in [("images", images), ("labels", labels)]:
            content = idx_bytes(array)
            path = folder / f"{prefix}-{kind}{separator}idx{array.ndim}-ubyte{suffix}"
            path.write_bytes(gzip.compress(content) if suffix else content)
        splits.append((images, labels))
    return splits


def assert_loaded(splits, raw):
    for (x, y), (images, labels) in zip(splits, raw, strict=True):
        assert (x.dtype, y.dtype) == (np.float32, np.int32)
        np.testing.assert_allclose(x, images[..., None] / 255, rtol=1e-7)
        np.testing.assert_array_equal(y, labels)
