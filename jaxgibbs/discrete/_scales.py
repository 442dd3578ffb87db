"""Nested coarsenings of a finite set."""

import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxgibbs._core import _checks
from jaxgibbs.discrete import _steps
from jaxgibbs.discrete._steps import LeadingAxes, Step


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scales:
    """Scales of a finite set, from `decimation` or `coarsening`.

    Attributes:
        steps: `steps[i]` takes scale i to scale i + 1. Scale 0 is the finest.
        shape: of the finest scale. Energies and distributions have this shape, or are flat.
    """

    steps: tuple[Step, ...]
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @property
    def depth(self) -> int:
        """The number of scales, and so of temperatures."""
        return len(self.steps) + 1


def decimation(shape: Iterable[int]) -> Scales:
    """Scales that drop one axis at a time, the last axis first.

    Args:
        shape: how many values each variable takes.

    Returns:
        `Scales` with one scale for each axis. The finest has every axis, and the coarsest only the
        first.

    Examples:
        >>> [step.coarse_shape for step in decimation((2, 3, 4)).steps]
        [(2, 3), (2,)]
    """
    shape = _checks.whole_numbers(shape, "shape", "(2, 3, 4)")
    kept_axes = range(len(shape) - 1, 0, -1)
    return Scales(tuple(LeadingAxes(shape[: kept + 1], kept) for kept in kept_axes), shape)


def coarsening(maps: Iterable[Any]) -> Scales:
    """Scales from any maps between finite sets, finest first. Cells may differ in size.

    Args:
        maps: integer arrays. The first holds the cell of each state, the second the group of each
            cell, and so on. Cells are numbered from 0, and a number that is skipped is an empty
            cell. The maps must be concrete; the result can be passed into `jit`.

    Returns:
        `Scales` with one more scale than there are maps. The finest is the states themselves.

    Examples:
        >>> coarsening([[0, 0, 0, 1, 2], [0, 1, 1]]).depth
        3
    """
    steps = tuple(_steps.cells(each, f"maps[{index}]") for index, each in enumerate(maps))
    if not steps:
        raise ValueError("maps is empty. For a single scale, use discrete.decimation((states,)).")
    for index, (fine, coarse) in enumerate(itertools.pairwise(steps)):
        if (coarse.size,) != fine.coarse_shape:
            raise ValueError(
                f"maps[{index}] makes {fine.coarse_shape[0]} cells, but maps[{index + 1}] has "
                f"{coarse.size} entries. Each map needs one entry per cell of the map before it."
            )
    return Scales(steps, steps[0].shape)


def as_step(step: Any, shape: tuple[int, ...], name: str) -> Step:
    """A user's step, checked against the shape of the array `name` that it coarsens."""
    if isinstance(step, Scales):
        raise TypeError("step must be a single step, such as scales.steps[0], not all the scales.")
    if isinstance(step, int | np.integer):
        if not 0 <= step <= len(shape):
            raise ValueError(f"step keeps {step} axes, but {name} has shape {shape}.")
        return LeadingAxes(shape, int(step))
    parsed = step if isinstance(step, Step) else _steps.cells(step, "step")
    same_states(shape, name, parsed.shape, "the step")
    return parsed


def same_states(shape: tuple[int, ...], name: str, other: tuple[int, ...], other_name: str) -> None:
    """Two shapes name the same states if they are equal, or if one is the other flattened."""
    either_flat = min(len(shape), len(other)) <= 1
    if shape != other and not (either_flat and math.prod(shape) == math.prod(other)):
        raise ValueError(
            f"{name} has shape {shape}, with {math.prod(shape)} states, but {other_name} has shape "
            f"{other}, with {math.prod(other)}. Give the same shape, or that shape flattened."
        )
