"""What a rule for `vmap` can do that a plain function cannot."""

from collections.abc import Callable
from typing import Any

import jax


@jax.custom_batching.custom_vmap
def batch_max(choice: jax.Array) -> jax.Array:
    """The greatest choice in a vmapped batch. A branch on it runs one side, where vmap runs all."""
    return choice


@batch_max.def_vmap
def _(size: int, batched: list[bool], choice: jax.Array) -> tuple[jax.Array, bool]:
    return batch_max(choice.max(axis=0)), False


def depends_on(argument: Any, function: Callable[[Any], Any]) -> bool:
    """Whether any output depends on the argument, which vmap finds out without computing."""
    found = []

    @jax.custom_batching.custom_vmap
    def watch(outputs: Any) -> Any:
        return outputs

    @watch.def_vmap
    def _(size: int, batched: list[Any], outputs: Any) -> tuple[Any, Any]:
        found.append(True)
        return outputs, batched[0]

    jax.eval_shape(
        jax.vmap(lambda each: watch(function(each))),
        jax.tree.map(lambda leaf: leaf[None], argument),
    )
    return bool(found)
