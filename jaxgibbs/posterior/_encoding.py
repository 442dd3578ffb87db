"""A posterior's or a curvature's parts as JSON and arrays, and back.

The names of these classes and of their fields are part of the file format. To change one, raise the
format's version, and translate the old names as a file is read.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs import multiscale
from jaxgibbs._core import _checks
from jaxgibbs._core._examples import Examples
from jaxgibbs._training._likelihood import Bernoulli, Categorical, Normal
from jaxgibbs.posterior._curvature import Curvature
from jaxgibbs.posterior._data import Streamed
from jaxgibbs.posterior._expansion import Expansion, Fit
from jaxgibbs.posterior._linearize._factors import Factor
from jaxgibbs.posterior._linearize._layout import Block, Layout
from jaxgibbs.posterior._model import Model
from jaxgibbs.posterior._posterior import Posterior
from jaxgibbs.posterior._prior import TemperedPrior
from jaxgibbs.posterior._structures import STRUCTURES
from jaxgibbs.posterior._structures._data_space import DataSpace, Route
from jaxgibbs.posterior._structures._explicit import Explicit

_CLASSES: dict[str, Any] = {
    each.__name__: each
    for each in [
        *(Posterior, TemperedPrior, multiscale.Schedule, Explicit, DataSpace, Factor, Block),
        *(Curvature, Expansion, Examples, Fit, *STRUCTURES.values()),
        *(Bernoulli, Categorical, Normal),
    ]
}


class Encoder:
    """Each node but a plain value becomes `[kind, content]`. The network is saved apart."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}

    def encoded(self, node: Any) -> Any:
        if _checks.is_key(node):
            return [
                "key",
                [self.encoded(jax.random.key_data(node)), str(jax.random.key_impl(node))],
            ]
        if isinstance(node, np.generic):  # such as a column's name
            return node.item()
        if isinstance(node, jax.Array | np.ndarray):
            self.arrays[name := f"array_{len(self.arrays)}"] = np.asarray(node)
            return ["array", name]
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, Model):
            return ["Model", self.encoded(node.likelihood)]
        if isinstance(node, Layout | Streamed | Route):
            return [type(node).__name__, node.name if isinstance(node, Route) else None]
        if isinstance(node, Mapping):
            kind = "OrderedDict" if isinstance(node, OrderedDict) else "dict"
            return [kind, [[self.encoded(k), self.encoded(v)] for k, v in node.items()]]
        if type(node) in (list, tuple):
            return [type(node).__name__, list(map(self.encoded, node))]
        if type(node) not in _CLASSES.values():
            raise TypeError(
                f"A {type(node).__name__} cannot be saved. Give the inputs as arrays in dicts, "
                "lists and tuples, with strings or numbers as their keys and column names."
            )
        names = getattr(node, "_fields", None) or [each.name for each in dataclasses.fields(node)]
        return [type(node).__name__, {name: self.encoded(getattr(node, name)) for name in names}]


@dataclasses.dataclass
class Decoder:
    arrays: dict[str, np.ndarray]
    layout: Any = None
    variables: Any = None

    def decoded(self, node: Any) -> Any:
        match node:
            case ["array", name]:
                return jnp.asarray(self.arrays[name])
            case ["key", [data, kind]]:
                return jax.random.wrap_key_data(self.decoded(data), impl=kind)
            case ["Model", likelihood]:
                return Model(self.layout, self.variables, self.decoded(likelihood))
            case ["Layout", _]:
                return self.layout
            case ["Streamed", _]:
                return Streamed(None)
            case ["Route", name]:
                return Route[name]
            case ["dict" | "OrderedDict" as kind, pairs]:
                entries = {self.decoded(key): self.decoded(value) for key, value in pairs}
                return entries if kind == "dict" else OrderedDict(entries)
            case ["list" | "tuple" as kind, entries]:
                return (list if kind == "list" else tuple)(map(self.decoded, entries))
            case [name, fields]:
                return _CLASSES[name](**{key: self.decoded(each) for key, each in fields.items()})
        return node
