"""What is to be measured: the user's options, checked against the network."""

import json
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs import information
from jaxgibbs._core import _checks, _fingerprint
from jaxgibbs._training import _likelihood, _settings
from jaxgibbs._training._loss import mean_loss, require_ignoring
from jaxgibbs.flow import _layers, _observers
from jaxgibbs.flow._functions import describe
from jaxgibbs.flow._grid import POSITIONAL
from jaxgibbs.flow._layers import Layer
from jaxgibbs.flow._observers import Observer
from jaxgibbs.flow._reader import Reader
from jaxgibbs.information._class_order import saves_memory
from jaxgibbs.networks import Network

KINDS = ("estimators", "diagnostics", "probes")
Function = Callable[..., Any]
Call = tuple[Any, ...]
"""One of the user's functions: its name in errors, a function that calls it, and the arguments."""


class Measuring(NamedTuple):
    """The options that `measure`, `run` and `sweep` share, as the user gave them."""

    likelihood: Any = "categorical"
    ignore_label: Any = None
    loss: Any = None
    layers: Any = None
    estimators: Any = None
    baseline: Any = None
    diagnostics: Any = None
    probes: Any = None
    positions: Any = "flatten"
    views: Any = None


class Plan(NamedTuple):
    """Hashable, since it decides what is compiled.

    Attributes:
        positions: how many axes after the first are measured as further examples.
        batch_size: of the batches whose gradients a probe is given.
    """

    net: Network
    weights: int
    likelihood: _likelihood.Likelihood
    loss: Function | None
    positions: int
    layers: tuple[Layer, ...]
    baseline: bool
    estimators: tuple[Observer, ...]
    diagnostics: tuple[Observer, ...]
    probes: tuple[Observer, ...]
    batch_size: int = 1
    traces: tuple[str, ...] = ()

    @property
    def observers(self) -> tuple[Observer, ...]:
        return self.estimators + self.diagnostics + self.probes

    @property
    def streams(self) -> bool:
        """Whether all of it can be measured one batch at a time."""
        return not self.baseline and all(each.streams for each in self.observers)

    def holds_layers(self, examples: int, num_classes: int) -> bool:
        """Whether it does for such a split. With very many classes, Gibbs does too."""
        return not self.streams or any(
            saves_memory(examples * layer.repeats, num_classes, layer.width)
            for layer in self.layers
        )

    @property
    def passes(self) -> int:
        """Over the data. With the spread as a temperature, a first pass must find it."""
        return 1 + any(each.needs_spreads for each in self.estimators)

    @property
    def own_positions(self) -> str | None:
        """How the layers' own positions are measured, if any layer has some."""
        return next((each.positions for each in self.layers if each.positions != "none"), None)

    @property
    def likelihood_name(self) -> str | None:
        return next(n for n, kind in _likelihood.NAMED.items() if kind is type(self.likelihood))

    def own_loss(self, settings: _settings.Settings) -> Function | None:
        return self.loss and _settings.given(self.loss, settings, POSITIONAL["loss"])

    def mean_loss(self, outputs: jax.Array, y: Any, settings: _settings.Settings) -> Any:
        """With the number of examples or positions that it is the mean of."""
        return mean_loss(self.likelihood, self.own_loss(settings), outputs, y)

    def require_ignoring(self, variables: Any, split: Any, settings: _settings.Settings) -> None:
        shape = jax.eval_shape(self.net.apply, variables, split.x)["logits"].shape
        require_ignoring(self.likelihood, self.own_loss(settings), shape, split.y)

    def settings(self) -> str:
        """As JSON."""
        found = {
            "network": describe(self.net.init),
            "weights": self.weights,
            "likelihood": self.likelihood_name,
            "ignore_label": self.likelihood.ignore_label,
            "measured_by": "position" if self.positions else "example",
            "positions": self.own_positions,
            "views": {each.name: describe(each.view) for each in self.layers if each.view},
            "loss": self.loss and describe(self.loss),
            **{kind: {o.name: describe(o.function) for o in getattr(self, kind)} for kind in KINDS},
        }
        return json.dumps(found)

    def as_of_now(self, calls: Iterable[Call]) -> "Plan":
        """Has `jit` notice that a function computes something else than when it was compiled.

        `jit` knows a function by its identity. One that reads a global, such as a penalty's weight,
        would keep its first value. So each call traces them anew, and the plan takes their hashes.
        """
        return self._replace(traces=tuple(_fingerprint.of_trace(*call) for _, *call in calls))


def make_plan(reader: Reader, shapes: dict[str, tuple[int, ...]], options: Measuring) -> Plan:
    """Checks the options against the layers' shapes, without computing anything."""
    loss, estimators, baseline = options.loss, options.estimators, options.baseline
    diagnostics, probes = options.diagnostics, options.probes
    _checks.require_function_or_none(loss, "loss", "loss(outputs, targets)")
    if options.likelihood is None and loss is None:
        raise TypeError("With likelihood=None there is no loss. Pass loss=loss(outputs, targets).")
    estimators = {"gibbs": information.gibbs} if estimators is None else estimators
    estimators = _named(_observers.estimator, estimators, "estimators")
    if baseline is None:
        baseline = reader.has_classes and not all(each.streams for each in estimators)
    elif not isinstance(baseline, bool):
        raise TypeError(f"baseline must be True, False or None, but is {baseline!r}.")
    is_bernoulli = isinstance(reader.likelihood, _likelihood.Bernoulli)
    params = jax.tree.leaves(reader.variables["params"])
    return Plan(
        net=reader.net,
        weights=sum(math.prod(jnp.shape(leaf)) for leaf in params),
        likelihood=reader.likelihood,
        loss=loss,
        positions=reader.positions,
        layers=_layers.chosen(reader, shapes, options, is_bernoulli=is_bernoulli),
        baseline=baseline,
        estimators=estimators,
        diagnostics=_named(_observers.diagnostic, diagnostics, "diagnostics")
        if diagnostics
        else (),
        probes=_named(_observers.Probe, probes, "probes") if probes else (),
    )


def _named(kind: Callable[..., Observer], functions: Any, option: str) -> tuple[Observer, ...]:
    _checks.require_names(functions, option, '{"mine": function}')
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{option}[{name!r}] must be a function, but is {function!r}.")
    return tuple(kind(name, function) for name, function in functions.items())
