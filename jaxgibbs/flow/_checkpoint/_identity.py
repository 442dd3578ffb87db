"""Whether two sweeps are one: the same facts, and the same programs for the user's functions."""

import functools
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _checks, _device, _fingerprint, _rows
from jaxgibbs.flow._data import Data
from jaxgibbs.flow._functions import Described, describe, is_ours
from jaxgibbs.flow._job import Job
from jaxgibbs.flow._plan import KINDS
from jaxgibbs.flow._result import versions
from jaxgibbs.flow._sweep._groups import Groups
from jaxgibbs.flow._sweep._wave import Snapshot, Wave, named

# Another version of these may draw other random numbers, and lowers a function to another program.
_LIBRARIES = ("jax", "jaxlib", "flax", "optax")
# What holds for a checkpoint of a format that did not record it.
_UNRECORDED = {
    "positions": "flatten",
    "the grid": "{}",
    "likelihood": "categorical",
    "ignore_label": "None",
    "augment": "none",
}
# Room for another device or library to round otherwise, which can move an example to another bin.
_RELATIVE, _ABSOLUTE, _BITS = 5e-3, 1e-4, 0.02


class Identity(NamedTuple):
    """All by the names that an error gives them. A checkpoint of format 1 has only the facts.

    Attributes:
        programs: the `Fingerprint` of each function.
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
    shapes, structure = jax.tree.flatten(jax.eval_shape(lambda *both: both, job, key))
    return Identity(facts, _programs(structure, tuple(shapes)), environment)


def compare(saved: Identity, given: Identity) -> tuple[list[str], list[str]]:
    """What is known to differ, and why the two may differ unseen."""
    saved = saved._replace(facts=_UNRECORDED | saved.facts)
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
        for name, (_, complete, _) in given.programs.items()
        if not complete
    ]
    # A later program can hold an earlier one, so only the first that differs is a sure cause.
    other = [
        name
        for name, (checksum, _, reads) in given.programs.items()
        # Format 2 does not record which arguments a function reads.
        if [*saved.programs.get(name, ())][::2] not in ([checksum], [checksum, reads])
    ]
    if differing := _changes(saved.facts, given.facts):
        return differing, []
    if other and not moved:
        return [f"{other[0]}: it computes something else"], []
    if other and not doubts:
        doubts = [f"{other[0]} has another program, perhaps only because of {moved[0]}"]
    return [], doubts


def facts(job: Job, data: Data, key: jax.Array, seeds: int, purpose: str) -> dict[str, str]:
    """What must agree exactly, by the name that an error gives it."""
    plan, state = job.plan, jax.eval_shape(job.start, key)
    arrays = {id(array): array for array in jax.tree.leaves(job)}
    of_array = functools.cache(lambda identity: _fingerprint.of_array(arrays[identity]))

    def digest(tree: Any) -> str:
        return " ".join(f"{path}{of_array(id(a))}" for path, a in _rows.by_path(tree).items())

    def of_data(whose: str, split: Any, feed: Any) -> dict[str, str]:
        if feed is not None:
            return {f"{whose} inputs": feed.require_repeatable(purpose)}
        own = [
            a for a in (split.classes, split.kept) if a is not None and split.classes is not split.y
        ]
        return {
            f"{whose} inputs": digest(split.x),
            f"{whose} labels": " ".join(map(digest, [split.y, *own])),
        }

    checksums = of_data("the training", data.train, data.train_feed)
    for name, split in zip(job.split_names, job.splits, strict=True):
        feed = data.feeds.get(name)
        checksums |= of_data(f"the {name!r} split's", split, feed)
    found = {
        "key": jax.random.key_data(key).tolist(),
        "seeds": seeds,
        "batch_size": job.batches.size,
        "jax_enable_x64": jnp.result_type(float) == jnp.float64,
        "jax_threefry_partitionable": jax.config.jax_threefry_partitionable,  # type: ignore[attr-defined]
        "the matmul precision": job.precision,
        "splits": list(job.split_names),
        **checksums,
        "the grid": {n: v.tolist() for n, v in zip(job.grid.names, job.grid.values, strict=True)},
        "likelihood": plan.likelihood_name,
        "ignore_label": plan.likelihood.ignore_label,
        "augment": "given" if job.training.augment else "none",
        "the network's variables": _shapes(state.variables),
        "the optimizer's state": _shapes(state.optimizer),
        "layers": [layer.name for layer in plan.layers],
        "positions": plan.own_positions or "flatten",
        "baseline": plan.baseline,
        "loss": "given" if plan.loss else "the cross-entropy",
        "penalty": "given" if job.training.penalty else "none",
        **{kind: [_label(o.name, o.function) for o in getattr(plan, kind)] for kind in KINDS},
    }
    return {name: str(value) for name, value in found.items()}


@functools.lru_cache(maxsize=8)
def _programs(structure: Any, shapes: tuple[Any, ...]) -> dict[str, _fingerprint.Fingerprint]:
    """A job's structure holds its functions and their traces, so one answer serves each repeat."""
    job, key = jax.tree.unflatten(structure, shapes)
    calls = job.calls(key, jax.eval_shape(Job.start, job, key).variables)
    return {name: _fingerprint.of_function(*call) for name, *call in calls}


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
    if isinstance(function, Described):
        return _label(f"{name} against {function.other}", function.estimator)
    options = ", ".join(
        f"{option}={np.asarray(jax.random.key_data(v) if _checks.is_key(v) else v).tolist()!r}"
        for option, v in sorted(getattr(function, "keywords", {}).items())
    )
    return f"{name}: {describe(getattr(function, 'func', function))}({options})"


def replayed_differences(groups: Groups, runs: range, saved: Snapshot) -> list[str]:
    """For one group of runs, at those measured steps whose weights are known: 0 and the last."""
    few = runs[: groups.runs]
    for row in np.flatnonzero(np.isin(saved.measured_steps, [0, saved.step])):
        step = int(saved.measured_steps[row])
        wave = Wave(groups, few, np.array([step]), None)
        if step:
            wave.take_weights([leaf[: len(few)] for leaf in saved.learned])
        wave.step = step
        wave.record(wave.measure(map, lambda: False) or [])
        found = {name: column[:, 0] for name, column in named(wave.table).items()}
        stored = {name: column[: len(few), row] for name, column in saved.columns.items()}
        for name in dict.fromkeys(["loss", *stored, *found]):
            # A tie can turn the accuracy, and the facts already vouch for the ceilings.
            compared = name == "loss" or name.startswith(("i_", "diagnostics."))
            if compared and not _close(name, stored.get(name), found.get(name)):
                what = name.removeprefix("diagnostics.")
                return [f"{what} at step {step}: measuring it again gives other values"]
    return []


def _close(name: str, stored: np.ndarray | None, found: np.ndarray | None) -> bool:
    if stored is None or found is None or stored.shape != found.shape:
        return False
    slack = _BITS if name.startswith("i_") else _ABSOLUTE
    return np.allclose(found, stored, _RELATIVE, slack, equal_nan=True)
