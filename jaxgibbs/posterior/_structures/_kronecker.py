"""The Gauss-Newton matrix as a diagonal one along each block's own axes.

A block's axes are a Kronecker product of one basis for its inputs and one for its units.

A layer that is applied once has the usual factors (Martens & Grosse, 2015): the mean outer product
of its inputs, times the summed one of its gradients.

For a shared weight no such product need be close. With M the gradient of one output, its bases are
the eigenvectors of the sums of `M M'` and of `M' M`, which are the true ones whenever the block is
a Kronecker product. A second pass then measures the curvature along those axes (George et al.,
2018). That needs nothing but M, and so serves a weight however the network uses it.
"""

import dataclasses
import math
import operator
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxgibbs._core import _blas, _lapack
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.posterior import _sizing
from jaxgibbs.posterior._expansion import Batch, Expansion, Fit
from jaxgibbs.posterior._linearize._layout import Block, Layout
from jaxgibbs.posterior._prior import TemperedPrior
from jaxgibbs.posterior._sizing import Footprint
from jaxgibbs.posterior._structures._diagonal import Diagonal, solved
from jaxgibbs.posterior._structures._explicit import Axes, Explicit
from jaxgibbs.posterior._totals import Rows

# An SVD's error, in roundings of the largest singular value.
_SVD_ROUNDINGS = 4
# A longer side keeps the weights' own axes: of a linear layer, and of any other weight or classes.
_LONGEST_LAYER_SIDE, _LONGEST_OTHER_SIDE = 2**14, 2**10
# Axes need not be exact, so this many random rows in all find them. Among many examples, some are
# enough: at least so many, and so many for each place on the longest side.
_ROWS_FOR_AXES, _EXAMPLES_FOR_AXES, _EXAMPLES_PER_PLACE = 2**13, 2**11, 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Kronecker(Diagonal):
    axes: Axes

    @staticmethod
    def footprint(layout: Layout, examples: int, rows: int) -> Footprint:
        squares = sum(
            side**2 * turned
            for block in layout.blocks
            for side, turned in zip(block.shape, _turned_sides(layout, block), strict=True)
        )
        return Footprint(8 * squares + Diagonal.footprint(layout, examples, rows).held, 0)

    @classmethod
    def of(cls, expansion: Expansion) -> tuple[Self, Fit]:
        layout, samples = expansion.model.layout, expansion.samples
        side = max(_longest_side(layout, block) for block in layout.blocks)
        with _blas.one_thread(side <= _blas.SMALL_SIDE):
            axes = _shared_axes(expansion)
            sums, fit = expansion.total(_along_axes, axes, samples=samples)
            return cls(*_finished(layout, sums, axes)), fit

    def covariance(self, expansion: Expansion, tempered: TemperedPrior) -> tuple[Any, jax.Array]:
        root, free_energy = solved(self.curvatures, tempered, roundings=_SVD_ROUNDINGS)
        return Explicit(root, self.axes), free_energy


def _turned_sides(layout: Layout, block: Block) -> tuple[bool, bool]:
    def is_short(side: int) -> bool:
        is_of_layer = block.positions and side != layout.output_shape[-1]
        return side <= (_LONGEST_LAYER_SIDE if is_of_layer else _LONGEST_OTHER_SIDE)

    return is_short(block.rows) and not block.is_table, is_short(block.columns)


def _longest_side(layout: Layout, block: Block) -> int:
    """Of those that are turned."""
    return max(map(operator.mul, block.shape, _turned_sides(layout, block)))


def _has_shared_weights(layout: Layout) -> bool:
    return not all(block.is_applied_once or block.rows == 1 for block in layout.blocks)


def _has_factors(layout: Layout, block: Block) -> bool:
    """A vector's factor is its exact block. If there is a second pass anyway, that is quicker."""
    return block.is_applied_once or not _has_shared_weights(layout)


def _shared_axes(expansion: Expansion) -> Axes:
    layout = expansion.model.layout
    if not _has_shared_weights(layout):
        return [(None, None)] * len(layout.blocks)
    side = max(_longest_side(layout, b) for b in layout.blocks if not _has_factors(layout, b))
    every = max(expansion.count // max(_EXAMPLES_FOR_AXES, _EXAMPLES_PER_PLACE * side), 1)
    few = min(
        math.ceil(_ROWS_FOR_AXES / expansion.count),
        _sizing.affordable_rows(layout, expansion.count),
    )
    few = min(few, expansion.samples or few)
    grams = expansion.total(
        _grams, every=every, samples=few if few < expansion.model.rows else None
    )
    return jax.tree.map(_eigenvectors, _without_derivative(grams))


def _grams(batch: Batch, *, samples: int | None) -> Axes:
    layout = batch.model.layout
    return [
        (None, None) if _has_factors(layout, block) else form.grams(*_turned_sides(layout, block))
        for block, form in zip(layout.blocks, batch.linearized(samples, 1).forms, strict=True)
    ]


_eigenvectors = jax.jit(_lapack.eigenvectors)


def _along_axes(batch: Batch, axes: Axes, *, samples: int | None) -> tuple[Any, Fit]:
    """For each block its two factors, or else its curvatures. Then the examples that count."""
    layout, (forms, _, outputs) = batch.model.layout, batch.linearized(samples)
    counts = batch.counted.reshape(len(batch.y), -1).any(axis=1).astype(float)

    def of_block(block: Block, form: Any, axes: Any) -> Any:
        if not _has_factors(layout, block):
            return form.turned(axes).squares()
        inputs, gradients = _without_derivative(form.factor())
        sides = inputs * counts[:, None], gradients.reshape(-1, block.columns)
        pairs = zip(sides, _turned_sides(layout, block), strict=True)
        return tuple(Rows(rows) if turned else (rows**2).sum(axis=0) for rows, turned in pairs)

    return (list(map(of_block, layout.blocks, forms, axes)), counts.sum()), batch.fit(outputs)


@guarded
def _finished(require: Require, layout: Layout, sums: Any, axes: Axes) -> tuple[jax.Array, Axes]:
    def spectrum(total: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        if total.ndim == 1:
            return total, None
        values, vectors = _lapack.singular_axes(total)
        return values**2, vectors

    (by_block, count), axes = sums, list(axes)
    for place, block in enumerate(layout.blocks):
        if _has_factors(layout, block):
            (inputs, left), (units, right) = map(spectrum, by_block[place])
            by_block[place] = jnp.outer(inputs / jnp.maximum(count, 1), units)
            axes[place] = left, right
    return jnp.hstack([each.ravel() for each in by_block]), axes


@jax.custom_jvp
def _without_derivative(sides: Any) -> Any:
    return sides


@_without_derivative.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "A Kronecker curvature has no derivative in the variables, the data or the noise, since "
        "its axes have none where eigenvalues are equal. Use another structure, or give one "
        "noise_variance to laplace or gibbs instead."
    )
