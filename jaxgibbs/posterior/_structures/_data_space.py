"""The kernel structure's covariance, through roots of the matrices `G_l` that `_kernel` defines.

Each quantity is a sum over scales of `(what G_l gives - what G_(l+1) gives) / b_l`.
"""

import dataclasses
import enum
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs import gaussian
from jaxgibbs._core import _checks, _elementary
from jaxgibbs.gaussian import _accuracy, _conditional, _roots
from jaxgibbs.posterior._linearize import _factors, _forms, _layout
from jaxgibbs.posterior._linearize._factors import Factor
from jaxgibbs.posterior._linearize._forms import Form
from jaxgibbs.posterior._linearize._layout import Layout
from jaxgibbs.posterior._linearize._products import Products
from jaxgibbs.posterior._prior import TemperedPrior

# Variances and divergences are differences, off by about this many roundings of their terms.
_ROUNDINGS = 4
_SMALLEST_SPLIT = 2048


class Route(enum.Enum):
    """How those differences are taken."""

    EVEN = "every b is the same, so all but the first G cancel"
    MILD = "they are subtracted as they stand"
    STEEP = "some b is so small that they need forms without a subtraction, at thrice the work"

    @classmethod
    def of(cls, tempered: TemperedPrior) -> "Route":
        if _checks.is_traced(tempered.alpha):
            return cls.STEEP if tempered.layout.depth > 1 else cls.EVEN
        tilts = 1 - np.asarray(tempered.alpha, float)
        least_share = np.broadcast_to(tilts, tempered.layout.depth - 1).prod()
        if least_share == 1:
            return cls.EVEN
        eps = jnp.finfo(tempered.variances.dtype).eps
        return cls.MILD if least_share >= 6 * eps ** (1 / 3) else cls.STEEP


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DataSpace:
    """`roots[l]` is that of `G_l`. On the even route there is only the first."""

    factors: list[list[Factor]]
    grams: list[jax.Array]
    roots: dict[int, jax.Array]
    route: Route = dataclasses.field(metadata={"static": True})

    kl_error = 1e-2

    def numbers_per_row(self, layout: Layout) -> int:
        return 6 * len(self.grams[0]) + sum(block.sides[1] for block in layout.blocks)

    def _stages(self) -> list[range]:
        """The scales that each root serves."""
        ends = [*sorted(self.roots)[1:], len(self.grams)]
        return [range(first, end) for first, end in zip(sorted(self.roots), ends, strict=True)]

    def draw(self, key: jax.Array, tempered: TemperedPrior, count: int) -> jax.Array:
        """Each stage draws from the prior, and corrects that by what the data would have seen."""
        layout, prior_key, noise_key = tempered.layout, *jax.random.split(key)
        noise = jax.random.normal(noise_key, (len(self.roots), count, len(self.grams[0])))
        unseen = gaussian.sample(prior_key, tempered.centered_prior(), count)
        pieces = _layout.split(unseen, [(size,) for size in layout.sizes])
        seen = jnp.zeros_like(noise[0])
        for stage, white in zip(self._stages(), noise, strict=True):
            beta = tempered.betas[stage.start]
            if stage.stop in self.roots:
                white = _roots.times(self.roots[stage.stop], white, transpose=True)
            ahead = sum((_factors.times(self.factors[k], pieces[k]) for k in stage), seen)
            dual = divide(self.roots[stage.start], beta * ahead + jnp.sqrt(beta) * white)
            for k in stage:
                pull = _factors.transposed_times(self.factors[k], dual)
                pieces[k] -= tempered.variances[k] * pull
                seen += _factors.times(self.factors[k], pieces[k])
        return jnp.hstack(pieces)

    def moments(
        self, tempered: TemperedPrior, forms: Sequence[Form], products: Products
    ) -> tuple[jax.Array, jax.Array]:
        layout, betas, variances = tempered.layout, tempered.betas, tempered.variances
        new = by_scale(_forms.factors(forms), layout)
        shape = new[0][0].gradients.shape[:2]

        def paired(left: Any, right: Any) -> jax.Array:
            return products.of_rows(left.reshape(*shape, -1), right.reshape(*shape, -1))

        pairs = zip(layout.blocks, forms, strict=True)
        priors = [variances[block.scale] * products.of_block(form, None) for block, form in pairs]
        total = magnitude = sum(priors[1:], priors[0])
        shared = later_dual = jnp.zeros((shape[0] * shape[1], len(self.grams[0])))
        later = jnp.zeros_like(total)
        for stage in self._stages()[::-1]:
            first, root = stage.start, self.roots[stage.start]
            cross = sum(variances[k] * _factors.gram(new[k], self.factors[k]) for k in stage)
            shared += betas[first] * cross
            if self.route is Route.STEEP:
                dual = divide(root, shared)
                both = variances[first] * (later_dual @ self.grams[first]) - cross
                total += paired(both, dual) - paired(cross, later_dual)
                later_dual = dual
            else:
                white = _roots.solve(root, shared, transpose=True)
                explained = paired(white, white)
                total -= (explained - later) / betas[first]
                magnitude += later / betas[first]
                later = explained
        return total, _ROUNDINGS * jnp.finfo(total.dtype).eps * magnitude

    def free_energy(self, tempered: TemperedPrior) -> jax.Array:
        """The covariance's part: each scale's half log-determinant, over its b."""
        if self.route is not Route.STEEP:
            return (_half_gains(self.roots) / tempered.betas[jnp.array(sorted(self.roots))]).sum()
        betas, costs = tempered.betas, []
        for scale, gram in enumerate(self.grams):
            white = tempered.variances[scale] * gram
            if scale + 1 in self.roots:
                half = _roots.solve(self.roots[scale + 1], white, transpose=True)
                white = _roots.solve(self.roots[scale + 1], half.T, transpose=True)
            # The same determinant as that of a problem with this Hessian and a standard prior.
            energy = gaussian.Quadratic(white, jnp.zeros(len(white)), jnp.zeros(()))
            least = jnp.finfo(white.dtype).eps ** 2 * jnp.minimum(betas[-1], 1 / white.max())
            each = jnp.full(len(white), betas[scale])
            _, left = _conditional.with_prior(energy, 0, each, jax.lax.stop_gradient(least))
            costs.append(left.constant)
        return jnp.stack(costs).sum()

    def kl_by_scale(self, tempered: TemperedPrior) -> tuple[jax.Array, jax.Array]:
        terms, errors, _ = self._by_scale(tempered)
        return terms.cumsum()[::-1], errors.cumsum()[::-1]

    def determined(self, tempered: TemperedPrior) -> jax.Array:
        return self._by_scale(tempered)[2]

    def _by_scale(self, tempered: TemperedPrior) -> jax.Array:
        """Each scale's term of the divergence, its error, and the share of variance that it lost.

        The term is half of its gain in log-determinant less that share.
        """
        betas, variances, depth = tempered.betas, tempered.variances, len(self.grams)
        roots = factorize(self.grams, tempered, set(range(depth)) - set(self.roots)) | self.roots
        weighted = [reach * gram for reach, gram in zip(tempered.reach, self.grams, strict=True)]
        inverse, passed = _inverse(roots[0]), jnp.zeros_like(roots[0])
        rounding, found = _ROUNDINGS * jnp.finfo(inverse.dtype).eps, []
        for scale, gain in enumerate(2 * _half_gains(roots)):
            # What the data removes given the earlier scales, less what their variance brings back.
            lost = (inverse - betas[scale] * passed) * weighted[scale]
            pivots = (roots[scale] ** 2).sum(axis=0) / jnp.diagonal(roots[scale]) ** 2
            gain_error = rounding * (
                _accuracy.norm(inverse * sum(weighted[scale:])) + (pivots - 1).sum()
            )
            if self.route is not Route.EVEN and scale + 1 < depth:
                inverse, earlier = _inverse(roots[scale + 1]), inverse
                if self.route is Route.STEEP:
                    passed += variances[scale] * (earlier @ self.grams[scale] @ inverse)
                else:
                    passed += (inverse - earlier) / betas[scale]
                # The log-determinant is concave, so its slopes at both ends bracket a small gain.
                low, high = (_total(each * weighted[scale]) for each in (earlier, inverse))
                gain = jnp.clip(gain, low, high)
                gain_error = jnp.minimum(gain_error, abs(high - low) + gain_error * abs(high))
            term = _elementary.nonnegative(gain - _total(lost)) / 2
            found.append((term, gain_error / 2 + rounding * _accuracy.norm(lost), _total(lost)))
        return jnp.array(found).T


def by_scale(factors: Sequence[Factor], layout: Layout) -> list[list[Factor]]:
    pairs = list(zip(layout.blocks, factors, strict=True))
    return [[f for block, f in pairs if block.scale == scale] for scale in range(layout.depth)]


def factorize(
    grams: Sequence[jax.Array], tempered: TemperedPrior, scales: Iterable[int]
) -> dict[int, jax.Array]:
    """The roots of G at these scales."""
    reach, wanted, roots = tempered.reach, set(scales), {}
    covariance = jnp.eye(len(grams[0]))
    for scale in reversed(range(len(grams))):
        covariance += reach[scale] * grams[scale]
        if scale in wanted:
            roots[scale] = _roots.cholesky(covariance)
    return roots


def divide(root: jax.Array, vectors: jax.Array) -> jax.Array:
    return _roots.solve(root, _roots.solve(root, vectors, transpose=True))


def _half_gains(roots: dict[int, jax.Array]) -> jax.Array:
    """Half of what each root's G gains in log-determinant over the next."""
    diagonals = jnp.stack([jnp.diagonal(roots[scale]) for scale in sorted(roots)])
    following = jnp.vstack([diagonals[1:], jnp.ones_like(diagonals[:1])])
    return jnp.log(diagonals / following).sum(axis=1)


def _total(matrix: jax.Array) -> jax.Array:
    return matrix.sum(axis=1).sum()  # two short sums round less than one long one


def _inverse(root: jax.Array) -> jax.Array:
    """Of `root'root`. By halves, which skips most products with the triangle's zeros."""
    if len(root) <= _SMALLEST_SPLIT:
        inverse = _roots.inverse(root)
        return inverse @ inverse.T
    half = len(root) // 2
    leading = _inverse(root[:half, :half])
    coupling = _roots.solve(root[half:, half:], root[half:, :half].T).T
    below = -coupling @ leading
    trailing = _inverse(root[half:, half:]) - below @ coupling.T
    return jnp.block([[leading, below.T], [below, trailing]])
