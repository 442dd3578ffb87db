"""The kinds of thing that are measured, behind one interface."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs import information
from jaxgibbs.flow._functions import is_ours, takes_key
from jaxgibbs.networks import Layers, Variables


class View(NamedTuple):
    """Some examples of a split, or all of them, as the network sees them.

    Attributes:
        layers: computes the layers, when they are first asked for.
        keys: one for each layer that is measured, by its name.
        labelings: the labels, and for the baseline a shuffle of them.
    """

    variables: Variables
    layers: Callable[[], Layers]
    keys: Mapping[str, jax.Array]
    labelings: list[jax.Array]
    num_classes: int


@dataclasses.dataclass(frozen=True)
class Observer:
    """Adds up `summarize` over a split's chunks, and then gives its values by `finish`."""

    name: str
    function: Callable[..., Any]

    def summarize(self, chunk: View) -> Any:
        """A pytree of `TwoParts`."""
        return ()

    def finish(self, totals: Any, whole: View) -> Any:
        raise NotImplementedError

    def call(self, views: list[View]) -> Any:
        """What the function itself returns, on each of the measured layers of each view."""
        return [
            self.on_layer(view, name, view.labelings[0]) for view in views for name in view.keys
        ]

    def on_layer(self, view: View, name: str, labels: jax.Array) -> Any:
        options = {"key": view.keys[name]} if takes_key(self.function) else {}
        return self.function(view.layers()[name], labels, num_classes=view.num_classes, **options)


class Estimator(Observer):
    """Gives bits over (layer, labeling, quantity), from whole layers."""

    def finish(self, totals: Any, whole: View) -> jax.Array:
        def bits(name: str, labels: jax.Array) -> jax.Array:
            found = self.on_layer(whole, name, labels)
            if not isinstance(found, information.Information) or any(map(jnp.ndim, found)):
                raise TypeError(f"{self.name!r} must return an information.Information of scalars.")
            return jnp.stack(found)

        # vmap does the work that no label affects only once. A user's own may not allow it.
        if len(whole.labelings) > 1 and is_ours(self.function):
            stacked = jnp.stack(whole.labelings)
            return jnp.stack([jax.vmap(functools.partial(bits, n))(stacked) for n in whole.keys])
        return jnp.array([[bits(name, each) for each in whole.labelings] for name in whole.keys])


class StreamedGibbs(Observer):
    """Gives the same as an `Estimator`, but never holds more than a chunk of a layer."""

    def summarize(self, chunk: View) -> list[list[information.GibbsState]]:
        state = functools.partial(information.gibbs_state, num_classes=chunk.num_classes)
        return [[state(chunk.layers()[n], each) for each in chunk.labelings] for n in chunk.keys]

    def finish(self, totals: Any, whole: View) -> jax.Array:
        return jnp.array([[state.information() for state in states] for states in totals])


class Diagnostic(Observer):
    """Gives named values over the layers."""

    def finish(self, totals: Any, whole: View) -> dict[str, jax.Array]:
        by_layer = [_scalars(self.name, found) for found in self.call([whole])]
        return jax.tree.map(lambda *values: jnp.stack(values), *by_layer)


class Probe(Observer):
    """Gives named values for the whole network."""

    def call(self, views: list[View]) -> Any:
        return [self.function(view.variables, view.layers(), view.labelings[0]) for view in views]

    def finish(self, totals: Any, whole: View) -> dict[str, jax.Array]:
        return _scalars(self.name, *self.call([whole]))


def estimator(name: str, function: Callable[..., Any]) -> Observer:
    return (StreamedGibbs if function is information.gibbs else Estimator)(name, function)


def _scalars(name: str, found: Any) -> dict[str, jax.Array]:
    fields = found._asdict() if hasattr(found, "_asdict") else found
    named = {name: fields}
    if isinstance(fields, Mapping):
        named = {f"{name}_{field}": value for field, value in fields.items()}
    if not all(jnp.isscalar(value) and not isinstance(value, str) for value in named.values()):
        raise TypeError(f"{name!r} must return a number, or a NamedTuple or dict of numbers.")
    return {name: jnp.asarray(value).astype(float) for name, value in named.items()}
