"""What `multiscale` asks of a family, for Gaussians.

The work is done in coordinates where the prior is standard normal. A linear step is then a
rotation, after which it drops trailing coordinates as decimation does.

Dropping coordinates at the total temperature S completes the square in `energy + S |z|^2 / 2`. So
under decimation all scales together are one factorisation: of the Hessian plus a diagonal that
holds each coordinate's own S, with the rows of the factor then divided by the root of S.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _elementary, _reals
from jaxgibbs._core._guard import Require
from jaxgibbs._core._reals import TwoParts
from jaxgibbs.gaussian import _accuracy, _distribution, _energies, _measures, _roots, _verbs
from jaxgibbs.gaussian._conditional import Conditional, with_prior, without_prior
from jaxgibbs.gaussian._distribution import Gaussian
from jaxgibbs.gaussian._energies import Energy, LeastSquares
from jaxgibbs.gaussian._residual import require_accurate
from jaxgibbs.gaussian._scales import Leading, Linear, Scales, Step


class Level(NamedTuple):
    """The energy at one scale, in its white coordinates x.

    Attributes:
        frame: a lower triangle that takes x to that scale's own coordinates, less the prior mean.
        least_beta: an inverse temperature too small to matter, which stands in for 0 where a
            temperature must be finite. None without a prior.
    """

    energy: Energy
    frame: jax.Array
    least_beta: jax.Array | None


def as_distribution(value: Any, name: str, scales: Scales) -> Gaussian:
    p = _distribution.checked(value, name)
    _same_size(p.mean.size, name, scales)
    return p


def as_energy(value: Any, scales: Scales) -> Energy:
    energy = _energies.checked(value)
    _same_size(_energies.size(energy), "energy", scales)
    return energy


def as_tilts(tilts: jax.Array) -> jax.Array:
    """A second derivative in a tilt is off by the rounding over the tilt, so near 0 it is NaN."""
    return _elementary.once_differentiable(tilts, tilts**2 < jnp.finfo(tilts.dtype).eps)


def stages(scales: Scales, betas: jax.Array, tilts: jax.Array) -> list[tuple[Step, Any, Any]]:
    if scales.is_decimation:
        by_coordinate = _reals.repeat(betas[::-1], _block_sizes(scales))
        return [(Leading(scales.sizes[0], 0), by_coordinate, None)]
    return list(zip([*scales.steps, Leading(scales.sizes[-1], 0)], betas, tilts, strict=True))


def start(require: Require, energy: Energy, prior: Gaussian | None, beta: jax.Array) -> Level:
    energy = _energies.prepared(require, energy, beta.dtype)
    if prior is None:
        return Level(energy, jnp.ones(_energies.size(energy), beta.dtype), None)
    prior = _distribution.prepared(require, prior, "The prior", beta.dtype)
    energy = _energies.whitened(_energies.recentered(energy, prior.mean), prior.precision_root)
    steepest = jnp.maximum(abs(_energies.curvatures(energy)), abs(_energies.slope(energy))).max()
    least_beta = jnp.finfo(beta.dtype).eps ** 2 * jnp.minimum(beta, 1 / steepest)
    return Level(energy, _roots.inverse(prior.precision_root), jax.lax.stop_gradient(least_beta))


def eliminate(
    require: Require, level: Level, step: Step, beta: jax.Array, tilt: Any
) -> tuple[Conditional, Level]:
    """The solution given the coarser scale, and the energy which that scale is left with.

    `beta` is a scalar, or one inverse temperature for each coordinate that is dropped.
    """
    energy, frame, rotation = level.energy, level.frame, None
    _require_memory(energy, step)
    if isinstance(step, Linear):
        rows = _roots.times(frame, step.matrix.astype(frame.dtype), transpose=True)
        frame, rotation = _roots.align(rows, complete=True)
        _accuracy.require_sound_root(require, frame.T[::-1, ::-1], "A coarse scale")
        energy = _energies.rotated(energy, rotation)
    betas = jnp.broadcast_to(beta, step.size - step.kept)

    if level.least_beta is None:
        require(
            betas > 0,
            "Without a prior, a Gaussian has no maximum entropy when a coarse scale's temperature "
            f"is infinite, as at alpha 1, or too large for {betas.dtype}. Lower alpha.",
        )
        conditional, energy = without_prior(energy, step.kept, betas)
        # Differential entropies are those of the scales' own coordinates, not the white ones.
        volume = _roots.log_determinant(level.frame)
        volume -= _roots.log_determinant(_roots.leading(frame, step.kept))
        energy = energy._replace(constant=energy.constant - volume / beta.max())
    else:
        conditional, energy = with_prior(energy, step.kept, betas, level.least_beta)
    return conditional._replace(rotation=rotation), Level(energy, frame, level.least_beta)


def refine(coarse: Conditional, fine: Conditional, step: Step) -> Conditional:
    """Joins the solution at a coarse scale, which is conditional on nothing, to the next finer."""
    coupling, rotation = fine.coupling, fine.rotation
    assert rotation is not None  # only linear steps have stages of their own
    if coarse.rotation is not None:
        coupling = coupling @ coarse.rotation.T
        rotation = rotation.at[: step.kept].set(coarse.rotation @ rotation[: step.kept])
    above = jnp.pad(_roots.dense(coarse.root), [(0, 0), (0, len(fine.root))])
    root = jnp.vstack([above, jnp.hstack([coupling, fine.root])])
    offset, betas = jnp.hstack([coarse.offset, fine.offset]), jnp.hstack([coarse.betas, fine.betas])
    return Conditional(root[:, :0], root, offset, betas, rotation)


def finish(
    require: Require, solved: Conditional, last: Level, energy: Energy, prior: Gaussian | None
) -> tuple[Gaussian, jax.Array]:
    """The distribution and its free energy."""
    free_energy = _energies.value_at_zero(last.energy)
    return as_gaussian(require, solved, energy, prior, free_energy), free_energy


def as_gaussian(
    require: Require,
    solved: Conditional,
    energy: Energy,
    prior: Gaussian | None,
    free_energy: jax.Array | None = None,
) -> Gaussian:
    """The solution in the user's coordinates, provided that it and its free energy are accurate."""
    size, dtype = len(solved.root), solved.root.dtype
    white = Gaussian(jnp.zeros(size, dtype), jnp.ones(size, dtype)) if prior is None else prior
    white = _reals.cast(white, dtype)
    require_accurate(
        require, solved, energy, white, has_prior=prior is not None, free_energy=free_energy
    )
    mean = white.mean + solved.unwhiten(_roots.solve(solved.root, solved.offset), white)
    if solved.rotation is None:
        root = _roots.product(solved.root, white.precision_root)
    else:
        rows = _roots.product(solved.root @ solved.rotation, white.precision_root)
        root = _roots.orthogonalize(rows)[1]
    if solved.rotation is not None or not white.is_diagonal:
        _accuracy.require_sound_root(require, root, "The solution")
    _accuracy.require_in_range(require, root, "The solution")
    return Gaussian(mean, root)


def affine(energy: Energy, multiplier: jax.Array, origin: TwoParts) -> Energy:
    """`multiplier * (energy - origin)`."""
    wide = _reals.cast(energy, multiplier.dtype)
    constant = (wide.constant - origin.rounded) - origin.lost
    matrix, *rest = _energies.scaled(wide._replace(constant=constant), multiplier)
    # The matrix keeps its dtype, by which its accuracy is judged.
    return type(energy)(matrix.astype(_reals.dtype_of(energy[0])), *rest)


mean_energy = _measures.mean_energy_of


def entropy_by_scale(require: Require, p: Gaussian, scales: Scales) -> jax.Array:
    marginals = _marginals(require, p, "p", scales)
    return jnp.stack([_measures.entropy_of(each) for each in marginals])


def kl_by_scale(
    require: Require, p: Gaussian, q: Gaussian, scales: Scales
) -> tuple[jax.Array, jax.Array]:
    """The divergences, and how much of each could come from rounding alone."""
    ps, qs = _marginals(require, p, "p", scales), _marginals(require, q, "q", scales)
    if scales.is_decimation:
        last = np.array(scales.sizes) - 1
        return _measures.kl_terms(p, q).cumsum()[last], _measures.rounding_terms(q).cumsum()[last]
    kls = jnp.stack([_measures.kl_terms(*pair).sum() for pair in zip(ps, qs, strict=True)])
    rounding = sum(_measures.rounding_terms(each).sum() for each in (p, q))
    return kls, rounding + jnp.stack([_measures.rounding_terms(each).sum() for each in qs])


def _marginals(require: Require, p: Gaussian, name: str, scales: Scales) -> list[Gaussian]:
    marginals = [_distribution.prepared(require, p, name, p.mean.dtype)]
    for step in scales.steps:
        marginals.append(_verbs.marginal(require, marginals[-1], step))
    return marginals


def _block_sizes(scales: Scales) -> tuple[int, ...]:
    return tuple(np.diff([0, *scales.sizes[::-1]]).tolist())


def _same_size(size: int, name: str, scales: Scales) -> None:
    if size != scales.sizes[0]:
        blocks = _block_sizes(scales)
        told = f"the block sizes {blocks} add up to" if scales.is_decimation else "the scales take"
        raise ValueError(f"{name} has {size} coordinates, but {told} {scales.sizes[0]}.")


def _require_memory(energy: Energy, step: Step) -> None:
    if isinstance(step, Linear) or energy[0].ndim == 2:
        matrices = 8 if isinstance(step, Linear) or isinstance(energy, LeastSquares) else 3
        _distribution.require_memory(matrices, step.size, energy[0].dtype, "Solving")
