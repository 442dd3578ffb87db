"""Comparing an adapted NNX model with the user's own object, which NNX may not copy faithfully."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _checks, _rows
from jaxgibbs._core._sums import CHUNK_ROWS
from jaxgibbs.networks._network import Variables
from jaxgibbs.networks._nnx_copy import nnx_variables

# Both sides run the same operations one by one, but a GPU need not repeat its sums exactly.
_TOLERANCE = 1e-4


def require_same_logits(
    model: Any,
    of_model: Callable[[Any, jax.Array], jax.Array],
    of_adapter: Callable[[Variables, jax.Array], jax.Array],
    like: Any,
) -> None:
    """Runs both on inputs like these, even under a trace, and leaves the model as it was."""
    from flax import nnx

    rng = np.random.default_rng(0)

    def moved(leaf: Any) -> Any:
        """Weights of zero would hide a part, and the model's own would hide a stale reference."""
        fan_in = np.prod(np.shape(leaf)[:-1])
        step = rng.uniform(-0.3, 0.3, np.shape(leaf)) / np.sqrt(max(fan_in, 1))
        return jnp.asarray((np.asarray(leaf) + step).astype(jnp.result_type(leaf)))

    with jax.core.eval_context(), jax.default_matmul_precision("highest"):
        variables = dict(nnx_variables(model))
        if _checks.holds_traced(variables):
            return
        variables["params"] = jax.tree.map(moved, variables["params"])
        # A small split is only ever run whole, so the model may depend on its length.
        examples = _rows.count(like) if _rows.count(like) <= CHUNK_ROWS else 2
        like = _rows.shaped(like, examples)
        x = jax.tree.map(lambda a: jnp.asarray(rng.uniform(0, 2, a.shape).astype(a.dtype)), like)
        found = np.asarray(of_adapter(variables, x), float)
        with _put_back(model):
            nnx.update(model, variables["params"])
            expected = np.asarray(of_model(model, x), float)
    slack = _TOLERANCE * np.nan_to_num(abs(expected), posinf=0).max(initial=0)
    if found.shape != expected.shape or not np.allclose(found, expected, 0, slack, equal_nan=True):
        raise ValueError(
            f"A copy of this {type(model).__name__} computes other logits than the model itself. "
            "That happens if it reaches its layers through a stored lambda, method or partial, "
            "if it depends on Python state or on an order that NNX does not keep, or if it was "
            "changed after from_nnx. Call each layer through self, and adapt the model again."
        )


@contextlib.contextmanager
def _put_back(model: Any) -> Iterator[None]:
    """Undoes all changes to its attributes and variables."""
    from flax import nnx

    nodes = [node for _, node in nnx.iter_graph(model)]
    attributes = [(vars(each), dict(vars(each))) for each in nodes if isinstance(each, nnx.Pytree)]
    values = [(each, each.copy()) for each in nodes if isinstance(each, nnx.Variable)]
    try:
        yield
    finally:
        for variable, earlier in values:
            variable.update_from_state(earlier)
        for current, entries in attributes:
            current.clear()
            current.update(entries)
