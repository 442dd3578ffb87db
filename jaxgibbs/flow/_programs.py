"""The three programs of a sweep. Each device runs its own seeds, and sends nothing to another."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jaxgibbs.flow._devices import SEED_AXIS
from jaxgibbs.flow._job import Job, State
from jaxgibbs.flow._measure import Measurement

_BY_SEED, _SHARED = PartitionSpec(SEED_AXIS), PartitionSpec()
# A GPU asks the host before each turn of a loop whose length it does not know. These it knows.
_GPU_BLOCK_STEPS = 16


@functools.partial(jax.jit, static_argnames=("mesh", "size"))
def start(job: Job, key: jax.Array, first_seed: jax.Array, *, mesh: Mesh, size: int) -> State:
    """The states of `size` seeds on each device, before training."""

    def on_device(job: Job, key: jax.Array, seeds: jax.Array) -> State:
        return jax.vmap(lambda seed: job.start(jax.random.fold_in(key, seed)))(seeds)

    seeds = first_seed + jnp.arange(size * mesh.size, dtype="int32")
    return _on_each(mesh, on_device, _SHARED, _SHARED, _BY_SEED)(job, key, seeds)


@functools.partial(jax.jit, static_argnames="mesh", donate_argnames="states")
def advance(
    job: Job, states: State, first: jax.Array, last: jax.Array, resumed: jax.Array, *, mesh: Mesh
) -> State:
    """The states at step `last`, from those at `first`. `resumed` ones lack their batch order."""
    block = _GPU_BLOCK_STEPS if mesh.devices[0].platform == "gpu" else 1
    on_device = functools.partial(_advance, block)
    return _on_each(mesh, on_device, _SHARED, _BY_SEED, *[_SHARED] * 3)(
        job, states, first, last, resumed
    )


@functools.partial(jax.jit, static_argnames="mesh")
def observe(job: Job, states: State, step: jax.Array, *, mesh: Mesh) -> Measurement:
    on_device = jax.vmap(Job.observe, in_axes=(None, None, 0))
    return _on_each(mesh, on_device, _SHARED, _SHARED, _BY_SEED)(job, step, states)


def _on_each(mesh: Mesh, function: Callable[..., Any], *specs: PartitionSpec) -> Callable[..., Any]:
    def on_device(*arguments: Any) -> Any:
        # Flax would look for the axes that a model's weights name in our mesh, and not find them.
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            return function(*arguments)

    # The check would refuse users' own loops, whose carries start out equal on all devices.
    return jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=_BY_SEED, check_vma=False)


def _advance(
    block: int, job: Job, states: State, first: jax.Array, last: jax.Array, resumed: jax.Array
) -> State:
    """As `train_step` in a loop, but with its branches taken once an epoch."""
    full_batches, rest = divmod(len(job.train.x), job.batch_size)
    update, update_on_rest = (
        jax.vmap(functools.partial(job.update, size), in_axes=(None, 0))
        for size in (job.batch_size, rest)
    )
    if states.order is None:
        return _loop(block, first, last, update, states)

    def through_epoch(epoch: jax.Array, states: State) -> State:
        opening = epoch * job.steps_per_epoch
        shuffle = jax.vmap(lambda state: job.shuffle(opening, state).order)
        order = jax.lax.cond(resumed | (opening >= first), shuffle, lambda s: s.order, states)
        end = opening + jnp.minimum(last - opening, full_batches)
        states = _loop(
            block, jnp.maximum(first, opening), end, update, states._replace(order=order)
        )
        if rest:
            states = _loop(1, end, end + (end < last).astype(end.dtype), update_on_rest, states)
        return states

    epochs = first // job.steps_per_epoch, (last - 1) // job.steps_per_epoch + 1
    return jax.lax.fori_loop(*epochs, through_epoch, states)


def _loop(
    block: int, first: jax.Array, last: jax.Array, update: Callable[..., State], states: State
) -> State:
    def through_block(index: jax.Array, states: State) -> State:
        steps = first + index * block + jnp.arange(block, dtype=first.dtype)
        return jax.lax.scan(lambda states, step: (update(step, states), None), states, steps)[0]

    if block > 1:
        blocks = (last - first) // block
        states = jax.lax.fori_loop(jnp.zeros_like(blocks), blocks, through_block, states)
        first = first + blocks * block
    return jax.lax.fori_loop(first, last, update, states)
