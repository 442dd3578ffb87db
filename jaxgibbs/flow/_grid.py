"""The settings that differ between a sweep's cells."""

import dataclasses
import inspect
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _checks
from jaxgibbs._training import _optimizers, _settings
from jaxgibbs.flow import _names
from jaxgibbs.flow._split import STATIC

# How many arguments each function is given by position.
POSITIONAL = {"optimizer": 0, "loss": 2, "penalty": 3, "augment": 3}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grid:
    """A sweep's runs are numbered seed by seed, and within a seed cell by cell."""

    values: tuple[jax.Array, ...] = ()
    names: tuple[str, ...] = dataclasses.field(default=(), metadata=STATIC)

    @classmethod
    def of(cls, axes: Mapping[str, np.ndarray]) -> "Grid":
        return cls(tuple(map(jnp.asarray, axes.values())), tuple(axes))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(each.shape[0] for each in self.values)

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    def settings(self, run: Any) -> dict[str, jax.Array]:
        places = jnp.unravel_index(run % self.cells, self.shape) if self.names else ()
        return {n: v[i] for n, v, i in zip(self.names, self.values, places, strict=True)}


def checked_axes(grid: Any, functions: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Each axis's values, as they will label the result."""
    if grid is None or (isinstance(grid, Mapping) and not grid):
        return {}
    _checks.require_names(grid, "grid", '{"learning_rate": [1e-3, 1e-2]}')
    taken = {
        option: _settings.names_taken(function, POSITIONAL[option])
        for option, function in functions.items()
        if function is not None
    }
    optimizer = functions["optimizer"]
    for name in grid:
        _names.require_free(name, (), "an axis of the grid")
        if not any(name in names for names in taken.values()):
            advice = "For the network or the batch size, join several sweeps with flow.combine."
            if _optimizers.is_optimizer(optimizer):
                advice = f"To vary the optimiser, pass optax.adam, not optax.adam(1e-3). {advice}"
            raise ValueError(
                f"The grid has the axis {name!r}, but no function has an argument of that name. "
                f"They take {taken}. {advice}"
            )
    if callable(optimizer) and not _optimizers.is_optimizer(optimizer):
        for name, parameter in inspect.signature(optimizer).parameters.items():
            takers = [option for option, names in taken.items() if name in grid and name in names]
            if len(takers) > 1 and parameter.default is not parameter.empty:
                raise ValueError(
                    f"The grid's {name!r} is taken by {takers[-1]}, but would also replace the "
                    f"optimiser's own {name}={parameter.default!r}. Give it another name. If you "
                    "mean both, make the optimiser in a function of yours that requires it."
                )
        try:
            inspect.signature(optimizer).bind(**dict.fromkeys(grid.keys() & taken["optimizer"]))
        except TypeError as error:
            raise TypeError(
                f"The optimizer cannot be made from the grid alone: {error}. Bind its other "
                "settings with functools.partial, or add them to the grid."
            ) from None
    return {name: _checked_values(name, values) for name, values in grid.items()}


def count_runs(axes: Mapping[str, np.ndarray], seeds: int) -> int:
    runs = seeds * math.prod(map(len, axes.values()))
    if runs >= 2**30:
        raise MemoryError(f"{runs:,} runs cannot fit in memory. Use fewer seeds or a smaller grid.")
    return runs


def _checked_values(name: str, given: Any) -> np.ndarray:
    values = np.asarray(given)
    if values.ndim != 1 or not values.size or values.dtype.kind not in "iuf":
        raise TypeError(
            f"grid[{name!r}] must list one or more numbers, but is {given!r}. For other kinds of "
            "setting, run one sweep for each, and join them with flow.combine."
        )
    # By way of their digits, so that a float32 0.01 is found under the label 0.01.
    values = values.astype(str).astype(float) if values.dtype.kind == "f" else values
    with np.errstate(over="ignore"):
        held = values.astype(jnp.result_type(float) if values.dtype.kind == "f" else np.int32)
    if not (np.isfinite(held) & np.isclose(held, values, rtol=1e-6, atol=0)).all():
        raise ValueError(f"grid[{name!r}] must be finite and fit {held.dtype}, but is {given!r}.")
    if len(np.unique(held)) < len(held):
        raise ValueError(f"grid[{name!r}] holds a value twice, in {held.dtype}: {given!r}.")
    return values if values.dtype.kind == "f" else held
