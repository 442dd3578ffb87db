"""Whether two sweeps are one: the same facts, and the same programs for the user's functions."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs import _checks, _device, _fingerprint
from jaxgibbs.flow._describe import describe
from jaxgibbs.flow._estimates import is_ours, on_layer
from jaxgibbs.flow._job import Job, update_alone
from jaxgibbs.flow._result import versions

# Another version of these may draw other random numbers, and lowers a function to another program.
_LIBRARIES = ("jax", "jaxlib", "flax", "optax")


class Identity(NamedTuple):
    """All by the names that an error gives them. A checkpoint of format 1 has only the facts.

    Attributes:
        programs: for each function, a checksum, and whether that covers all that it does.
        environment: what can change a checksum although the function is the same.
    """

    facts: dict[str, str]
    programs: dict[str, Any]
    environment: dict[str, str]


def of(job: Job, key: jax.Array, facts: dict[str, str]) -> Identity:
    installed = versions()
    environment = {name: installed[name] for name in (*_LIBRARIES, "jaxgibbs")}
    # A user's function may call ours, and some of those tile their work to suit the device.
    environment["the device"] = "a CPU" if _device.is_cpu() else "an accelerator"
    return Identity(facts, dict(_programs.eval_shape(job, key).items), environment)


def compare(saved: Identity, given: Identity) -> tuple[list[str], list[str]]:
    """What is known to differ, and why the two may differ unseen."""
    if not saved.programs:
        # Format 1 dealt matrix Rényi's blocks by another rule, which a block_size can make up for.
        facts = (
            each.facts | {"estimators": _less_block_sizes(each.facts)} for each in (saved, given)
        )
        return _changes(*facts), ["it is in format 1, which does not record its functions exactly"]
    moved = _changes(saved.environment, given.environment)
    doubts = [change for change in moved if change.partition(":")[0] in _LIBRARIES]
    doubts += [
        f"{name} calls Python or a custom kernel, whose work cannot be seen"
        for name, (_, complete) in given.programs.items()
        if not complete
    ]
    # A later program can hold an earlier one, so only the first that differs is a sure cause.
    other = [
        name
        for name, (checksum, _) in given.programs.items()
        if checksum not in saved.programs.get(name, ())
    ]
    if differing := _changes(saved.facts, given.facts):
        return differing, []
    if other and not moved:
        return [f"{other[0]}: it computes something else"], []
    if other and not doubts:
        doubts = [f"{other[0]} has another program, perhaps only because of {moved[0]}"]
    return [], doubts


def facts(job: Job, key: jax.Array, seeds: int) -> dict[str, str]:
    """What must agree exactly, by the name that an error gives it."""
    plan, state = job.plan, jax.eval_shape(job.start, key)
    digest = functools.cache(lambda identity: _fingerprint.of_array(arrays[identity]))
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
        "jax_threefry_partitionable": jax.config.jax_threefry_partitionable,  # type: ignore[attr-defined]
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


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    items: tuple[tuple[str, _fingerprint.Fingerprint], ...]


@jax.jit
def _programs(job: Job, key: jax.Array) -> _Static:
    """Never compiled. `jit` keeps the answer for as long as it keeps the sweep's own traces."""
    calls = _users_calls(job, key)
    return _Static(tuple((name, _fingerprint.of_function(*call)) for name, *call in calls))


def _users_calls(job: Job, key: jax.Array) -> Iterator[tuple[Any, ...]]:
    """Each function with its arguments. Gradients count too, since a function can set its own."""
    plan, net, optimizer, penalty = job.plan, job.plan.net, job.optimizer, job.penalty
    x, y = (each[: job.batch_size] for each in job.train)
    variables = dict(net.init(key, x[:1]))
    logits = net.apply(variables, x)["logits"]

    def with_gradient(function: Any, variables: Any, direction: Any, *rest: Any) -> Any:
        value, pull_back, others = jax.vjp(
            lambda params: function(variables | {"params": params}, *rest),
            variables["params"],
            has_aux=True,
        )
        return value, others, pull_back(direction.astype(value.dtype))

    def train(variables: Any, key: jax.Array, x: jax.Array) -> Any:
        return (
            net.train(key, variables, x) if net.train else (net.apply(variables, x)["logits"], ())
        )

    yield "the network's initialiser", net.init, key, x[:1]
    yield "the network", net.apply, variables, x
    yield (
        "the network in training",
        functools.partial(with_gradient, train),
        variables,
        logits,
        key,
        x,
    )
    params, one = variables["params"], jnp.ones(())
    update = functools.partial(update_alone, optimizer)
    yield "the optimizer or its learning rate", update, params, params, optimizer.init(params), one
    if (loss := plan.loss) is not None:
        yield "the loss", jax.value_and_grad(lambda *a: loss(*a).mean()), logits.astype(float), y
    if penalty is not None:

        def of_weights(variables: Any, x: jax.Array, y: jax.Array) -> Any:
            return jnp.asarray(penalty(variables, net.apply(variables, x), y), float), ()

        yield "the penalty", functools.partial(with_gradient, of_weights), variables, one, x, y

    def on_layers(function: Any, key: jax.Array, splits: Any) -> Any:
        named = [(layers[each.name], y) for layers, y in splits for each in plan.layers]
        return [on_layer(function, key, *each, plan.num_classes) for each in named]

    def on_networks(probe: Any, variables: Any, splits: Any) -> Any:
        return [probe(variables, *each) for each in splits]

    splits = [(net.apply(variables, x), y) for x, y in job.splits]
    for kind, functions in [("estimator", plan.estimators), ("diagnostic", plan.diagnostics)]:
        for name, function in functions:
            if not is_ours(function):
                yield f"the {kind} {name!r}", functools.partial(on_layers, function), key, splits
    for name, probe in plan.probes:
        yield f"the probe {name!r}", functools.partial(on_networks, probe), variables, splits


def _changes(saved: dict[str, str], given: dict[str, str]) -> list[str]:
    return [
        f"{name}: {saved[name]} then, {value} now"
        for name, value in given.items()
        if saved.get(name, value) != value
    ]


def _less_block_sizes(facts: dict[str, str]) -> str:
    return re.sub(r"(?<=matrix_renyi\()block_size=\d+(, )?", "", facts["estimators"])


def _shapes(tree: Any) -> str:
    return " ".join(f"{leaf.dtype}{list(leaf.shape)}" for leaf in jax.tree.leaves(tree))


def _label(name: str, function: Any) -> str:
    """A function of ours is known by its name and options, whatever its code has become."""
    if not is_ours(function):
        return name
    options = ", ".join(
        f"{option}={np.asarray(jax.random.key_data(v) if _checks.is_key(v) else v).tolist()!r}"
        for option, v in sorted(getattr(function, "keywords", {}).items())
    )
    return f"{name}: {describe(getattr(function, 'func', function))}({options})"
