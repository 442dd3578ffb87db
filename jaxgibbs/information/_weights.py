"""What a dense layer's weights must satisfy for i.i.d. units (Lan & Barner, appendices A and B)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgibbs._core import _checks, _reals, _sums
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.information import _arguments


class WeightConditions(NamedTuple):
    """How far a layer is from turning i.i.d. inputs into i.i.d. units.

    Means run over pairs of distinct units k and k', with weight vectors w and biases b.

    Attributes:
        overlap: the mean of `|w_k . w_k'|`. Independent units need 0 (equation 43).
        cosine: the same for vectors of length 1, which growing weights alone do not raise.
        slope: of the least-squares line of `b_k - b_k'` against `sum(w_k) - sum(w_k')`.
        required_slope: minus the mean input. Units of equal mean need this slope (equation 47).
        mean_gap: the root mean square of the difference of that equation's two sides.
    """

    overlap: jax.Array
    cosine: jax.Array
    slope: jax.Array
    required_slope: jax.Array
    mean_gap: jax.Array


def weight_conditions(
    inputs: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None = None
) -> WeightConditions:
    """Tests the layer `inputs @ kernel + bias` against the conditions for i.i.d. units.

    Args:
        inputs: (examples, ...), the activations that the layer reads. Only their mean is used.
        kernel: (inputs, units), as Flax holds it. Transpose PyTorch's.
        bias: (units,), or None for zeros.

    Returns:
        The `WeightConditions`, whose fields give the formulas.

    Examples:
        Orthogonal weights, with biases that make up for their sums:

        >>> found = weight_conditions([[0.5, 0.5]], kernel=[[2, 0], [0, 4]], bias=[-1, -2])
        >>> float(found.overlap), float(found.slope), float(found.required_slope)
        (0.0, -0.5, -0.5)
    """
    inputs, kernel = _checks.real_rows(inputs, "inputs"), _reals.array(kernel, "kernel")
    fan_in = {inputs.shape[-1], inputs.size // len(inputs)}
    if kernel.ndim != 2 or kernel.shape[0] not in fan_in or kernel.shape[1] < 2:
        raise ValueError(
            f"kernel must have shape (inputs, units), with at least 2 units, but has shape "
            f"{kernel.shape} for inputs of shape {inputs.shape}."
        )
    bias = jnp.zeros_like(kernel, shape=kernel.shape[1]) if bias is None else bias
    bias = _reals.array(bias, "bias")
    if bias.shape != kernel.shape[1:]:
        raise ValueError(f"bias must have shape {kernel.shape[1:]}, but has shape {bias.shape}.")
    return _weight_conditions(inputs.reshape(len(inputs), -1), kernel, bias)


@guarded
def _weight_conditions(require: Require, *arrays: jax.Array) -> WeightConditions:
    inputs, kernel, bias = _reals.promote(arrays)
    _arguments.require_finite(require, inputs)
    require(jnp.isfinite(kernel) & jnp.isfinite(bias)[None], "A weight is NaN or infinite.")
    units = len(bias)

    def mean_overlap(vectors: jax.Array) -> jax.Array:
        overlaps = jnp.where(jnp.eye(units, dtype=bool), 0, abs(vectors.T @ vectors))
        return _sums.mean(overlaps) * units / (units - 1)

    squares = jnp.square(kernel).sum(axis=0, keepdims=True)
    mean_input, sums = _sums.mean(inputs), kernel.sum(axis=0)
    # Over all pairs, the mean product of two differences is twice the covariance.
    sums, bias = sums - sums.mean(), bias - bias.mean()
    return WeightConditions(
        overlap=mean_overlap(kernel),
        cosine=mean_overlap(kernel / jnp.sqrt(jnp.where(squares > 0, squares, 1))),
        slope=(sums @ bias) / (sums @ sums),
        required_slope=-mean_input,
        mean_gap=jnp.sqrt(2 * jnp.var(mean_input * sums + bias, ddof=1)),
    )
