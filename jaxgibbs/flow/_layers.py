"""Which layers are measured, and how each becomes rows of units."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp

from jaxgibbs._core import _checks
from jaxgibbs._training._settings import names_taken
from jaxgibbs.flow._reader import Reader
from jaxgibbs.networks import Layers
from jaxgibbs.networks._network import channels_first

Positions = Literal["flatten", "mean", "each"]
POSITIONS = get_args(Positions)


class Layer(NamedTuple):
    """A layer, or a user's view of the layers.

    Attributes:
        depth: its place among all of the network's layers, measured or not. Views come after them.
        labelled_axes: how many of its first axes the labels have too.
        turned: the network's layers that have their units first, and are read with them last.
        positions: what is done with any further axes but that of the units; "none" if it has none.
        one_logit: whether an output z is measured as the two units (0, z), whose Gibbs measure is
            the prediction.
        width: its units, as measured.
        repeats: the rows that share one label, which is 1 unless each position is a row.
    """

    name: str
    depth: int
    view: Callable[..., Any] | None
    labelled_axes: int
    turned: tuple[str, ...]
    positions: str = "none"
    one_logit: bool = False
    width: int = 0
    repeats: int = 1

    def given(self, layers: Layers, x: Any, kind: type = Layers) -> jax.Array:
        """A view is shown the layers as a mapping of that `kind`."""
        if self.view is None:
            return layers[self.name]
        shown = kind((name, self._units_last(name, each)) for name, each in layers.items())
        options = {"inputs": x} if "inputs" in names_taken(self.view, 1) else {}
        if not isinstance(found := self.view(shown, **options), jax.Array):
            raise TypeError(f"The view {self.name!r} must return an array, not {found!r}.")
        return found

    def measured(self, layers: Layers, x: Any) -> jax.Array:
        """It keeps its labelled axes. For "each", one axis of positions follows them."""
        found = self.given(layers, x)
        labelled = found.shape[: self.labelled_axes]
        if self.one_logit:
            found = found.reshape(*labelled, 1)
            return jnp.concatenate([jnp.zeros_like(found), found], axis=-1)
        if self.positions not in ("mean", "each"):
            return found
        found = self._units_last(self.name, found)
        found = found.reshape(*labelled, -1, found.shape[-1])
        if self.positions == "each":
            return found
        return found.mean(axis=-2, dtype=float if found.dtype.itemsize > 4 else jnp.float32)

    def sized(self, shapes: Mapping[str, tuple[int, ...]], x: Any) -> "Layer":
        """With the width and the repeats that it has for these inputs."""
        own = _shape_and_sources(self, shapes, x)[0][self.labelled_axes :]
        width = math.prod(own)
        if self.positions in ("mean", "each"):
            width = own[0 if self.name in self.turned else -1]
        repeats = math.prod(own) // width if self.positions == "each" else 1
        return self._replace(width=2 if self.one_logit else width, repeats=repeats)

    def _units_last(self, name: str, layer: jax.Array) -> jax.Array:
        return jnp.moveaxis(layer, 1, -1) if name in self.turned else layer


def chosen(
    reader: Reader, shapes: dict[str, tuple[int, ...]], options: Any, *, is_bernoulli: bool
) -> tuple[Layer, ...]:
    """In the order of computation, where a view follows the last layer that it reads."""
    if not (isinstance(options.positions, str) and options.positions in POSITIONS):
        raise ValueError(f"positions must be one of {POSITIONS}, but is {options.positions!r}.")
    views, axes = _checked_views(options.views, shapes), 1 + reader.positions
    turned = channels_first(reader.net, shapes)
    layers = [
        Layer(name, depth, views.get(name), axes, turned)
        for depth, name in enumerate([*shapes, *views])
    ]
    places, own = {}, {}
    for layer in layers:
        own[layer.name], read = _shape_and_sources(layer, shapes, reader.x)
        places[layer.name] = max(map(list(shapes).index, read), default=-1)
    names = _chosen_names(options.layers, own, reader.positions, turned)

    def completed(layer: Layer) -> Layer:
        shape = own[layer.name][axes:]
        one_logit = is_bernoulli and layer.name == "logits" and math.prod(shape) == 1
        positions = options.positions if len(shape) > 1 and not one_logit else "none"
        return layer._replace(positions=positions, one_logit=one_logit).sized(shapes, reader.x)

    found = [completed(layer) for layer in layers if layer.name in names]
    return tuple(sorted(found, key=lambda layer: (layer.name == "logits", places[layer.name])))


def _shaped(shapes: Mapping[str, tuple[int, ...]]) -> Any:
    return OrderedDict((name, jax.ShapeDtypeStruct(shape, float)) for name, shape in shapes.items())


def _checked_views(views: Any, shapes: Mapping[str, Any]) -> Mapping[str, Callable[..., Any]]:
    if not views:
        return {}
    _checks.require_names(views, "views", '{"first_token": lambda layers: layers["block"][:, 0]}')
    for name, view in views.items():
        if not callable(view):
            raise TypeError(f"views[{name!r}] must be a function of the layers, but is {view!r}.")
        if name in shapes:
            raise ValueError(f"The view {name!r} has the name of a layer. Give it another.")
    return views


def _shape_and_sources(
    layer: Layer, shapes: Mapping[str, tuple[int, ...]], x: Any
) -> tuple[tuple[int, ...], list[str]]:
    if layer.view is None:
        return shapes[layer.name], [layer.name]
    read = []

    class Watched(Layers):
        def __getitem__(self, name: str) -> jax.Array:
            if name not in self:
                raise ValueError(
                    f"The view {layer.name!r} reads {name!r}, but the layers are {list(shapes)}."
                )
            read.append(name)
            return super().__getitem__(name)

    found = jax.eval_shape(lambda layers, x: layer.given(layers, x, Watched), _shaped(shapes), x)
    return found.shape, read


def _chosen_names(
    names: Any, shapes: dict[str, tuple[int, ...]], positions: int, turned: tuple[str, ...]
) -> list[str]:
    rows = shapes["logits"][: 1 + positions]
    fitting = [
        name
        for name, shape in shapes.items()
        if shape[: len(rows)] == rows
        and (not positions or (len(shape) > len(rows) and name not in turned))
    ]
    if names is None:
        # A sequence model may also have layers that belong to no position, such as an encoder's.
        names = fitting if positions else shapes
    names = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    unknown = [name for name in names if not (isinstance(name, str) and name in shapes)]
    if unknown or not names:
        fault = f"The network has no layer {unknown[0]!r}." if unknown else "layers is empty."
        raise ValueError(f"{fault} Its layers are {list(shapes)}.")
    for name in names:
        if name not in fitting:
            other_way = " To measure by example, give each split a third array of classes."
            raise ValueError(
                f"Layer {name!r} has shape {shapes[name]}, but needs one row for each "
                f"{'position' if positions else 'example'}, so a shape that starts with {rows}. "
                f"Choose others with layers=, from {fitting}.{other_way * bool(positions)}"
            )
    return names
