"""A mean-field Gaussian, trained on the multiscale objective with the true loss."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from jaxgibbs import gaussian
from jaxgibbs._core import _checks, _fingerprint, _reals
from jaxgibbs._core._examples import Examples
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs._training import _optimizers, _step
from jaxgibbs._training._batches import Batches
from jaxgibbs.networks import Network, Variables
from jaxgibbs.posterior import _density
from jaxgibbs.posterior._model import Model
from jaxgibbs.posterior._posterior import Posterior
from jaxgibbs.posterior._prior import TemperedPrior, tempered_prior
from jaxgibbs.posterior._structures._explicit import Explicit


class _MeanField(NamedTuple):
    """Both are zero at the prior."""

    offset: jax.Array
    log_stretch: jax.Array

    def centered(self, prior: gaussian.Gaussian) -> gaussian.Gaussian:
        return gaussian.Gaussian(self.offset, prior.precision_root * jnp.exp(-self.log_stretch))


def variational(
    key: jax.Array,
    net: Network,
    variables: Variables,
    train: Any,
    *,
    optimizer: optax.GradientTransformation,
    epochs: int,
    batch_size: int | None,
    likelihood: str = "categorical",
    groups: Any = None,
    noise_variance: Any = None,
    ignore_label: int | None = None,
    prior_mean: Any = None,
    prior_variance: Any = 1.0,
    temperature: Any = 1.0,
    alpha: Any = 0.0,
    initial_variance: Any = 1e-4,
) -> Posterior:
    """Minimises `E loss + sum_i s_i KL_i` over Gaussians with independent weights.

    The loss is the summed negative log-likelihood of the network itself, in evaluation mode. Each
    step makes one draw for one batch.

    Args:
        key: a random key, for the draws and the order of the examples.
        net: the network.
        variables: where the mean starts. Frozen weights and batch statistics stay as they are.
        train: a pair of inputs and targets. A stream of them is read into memory.
        optimizer: moves the means and the logarithms of the standard deviations. The result is
            its last step, so let the learning rate decay.
        epochs: passes over the examples.
        batch_size: None for all. Each epoch uses every example once, in a new order.
        likelihood: as in `gauss_newton`.
        groups: as in `gauss_newton`.
        noise_variance: as in `gauss_newton`; 1 by default.
        ignore_label: as in `gauss_newton`.
        prior_mean: as in `gibbs`.
        prior_variance: as in `gibbs`.
        temperature: as in `gibbs`.
        alpha: as in `gibbs`.
        initial_variance: where every variance starts, unless the prior's is smaller.

    Returns:
        A `Posterior` with a diagonal covariance, for `predict_by_sampling` and `certify`.

    Examples:
        >>> from jaxgibbs import networks
        >>> net, train = networks.mlp((1,)), ([[-1.0], [1.0]], [-3.0, 3.0])
        >>> variables = net.init(jax.random.key(0), jnp.ones((1, 1)))
        >>> key, optimizer = jax.random.key(0), optax.adam(0.02)
        >>> options = {"epochs": 500, "batch_size": None, "likelihood": "gaussian"}
        >>> post = variational(key, net, variables, train, optimizer=optimizer, **options)
        >>> print(post.mean["params"]["Dense_0"]["kernel"].round())
        [[2.]]

    References:
        Blundell et al., *Weight uncertainty in neural networks* (2015).
    """
    key = _checks.single_key(key)
    model, examples = _density.in_memory(
        net,
        variables,
        train,
        likelihood=likelihood,
        noise_variance=noise_variance,
        groups=groups,
        ignore_label=ignore_label,
    )
    tempered = tempered_prior(
        model,
        prior_mean=prior_mean,
        prior_variance=prior_variance,
        temperature=temperature,
        alpha=alpha,
    )
    weights, root = _train(
        key,
        model,
        Batches.of(examples, batch_size),
        tempered,
        _reals.positive(initial_variance, "initial_variance"),
        optimizer=_optimizers.checked(optimizer),
        optimizer_trace=_fingerprint.of_trace(
            *_optimizers.call_of(optimizer, _MeanField(*[model.weights] * 2), {})
        ),
        epochs=_checks.whole_number(epochs, "epochs", minimum=0),
    )
    return Posterior(model.at(weights), tempered, weights, None, Explicit(root), None)


@guarded
def _train(
    require: Require,
    key: jax.Array,
    model: Model,
    batches: Batches,
    tempered: TemperedPrior,
    initial_variance: jax.Array,
    *,
    optimizer: optax.GradientTransformation,
    optimizer_trace: str,  # compiles anew if a schedule reads a Python value that has changed
    epochs: int,
) -> tuple[jax.Array, jax.Array]:
    prior, count = tempered.centered_prior(), len(batches.examples.y)
    shares = tempered.layout.by_weight(tempered.shares)
    pin = functools.partial(jax.tree.map, lambda leaf: jnp.where(shares == 0, 0, leaf))

    def objective(_: jax.Array, variables: Variables, batch: Examples, settings: Any) -> Any:
        field = pin(variables["params"])
        # A scale's divergence weighs temperature / share, which can be infinite. Multiplying its
        # whole gradient by the share keeps that finite, and moves no stationary point.
        damped = jax.tree.map(lambda a, b: b + shares * (a - b), field, stop_gradient(field))
        weights = tempered.uncentered(gaussian.sample(settings["noise"], damped.centered(prior)))
        loss = model.likelihood.loss(model.at(weights).outputs(batch.x), batch.y).sum() / len(
            batch.y
        )
        offset, stretch = field.offset * prior.precision_root, 2 * field.log_stretch
        divergence = (offset**2 + jnp.expm1(stretch) - stretch).sum() / 2
        return loss + tempered.schedule.temperature / count * divergence, variables

    narrowing = jnp.minimum(jnp.log(initial_variance) / 2 + jnp.log(prior.precision_root), 0)
    start = {"params": pin(_MeanField(tempered.centered(model.weights), narrowing))}
    trainer = _step.Trainer(objective, optimizer, "highest")

    def keys_of(epoch: jax.Array) -> jax.Array:
        """One for the order of the examples, and one for the draws."""
        return jax.random.split(jax.random.fold_in(key, epoch))

    def update(step: jax.Array, batch: Examples, state: _step.State) -> _step.State:
        epoch, index = divmod(step, batches.per_epoch)
        settings = {"noise": jax.random.fold_in(keys_of(epoch)[1], index)}
        return trainer.update(step, batch, state._replace(settings=settings))._replace(settings={})

    state, last = trainer.start(key, lambda _: start, {}), epochs * batches.per_epoch
    state, _ = batches.fold(update, state, lambda epoch: keys_of(epoch)[0], last)
    found = pin(state.evaluated["params"]).centered(prior)
    require(
        jnp.isfinite(found.mean) & jnp.isfinite(jnp.log(found.precision_root**2)),
        "Training diverged: the posterior holds NaN or infinity. Lower the learning rate.",
    )
    return tempered.uncentered(found.mean), found.precision_root
