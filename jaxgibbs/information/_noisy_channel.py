"""The information in a noisy layer, by Monte Carlo (Goldfeld et al. 2019)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgibbs._core import _checks, _reals
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.information import _arguments, _mixture, _offsets
from jaxgibbs.information._estimator import Information, from_neighbors

_DEFAULT_TOTAL_DRAWS = 4096


def noisy_channel(
    activations: ArrayLike,
    labels: ArrayLike,
    *,
    key: jax.Array,
    num_classes: int | None = None,
    variance: ArrayLike = 0.1,
    draws: int | None = None,
) -> Information:
    """The information in a layer T plus Gaussian noise Z, in bits: `I(X;F) = h(T + Z) - h(Z)`.

    It is an unbiased estimate of the number that `kde` bounds. Each draw of noise is used with both
    signs, and for both entropies, so that most of its effect cancels. What remains can make a value
    near zero negative. Time is quadratic in the examples, and memory is linear. Reference:
    Goldfeld et al. (2019).

    Args:
        activations: (examples, ...), finite.
        labels: as in `gibbs`.
        key: draws the noise. A sweep supplies it.
        num_classes: needed only when the labels are traced.
        variance: the variance of the noise on each unit.
        draws: how often noise is drawn for each example. By default, the fewest times that make
            4,096 draws in all.

    Returns:
        An `Information` of I(X;F), I(Y;F) and their difference.

    Examples:
        >>> found = noisy_channel([0, 0, 5, 10], [0, 0, 1, 1], key=jax.random.key(0))
        >>> [round(float(bits), 3) for bits in found]
        [1.5, 1.0, 0.5]
    """
    matrix, indices, num_classes = _arguments.checked(activations, labels, num_classes)
    variance = _reals.positive(variance, "variance")
    matrix = _arguments.on_device(_offsets.less_unit_offsets(matrix, variance**0.5)[0])
    draws = -(-_DEFAULT_TOTAL_DRAWS // len(matrix)) if draws is None else draws
    keys = jax.random.split(_checks.single_key(key), _checks.whole_number(draws, "draws"))
    return _noisy_channel(keys, matrix, indices, variance, num_classes=num_classes)


@guarded
def _noisy_channel(
    require: Require,
    keys: jax.Array,
    matrix: jax.Array,
    indices: jax.Array,
    variance: Any,
    *,
    num_classes: int,
) -> Information:
    _arguments.require_finite(require, matrix)
    variance = _arguments.positive(require, variance, "variance", matrix.dtype)
    sizes = _arguments.own_class_sizes(require, indices, num_classes)

    def neighbors(draw: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        key, sign = draw
        noise = sign * jnp.sqrt(variance) * jax.random.normal(key, matrix.shape, matrix.dtype)
        return _mixture.neighbors(matrix, indices, variance, noise)

    signs = jnp.tile(jnp.array([1, -1], matrix.dtype), len(keys))
    of_any, of_own = jax.lax.map(neighbors, (jnp.repeat(keys, 2), signs))
    return from_neighbors(of_any, of_own, sizes)
