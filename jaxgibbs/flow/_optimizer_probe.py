"""Recognising an optimiser by its updates, since its state holds no learning rate.

Fixed gradients go through it in two ways: for a few steps at the weights' true shapes, and for all
the steps of a sweep at tiny shapes, which is cheap and shows every late change in a schedule.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgibbs.flow import _traces
from jaxgibbs.flow._job import optimizer_update
from jaxgibbs.flow._patterns import along_pattern, pattern

# Each row is a run, whose gradients cycle through these sizes. Zeros show weight decay, small ones
# an epsilon, uneven ones the momenta, and wildly uneven ones any clipping.
_GRADIENT_SIZES = np.array(
    [[0, 0, 0, 0], [1e-7, 2e-7, 4e-7, 1e-7], [1, 0.5, 2, 0.25], [1e-3, 1e3, 0.1, 10]], np.float32
)
_EARLY_STEPS = 16
# Few enough steps that moving a schedule's boundary by one of them changes their sum visibly.
_STEPS_PER_SUM = 256
_SUMS_PER_CALL = 16
# Rounding in Adam's bias correction alone reaches 3e-5.
_TOLERANCE = 2e-4
# The tail of a cosine schedule is all rounding, so it is judged against this share of the peak.
_NEGLIGIBLE = 1e-3


class OptimizerProbe:
    """An optimiser's responses, each an array over (time, run, leaf of the weights)."""

    def __init__(self, optimizer: optax.GradientTransformation, params: Any) -> None:
        leaves, structure = jax.tree.flatten(params)
        true = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        tiny = tuple(leaf.update(shape=tuple(min(n, 2) for n in leaf.shape)) for leaf in true)
        prepare = functools.partial(_prepare, optimizer, structure)
        with jax.default_device(_host()):
            respond, states = prepare(true, steps=1, sums=_EARLY_STEPS)
            self.early = np.asarray(respond(states)[1])
        self.is_cheap = _same_work(optimizer, structure, true, tiny)
        with jax.default_device(_host()) if self.is_cheap else contextlib.nullcontext():
            shapes, sums = (tiny, _SUMS_PER_CALL) if self.is_cheap else (true, 1)
            self._respond, self._states = prepare(shapes, steps=_STEPS_PER_SUM, sums=sums)
        self._sums: list[jax.Array] = []

    def late(self, step: int) -> np.ndarray:
        """The responses from the first step to `step`, or somewhat further. Any thread may ask."""
        while not self._sums or len(self._sums) * len(self._sums[0]) * _STEPS_PER_SUM < step:
            self._states, sums = self._respond(self._states)
            self._sums.append(sums)
        return np.concatenate(self._sums)

    def first_difference(self, early: np.ndarray, late: np.ndarray) -> int | None:
        """About the step from which other responses differ from these, or None if they agree."""
        mine = self.late(len(late) * _STEPS_PER_SUM)[: len(late)]
        for ours, theirs, steps in [(self.early, early, 1), (mine, late, _STEPS_PER_SUM)]:
            peaks = np.nan_to_num(abs(theirs), posinf=0).max(axis=0)
            agree = np.isclose(ours, theirs, _TOLERANCE, _TOLERANCE * _NEGLIGIBLE * peaks, True)
            if not agree.all():
                return steps * int(np.argwhere(~agree)[0, 0])
        return None


def _host() -> Any:
    """The CPU, where tiny steps are quickest, unless JAX was told to leave it out."""
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    return jax.local_devices(backend="cpu" if not platforms or "cpu" in platforms else None)[0]


def _same_work(optimizer: Any, structure: Any, true: Any, tiny: Any) -> bool:
    """Whether it treats tiny weights as it does the true ones. Some go by size, or hold masks."""

    def operations(shapes: Any) -> Any:
        static = {"optimizer": optimizer, "structure": structure, "shapes": shapes}
        respond = functools.partial(_respond, **static, steps=1, sums=_EARLY_STEPS)
        return _traces.operations(respond, _start.eval_shape(**static))

    try:
        return operations(tiny) == operations(true)
    except (TypeError, ValueError):
        return False


def _prepare(
    optimizer: Any, structure: Any, shapes: tuple[Any, ...], **lengths: int
) -> tuple[Callable[[Any], Any], Any]:
    static = {"optimizer": optimizer, "structure": structure, "shapes": shapes}
    states = _start(**static)
    compiled = _respond.lower(states, **static, **lengths).compile()

    def respond(states: Any) -> Any:
        # Some optimisers answer a gradient of zero with NaN, which is as telling as any number.
        with jax.debug_nans(False), jax.debug_infs(False):
            return compiled(states)

    return respond, states


def _weights(structure: Any, shapes: tuple[Any, ...]) -> Any:
    return jax.tree.unflatten(structure, [pattern(leaf.shape, leaf.dtype) for leaf in shapes])


@functools.partial(jax.jit, static_argnames=("optimizer", "structure", "shapes"))
def _start(*, optimizer: Any, structure: Any, shapes: tuple[Any, ...]) -> Any:
    return jax.vmap(lambda _: optimizer.init(_weights(structure, shapes)))(_GRADIENT_SIZES)


@functools.partial(jax.jit, static_argnames=("optimizer", "structure", "shapes", "steps", "sums"))
def _respond(
    states: Any, *, optimizer: Any, structure: Any, shapes: tuple[Any, ...], steps: int, sums: int
) -> tuple[Any, jax.Array]:
    """The states after `sums * steps` updates, and the updates' sums over each `steps`."""
    # The weights never move, so that rounding has no dynamics to grow by.
    weights = _weights(structure, shapes)

    def update(state: Any, size: jax.Array) -> tuple[Any, jax.Array]:
        def loss(params: Any) -> jax.Array:
            return size * optax.tree.norm(params, squared=True).astype(float) / 2

        value, grads = jax.value_and_grad(loss)(weights)
        updates, state = optimizer_update(
            optimizer, grads, state, weights, value=value, grad=grads, value_fn=loss
        )
        return state, jnp.stack([along_pattern(leaf) for leaf in jax.tree.leaves(updates)])

    sizes = jnp.tile(_GRADIENT_SIZES.T, (sums * steps // _GRADIENT_SIZES.shape[1], 1))
    with jax.default_matmul_precision("highest"):
        states, responses = jax.lax.scan(jax.vmap(update), states, sizes)
    return states, responses.reshape(sums, steps, *responses.shape[1:]).sum(axis=1)
