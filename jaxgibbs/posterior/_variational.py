"""A mean-field Gaussian, trained on the multiscale objective with the true loss."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgibbs import _checks, _fingerprint, _reals, gaussian
from jaxgibbs._examples import Examples
from jaxgibbs._guard import Require, guarded
from jaxgibbs.networks import Network, Variables
from jaxgibbs.posterior import _model
from jaxgibbs.posterior._model import Model
from jaxgibbs.posterior._objective import Objective, make_objective
from jaxgibbs.posterior._posterior import Posterior
from jaxgibbs.posterior._spread import Explicit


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
    train: tuple[Any, Any],
    *,
    optimizer: optax.GradientTransformation,
    epochs: int,
    batch_size: int | None,
    likelihood: str = "categorical",
    groups: Any = None,
    noise_variance: Any = None,
    prior_mean: Any = None,
    prior_variance: Any = 1.0,
    temperature: Any = 1.0,
    alpha: Any = 0.0,
    initial_variance: Any = 1e-4,
) -> Posterior:
    """Minimises `E loss + sum_i s_i KL_i` over Gaussians with independent weights.

    The loss is the summed negative log-likelihood of the network itself, in evaluation mode. Each
    step makes one draw for one batch. The other arguments are those of `gauss_newton` and `gibbs`.

    Args:
        variables: where the mean starts. Frozen weights and batch statistics stay as they are.
        optimizer: moves the means and the logarithms of the standard deviations. The result is
            its last step, so let the learning rate decay.
        batch_size: None for all. An epoch leaves out the random few that do not fill a batch.
        initial_variance: where every variance starts, unless the prior's is smaller.
    """
    key = _checks.single_key(key)
    model, examples = _model.make_model(
        net, variables, train, likelihood=likelihood, noise_variance=noise_variance, groups=groups
    )
    objective = make_objective(
        model,
        prior_mean=prior_mean,
        prior_variance=prior_variance,
        temperature=temperature,
        alpha=alpha,
    )
    _checks.require_optimizer(optimizer)
    count = len(examples.x)
    size = count if batch_size is None else _checks.whole_number(batch_size, "batch_size")
    weights, root = _train(
        key,
        model,
        examples,
        objective,
        _reals.positive(initial_variance, "initial_variance"),
        optimizer=optimizer,
        optimizer_trace=_trace_of(optimizer, model.weights),
        epochs=_checks.whole_number(epochs, "epochs", minimum=0),
        batch_size=min(size, count),
    )
    return Posterior(model.at(weights), objective, weights, None, Explicit(root), None)


def _trace_of(optimizer: optax.GradientTransformation, weights: jax.Array) -> str:
    """Has `jit` compile anew if a schedule reads a Python value that has changed."""

    def update(state: _MeanField) -> Any:
        return optimizer.update(state, optimizer.init(state), state)

    return _fingerprint.of_trace(update, _MeanField(weights, weights))


@guarded
def _train(
    require: Require,
    key: jax.Array,
    model: Model,
    examples: Examples,
    objective: Objective,
    initial_variance: jax.Array,
    *,
    optimizer: optax.GradientTransformation,
    optimizer_trace: str,
    epochs: int,
    batch_size: int,
) -> tuple[jax.Array, jax.Array]:
    prior, count = objective.centered_prior(), len(examples.x)
    shares = objective.layout.by_weight(objective.shares)
    pin = functools.partial(jax.tree.map, lambda leaf: jnp.where(shares == 0, 0, leaf))

    def loss(state: _MeanField, key: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        weights = objective.uncentered(gaussian.sample(key, state.centered(prior)))
        return model.likelihood.loss(model.at(weights).outputs(x), y).mean()

    def step(carry: Any, batch: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
        (state, optimizer_state), (key, rows) = carry, batch
        from_loss = jax.grad(loss)(state, key, examples.x[rows], examples.y[rows])
        from_kl = _MeanField(
            state.offset * prior.precision_root**2, jnp.expm1(2 * state.log_stretch)
        )
        # A scale's divergence weighs temperature / share, which can be infinite. Multiplying its
        # whole gradient by the share keeps that finite, and moves no stationary point.
        weight = objective.schedule.temperature / count
        gradient = jax.tree.map(lambda a, b: shares * a + weight * b, from_loss, from_kl)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state, state)
        return (pin(optax.apply_updates(state, updates)), optimizer_state), None

    def epoch(index: jax.Array, carry: Any) -> Any:
        order_key, noise_key = jax.random.split(jax.random.fold_in(key, index))
        order = jax.random.permutation(order_key, count)[: count - count % batch_size]
        batches = order.reshape(-1, batch_size)
        return jax.lax.scan(step, carry, (jax.random.split(noise_key, len(batches)), batches))[0]

    narrowing = jnp.minimum(jnp.log(initial_variance) / 2 + jnp.log(prior.precision_root), 0)
    start = pin(_MeanField(objective.centered(model.weights), narrowing))
    state, _ = jax.lax.fori_loop(0, epochs, epoch, (start, optimizer.init(start)))
    found = state.centered(prior)
    require(
        jnp.isfinite(found.mean) & jnp.isfinite(jnp.log(found.precision_root**2)),
        "Training diverged: the posterior holds NaN or infinity. Lower the learning rate.",
    )
    return objective.uncentered(found.mean), found.precision_root
