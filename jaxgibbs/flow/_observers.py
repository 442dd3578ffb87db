"""The kinds of thing that are measured, behind one interface."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs import information
from jaxgibbs._core import _checks, _memory
from jaxgibbs._training._settings import names_taken
from jaxgibbs.flow._against import Against
from jaxgibbs.flow._functions import is_ours, takes_key, unbound
from jaxgibbs.flow._view import View
from jaxgibbs.information import _class_order, _temperature
from jaxgibbs.networks import Layers

Axes = tuple[tuple[str, tuple[str, ...] | None], ...]
"""The name of each axis of a value, with its labels if it has any."""


@dataclasses.dataclass(frozen=True)
class Observer:
    """Adds up `summarize` over a split's chunks, and then gives its values by `finish`."""

    name: str
    function: Callable[..., Any]

    @property
    def streams(self) -> bool:
        """Whether it can do without the whole split."""
        return False

    @property
    def needs_spreads(self) -> bool:
        """Whether its chunks must know the layers' spreads over the whole split."""
        return False

    @property
    def needs_key(self) -> bool:
        """Whether its values are random, as opposed to only the way that it deals out folds."""
        return takes_key(self.function)

    def descriptions(self) -> dict[str, dict[str, str]]:
        """The attributes of those of its variables whose meaning is known."""
        return {}

    def summarize(self, chunk: View) -> Any:
        """A pytree of `TwoParts`."""
        return ()

    def finish(self, totals: Any, whole: View) -> Any:
        raise NotImplementedError

    def call(self, view: View) -> Any:
        """What the function itself returns, on each of the measured layers."""
        return [self.on_layer(view, n, view.rows(n), view.labels(n)[0]) for n in view.keys]

    def on_layer(
        self, view: View, name: str, rows: jax.Array, labels: jax.Array, **more: Any
    ) -> Any:
        options = {"key": view.keys[name]} if takes_key(self.function) else {}
        return self.function(rows, labels, num_classes=view.num_classes, **options, **more)


class Estimator(Observer):
    """Gives bits over (layer, labeling, quantity), from whole layers."""

    def finish(self, totals: Any, whole: View) -> jax.Array:
        return jnp.stack([self.bits(whole, name) for name in whole.keys])

    def bits(self, whole: View, name: str) -> jax.Array:
        rows = whole.rows(name)  # not inside the vmap below, since the view keeps what it computes

        def against(labels: jax.Array) -> jax.Array:
            found = self.on_layer(whole, name, rows, labels)
            if not isinstance(found, information.Information) or any(map(jnp.ndim, found)):
                raise TypeError(
                    f"{self.name!r} must return an information.Information of scalars. Pass any "
                    "other function of a layer, such as linear_probe, in diagnostics=."
                )
            return jnp.stack(found)

        # vmap does the work that no label affects only once. A user's own may not allow it.
        if len(labelings := whole.labels(name)) > 1 and is_ours(self.function):
            return jax.vmap(against)(jnp.stack(labelings))
        return jnp.stack([against(labels) for labels in labelings])


class StreamedGibbs(Estimator):
    """Holds a table of classes by units in place of a layer, unless that would be the larger."""

    @property
    def streams(self) -> bool:
        return True

    @property
    def temperature(self) -> Any:
        return _temperature.checked_temperature(
            getattr(self.function, "keywords", {}).get("temperature", 1.0)
        )

    @property
    def needs_spreads(self) -> bool:
        return isinstance(self.temperature, str)

    def summarize(self, chunk: View) -> dict[str, list[information.GibbsState]]:
        count, classes, states = chunk.split.count, chunk.num_classes, {}
        for name, layer in chunk.chosen.items():
            units, temperature = layer.width, self.temperature
            if count and _class_order.saves_memory(count * layer.repeats, classes, units):
                continue
            _memory.require_on_device(
                _class_order.TABLE_COPIES * classes * units * jnp.result_type(float).itemsize,
                f"The Gibbs measure of {name!r}, with {units:,} units and {classes:,} classes,",
                "Leave that layer out with layers=, or measure on fewer examples, given as arrays.",
            )
            if self.needs_spreads:
                temperature = _temperature.as_temperature(chunk.spreads[name])
            state = functools.partial(information.gibbs_state, num_classes=classes)
            rows, where = chunk.rows(name), chunk.kept(name)
            states[name] = [
                state(rows, labels, where=where, temperature=temperature)
                for labels in chunk.labels(name)
            ]
        return states

    def finish(self, totals: Any, whole: View) -> jax.Array:
        def bits(name: str) -> jax.Array:
            if name not in totals:
                return self.bits(whole, name)
            return jnp.array([state.information() for state in totals[name]])

        return jnp.stack([bits(name) for name in whole.keys])


class Diagnostic(Observer):
    """Gives named values over the layers, each with its axes."""

    def finish(self, totals: Any, whole: View) -> dict[str, tuple[jax.Array, Axes]]:
        first, *others = by_layer = [_values(self.name, found) for found in self.call(whole)]
        if any(_forms(each) != _forms(first) for each in others):
            raise TypeError(f"{self.name!r} must return values of the same shapes for each layer.")
        return {
            name: (jnp.stack([each[name][0] for each in by_layer]), (("layer", None), *axes))
            for name, (_, axes) in first.items()
        }


class LinearProbe(Diagnostic):
    needs_key = False

    def descriptions(self) -> dict[str, dict[str, str]]:
        return {
            f"{self.name}_i_y": {"long_name": "I(Y;T) by a linear probe", "units": "bits"},
            f"{self.name}_accuracy": {
                "long_name": "a linear probe's accuracy",
                "units": "fraction",
            },
        }

    def call(self, view: View) -> Any:
        # All layers get the same folds, so that their differences are not the folds' luck.
        view = view._replace(keys=dict.fromkeys(view.keys, view.shared_key))
        labels = view.rows_of(view.labelings[0])
        groups = {"groups": view.examples()} if view.split.classes.ndim > 1 else {}
        found = [self.on_layer(view, n, view.row_per_label(n), labels, **groups) for n in view.keys]
        return found if view.split.num_classes else jax.tree.map(lambda a: a * jnp.nan, found)


class Comparison(Diagnostic):
    """Gives what `flow.against` finds between each layer and one other variable."""

    function: Against
    needs_key = False

    def descriptions(self) -> dict[str, dict[str, str]]:
        return self.function.descriptions(self.name)

    def call(self, view: View) -> Any:
        return self.function.on_layers(view)

    def finish(self, totals: Any, whole: View) -> dict[str, tuple[jax.Array, Axes]]:
        found = super().finish(totals, whole)
        # Both of our estimators then give their bits under the diagnostic's own name.
        return {self.name if n == f"{self.name}_bits" else n: each for n, each in found.items()}


class Probe(Observer):
    """Gives named values for the whole network, each with its axes."""

    def call(self, view: View) -> Any:
        offered = {
            "inputs": lambda: view.split.x,
            "gradients": lambda: view.gradients()[0],
            "gradient_variances": lambda: view.gradients()[1],
        }
        bound = getattr(self.function, "keywords", {})
        names = [n for n in names_taken(self.function, 3) if n in offered and n not in bound]
        layers = Layers() if is_ours(self.function) else view.arrays().given
        return self.function(
            view.variables, layers, view.split.y, **{n: offered[n]() for n in names}
        )

    def finish(self, totals: Any, whole: View) -> dict[str, tuple[jax.Array, Axes]]:
        return _values(self.name, self.call(whole))


def estimator(name: str, function: Callable[..., Any]) -> Observer:
    return (StreamedGibbs if unbound(function) is information.gibbs else Estimator)(name, function)


def diagnostic(name: str, function: Callable[..., Any]) -> Observer:
    if isinstance(function, Against):
        return Comparison(name, function)
    if unbound(function) in (information.ksg, information.mutual):
        raise TypeError(
            f'{name!r} needs a second variable. Say which, as in flow.against("targets", '
            f"information.{unbound(function).__name__})."
        )
    is_probe = unbound(function) is information.linear_probe
    return (LinearProbe if is_probe else Diagnostic)(name, function)


def _values(name: str, found: Any) -> dict[str, tuple[jax.Array, Axes]]:
    """Each field is a variable. A field that is a dict itself becomes an axis with its labels."""

    def array(value: Any) -> jax.Array:
        if isinstance(value, list | tuple) and value:
            return jnp.stack([array(each) for each in value])
        if not (
            isinstance(value, int | float) or (hasattr(value, "dtype") and _checks.is_real(value))
        ):
            raise TypeError(
                f"{name!r} must return a number or an array, or a NamedTuple or dict of those, "
                f"but it returned a {type(value).__name__}."
            )
        return jnp.asarray(value).astype(float)

    def with_axes(variable: str, value: Any) -> tuple[jax.Array, Axes]:
        labelled: Axes = ()
        if isinstance(value, Mapping):
            labelled, value = ((f"{name}_part", tuple(map(str, value))),), list(value.values())
        values = array(value)
        others = ((f"{variable}_axis_{n}", None) for n in range(values.ndim - len(labelled)))
        return values, (*labelled, *others)

    fields = found._asdict() if hasattr(found, "_asdict") else found
    named = {name: fields}
    if isinstance(fields, Mapping):
        named = {f"{name}_{field}": value for field, value in fields.items()}
    found = {variable: with_axes(variable, value) for variable, value in named.items()}
    if len({labels for _, axes in found.values() for _, labels in axes} - {None}) > 1:
        raise TypeError(f"The dicts that {name!r} returns share an axis, so need the same keys.")
    return found


def _forms(values: dict[str, tuple[jax.Array, Axes]]) -> dict[str, Any]:
    return {name: (array.shape, axes) for name, (array, axes) in values.items()}
