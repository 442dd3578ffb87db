"""Calling estimators and diagnostics on whole layers, and checking what they return."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs import _memory, _sums, information
from jaxgibbs.flow._plan import AXES, Plan
from jaxgibbs.networks import Layers, Variables

# The names that a result keeps for itself.
_RESERVED = {
    *AXES,
    *("epoch", "width", "i_y_shuffled", "loss", "accuracy", "diverged"),
    *information.Information._fields,
    *information.Ceilings._fields,
}
# An estimator holds about this many copies of the layer that it is working on.
_WORKING_COPIES = 4


def takes_key(function: Callable[..., Any]) -> bool:
    """Whether it needs one from us. A key that the user has bound to it stays in force."""
    key = inspect.signature(function).parameters.get("key")
    return key is not None and (key.default is key.empty or key.default is None)


def is_ours(function: Any) -> bool:
    function = function.func if isinstance(function, functools.partial) else function
    return any(function is each for each in vars(information).values())


def whole_layers(plan: Plan, variables: Variables, x: jax.Array) -> Layers:
    """Computed chunk by chunk, so that only layers that are then read take memory."""
    widths = [layer.width for layer in plan.layers]
    _memory.require_on_device(
        len(x) * (sum(widths) + _WORKING_COPIES * max(widths)) * jnp.result_type(float).itemsize,
        f"Holding {sum(widths):,} units of {len(x):,} examples for the estimators",
        "Choose fewer layers with layers=, or measure on fewer examples. Gibbs alone holds none.",
    )
    shapes = jax.eval_shape(plan.net.apply, variables, x)
    names = [name for name, layer in shapes.items() if layer.shape[:1] == x.shape[:1]]

    def layers(chunk: jax.Array) -> Layers:
        found = plan.net.apply(variables, chunk)
        return Layers((name, found[name]) for name in names)

    return _sums.map_over_chunks(layers, x)


def estimate(
    estimator: information.Estimator,
    key: Any,
    activations: jax.Array,
    labelings: list[jax.Array],
    num_classes: int,
) -> jax.Array:
    """Bits over (labeling, quantity)."""

    def bits(labels: jax.Array) -> jax.Array:
        found = on_layer(estimator, key, activations, labels, num_classes)
        if not isinstance(found, information.Information) or any(map(jnp.ndim, found)):
            raise TypeError(f"{estimator!r} must return an information.Information of scalars.")
        return jnp.stack(found)

    # vmap does the work that no label affects only once. A user's own may not allow it.
    if len(labelings) > 1 and is_ours(estimator):
        return jax.vmap(bits)(jnp.stack(labelings))
    return jnp.stack([bits(labels) for labels in labelings])


def diagnose(
    plan: Plan, keys: list[Any], variables: Variables, layers: Layers, y: jax.Array
) -> dict[str, jax.Array]:
    """Each diagnostic's values over the layers, and each probe's single ones."""
    named: list[tuple[str, jax.Array]] = []
    for name, diagnostic in plan.diagnostics:
        by_layer = [
            _scalars(name, on_layer(diagnostic, key, layers[layer.name], y, plan.num_classes))
            for key, layer in zip(keys, plan.layers, strict=True)
        ]
        named += jax.tree.map(lambda *values: jnp.stack(values), *by_layer).items()
    for name, probe in plan.probes:
        named += _scalars(name, probe(variables, layers, y)).items()
    _require_free_names(name for name, _ in named)
    return dict(named)


def on_layer(
    function: Callable[..., Any], key: Any, activations: jax.Array, y: jax.Array, num_classes: int
) -> Any:
    options = {"key": key} if takes_key(function) else {}
    return function(activations, y, num_classes=num_classes, **options)


def _scalars(name: str, found: Any) -> dict[str, jax.Array]:
    fields = found._asdict() if hasattr(found, "_asdict") else found
    named = {name: fields}
    if isinstance(fields, Mapping):
        named = {f"{name}_{field}": value for field, value in fields.items()}
    if not all(jnp.isscalar(value) and not isinstance(value, str) for value in named.values()):
        raise TypeError(f"{name!r} must return a number, or a NamedTuple or dict of numbers.")
    return {name: jnp.asarray(value).astype(float) for name, value in named.items()}


def _require_free_names(names: Iterable[str]) -> None:
    taken = set(_RESERVED)
    for name in names:
        if name in taken or not (name.isascii() and name.isidentifier() and name[0] != "_"):
            raise ValueError(
                f"{name!r} cannot name a diagnostic or a probe. A name must be new to the result, "
                "start with a letter, and hold only letters, digits and underscores."
            )
        taken.add(name)
