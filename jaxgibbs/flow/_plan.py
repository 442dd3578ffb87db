"""What is to be measured: the user's options, checked against the network."""

import json
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs import information
from jaxgibbs.flow import _arguments
from jaxgibbs.flow._describe import describe
from jaxgibbs.flow._loss import Loss
from jaxgibbs.networks import Layers, Network, Variables
from jaxgibbs.networks._network import layer_shapes
from jaxgibbs.networks._probabilities import ADVICE_FOR_ONE_OUTPUT

AXES = ("seed", "step", "split", "layer", "estimator")
Diagnostic = Callable[..., Any]
Probe = Callable[[Variables, Layers, jax.Array], Any]
Named = tuple[tuple[str, Callable[..., Any]], ...]


class Layer(NamedTuple):
    name: str
    depth: int  # its place among all of the network's layers, measured or not
    width: int


class Plan(NamedTuple):
    """Hashable, since it decides what is compiled."""

    net: Network
    weights: int
    num_classes: int
    layers: tuple[Layer, ...]
    loss: Loss | None
    estimators: Named
    baseline: bool
    diagnostics: Named
    probes: Named
    traces: tuple[str, ...] = ()  # see _retrace

    def settings(self) -> str:
        """As JSON."""
        functions = {
            kind: {name: describe(function) for name, function in getattr(self, kind)}
            for kind in ("estimators", "diagnostics", "probes")
        }
        network = {"network": describe(self.net.init), "weights": self.weights}
        return json.dumps({**network, "loss": self.loss and describe(self.loss), **functions})


def make_plan(
    net: Network,
    variables: Variables,
    x: jax.Array,
    *,
    loss: Any,
    layers: Any,
    estimators: Any,
    baseline: Any,
    diagnostics: Any,
    probes: Any,
) -> Plan:
    """Checks the options that `measure`, `run` and `sweep` share, without computing anything."""
    shapes = _layer_shapes(net, variables, x)
    if estimators is None:
        estimators = {"gibbs": information.gibbs}
    estimators = _named(estimators, "estimators", '{"gibbs": information.gibbs}')
    if baseline is None:
        baseline = any(estimator is not information.gibbs for _, estimator in estimators)
    elif not isinstance(baseline, bool):
        raise TypeError(f"baseline must be True, False or None, but is {baseline!r}.")
    _arguments.require_function_or_none(loss, "loss", "loss(logits, labels)")
    return Plan(
        net=net,
        weights=sum(math.prod(jnp.shape(leaf)) for leaf in jax.tree.leaves(variables["params"])),
        num_classes=shapes["logits"][1],
        layers=_chosen_layers(layers, shapes, len(x)),
        loss=loss,
        estimators=estimators,
        baseline=baseline,
        diagnostics=_named(diagnostics, "diagnostics", '{"r": information.correlations}')
        if diagnostics
        else (),
        probes=_named(probes, "probes", '{"mine": function}') if probes else (),
    )


def _layer_shapes(net: Network, variables: Variables, x: jax.Array) -> dict[str, tuple[int, ...]]:
    shapes = layer_shapes(net, variables, x)
    if shapes["logits"] in [(len(x),), (len(x), 1)]:
        raise ValueError(
            "A classifier needs logits of shape (examples, classes), but the network has one "
            f"output. {ADVICE_FOR_ONE_OUTPUT}"
        )
    if shapes["logits"][:-1] != x.shape[:1]:
        raise ValueError(
            f"The logits have shape {shapes['logits']} for {len(x)} examples, "
            "but need shape (examples, classes)."
        )
    return shapes


def _chosen_layers(
    names: Any, shapes: dict[str, tuple[int, ...]], examples: int
) -> tuple[Layer, ...]:
    """In the network's order."""
    if names is None:
        names = shapes
    names = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    unknown = [name for name in names if not (isinstance(name, str) and name in shapes)]
    if unknown or not names:
        fault = f"The network has no layer {unknown[0]!r}." if unknown else "layers is empty."
        raise ValueError(f"{fault} Its layers are {list(shapes)}.")
    for name in names:
        if shapes[name][:1] != (examples,):
            raise ValueError(
                f"Layer {name!r} has shape {shapes[name]} for {examples} examples, but needs one "
                f"row per example. Choose others with layers=, from {list(shapes)}."
            )
    return tuple(
        Layer(name, depth, math.prod(shape[1:]))
        for depth, (name, shape) in enumerate(shapes.items())
        if name in names
    )


def _named(functions: Any, option: str, example: str) -> Named:
    _arguments.require_names(functions, option, example)
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{option}[{name!r}] must be a function, but is {function!r}.")
    return tuple(functions.items())
