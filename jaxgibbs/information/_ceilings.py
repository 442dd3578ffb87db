"""The values that an estimate cannot pass, whatever the network has learned."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgibbs._core import _checks, _labels, _sums
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.information import _arguments
from jaxgibbs.information._estimator import Estimator

Function = TypeVar("Function", bound=Estimator)
Limit = Callable[[int, int, Mapping[str, Any]], float]


class Ceilings(NamedTuple):
    """Upper limits on an estimate, in bits.

    Attributes:
        log_examples: log2 of the number of examples.
        log_units: log2 of the number of units.
        h_y: H(Y), the entropy of the labels.
        i_x_ceiling: the lowest limit that applies to this estimator's I(X;F).
        i_y_ceiling: the same for I(Y;F), which is the lower of that and H(Y).
    """

    log_examples: jax.Array
    log_units: jax.Array
    h_y: jax.Array
    i_x_ceiling: jax.Array
    i_y_ceiling: jax.Array


def at_most(limit: Limit) -> Callable[[Function], Function]:
    """Gives an estimator a limit of its own, in bits, from the examples, units and options."""

    def attach(estimator: Any) -> Any:
        estimator.own_limit = limit
        return estimator

    return attach


def ceilings(
    activations: ArrayLike,
    labels: ArrayLike,
    *,
    estimator: Estimator | None = None,
    num_classes: int | None = None,
) -> Ceilings:
    """The limits on what `estimator(activations, labels)` can return, in bits.

    An estimate at its ceiling is set by the number of examples, of units or of classes, and is at
    best a lower bound. No estimate passes log2(examples). Gibbs also stops at log2(units), bins at
    `units * log2(bins)`, and matrix Rényi at log2 of the examples in a block.

    Args:
        activations: (examples, ...). Only their shape is read.
        labels: as in `gibbs`.
        estimator: one of this module's, or a `functools.partial` of one. Any other is taken to be
            limited by the examples alone.
        num_classes: needed only when the labels are traced.

    Returns:
        The `Ceilings`.

    Examples:
        >>> from jaxgibbs.information import gibbs
        >>> [float(bits) for bits in ceilings(jnp.ones((8, 4)), [0, 1] * 4, estimator=gibbs)]
        [3.0, 2.0, 1.0, 2.0, 1.0]
    """
    rows = _checks.real_rows(activations, "activations")
    indices, num_classes = _arguments.labels_and_classes(labels, num_classes)
    _checks.same_length(rows, indices, "activations")
    units = math.prod(rows.shape[1:])
    limit = own_limit(estimator, len(indices), units)
    return _ceilings(indices, units, limit, num_classes=num_classes)


def own_limit(estimator: Estimator | None, examples: int, units: int) -> float:
    """What `at_most` gave the estimator, for the options that are bound to it."""
    function: Any = estimator
    while isinstance(function, functools.partial):
        function = function.func
    if estimator is None or not hasattr(function, "own_limit"):
        return math.inf
    parameters = inspect.signature(estimator).parameters
    options = {name: each.default for name, each in parameters.items()}
    return function.own_limit(examples, units, options)


def from_counts(counts: jax.Array, units: Any, own_limits: Any, repeats: Any = 1) -> Ceilings:
    """For any arrays of widths, of estimators' own limits, and of the rows for each example."""
    examples = _sums.nonnegative_sum(counts).value
    shares = counts / examples
    h_y = _sums.nonnegative_sum(shares * jnp.log2(1 / jnp.where(shares > 0, shares, 1))).value
    log_examples = _log2(examples)
    i_x = jnp.minimum(log_examples + np.log2(repeats).astype(examples.dtype), own_limits)
    return Ceilings(log_examples, _log2(jnp.asarray(units, float)), h_y, i_x, jnp.minimum(i_x, h_y))


def _log2(count: jax.Array) -> jax.Array:
    """Exact at powers of two."""
    fraction, exponent = jnp.frexp(count)
    return jnp.log2(2 * fraction) + (exponent - 1).astype(count.dtype)


@guarded
def _ceilings(
    require: Require, indices: jax.Array, units: Any, limit: Any, *, num_classes: int
) -> Ceilings:
    counts = _labels.counts(indices, num_classes).value
    require(counts >= 0, "A label lies outside range(num_classes).")
    return from_counts(counts, units, limit)
