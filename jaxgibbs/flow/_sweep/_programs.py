"""The three programs of a sweep. Each device runs its own seeds, and sends nothing to another."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jaxgibbs._training._batches import Start
from jaxgibbs._training._step import State
from jaxgibbs.flow._job import Job
from jaxgibbs.flow._measure import Measurement
from jaxgibbs.flow._sweep._devices import SEED_AXIS

_BY_SEED, _SHARED = PartitionSpec(SEED_AXIS), PartitionSpec()
# A GPU asks the host before each turn of a loop whose length it does not know. These it knows.
_GPU_BLOCK_STEPS = 16


@functools.partial(jax.jit, static_argnames=("mesh", "size"))
def start(job: Job, key: jax.Array, first_seed: jax.Array, *, mesh: Mesh, size: int) -> State:
    """The states of `size` seeds on each device, before training."""

    def on_device(job: Job, key: jax.Array, seeds: jax.Array) -> State:
        def of_seed(seed: jax.Array) -> State:
            state = job.start(jax.random.fold_in(key, seed))
            return state._replace(order=job.batches.blank_order())

        return jax.vmap(of_seed)(seeds)

    seeds = first_seed + jnp.arange(size * mesh.size, dtype="int32")
    return _on_each(mesh, on_device, _SHARED, _SHARED, _BY_SEED)(job, key, seeds)


@functools.partial(jax.jit, static_argnames="mesh", donate_argnames="states")
def advance(
    job: Job, states: State, first: jax.Array, last: jax.Array, resumed: jax.Array, *, mesh: Mesh
) -> State:
    """The states at step `last`, from those at `first`. `resumed` ones lack their batch order."""
    block = _GPU_BLOCK_STEPS if mesh.devices[0].platform == "gpu" else 1
    on_device = jax.vmap(functools.partial(advance_one, block), (None, 0, None, None, None))
    return _on_each(mesh, on_device, _SHARED, _BY_SEED, *[_SHARED] * 3)(
        job, states, first, last, resumed
    )


@functools.partial(jax.jit, static_argnames="mesh")
def observe(job: Job, states: State, step: jax.Array, *, mesh: Mesh) -> Measurement:
    on_device = jax.vmap(Job.observe, in_axes=(None, None, 0))
    return _on_each(mesh, on_device, _SHARED, _SHARED, _BY_SEED)(job, step, states)


def advance_one(block: int, job: Job, state: State, first: Any, last: Any, resumed: Any) -> State:
    start, bare = Start(first, state.order, ~resumed), state._replace(order=None)
    state, order = job.batches.fold(job.trainer.update, bare, state.keys.order, last, start, block)
    return state._replace(order=order)


def _on_each(mesh: Mesh, function: Callable[..., Any], *specs: PartitionSpec) -> Callable[..., Any]:
    def on_device(*arguments: Any) -> Any:
        # Flax would look for the axes that a model's weights name in our mesh, and not find them.
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            return function(*arguments)

    # The check would refuse users' own loops, whose carries start out equal on all devices.
    return jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=_BY_SEED, check_vma=False)
