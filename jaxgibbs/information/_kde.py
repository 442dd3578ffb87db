"""Kernel bounds on the information in a noisy layer (Kolchinsky & Tracey 2017)."""

from typing import Any, Literal

import jax
from jax.typing import ArrayLike

from jaxgibbs._core import _reals
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.information import _arguments, _mixture, _offsets
from jaxgibbs.information._estimator import Information, from_neighbors


def kde(
    activations: ArrayLike,
    labels: ArrayLike,
    *,
    num_classes: int | None = None,
    variance: ArrayLike = 0.1,
    bound: Literal["upper", "lower"] = "upper",
) -> Information:
    """A bound on the information in a layer plus Gaussian noise, in bits.

        S(v) = -mean_i log mean_j exp(-|t_i - t_j|^2 / 2v)

    I(X;F) is at most `S(variance)` and at least `S(4 variance)`. I(Xbar;F) is the same within each
    class, weighted by class frequency. I(Y;F) is their difference, which bounds nothing and can be
    negative. Time is quadratic in the examples, and memory is linear. Reference: Kolchinsky &
    Tracey (2017).

    Args:
        activations: (examples, ...), finite.
        labels: as in `gibbs`.
        num_classes: needed only when the labels are traced.
        variance: the variance of the noise on each unit.
        bound: `"upper"` or `"lower"`.

    Returns:
        An `Information` of I(X;F), I(Y;F) and their difference.

    Examples:
        >>> [round(float(bits), 3) for bits in kde([0, 0, 5, 10], [0, 0, 1, 1])]
        [1.5, 1.0, 0.5]
    """
    matrix, indices, num_classes = _arguments.checked(activations, labels, num_classes)
    variance = _reals.positive(variance, "variance")
    matrix = _arguments.on_device(_offsets.less_unit_offsets(matrix, variance**0.5)[0])
    if bound not in ("upper", "lower"):
        raise ValueError(f'bound must be "upper" or "lower", but is {bound!r}.')
    widening = 1 if bound == "upper" else 4
    return _kde(matrix, indices, widening * variance, num_classes=num_classes)


@guarded
def _kde(
    require: Require, matrix: jax.Array, indices: jax.Array, variance: Any, *, num_classes: int
) -> Information:
    _arguments.require_finite(require, matrix)
    variance = _arguments.positive(require, variance, "variance", matrix.dtype)
    sizes = _arguments.own_class_sizes(require, indices, num_classes)
    return from_neighbors(*_mixture.neighbors(matrix, indices, variance), sizes)
