"""Plain JAX, and the matrix products alone. Training here skips the last, smaller batch."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from row import Job, jitted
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


def train(work: Workload) -> Job:
    optimizer, batches = optax.adam(LEARNING_RATE), len(work.x) // BATCH_SIZE

    def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(_layers(params, x)[-1], y).mean()

    def of_seed(key: jax.Array, x: jax.Array, y: jax.Array) -> Any:
        def step(carry: Any, rows: jax.Array) -> Any:
            params, state = carry
            updates, state = optimizer.update(jax.grad(loss)(params, x[rows], y[rows]), state)
            return (optax.apply_updates(params, updates), state), None

        def epoch(carry: Any, key: jax.Array) -> Any:
            order = jax.random.permutation(key, len(x))[: batches * BATCH_SIZE]
            return jax.lax.scan(step, carry, order.reshape(batches, BATCH_SIZE))

        params, keys = _init(key), jax.random.split(key, work.epochs)
        return jax.lax.scan(epoch, (params, optimizer.init(params)), keys)[0]

    keys = jax.random.split(jax.random.key(0), work.seeds)
    return jitted(jax.vmap(of_seed, (0, None, None)), keys, work.x, work.y)


def gibbs(layer: jax.Array, y: jax.Array) -> jax.Array:
    """I(X;F) and I(Y;F) in bits, by the formula."""

    def entropy(probs: jax.Array) -> jax.Array:
        return jax.scipy.special.entr(probs).sum(axis=-1) / jnp.log(2)

    probs, one_hot = jax.nn.softmax(layer), jax.nn.one_hot(y, WIDTHS[-1])
    by_class = one_hot.T @ probs / one_hot.sum(axis=0)[:, None]
    given = [entropy(probs).mean(), one_hot.mean(axis=0) @ entropy(by_class)]
    return entropy(probs.mean(axis=0)) - jnp.stack(given)


def measure(work: Workload) -> Job:
    def of_seed(params: Any, x: jax.Array, y: jax.Array) -> Any:
        return [gibbs(layer, y) for layer in _layers(params, x)]

    params = jax.vmap(_init)(jax.random.split(jax.random.key(0), work.seeds))
    return jitted(jax.vmap(of_seed, (0, None, None)), params, work.x, work.y)


def products(work: Workload) -> Job:
    """The forward and backward products of training, in their best shape and with nothing else."""

    def draw(*shape: int) -> jax.Array:
        return jax.random.normal(jax.random.key(0), shape)

    # All seeds share the first layer's inputs here, which makes it one wide product.
    first = draw(SHAPES[0][0], work.seeds * SHAPES[0][1])
    later = [(draw(work.seeds, BATCH_SIZE, s[0]), draw(work.seeds, *s)) for s in SHAPES[1:]]

    def step(batch: jax.Array, first: jax.Array, later: Any) -> list[jax.Array]:
        results = [batch.T @ (batch @ first)]
        for inputs, weights in later:
            outputs = inputs @ weights
            results += [inputs.mT @ outputs, outputs @ weights.mT]
        return results

    # Called from Python, since a compiled loop would hoist the unchanging products out.
    one_step = jitted(step, work.x[:BATCH_SIZE], first, later)

    def job() -> Any:
        for _ in range(work.epochs * (len(work.x) // BATCH_SIZE)):
            results = one_step()
        return results

    return job


def literal_tilt(hessian: jax.Array, depth: int, alpha: float) -> jax.Array:
    """Asadi & Abbe's steps for the precision alone: invert, marginalise, invert, mix."""
    size = len(hessian)
    precision = answer = hessian + jnp.eye(size)
    for kept in range(size - size // depth, 0, -size // depth):
        marginal = jnp.linalg.inv(jnp.linalg.inv(precision)[:kept, :kept])
        precision = (1 - alpha) * marginal + alpha * jnp.eye(kept)
        answer = answer.at[:kept, :kept].add(precision - marginal)
    return answer
