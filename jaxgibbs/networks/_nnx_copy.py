"""Making a fresh copy of an NNX model from its variables. NNX is imported only when needed."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs.networks import _layers
from jaxgibbs.networks._network import Variables


class Blueprint(NamedTuple):
    """A model without its arrays.

    Attributes:
        scratch: the shapes of its random streams and intermediates, which each copy makes anew.
        orders: by path, the order of each module's attributes and of each dict's keys.
    """

    graph: Any
    scratch: Any
    orders: dict[Any, list[Any]]

    @classmethod
    def of(cls, model: Any) -> "Blueprint":
        from flax import nnx

        graph, scratch, *_ = nnx.split(model, _scratch_kinds(), ...)
        shapes = jax.eval_shape(lambda: nnx.to_pure_dict(scratch))
        return cls(graph, shapes, {path: list(entries) for path, entries in _mappings(model)})

    def build(self, key: jax.Array, variables: Variables) -> Any:
        """A model whose every random stream has a key of its own."""
        from flax import nnx

        shapes, structure = jax.tree.flatten(self.scratch)
        scratch = [
            jax.random.split(jax.random.fold_in(key, index), each.shape)
            if jnp.issubdtype(each.dtype, jax.dtypes.prng_key)
            else jnp.zeros(each.shape, each.dtype)
            for index, each in enumerate(shapes)
        ]
        model = nnx.merge(self.graph, jax.tree.unflatten(structure, scratch), *variables.values())
        # NNX has sorted them by name, and a model may run its layers in their order.
        for path, entries in list(_mappings(model)):
            order = [name for name in self.orders.get(path, ()) if name in entries]
            if order != list(entries):
                entries.update({name: entries.pop(name) for name in order})
        return model


def nnx_variables(model: Any) -> Variables:
    """An NNX model's arrays as they are now, in the form that its adapted network takes.

    Args:
        model: an NNX module.

    Returns:
        Plain dicts under `"params"`, `"batch_stats"` and, for any other arrays, `"state"`. To put
        them back, call `nnx.update(model, *variables.values())`.

    Examples:
        >>> from flax import nnx
        >>> sorted(nnx_variables(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))["params"])
        ['bias', 'kernel']
    """
    from flax import nnx

    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be a flax.nnx.Module, but is of type {type(model).__name__}.")
    _, *states = nnx.state(model, _scratch_kinds(), nnx.Param, nnx.BatchStat, ...)
    named = zip(("params", "batch_stats", "state"), states, strict=True)
    return {name: nnx.to_pure_dict(state) for name, state in named if state or name == "params"}


def mark_layers(model: Any, blocks: _layers.Blocks) -> None:
    """NNX has no interceptors, so a copy's layers become instances of a subclass."""
    from flax import nnx

    linear: Any = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Conv, nnx.ConvTranspose)
    for path, module in nnx.iter_modules(model):
        if isinstance(module, blocks or linear):
            kind: Any = type(module)
            layer: Any = module
            layer.marked_as = "/".join(map(str, path)) or kind.__name__
            module.__class__ = _marking(kind, bool(blocks))


@functools.cache
def _marking(kind: Any, is_block: bool) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = functools.partial(kind.__call__, self)
        return _layers.marked_call(self.marked_as, own, args, kwargs, is_block=is_block)

    return type(kind)(kind.__name__, (kind,), {"__call__": call})


def _scratch_kinds() -> Any:
    from flax import nnx

    return nnx.RngState, nnx.Intermediate


def _mappings(model: Any) -> Iterator[tuple[Any, dict[Any, Any]]]:
    from flax import nnx

    for path, node in nnx.iter_graph(model):
        if isinstance(node, dict | nnx.Pytree):
            yield path, node if isinstance(node, dict) else vars(node)
