"""A `jit` that lets go of old programs.

`jax.jit` keeps a program for each static argument that it has seen. With a new optimiser or network
in each call of a loop, those fill the memory, and then the 65,530 memory maps that Linux allows.
"""

import collections
import threading
from collections.abc import Callable
from itertools import chain
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from jaxgibbs._core import _checks


class Compiled:
    """A function whose keyword arguments are static. It keeps the programs of the latest few."""

    def __init__(self, function: Callable[..., Any], kept: int = 8, **options: Any) -> None:
        self._function, self._kept, self._options = function, kept, options
        self._recent: collections.OrderedDict[Any, Any] = collections.OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any, **static: Any) -> Any:
        return self._jitted(arguments, static)(*_flat(arguments))

    def lower(self, *arguments: Any, **static: Any) -> jax.stages.Lowered:
        """Once compiled, it is called through `run`."""
        return self._jitted(arguments, static).lower(*_flat(arguments))

    def _jitted(self, arguments: Any, static: dict[str, Any]) -> Any:
        structure = jax.tree.structure(arguments)
        key = structure, tuple(sorted(static.items()))
        with self._lock:
            if (known := self._recent.get(key)) is not None:
                self._recent.move_to_end(key)
                return known

        # JAX frees a program together with its function, but keeps the arguments' structure.
        def of_leaves(*leaves: list[Any]) -> Any:
            return self._function(*jax.tree.unflatten(structure, chain(*leaves)), **static)

        of_leaves.__name__ = self._function.__name__
        fresh = jax.jit(of_leaves, **self._options)
        # A function that closes over a tracer, as under vmap over a learning rate, dies with it.
        if under_trace() and _checks.holds_traced(jax.make_jaxpr(fresh)(*_flat(arguments)).consts):
            return fresh
        with self._lock:
            self._recent[key] = fresh
            if len(self._recent) > self._kept:
                self._recent.popitem(last=False)
        return fresh


def run(program: jax.stages.Compiled, *arguments: Any) -> Any:
    return program(*_flat(arguments))


def while_loop(goes_on: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    """In Python unless it is traced, so that its steps can read a stream and raise their errors."""
    if under_trace():
        return jax.lax.while_loop(goes_on, step, state)
    while goes_on(state):
        state = step(state)
    return state


def under_trace() -> bool:
    with jax.core.eval_context():
        outside = get_opaque_trace_state()
    return get_opaque_trace_state() != outside


def _flat(arguments: Any) -> list[list[Any]]:
    return [jax.tree.leaves(each) for each in arguments]
