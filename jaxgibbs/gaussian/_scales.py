"""Nested coarsenings of a vector, by dropping blocks or by linear maps."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _checks, _memory, _reals
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.gaussian import _accuracy, _roots


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Leading:
    """Keeps the first `kept` of `size` coordinates."""

    size: int
    kept: int


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Chosen:
    """Keeps the coordinates that come first in `order`, a permutation."""

    order: tuple[int, ...]
    kept: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Linear:
    """Multiplies by `matrix`, which has full row rank."""

    matrix: jax.Array

    @property
    def size(self) -> int:
        return self.matrix.shape[-1]

    @property
    def kept(self) -> int:
        return self.matrix.shape[-2]


Step = Leading | Linear


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scales:
    """Scales of a vector, from `decimation`, `coarsening` or `average_pooling`.

    Attributes:
        steps: `steps[i]` takes scale i to scale i + 1. Scale 0 is the finest. A linear step has
            its `.matrix`.
        sizes: the number of coordinates at each scale.
    """

    steps: tuple[Step, ...]
    sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @property
    def depth(self) -> int:
        """The number of scales, and so of temperatures."""
        return len(self.sizes)

    @property
    def is_decimation(self) -> bool:
        return all(isinstance(step, Leading) for step in self.steps)


def decimation(block_sizes: Iterable[int]) -> Scales:
    """Scales that drop one block of coordinates at a time, the last block first.

    Args:
        block_sizes: the length of each block. For a network: each layer's number of weights, from
            the input side.

    Returns:
        `Scales` with one scale for each block. The finest has every block, and the coarsest only
        the first.

    Examples:
        >>> decimation((100, 30, 10)).sizes
        (140, 130, 100)
    """
    blocks = _checks.whole_numbers(block_sizes, "block_sizes", "(100, 100, 100)")
    sizes = tuple(itertools.accumulate(blocks))[::-1]
    return Scales(tuple(itertools.starmap(Leading, itertools.pairwise(sizes))), sizes)


def coarsening(matrices: Iterable[Any]) -> Scales:
    """Scales from linear maps of full row rank, finest first.

    Args:
        matrices: each has one column per coordinate of its scale, and one row per coordinate of
            the next. So the second acts on the result of the first.

    Returns:
        `Scales` with one more scale than there are matrices. The finest is the vector itself.

    Examples:
        >>> coarsening([[[0.5, 0.5, 0.0], [0.0, 0.0, 1.0]]]).sizes
        (3, 2)
    """
    steps = tuple(_linear(each, f"matrices[{index}]") for index, each in enumerate(matrices))
    if not steps:
        raise ValueError("matrices is empty. For a single scale, use gaussian.decimation((P,)).")
    for index, (fine, coarse) in enumerate(itertools.pairwise(steps)):
        if coarse.size != fine.kept:
            raise ValueError(
                f"matrices[{index}] has {fine.kept} rows, but matrices[{index + 1}] has "
                f"{coarse.size} columns. Each matrix acts on the result of the one before it."
            )
    return Scales(steps, (steps[0].size, *(step.kept for step in steps)))


def average_pooling(shape: Iterable[int], *, depth: int, window: int | Iterable[int] = 2) -> Scales:
    """Scales of a flattened signal or image, each holding the means over windows of the last.

    Args:
        shape: of the signal, which is flattened in row-major order.
        depth: the number of scales, the finest included.
        window: its side, or one side per axis; 1 leaves an axis such as colour alone. A window
            that overhangs the edge takes the mean of what it covers.

    Returns:
        `Scales` with `depth` scales. The finest is the flattened signal itself.

    Examples:
        >>> average_pooling((8, 8), depth=3).sizes
        (64, 16, 4)
    """
    shape = _checks.whole_numbers(shape, "shape", "(8, 8)")
    sides = window if isinstance(window, Iterable) else [window] * len(shape)
    sides = _checks.whole_numbers(sides, "window", "(2, 2)")
    if len(sides) != len(shape):
        raise ValueError(f"window is {sides}, but shape {shape} needs one side per axis.")
    steps, sizes = [], [math.prod(shape)]
    for _ in range(_checks.whole_number(depth, "depth") - 1):
        pooled = tuple(-(-length // side) for length, side in zip(shape, sides, strict=True))
        sizes.append(math.prod(pooled))
        _memory.require(12 * sizes[-1] * sizes[-2], f"Pooling shape {shape}", "Use a smaller one.")
        matrix = functools.reduce(np.kron, map(_pooling_matrix, shape, sides))
        steps.append(Linear(jnp.asarray(matrix)))
        shape = pooled
    return Scales(tuple(steps), tuple(sizes))


def as_step(step: Any, size: int, name: str) -> Step | Chosen:
    """A user's step, checked against the size of the Gaussian `name` that it coarsens."""
    if isinstance(step, Scales):
        raise TypeError("step must be a single step, such as scales.steps[0], not all the scales.")
    if isinstance(step, int | np.integer):
        if not 1 <= step <= size:
            raise ValueError(f"step must keep from 1 to {size} coordinates, but keeps {step}.")
        return Leading(size, int(step))
    if not isinstance(step, Step):
        step = _reals.array(step, "step")
        if step.ndim == 1:
            return _chosen(step, size)
        step = _linear(step, "step")
    if step.size != size:
        raise ValueError(f"The step takes {step.size} coordinates, but {name} has {size}.")
    return step


def _chosen(indices: Any, size: int) -> Chosen:
    if _checks.is_traced(indices) or not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(
            "A step with one axis lists coordinates, as concrete integers. "
            "For a linear map with one row, give a matrix of shape (1, P)."
        )
    listed = indices.tolist()
    kept = [index % size for index in listed if -size <= index < size]
    if not listed or len(set(kept)) < len(listed):
        raise ValueError(f"step must list distinct coordinates below {size}, but is {listed}.")
    return Chosen((*kept, *np.setdiff1d(np.arange(size), kept).tolist()), len(kept))


def _linear(matrix: Any, name: str) -> Linear:
    matrix = _reals.array(matrix, name)
    if matrix.ndim != 2 or matrix.size == 0:
        raise ValueError(f"{name} must be a matrix, but has shape {matrix.shape}.")
    if matrix.shape[0] > matrix.shape[1]:
        raise ValueError(
            f"{name} cannot have full row rank, as its shape is {matrix.shape}. "
            "Rows are the coarse coordinates: is it transposed?"
        )
    return Linear(_with_full_rank(matrix))


@guarded
def _with_full_rank(require: Require, matrix: jax.Array) -> jax.Array:
    matrix = _reals.promote(matrix)
    require(jnp.isfinite(matrix), "A map's matrix holds NaN or infinity.")
    _, root = _roots.orthogonalize(jax.lax.stop_gradient(matrix).T)
    require(
        _accuracy.root_error(root) <= _accuracy.TOLERANCE,
        f"The map of shape {matrix.shape} does not have full row rank, as far as {matrix.dtype} "
        "can tell. Drop the rows that are combinations of others.",
    )
    return matrix


def _pooling_matrix(length: int, side: int) -> np.ndarray:
    covers = np.arange(length) // side == np.arange(-(-length // side))[:, None]
    return covers / covers.sum(axis=1, keepdims=True)
