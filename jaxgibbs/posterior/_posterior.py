"""A Gaussian posterior over a network's weights, its divergence and its evidence."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs import multiscale
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.networks import Variables
from jaxgibbs.posterior import _float32
from jaxgibbs.posterior._model import Model
from jaxgibbs.posterior._prior import TemperedPrior
from jaxgibbs.posterior._structures._protocol import Covariance


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Posterior:
    """A Gaussian over some of a network's weights. Its fields are private; read its properties."""

    model: Model  # at the weights where predictions are linearised
    tempered: TemperedPrior
    weights: jax.Array
    weights_error: jax.Array | None  # like their error; None if they are the model's own
    covariance: Covariance | None  # None for the plain network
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

    @property
    def noise_variance(self) -> jax.Array | None:
        """A regression's: a scalar, or one value for each output. None for a classifier."""
        return self.model.noise

    def draw(self, key: jax.Array, count: int) -> jax.Array:
        if self.covariance is None:
            return jnp.tile(self.weights, (count, 1))
        return self.weights[None, :] + self.covariance.draw(key, self.tempered, count)

    def __repr__(self) -> str:
        names = (
            "prior_variance",
            "temperature",
            "alpha",
            *["noise_variance"] * (self.model.noise is not None),
        )
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"Posterior(sizes={self.model.layout.sizes}, {settings})"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Sampled:
    """A posterior that is held as draws, from `langevin`. Its fields are private, but for `chains`.

    Attributes:
        chains: the `multiscale.Chains`, with each draw as a vector of weights, and the diagnostics.
    """

    model: Model
    tempered: TemperedPrior
    chains: multiscale.Chains

    @property
    def weights(self) -> jax.Array:
        """One draw, which is NaN only if every chain diverged."""
        return self.chains.draws[self.chains.diverged.argmin(), -1]

    def draw(self, key: jax.Array, count: int) -> jax.Array:
        """With replacement, from the chains that did not diverge."""
        chain, number = jax.random.split(key)
        logits = jnp.where(self.chains.diverged, -jnp.inf, 0)
        chains = jax.random.categorical(chain, logits, shape=(count,))
        kept = self.chains.draws.shape[1]
        return self.chains.draws[chains, jax.random.randint(number, (count,), 0, kept)]

    def __repr__(self) -> str:
        shape = self.chains.draws.shape
        return f"Sampled(sizes={self.model.layout.sizes}, chains={shape[-3]}, draws={shape[-2]})"


def kl_by_scale(post: Posterior) -> jax.Array:
    """`KL(posterior || prior)` of all d scales, of the first d - 1, and so on.

    Args:
        post: the posterior.

    Returns:
        d divergences in nats. The first is the total.

    Examples:
        >>> from jaxgibbs import networks, posterior
        >>> net, train = networks.mlp((1,)), ([[-1.0], [1.0]], [-3.0, 3.0])
        >>> variables = net.init(jax.random.key(0), jnp.ones((1, 1)))
        >>> curvature = posterior.gauss_newton(net, variables, train, likelihood="gaussian")
        >>> print(f"{kl_by_scale(posterior.gibbs(curvature))[0]:.3f}")
        2.432

    References:
        Asadi & Abbe, *Maximum multiscale entropy and neural network regularization* (2020).
    """
    return _kl_by_scale(checked(post))


def log_evidence(post: Posterior) -> jax.Array:
    """`-(E loss + sum s_i KL_i) / temperature`.

    `E loss` is the linearised network's loss at the mean, plus the spread's second-order term. So
    for a classifier the evidence is never positive. At temperature 1 and alpha 0 it is the Laplace
    estimate of the log marginal likelihood, which is exact for `gibbs` on a linearised regression.

    Args:
        post: a posterior from `laplace`, `gibbs` or `tune`.

    Returns:
        A scalar, in nats.

    Examples:
        >>> from jaxgibbs import networks, posterior
        >>> net, train = networks.mlp((1,)), ([[-1.0], [1.0]], [-3.0, 3.0])
        >>> variables = net.init(jax.random.key(0), jnp.ones((1, 1)))
        >>> curvature = posterior.gauss_newton(net, variables, train, likelihood="gaussian")
        >>> print(f"{log_evidence(posterior.gibbs(curvature)):.3f}")
        -5.936

    References:
        MacKay, *Bayesian interpolation* (1992).
    """
    evidence = checked(post).evidence
    if evidence is None:
        raise ValueError(
            "A variational posterior has no expanded loss, and so no evidence in closed form."
        )
    return evidence


def drawable(post: Any) -> Any:
    """For what needs only draws of the weights."""
    if not isinstance(post, Sampled):
        return checked(post)
    if post.chains.draws.ndim != 3:
        raise ValueError("post holds several posteriors, as vmap returns them. Use jax.vmap.")
    return post


def checked(post: Any) -> Posterior:
    if isinstance(post, Sampled):
        raise TypeError(
            "This needs a Gaussian posterior. One from langevin is only a set of draws: it has no "
            "covariance to linearise with, and no divergence from the prior, so no evidence and no "
            "certificate. Use sample or predict_by_sampling."
        )
    if not isinstance(post, Posterior):
        raise TypeError(
            "post must be a Posterior, as from posterior.laplace(curvature) or from the .posterior "
            f"of what tune returns, but is of type {type(post).__name__}."
        )
    if post.weights.ndim != 1:
        raise ValueError(
            "post holds several posteriors, as vmap returns them. Use jax.vmap, or take one with "
            "jax.tree.map(lambda leaf: leaf[0], post)."
        )
    return post


def require_valid(require: Require, post: Posterior | Sampled) -> None:
    require(
        jnp.isfinite(post.weights),
        "post is no valid posterior. Input that is wrong or too ill-conditioned under jit or vmap "
        "leaves NaN: repeat that call outside to see the error.",
    )


@guarded
def _kl_by_scale(require: Require, post: Posterior) -> jax.Array:
    require_valid(require, post)
    if post.covariance is None:
        return jnp.full(post.model.layout.depth, jnp.inf)
    distances = post.tempered.distances(post.tempered.centered(post.weights))
    of_spread, errors = post.covariance.kl_by_scale(post.tempered)
    kls = of_spread + distances.cumsum()[::-1]
    # A divergence can be zero, so one below a nat is judged against that.
    _float32.require_accurate(require, errors / (kls + 1), "its divergence")
    return kls
