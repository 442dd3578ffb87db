"""Gaussian posteriors over a network's weights: making them, and what they say of the weights."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs import multiscale
from jaxgibbs._core import _checks, _memory
from jaxgibbs._core._guard import Require, guarded, nan_where
from jaxgibbs._training._likelihood import Normal
from jaxgibbs.networks import Variables
from jaxgibbs.posterior import _curvature, _overshoot, _refusal
from jaxgibbs.posterior._covariance import Covariance, Point, Solved
from jaxgibbs.posterior._curvature import Curvature
from jaxgibbs.posterior._model import Model
from jaxgibbs.posterior._prior import TemperedPrior, tempered_prior

# While drawing, for each weight of each draw.
NUMBERS_PER_DRAW = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Posterior:
    """A Gaussian over some of a network's weights. Its fields are private; read its properties."""

    model: Model  # at the weights where predictions are linearised
    tempered: TemperedPrior
    weights: jax.Array
    weights_error: jax.Array | None  # like their error; None if they are the model's own
    covariance: Covariance
    evidence: jax.Array | None

    @property
    def mean(self) -> Variables:
        """The variables at the mean, frozen ones included."""
        return self.model.at(checked(self).weights).variables

    @property
    def groups(self) -> tuple[tuple[str, ...], ...]:
        """The paths of each scale's weights, input side first."""
        return self.model.layout.groups

    @property
    def prior_variance(self) -> jax.Array:
        """One value for each scale, input side first."""
        return self.tempered.variances

    @property
    def temperature(self) -> jax.Array:
        return self.tempered.schedule.temperature

    @property
    def alpha(self) -> Any:
        return self.tempered.alpha

    def draw(self, key: jax.Array, count: int) -> jax.Array:
        return self.weights[None, :] + self.covariance.draw(key, self.tempered, count)

    def __repr__(self) -> str:
        names = ("prior_variance", "temperature", "alpha")
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"Posterior(sizes={self.model.layout.sizes}, {settings})"


def gibbs(
    curvature: Curvature,
    *,
    prior_mean: Any = None,
    prior_variance: Any = 1.0,
    temperature: Any = 1.0,
    alpha: Any = 0.0,
) -> Posterior:
    """The multiscale Gibbs posterior of the expanded loss, which minimises `E loss + sum s_i KL_i`.

    The gradient counts, so the mean moves away from the given weights. The temperatures `s_i` are
    `multiscale.schedule(temperature, alpha)`, and `KL_i` is that of the first `d - i + 1` scales.

    Args:
        prior_mean: variables, or their `"params"`. None is zero.
        prior_variance: a scalar, or one value for each scale, input side first.
        temperature: on the summed loss, so that 1 is Bayes' rule.
        alpha: 0 is the ordinary Gibbs posterior. Towards 1, the earlier scales stay nearer to the
            prior. A scalar, or one value for each scale but the last, output side first.

    Raises:
        IllConditionedError: if rounding could put the result off by 1%.
        ValueError: if a classifier's mean overshoots, so that the linearised network's loss
            there is well above both what the expansion expects and that at the given weights.

    Examples:
        >>> from jaxgibbs import networks, posterior
        >>> net, x = networks.mlp((1,)), jnp.array([[-1.0], [1.0]])
        >>> variables, y = net.init(jax.random.key(0), x), jnp.array([-3.0, 3.0])
        >>> curvature = posterior.gauss_newton(net, variables, (x, y), likelihood="gaussian")
        >>> mean = gibbs(curvature).mean
        >>> print(mean["params"]["Dense_0"]["kernel"].round(3))  # ridge: 6 / (2 + 1)
        [[2.]]
    """
    return _solve(curvature, prior_mean, prior_variance, temperature, alpha, with_mean=True)


def laplace(
    curvature: Curvature,
    *,
    prior_mean: Any = None,
    prior_variance: Any = 1.0,
    temperature: Any = 1.0,
    alpha: Any = 0.0,
) -> Posterior:
    """The covariance of `gibbs`, around the given weights. The arguments are the same.

    At temperature 1 and alpha 0 it is the Laplace approximation.
    """
    return _solve(curvature, prior_mean, prior_variance, temperature, alpha, with_mean=False)


def plain(curvature: Curvature) -> Posterior:
    """The network as it is: the limit of `laplace` at temperature 0, with no spread at all.

    Its predictions are the baseline for a posterior's. Its divergence is infinite.
    """
    model = _curvature.checked(curvature).expansion.model
    tempered = tempered_prior(model, prior_mean=None, prior_variance=1, temperature=1, alpha=0.0)
    frozen = multiscale.Schedule(jnp.zeros(()), tempered.schedule.tilts)
    tempered = dataclasses.replace(tempered, schedule=frozen)
    return Posterior(model, tempered, model.weights, None, Point(), jnp.array(-jnp.inf))


def sample(key: jax.Array, post: Posterior, draws: int) -> Variables:
    """Independent draws, as variables whose every leaf has a leading axis of that length.

    Run them with `jax.vmap(net.apply, in_axes=(0, None))`.
    """
    post, draws = checked(post), _checks.whole_number(draws, "draws")
    each = _memory.size_in_bytes(post.model.variables) + NUMBERS_PER_DRAW * post.weights.nbytes
    what = f"{draws:,} draws of {post.weights.size:,} weights"
    _memory.require_on_device(draws * each, what, "Draw fewer at a time.")
    return _sample(_checks.single_key(key), post, draws=draws)


def kl_by_scale(post: Posterior) -> jax.Array:
    """The divergence from the prior in nats: of all d scales, of the first d - 1, and so on."""
    return _kl_by_scale(checked(post))


def log_evidence(post: Posterior) -> jax.Array:
    """`-(E loss + sum s_i KL_i) / temperature`, in nats.

    `E loss` is the linearised network's loss at the mean, plus the spread's second-order term. So
    for a classifier the evidence is never positive. At temperature 1 and alpha 0 it is the Laplace
    estimate of the log marginal likelihood, which is exact for `gibbs` on a linearised regression.
    """
    evidence = checked(post).evidence
    if evidence is None:
        raise ValueError(
            "A variational posterior has no expanded loss, and so no evidence in closed form."
        )
    return evidence


def checked(post: Any) -> Posterior:
    if not isinstance(post, Posterior):
        raise TypeError(
            "post must be a Posterior, as from posterior.laplace(curvature) or from the .posterior "
            f"of what tune returns, but is of type {type(post).__name__}."
        )
    if post.weights.ndim != 1:
        raise ValueError("post holds several posteriors, as vmap returns them. Use jax.vmap.")
    return post


def require_valid(require: Require, post: Posterior) -> None:
    require(
        jnp.isfinite(post.weights),
        "post is no valid posterior. Input that is wrong or too ill-conditioned under jit or vmap "
        "leaves NaN: repeat that call outside to see the error.",
    )


def _solve(
    curvature: Any, mean: Any, variance: Any, temperature: Any, alpha: Any, *, with_mean: bool
) -> Posterior:
    expansion = _curvature.checked(curvature).expansion
    model = expansion.model
    tempered = tempered_prior(
        model, prior_mean=mean, prior_variance=variance, temperature=temperature, alpha=alpha
    )
    solved: Solved = curvature.structure.solve(expansion, tempered, with_mean=with_mean)
    if with_mean and not isinstance(model.likelihood, Normal):
        solved = solved._replace(
            free_energy=_overshoot.true_free_energy(expansion, tempered, solved)
        )
    (offset, error), loss = solved.mean or (None, None), curvature.structure.loss
    weights, evidence = _finish(model, tempered, offset, solved.free_energy, loss)
    return Posterior(model, tempered, weights, error, solved.covariance, evidence)


@jax.jit
def _finish(
    model: Model, tempered: TemperedPrior, offset: Any, free_energy: jax.Array, loss: jax.Array
) -> tuple[jax.Array, jax.Array]:
    # A refusal under a trace shows in the free energy, and must show in all that follows from it.
    factor = nan_where(jnp.isnan(free_energy + loss))
    if offset is None:
        weights = model.weights
        free_energy += loss + tempered.penalty(tempered.centered(weights))
    else:
        weights = tempered.uncentered(offset)
    return factor * weights, -free_energy / tempered.schedule.temperature


@guarded
def _sample(require: Require, key: jax.Array, post: Posterior, *, draws: int) -> Variables:
    require_valid(require, post)
    return jax.vmap(lambda weights: post.model.at(weights).variables)(post.draw(key, draws))


@guarded
def _kl_by_scale(require: Require, post: Posterior) -> jax.Array:
    require_valid(require, post)
    distances = post.tempered.distances(post.tempered.centered(post.weights))
    of_spread, errors = post.covariance.kl_by_scale(post.tempered)
    kls = of_spread + distances.cumsum()[::-1]
    # A divergence can be zero, so one below a nat is judged against that.
    _refusal.require_accurate(require, errors / (kls + 1), "its divergence")
    return kls
