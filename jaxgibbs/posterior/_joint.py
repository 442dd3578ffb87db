"""How the linearised network's outputs vary together, across examples."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _memory, _rows, _sums
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.gaussian import _accuracy
from jaxgibbs.posterior import _float32, _posterior, _predict, _sizing
from jaxgibbs.posterior._linearize._layout import Layout
from jaxgibbs.posterior._linearize._products import Across
from jaxgibbs.posterior._posterior import Posterior

# The result, its terms and its errors.
_SQUARES_HELD = 4


def joint_covariance(post: Posterior, x: Any) -> jax.Array:
    """The covariance `J C J'` of the linearised network's outputs, over all of these inputs.

    J is the outputs' Jacobian in the weights, and C is the posterior's covariance. The diagonal is
    the variance that `predict` gives. A regression's noise is left out.

    Args:
        post: the posterior.
        x: a batch of inputs.

    Returns:
        An array of shape (examples, outputs, examples, outputs). Outputs with several axes keep
        them, on both sides.

    Raises:
        MemoryError: if it cannot fit. `sample_outputs` gives joint draws at any size.

    Examples:
        >>> from jaxgibbs import networks, posterior
        >>> net, train = networks.mlp((1,)), ([[-1.0], [1.0]], [-3.0, 3.0])
        >>> variables = net.init(jax.random.key(0), jnp.ones((1, 1)))
        >>> curvature = posterior.gauss_newton(net, variables, train, likelihood="gaussian")
        >>> found = joint_covariance(posterior.laplace(curvature), [[3.0], [-3.0]])
        >>> print(f"{found[0, 0, 0, 0]:.2f} {found[0, 0, 1, 0]:.2f}")  # (1 + x x') / 3
        3.33 -2.67

    References:
        Immer et al., *Improving predictions of Bayesian neural nets via local linearization*
        (2021).
    """
    post = _posterior.checked(post)
    layout, x = post.model.checked_inputs(x)
    count, rows = _rows.count(x), layout.outputs
    each = _sizing.numbers_per_example(layout, rows)
    held = _sizing.numbers_in_factors(layout, rows)
    if post.covariance is not None:
        held += rows * post.covariance.numbers_per_row(layout)
    _memory.require_on_device(
        (_SQUARES_HELD * (count * rows) ** 2 + 2 * count * held + each) * post.weights.itemsize,
        f"The joint covariance of {rows:,} outputs for {count:,} examples",
        "Use fewer examples, or sample_outputs, whose draws have this covariance.",
    )
    return _joint(post, layout, x, rows=_sizing.automatic_batch(count, each))


@guarded
def _joint(require: Require, post: Posterior, layout: Layout, x: Any, *, rows: int) -> jax.Array:
    _posterior.require_valid(require, post)
    post.model.require_known_tokens(require, x)
    count, shape = _rows.count(x), layout.output_shape
    if post.covariance is None:
        return jnp.zeros(2 * (count, *shape))

    def rows_of(outputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.eye(outputs.size).reshape(-1, *shape), outputs

    forms, outputs = _sums.map_over_chunks(lambda x: post.model.linearize(rows_of, x), x, rows=rows)
    side = count * layout.outputs
    found, errors = (
        each.reshape(side, side) for each in post.covariance.moments(post.tempered, forms, Across())
    )
    variance = jnp.diagonal(found)
    _predict.require_finite(require, outputs, variance.reshape(outputs.shape))
    error = _accuracy.ratio(jnp.diagonal(errors), jnp.maximum(variance, 0))
    _float32.require_accurate(require, error, "a predicted variance")
    return ((found + found.T) / 2).reshape(2 * (count, *shape))
