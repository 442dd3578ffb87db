"""Equal bins (Shwartz-Ziv & Tishby 2017; Saxe et al. 2018)."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgibbs._core import _checks, _reals
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.information import _arguments, _offsets
from jaxgibbs.information._ceilings import at_most
from jaxgibbs.information._equal_rows import information_in_codes, ordered_integers
from jaxgibbs.information._estimator import Information

_DEFAULT_BINS = 30


def _limit(examples: int, units: int, options: Mapping[str, Any]) -> float:
    if options["width"] is not None:
        return math.inf
    return units * math.log2(options["bins"] or _DEFAULT_BINS)


@at_most(_limit)
def binned(
    activations: ArrayLike,
    labels: ArrayLike,
    *,
    num_classes: int | None = None,
    width: Any = None,
    bins: int | None = None,
    range: Any = None,
) -> Information:
    """The information in a layer whose activations are put in equal bins, in bits.

    With B the whole row of an example's bins, `I(X;F) = H(B)` and `I(Y;F) = H(B) - H(B|Y)`. Rows
    count as one only if they agree in every unit. A bin holds its lower edge, and the last one of
    a range holds its upper edge too.

    Args:
        activations: (examples, ...), finite.
        labels: as in `gibbs`.
        num_classes: needed only when the labels are traced.
        width: makes the bins `floor(activations / width)`, without end.
        bins: in place of `width`, how many bins span the range; 30 by default.
        range: `(low, high)` for `bins`; by default the layer's least and greatest value.

    Returns:
        An `Information` of I(X;F), I(Y;F) and their difference.

    Raises:
        ValueError: for an activation outside `range`, since none is clipped. Under a trace the
            result is NaN instead.

    Examples:
        >>> [round(float(bits), 3) for bits in binned([1, 2, 3, 4], [0, 0, 1, 1])]
        [2.0, 1.0, 1.0]
    """
    matrix, indices, num_classes = _arguments.checked(activations, labels, num_classes)
    if width is not None:
        if bins is not None or range is not None:
            raise ValueError("width sets the bins alone. Give either width, or bins and range.")
        width = _reals.positive(width, "width")
        matrix, offsets = _offsets.less_unit_offsets(matrix, width)
        shift = None if offsets is None else offsets[None] % width
        return _by_width(
            _arguments.on_device(matrix), indices, width, shift, num_classes=num_classes
        )
    matrix, offset = _offsets.less_common_offset(matrix)
    matrix = _arguments.on_device(matrix)
    bins = _checks.whole_number(_DEFAULT_BINS if bins is None else bins, "bins")
    limits = None if range is None else _checked_range(range) - offset
    return _by_count(matrix, indices, float(bins), limits, offset, num_classes=num_classes)


def _checked_range(value: Any) -> Any:
    limits = _reals.array(value, "range")
    if limits.shape != (2,) or not (
        _checks.is_traced(limits) or -np.inf < float(limits[0]) < float(limits[1]) < np.inf
    ):
        raise ValueError(f"range must be two finite numbers, the lower first, but is {value!r}.")
    return limits.astype(float)


@guarded
def _by_width(
    require: Require,
    matrix: jax.Array,
    indices: jax.Array,
    width: Any,
    shift: Any,
    *,
    num_classes: int,
) -> Information:
    _arguments.require_finite(require, matrix)
    width = _arguments.positive(require, width, "width", matrix.dtype)
    codes = _bin_numbers(matrix if shift is None else matrix + shift, width)
    return information_in_codes(require, codes, indices, num_classes, matrix.dtype)


@guarded
def _by_count(
    require: Require,
    matrix: jax.Array,
    indices: jax.Array,
    bins: Any,
    limits: Any,
    offset: Any,
    *,
    num_classes: int,
) -> Information:
    _arguments.require_finite(require, matrix)
    low, high = least, greatest = matrix.min(), matrix.max()
    if limits is not None:
        low, high = _reals.cast(limits, matrix.dtype)
        require(
            (low <= least) & (greatest <= high),
            "activations run from {} to {}, which is beyond the range given. None is clipped: "
            "widen the range, or leave it out.",
            least + offset,
            greatest + offset,
        )
    require(jnp.isfinite((high - low) * bins), "The range is too wide to bin. Give a width.")
    # Multiplying first keeps whole numbers exact, so that those on an edge fall in the right bin.
    scaled, span = (matrix - low) * bins, jnp.where(high > low, high - low, 1)
    codes = _bin_numbers(jnp.minimum(scaled, span * (bins - 0.5)), span)
    return information_in_codes(require, codes, indices, num_classes, matrix.dtype)


def _bin_numbers(values: jax.Array, width: jax.Array) -> jax.Array:
    """Integers that are equal where floor(values / width) is."""
    values, width = jax.lax.stop_gradient((values, width))
    # XLA divides by multiplying with a reciprocal, which can put 41 / 41 below 1.
    nearest = jnp.round(values / width)
    numbers = jnp.where(nearest * width > values, nearest - 1, nearest)
    # Where bins are finer than the floats, each value has its own.
    own = ordered_integers(values)
    resolved = abs(numbers) < 1 / float(jnp.finfo(values.dtype).eps)
    return jnp.where(resolved, numbers.astype(own.dtype), own)
