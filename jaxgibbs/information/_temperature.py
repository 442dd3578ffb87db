"""A layer's overall scale, and the temperature that its Gibbs measure divides it by."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgibbs._core import _checks, _reals, _sums
from jaxgibbs._core._guard import nan_where
from jaxgibbs.information._arguments import activation_matrix, on_device
from jaxgibbs.information._offsets import less_row_peaks

SPREAD = "spread"


def spread(activations: ArrayLike) -> jax.Array:
    """A layer's overall scale: the typical difference between one example's units.

        spread = sqrt(mean over examples of (variance over units))

    Multiplying a layer by c multiplies its spread by |c|. Its square is a mean over examples, so
    for data in batches, average the batches' squares, weighted by their sizes.

    Args:
        activations: (examples, ...). All axes but the first are flattened into units. A unit at
            -inf is left out.

    Returns:
        A scalar, in the unit of the activations.

    Raises:
        ValueError: for an activation that is NaN or +inf. Under a trace the result is NaN instead.

    Examples:
        >>> float(spread([[0.0, 6.0], [7.0, 1.0]]))
        3.0
    """
    matrix = activation_matrix(activations)
    found = _spread(on_device(less_row_peaks(matrix)))
    explain_nan(found, matrix)
    return found


def checked_temperature(temperature: Any) -> Any:
    """`SPREAD`, a positive float, or a traced scalar."""
    if not isinstance(temperature, str):
        return _reals.positive(temperature, "temperature")
    if temperature != SPREAD:
        raise ValueError(f'temperature must be a positive number or "spread", not {temperature!r}.')
    return temperature


def tempered(matrix: Any, temperature: Any) -> Any:
    """An array with the Gibbs measure that the matrix has at that temperature."""
    temperature = checked_temperature(temperature)
    if isinstance(temperature, float) and temperature == 1:
        return less_row_peaks(matrix)
    matrix = on_device(less_row_peaks(matrix))
    return _by_own_spread(matrix) if isinstance(temperature, str) else _divided(matrix, temperature)


def unit_variances(rows: jax.Array) -> jax.Array:
    """Each row's variance over its units, less those at -inf."""
    live = rows != -jnp.inf
    count, rows = live.sum(axis=1, keepdims=True, dtype=rows.dtype), jnp.where(live, rows, 0)
    deviations = jnp.where(live, rows - rows.sum(axis=1, keepdims=True) / count, 0)
    return jnp.square(deviations).sum(axis=1) / count[:, 0]


def as_temperature(spread: jax.Array) -> jax.Array:
    """A layer without any spread has the same measure at every temperature."""
    return jnp.where(spread == 0, 1, spread)


def explain_nan(summary: jax.Array, matrix: Any, where: Any = None) -> None:
    """Searches the activations only once a result is NaN, so that good input pays nothing."""
    if not _checks.is_traced(summary) and np.isnan(summary):
        peaks = np.max(np.asarray(on_device(less_row_peaks(matrix))), axis=1)
        example = np.argmax(~np.isfinite(peaks) & (True if where is None else where))
        found = "NaN" if np.isnan(peaks[example]) else f"{peaks[example]} as the largest value"
        raise ValueError(
            f"activations of example {example} hold {found}, so they have no Gibbs measure. "
            "Check the inputs, and whether training has diverged."
        )


def _below_peaks(matrix: jax.Array) -> jax.Array:
    return matrix - jax.lax.stop_gradient(matrix.max(axis=1, keepdims=True))


@jax.jit
def _spread(matrix: jax.Array) -> jax.Array:
    matrix = _below_peaks(matrix)
    # In units of the largest gap, the squares can neither overflow nor vanish.
    largest = -jnp.where(matrix == -jnp.inf, 0, matrix).min()
    unit = as_temperature(jax.lax.stop_gradient(largest))
    variance = _sums.mean(unit_variances(matrix / unit))
    return jnp.where(variance == 0, 0, unit * jnp.sqrt(as_temperature(variance)))


@jax.jit
def _divided(matrix: jax.Array, temperature: Any) -> jax.Array:
    temperature = jnp.asarray(temperature, matrix.dtype)
    temperature *= nan_where(~((temperature > 0) & (temperature < jnp.inf)), matrix.dtype)
    # Dividing first would round away the differences between units that share an offset.
    matrix = _below_peaks(matrix)
    dead = matrix == -jnp.inf
    return jnp.where(dead, -jnp.inf, jnp.where(dead, 0, matrix) / temperature)


@jax.jit
def _by_own_spread(matrix: jax.Array) -> jax.Array:
    return _divided(matrix, as_temperature(_spread(matrix)))
