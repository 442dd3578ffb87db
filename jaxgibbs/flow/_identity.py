"""What must be exactly the same for two sweeps to be one: settings, data and traces.

Traces are compared only where the libraries are the same. `_responses` compares functions anywhere.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgibbs._examples import Examples
from jaxgibbs.flow import _traces
from jaxgibbs.flow._describe import describe
from jaxgibbs.flow._estimates import is_ours
from jaxgibbs.flow._job import Job, State, optimizer_update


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


def _shapes(tree: Any) -> str:
    return " ".join(f"{leaf.dtype}{list(leaf.shape)}" for leaf in jax.tree.leaves(tree))


def _label(name: str, function: Any) -> str:
    """A function of ours is known by its own name and options. A user's is probed."""
    if not is_ours(function):
        return name
    keywords = sorted(getattr(function, "keywords", {}).items())
    options = ", ".join(f"{option}={np.asarray(value).tolist()!r}" for option, value in keywords)
    return f"{name}: {describe(getattr(function, 'func', function))}({options})"
