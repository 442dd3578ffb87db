"""Recognising a sweep's functions by what they return for fixed inputs.

The answers must agree to within what another device's rounding could explain.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._examples import Examples
from jaxgibbs.flow._estimates import is_ours
from jaxgibbs.flow._groups import Groups
from jaxgibbs.flow._job import Job, State
from jaxgibbs.flow._loss import mean_loss
from jaxgibbs.flow._patterns import pattern, sketch
from jaxgibbs.flow._wave import named

# Each cause changes those after it, so only the first that differs is worth naming.
_CAUSES = {
    "init": "the network's initial weights",
    "layers": "the network's outputs",
    "train": "the network's outputs in training",
    "statistics": "the network's running statistics",
    "loss": "the loss",
    "penalty": "the penalty",
    "gradient": "the network's gradients",
}
_TOLERANCE = 1e-3
# Rounding can put a ReLU on the other side of its kink, which moves a gradient further.
_GRADIENT_TOLERANCE = 3e-2
_LOGIT_LEADS = np.array([8, 0, -8], np.float32)
# A measured value this small may be nothing but rounding.
_NEGLIGIBLE_MEASUREMENT = 1e-5
# At one scale of the activations, two estimators may both be at their ceiling.
_WEIGHT_SCALES = (0.1, 1.0, 4.0)


def of(job: Job, key: jax.Array, groups: Groups) -> dict[str, np.ndarray]:
    """What the job's functions return for fixed inputs. Each last axis holds numbers of a size."""
    found = jax.device_get(_training_responses(job, key))
    plan = job.plan
    if not all(is_ours(each) for _, each in plan.estimators + plan.diagnostics + plan.probes):
        states = groups.start(0)
        measured = [
            named(groups.devices.gather(groups.observe(_moved_states(states, scale), 0)))
            for scale in _WEIGHT_SCALES
        ]
        for name in measured[0]:
            if name.startswith(("i_", "diagnostics.")):
                found[name] = np.concatenate([each[name][0].ravel() for each in measured])
    return found


def differing(saved: dict[str, np.ndarray], given: dict[str, np.ndarray]) -> list[str]:
    for name in dict.fromkeys([*_CAUSES, *saved, *given]):
        if not _close(saved.get(name), given.get(name), name):
            if name in _CAUSES:
                return [_CAUSES[name]]
            kind, _, field = name.partition(".")
            return [
                f"the values of {field!r}" if kind == "diagnostics" else "the estimators' values"
            ]
    return []


def _close(saved: np.ndarray | None, given: np.ndarray | None, name: str) -> bool:
    if saved is None or given is None or saved.shape != given.shape:
        return saved is given
    sizes = np.nan_to_num(abs(saved), posinf=0).max(axis=-1, keepdims=True, initial=0)
    tolerance = _GRADIENT_TOLERANCE if name == "gradient" else _TOLERANCE
    floor = 0 if name in _CAUSES else _NEGLIGIBLE_MEASUREMENT
    return bool(np.isclose(given, saved, 0, tolerance * sizes + floor, equal_nan=True).all())


@jax.jit
def _training_responses(job: Job, key: jax.Array) -> dict[str, jax.Array]:
    net, classes = job.plan.net, job.plan.num_classes
    x = job.train.x[:: len(job.train.x) // job.batch_size][: job.batch_size]
    y = jnp.arange(len(x), dtype=job.train.y.dtype) % classes
    with jax.default_matmul_precision("highest"):
        initial = job.start(key).variables
        variables = _moved(initial, 1.0)
        layers = net.apply(variables, x)

        def objective(params: Any) -> jax.Array:
            return job.objective(key, variables | {"params": params}, Examples(x, y))[0]

        found = {
            "init": sketch(initial),
            "layers": sketch(
                [layers[layer.name] for layer in job.plan.layers] + [layers["logits"]]
            ),
            # One row, since the gradient of a bias before a normalisation is nothing but rounding.
            "gradient": sketch(jax.grad(objective)(variables["params"])).ravel(),
        }
        if net.train is not None:
            logits, updated = net.train(key, variables, x)
            found |= {"train": sketch(logits), "statistics": sketch(updated)}
        if job.plan.loss is not None:
            found["loss"] = _loss_response(job)
        if job.penalty is not None:
            found["penalty"] = sketch(jnp.asarray(job.penalty(variables, layers, y)))
    return found


def _loss_response(job: Job) -> jax.Array:
    """Its values and gradients for every class, at logits that are right, unsure and wrong."""
    size, classes = job.batch_size, job.plan.num_classes

    def of_batch(first: jax.Array) -> jax.Array:
        y = (first + jnp.arange(size)) % classes
        lead = _LOGIT_LEADS[:, None, None] * jax.nn.one_hot(y, classes)[None]
        loss = jax.value_and_grad(lambda logits: mean_loss(job.plan.loss, logits, y))
        values, gradients = jax.vmap(loss)(lead + pattern((1, size, classes)))
        slopes = jnp.linalg.norm(gradients[:, :classes], axis=-1)
        return jnp.stack([jnp.broadcast_to(values[:, None], slopes.shape), slopes])

    return jax.lax.map(of_batch, jnp.arange(0, classes, size)).swapaxes(0, 1).reshape(2, -1)


def _moved(variables: Any, scale: Any) -> dict[str, Any]:
    """Other weights than the initial ones, whose zeros could hide a part of the network."""

    def move(leaf: jax.Array) -> jax.Array:
        return (scale * (leaf + pattern(leaf.shape, leaf.dtype) / 64)).astype(leaf.dtype)

    return {**variables, "params": jax.tree.map(move, variables["params"])}


@jax.jit
def _moved_variables(variables: Any, scale: Any) -> Any:
    return jax.vmap(_moved, in_axes=(0, None))(variables, scale)


def _moved_states(states: State, scale: float) -> State:
    moved = _moved_variables(states.variables, scale)
    shardings = jax.tree.map(lambda leaf: leaf.sharding, states.variables)
    return states._replace(variables=jax.device_put(moved, shardings))
