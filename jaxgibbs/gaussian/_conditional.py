"""The Gibbs distribution of trailing coordinates given the leading ones, and the energy it leaves.

Each coordinate that is dropped has its own inverse temperature, which must not fall along them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _elementary
from jaxgibbs.gaussian import _roots, _square
from jaxgibbs.gaussian._distribution import LOG_TWO_PI, Gaussian
from jaxgibbs.gaussian._energies import Energy


class Conditional(NamedTuple):
    """`coupling y + root z - offset` is standard normal, where (y, z) is `rotation x`.

    x are the white coordinates, and `betas` the inverse temperatures at which z was solved.
    """

    coupling: jax.Array
    root: jax.Array
    offset: jax.Array
    betas: jax.Array
    rotation: jax.Array | None = None

    def unwhiten(self, vectors: jax.Array, prior: Gaussian) -> jax.Array:
        """Displacements in (y, z), in the user's coordinates."""
        white = vectors if self.rotation is None else vectors @ self.rotation
        return _roots.solve(prior.precision_root, white)

    def whiten_gradients(self, gradients: jax.Array, prior: Gaussian) -> jax.Array:
        """The transpose of `unwhiten`."""
        white = _roots.solve(prior.precision_root, gradients, transpose=True)
        return white if self.rotation is None else white @ self.rotation.T


def without_prior(energy: Energy, kept: int, betas: jax.Array) -> tuple[Conditional, Energy]:
    ones = jnp.ones_like(betas)
    coupling, root, offset, _, remaining = _square.complete(energy, kept, ones, 0 * ones)
    rows = jnp.sqrt(betas)
    cost = ((jnp.log(rows * _roots.diagonal(root)) - LOG_TWO_PI / 2) / betas).sum()
    conditional = Conditional(
        rows[:, None] * coupling, _roots.product(rows, root), rows * offset, betas
    )
    return conditional, remaining._replace(constant=remaining.constant + cost)


def with_prior(
    energy: Energy, kept: int, betas: jax.Array, least_beta: jax.Array
) -> tuple[Conditional, Energy]:
    """Under a standard normal prior. A coordinate with `beta = 0` is left exactly at the prior."""
    # Scaling by a constant that equals root beta keeps values and gradients in range at any beta.
    positive = betas + least_beta
    fixed = jax.lax.stop_gradient(positive)
    scale, ridge = jnp.sqrt(fixed), jax.lax.rsqrt(positive / fixed)
    coupling, root, offset, gains, remaining = _square.complete(energy, kept, scale, ridge)

    # A coordinate's conditional precision is 1 + beta * curvature. Near 1 that has rounded the
    # curvature away, and the free energy divides its logarithm by beta.
    weak = abs(gains) < 0.5
    curvatures = jnp.where(weak, gains, 0) / fixed
    diagonal = jnp.where(weak, jnp.sqrt(1 + betas * curvatures), _roots.diagonal(root) / ridge)
    costs = jnp.where(
        weak,
        curvatures * _elementary.log1p_ratio(betas * curvatures) / 2,
        jnp.log(diagonal) * ridge**2 / fixed,
    )

    rows = betas / scale * ridge
    if root.ndim == 1:
        root = diagonal
    else:
        root = jnp.outer(rows, 1 / scale) * jnp.tril(root, -1) + jnp.diag(diagonal)
    conditional = Conditional(rows[:, None] * coupling, root, rows * offset, positive)
    return conditional, remaining._replace(constant=remaining.constant + costs.sum())
