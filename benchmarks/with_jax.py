"""Plain JAX, and the matrix products alone. The baselines skip the last, smaller batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from workload import BATCH_SIZE, LEARNING_RATE, SHAPES, WIDTHS, Workload


def _init(key: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
    draw = jax.nn.initializers.lecun_normal()
    keys = jax.random.split(key, len(SHAPES))
    return [(draw(k, shape), jnp.zeros(shape[1])) for k, shape in zip(keys, SHAPES, strict=True)]


def _layers(params: Any, x: jax.Array) -> list[jax.Array]:
    layers = []
    for weights, bias in params[:-1]:
        x = jax.nn.relu(x @ weights + bias[None])
        layers.append(x)
    weights, bias = params[-1]
    return [*layers, x @ weights + bias[None]]


def _waiting(function: Callable[..., Any], *arguments: Any) -> Callable[[], object]:
    compiled, arguments = jax.jit(function), jax.device_put(arguments)
    return lambda: jax.block_until_ready(compiled(*arguments))


def train(work: Workload, *, shared_order: bool) -> Callable[[], object]:
    optimizer, batches = optax.adam(LEARNING_RATE), len(work.x) // BATCH_SIZE

    def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(_layers(params, x)[-1], y).mean()

    def epoch(key: jax.Array, x: jax.Array, y: jax.Array) -> Any:
        def step(carry: Any, rows: jax.Array) -> Any:
            params, state = carry
            updates, state = optimizer.update(jax.grad(loss)(params, x[rows], y[rows]), state)
            return (optax.apply_updates(params, updates), state), None

        params = _init(key)
        order = jax.random.permutation(jax.random.key(1) if shared_order else key, len(x))
        rows = order[: batches * BATCH_SIZE].reshape(batches, BATCH_SIZE)
        return jax.lax.scan(step, (params, optimizer.init(params)), rows)[0]

    keys = jax.random.split(jax.random.key(0), work.seeds)
    return _waiting(jax.vmap(epoch, (0, None, None)), keys, work.x, work.y)


def measure(work: Workload) -> Callable[[], object]:
    def entropy(probs: jax.Array) -> jax.Array:
        return jax.scipy.special.entr(probs).sum(axis=-1)

    def gibbs(layer: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        probs, one_hot = jax.nn.softmax(layer), jax.nn.one_hot(y, WIDTHS[-1])
        by_class = one_hot.T @ probs / one_hot.sum(axis=0)[:, None]
        h_f = entropy(probs.mean(axis=0))
        return h_f - entropy(probs).mean(), h_f - one_hot.mean(axis=0) @ entropy(by_class)

    def of_seed(params: Any, x: jax.Array, y: jax.Array) -> Any:
        return [gibbs(layer, y) for layer in _layers(params, x)]

    params = jax.vmap(_init)(jax.random.split(jax.random.key(0), work.seeds))
    return _waiting(jax.vmap(of_seed, (0, None, None)), params, work.x, work.y)


def products(work: Workload) -> Callable[[], object]:
    """The forward and backward products of an epoch, in their best shape and with nothing else."""
    batch = jnp.asarray(work.x[:BATCH_SIZE])
    # All seeds share the first layer's inputs here, which makes it one wide product.
    first = jnp.ones((SHAPES[0][0], work.seeds * SHAPES[0][1]))
    later = [
        (jnp.ones((work.seeds, BATCH_SIZE, shape[0])), jnp.ones((work.seeds, *shape)))
        for shape in SHAPES[1:]
    ]

    def step(batch: jax.Array, first: jax.Array, later: Any) -> list[jax.Array]:
        results = [batch.T @ (batch @ first)]
        for inputs, weights in later:
            outputs = inputs @ weights
            results += [inputs.mT @ outputs, outputs @ weights.mT]
        return results

    # Called from Python, since a compiled loop would hoist the unchanging products out.
    one_step = _waiting(step, batch, first, later)

    def epoch() -> None:
        for _ in range(len(work.x) // BATCH_SIZE):
            one_step()

    return epoch
