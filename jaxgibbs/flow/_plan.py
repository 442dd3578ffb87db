"""What is to be measured: the user's options, checked against the network."""

import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs import information
from jaxgibbs._core import _checks, _fingerprint
from jaxgibbs.flow import _observers
from jaxgibbs.flow._functions import describe, is_ours
from jaxgibbs.flow._observers import Observer, View
from jaxgibbs.networks import Network, Variables
from jaxgibbs.networks._network import layer_shapes

AXES = ("seed", "step", "split", "layer", "estimator")
KINDS = ("estimators", "diagnostics", "probes")
Function = Callable[..., Any]
Call = tuple[Any, ...]
"""One of the user's functions: its name in errors, a function that calls it, and the arguments."""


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
    loss: Function | None
    baseline: bool
    estimators: tuple[Observer, ...]
    diagnostics: tuple[Observer, ...]
    probes: tuple[Observer, ...]
    traces: tuple[str, ...] = ()

    @property
    def observers(self) -> tuple[Observer, ...]:
        return self.estimators + self.diagnostics + self.probes

    def settings(self) -> str:
        """As JSON."""
        named = {
            kind: {o.name: describe(o.function) for o in getattr(self, kind)} for kind in KINDS
        }
        network = {"network": describe(self.net.init), "weights": self.weights}
        return json.dumps({**network, "loss": self.loss and describe(self.loss), **named})

    def calls(self, key: jax.Array, variables: Variables, splits: Any) -> Iterator[Call]:
        """Those of the user's estimators, diagnostics and probes."""

        def call(observer: Observer, key: jax.Array, variables: Variables, splits: Any) -> Any:
            keys = dict.fromkeys((layer.name for layer in self.layers), key)
            return observer.call(
                [View(variables, each.copy, keys, [y], self.num_classes) for each, y in splits]
            )

        for kind in KINDS:
            for each in (each for each in getattr(self, kind) if not is_ours(each.function)):
                seen = [(jax.eval_shape(self.net.apply, variables, x), y) for x, y in splits]
                name = f"the {kind[:-1]} {each.name!r}"
                yield name, functools.partial(call, each), key, variables, seen

    def as_of_now(self, calls: Iterable[Call]) -> "Plan":
        """Has `jit` notice that a function computes something else than when it was compiled.

        `jit` knows a function by its identity. One that reads a global, such as a penalty's weight,
        would keep its first value. So each call traces them anew, and the plan takes their hashes.
        """
        return self._replace(traces=tuple(_fingerprint.of_trace(*call) for _, *call in calls))


class Measuring(NamedTuple):
    """The options that `measure`, `run` and `sweep` share, as the user gave them."""

    loss: Any = None
    layers: Any = None
    estimators: Any = None
    baseline: Any = None
    diagnostics: Any = None
    probes: Any = None


def make_plan(net: Network, variables: Variables, x: jax.Array, options: Measuring) -> Plan:
    """Checks the options against the network, without computing anything."""
    loss, layers, estimators, baseline, diagnostics, probes = options
    shapes = layer_shapes(net, variables, x)
    if shapes["logits"][:1] != x.shape[:1] or len(shapes["logits"]) > 2:
        raise ValueError(
            f"The logits have shape {shapes['logits']} for {len(x)} examples, "
            "but need shape (examples, classes)."
        )
    estimators = {"gibbs": information.gibbs} if estimators is None else estimators
    estimators = _named(_observers.estimator, estimators, "estimators")
    if baseline is None:
        baseline = any(each.function is not information.gibbs for each in estimators)
    elif not isinstance(baseline, bool):
        raise TypeError(f"baseline must be True, False or None, but is {baseline!r}.")
    _checks.require_function_or_none(loss, "loss", "loss(logits, labels)")
    return Plan(
        net=net,
        weights=sum(math.prod(jnp.shape(leaf)) for leaf in jax.tree.leaves(variables["params"])),
        num_classes=math.prod(shapes["logits"][1:]),
        layers=_chosen_layers(layers, shapes, len(x)),
        loss=loss,
        baseline=baseline,
        estimators=estimators,
        diagnostics=_named(_observers.Diagnostic, diagnostics, "diagnostics")
        if diagnostics
        else (),
        probes=_named(_observers.Probe, probes, "probes") if probes else (),
    )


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


def _named(kind: Callable[..., Observer], functions: Any, option: str) -> tuple[Observer, ...]:
    _checks.require_names(functions, option, '{"mine": function}')
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{option}[{name!r}] must be a function, but is {function!r}.")
    return tuple(kind(name, function) for name, function in functions.items())
