"""What a file says of its network, and whether the network given to `load` is that one.

A traced program changes from one version of JAX to the next, so the outputs are compared instead.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _rows
from jaxgibbs.networks import Network, Variables
from jaxgibbs.networks._network import leaves_by_path
from jaxgibbs.posterior._linearize import _layout, _operations
from jaxgibbs.posterior._linearize._inputs import InputForm
from jaxgibbs.posterior._linearize._layout import Layout
from jaxgibbs.posterior._model import Model

# Relative to the largest output. Another device rounds otherwise, and far more in half precision.
_TOLERANCE, _ROUNDINGS = 1e-4, 8
_KEPT = ("blocks", "paths", "fixed", "output_shape", "activations")


def described(model: Model) -> dict[str, Any]:
    layout, leaves = model.layout, jax.tree.leaves(model.variables)
    x = layout.inputs.tree.unflatten(list(map(_made_up, layout.inputs.arrays)))
    nested = _plain(jax.tree.unflatten(jax.tree.structure(model.variables), range(len(leaves))))
    if nested is None:
        _initial(layout.net, x, layout.paths)  # refuses now what could not be loaded
    return {
        "layout": {name: getattr(layout, name) for name in _KEPT},
        "leaves": leaves,
        "nested": nested,
        "columns": layout.inputs.columns,
        "inputs": x,
        "outputs": _outputs(layout.net, model.variables, x),
    }


def restored(saved: dict[str, Any], net: Network, path: Path) -> tuple[Layout, Variables]:
    x, leaves, paths = saved["inputs"], saved["leaves"], saved["layout"]["paths"]
    mismatch = f"This is not the network that {path} was saved for"
    try:
        nested = saved["nested"] or _initial(net, x, paths)
        variables = jax.tree.unflatten(jax.tree.structure(nested), leaves)
        found = _outputs(net, variables, x)
    except Exception as error:
        raise ValueError(f"{mismatch}: it fails with the saved weights. {error}") from error
    expected = np.asarray(saved["outputs"])
    if found.shape != expected.shape:
        raise ValueError(
            f"{mismatch}: its outputs have shape {found.shape[1:]}, and not {expected.shape[1:]}."
        )
    if not np.isfinite(expected).any():
        message = (
            f"The network cannot be checked against {path}: on made-up inputs it gives no numbers."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    program = _operations.trace(net, variables, x)
    dtypes = {var.aval.dtype for each in program.equations for var in each.outvars}
    eps = max(float(jnp.finfo(d).eps) for d in dtypes if jnp.issubdtype(d, jnp.floating))
    for ours, theirs in zip(found, expected, strict=True):
        scale = abs(theirs[np.isfinite(theirs)]).max(initial=0)
        atol = max(_TOLERANCE, _ROUNDINGS * eps) * scale
        if not np.allclose(ours, theirs, rtol=0, atol=atol, equal_nan=True):
            raise ValueError(
                f"{mismatch}: with the saved weights, it gives other outputs. Has an activation, a "
                "constant or the preparation of the inputs changed?"
            )
    inputs = InputForm.of(x)._replace(columns=saved["columns"])
    trace = _layout.trace_of(net, variables, x)
    return Layout(net=net, inputs=inputs, trace=trace, **saved["layout"]), variables


def _made_up(form: jax.ShapeDtypeStruct) -> np.ndarray:
    """Four examples on different scales, so that some are like the user's. None is theirs."""
    uniform = np.random.default_rng(0).random((4, *form.shape))
    if jnp.issubdtype(form.dtype, jnp.floating):
        values = [uniform[0], uniform[1] / 2, 4 * uniform[2] - 2, 1000 * (1 + uniform[3])]
    else:
        values = [np.floor(most * each) for most, each in zip((1, 2, 5, 127), uniform, strict=True)]
        values[0] += 1
    return np.stack(values).astype(form.dtype)


def _outputs(net: Network, variables: Variables, x: Any) -> np.ndarray:
    with jax.default_matmul_precision("highest"):
        of_example = jax.vmap(lambda v, e: _operations.outputs(net, v, e), (None, 0))
        return np.asarray(jax.jit(of_example)(variables, x))


def _plain(tree: Any) -> Any:
    """The same nesting in dicts, lists and tuples, or None if it has any other kind of node."""

    def is_plain(node: Any) -> bool:
        if isinstance(node, Mapping) or type(node) in (list, tuple):
            return all(map(is_plain, node.values() if isinstance(node, Mapping) else node))
        return node is None or isinstance(node, int)

    return tree if is_plain(tree) else None


def _initial(net: Network, x: Any, paths: tuple[str, ...]) -> Any:
    """The shapes of the network's own variables, for the kinds of their nodes."""
    shapes = net.init and jax.eval_shape(net.init, jax.random.key(0), _rows.first(x))  # type: ignore[truthy-function]
    if tuple(leaves_by_path(shapes)) != paths:
        raise ValueError(
            "The variables are not all in dicts, lists and tuples, so a file needs net.init to "
            "make ones of the same form, but it makes others."
        )
    return shapes
