"""What decides a sweep's numbers, in a form that can be saved and compared on any machine.

Settings and data are compared exactly. Functions are opaque, so they are compared by what they
return for fixed inputs, to within what another device's rounding could explain. Where the
libraries are the same, their traces are compared too.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgibbs import information
from jaxgibbs._examples import Examples
from jaxgibbs.flow import _traces
from jaxgibbs.flow._describe import describe
from jaxgibbs.flow._groups import Groups
from jaxgibbs.flow._job import Job, State, optimizer_update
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


def facts(job: Job, key: jax.Array, seeds: int) -> dict[str, str]:
    """What must agree exactly, by the name that an error gives it."""
    plan, state = job.plan, jax.eval_shape(job.start, key)
    digest = functools.cache(lambda identity: _traces.digest(arrays[identity]))
    arrays = {id(array): array for array in jax.tree.leaves(job)}
    data = {"the training": job.train} | {
        f"the {name!r} split's": split
        for name, split in zip(job.split_names, job.splits, strict=True)
    }
    found = {
        "key": jax.random.key_data(key).tolist(),
        "seeds": seeds,
        "batch_size": job.batch_size,
        "jax_enable_x64": jnp.result_type(float) == jnp.float64,
        "the matmul precision": job.precision,
        "splits": list(job.split_names),
        **{f"{whose} inputs": digest(id(examples.x)) for whose, examples in data.items()},
        **{f"{whose} labels": digest(id(examples.y)) for whose, examples in data.items()},
        "the network's variables": _shapes(state.variables),
        "the optimizer's state": _shapes(state.optimizer),
        "layers": [layer.name for layer in plan.layers],
        "baseline": plan.baseline,
        "loss": "given" if plan.loss else "the cross-entropy",
        "penalty": "given" if job.penalty else "none",
        **{
            kind: [_label(name, function) for name, function in getattr(plan, kind)]
            for kind in ("estimators", "diagnostics", "probes")
        },
    }
    return {name: str(value) for name, value in found.items()}


def differing_facts(saved: dict[str, str], given: dict[str, str]) -> list[str]:
    return [
        f"{name}: {saved[name]} then, {value} now"
        for name, value in given.items()
        if saved.get(name, value) != value
    ]


def fingerprints(job: Job, key: jax.Array) -> dict[str, str]:
    """Of the job's functions as they are traced, and of the environment that traced them."""
    state = jax.eval_shape(job.start, key)
    return {
        "environment": _traces.environment(),
        "the optimizer or its learning rate": _traces.fingerprint(_update, job, state),
        "the network, the loss or the penalty": _traces.fingerprint(_objective, job, key),
        "an estimator, a diagnostic or a probe": _traces.fingerprint(_observe, job, 0, state),
    }


# These three are never compiled. `jit` keeps their traces for the next sweep.
_observe = jax.jit(Job.observe)


@jax.jit
def _update(job: Job, state: State) -> Any:
    params = state.variables["params"]
    extras = {"value": 1.0, "grad": params, "value_fn": optax.tree.norm}
    return optimizer_update(job.optimizer, params, job.optimizer.init(params), params, **extras)


@jax.jit
def _objective(job: Job, key: jax.Array) -> Any:
    variables = job.plan.net.init(key, job.train.x[:1])
    return job.objective(key, variables, Examples(*(a[: job.batch_size] for a in job.train)))


def differing_fingerprints(saved: dict[str, str], given: dict[str, str]) -> list[str]:
    if saved["environment"] != given["environment"]:
        return []
    differing = [name for name in given if saved[name] != given[name]]
    # The measuring trace holds the network's too, so only the first is a sure cause.
    return [f"{name}: a constant or an operation" for name in differing[:1]]


def responses(job: Job, key: jax.Array, groups: Groups) -> dict[str, np.ndarray]:
    """What the job's functions return for fixed inputs. Each last axis holds numbers of a size."""
    found = jax.device_get(_training_responses(job, key))
    plan = job.plan
    if not all(_is_ours(each) for _, each in plan.estimators + plan.diagnostics + plan.probes):
        states = groups.start(0)
        measured = [
            named(groups.devices.gather(groups.observe(_moved_states(states, scale), 0)))
            for scale in _WEIGHT_SCALES
        ]
        for name in measured[0]:
            if name.startswith(("i_", "diagnostics.")):
                found[name] = np.concatenate([each[name][0].ravel() for each in measured])
    return found


def differing_responses(saved: dict[str, np.ndarray], given: dict[str, np.ndarray]) -> list[str]:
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


def _shapes(tree: Any) -> str:
    return " ".join(f"{leaf.dtype}{list(leaf.shape)}" for leaf in jax.tree.leaves(tree))


def _is_ours(function: Any) -> bool:
    function = function.func if isinstance(function, functools.partial) else function
    return any(function is each for each in vars(information).values())


def _label(name: str, function: Any) -> str:
    """A function of ours is known by its own name and options. A user's is probed."""
    if not _is_ours(function):
        return name
    keywords = sorted(getattr(function, "keywords", {}).items())
    options = ", ".join(f"{option}={np.asarray(value).tolist()!r}" for option, value in keywords)
    return f"{name}: {describe(getattr(function, 'func', function))}({options})"
