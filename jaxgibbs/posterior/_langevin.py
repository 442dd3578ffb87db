"""The multiscale Gibbs posterior itself, as draws from Langevin dynamics on minibatches."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgibbs._core import _checks, _rows
from jaxgibbs._core._examples import Examples
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs._training._batches import Batches, Start
from jaxgibbs._training._likelihood import Categorical
from jaxgibbs.multiscale._langevin import _chains
from jaxgibbs.multiscale._langevin._chains import Chains, Run
from jaxgibbs.multiscale._langevin._dynamics import Target
from jaxgibbs.multiscale._langevin._warm_up import Given
from jaxgibbs.networks import Network, Variables
from jaxgibbs.posterior import _density
from jaxgibbs.posterior._density import LogDensity
from jaxgibbs.posterior._posterior import Sampled
from jaxgibbs.posterior._prior import tempered_prior

_MORE_STEPS = "Take more epochs."
# The chains are judged by up to so many outputs, of so many training examples.
_JUDGED_OUTPUTS, _JUDGED_EXAMPLES = 64, 16


def langevin(
    key: jax.Array,
    net: Network,
    variables: Variables,
    train: Any,
    *,
    epochs: int,
    batch_size: int | None,
    chains: int = 8,
    draws: int = 50,
    likelihood: str = "categorical",
    groups: Any = None,
    noise_variance: ArrayLike | None = None,
    ignore_label: int | None = None,
    prior_mean: Any = None,
    prior_variance: ArrayLike = 1.0,
    temperature: ArrayLike = 1.0,
    alpha: ArrayLike = 0.0,
    step_size: ArrayLike | None = None,
    ratio: ArrayLike | None = None,
    check_bias: bool = False,
) -> Sampled:
    """Draws from the posterior that minimises `E loss + sum_i s_i KL_i`, with no Gaussian in it.

    The loss is the summed negative log-likelihood of the network itself, in evaluation mode. The
    dynamics are those of `multiscale.langevin`, with each gradient estimated from one batch. The
    step is kept short enough that the batches' noise heats the weights by about 5% on average.

    The chains are judged by their loss and by their predictions on a few training examples, since
    different weights can be the same network. For a network of any size, expect them not to mix.
    The draws are then an ensemble that is on its way to the posterior. All chains start at one
    point, so they can agree and still miss a mode.

    Args:
        key: a random key, for the noise and for each chain's order of the examples.
        net: the network.
        variables: where every chain starts, best after training. A scale that alpha 1 leaves at the
            prior is drawn from that. Frozen weights and batch statistics stay as they are.
        train: a pair of inputs and targets. A stream of them is read into memory.
        epochs: passes over the examples. The first 30% find the settings, and are not kept.
        batch_size: the examples in each step, or None for all. Larger batches allow longer steps.
        chains: how many, as one vmapped batch.
        draws: how many to keep of each chain. Each costs a forward pass over all examples.
        likelihood: as in `gauss_newton`.
        groups: as in `gauss_newton`. With alpha above 0, use few scales: each one is slower than
            the next by `ratio`.
        noise_variance: as in `gauss_newton`; 1 by default.
        ignore_label: as in `gauss_newton`.
        prior_mean: as in `gibbs`.
        prior_variance: as in `gibbs`.
        temperature: as in `gibbs`.
        alpha: as in `gibbs`.
        step_size: as in `multiscale.langevin`.
        ratio: as in `multiscale.langevin`.
        check_bias: as in `multiscale.langevin`.

    Returns:
        A `Sampled` posterior, for `sample` and `predict_by_sampling`. Its `chains` hold the
        diagnostics.

    Warns:
        multiscale.MixingWarning: if chains diverged, have not mixed, or ran too hot or too cold.

    Examples:
        >>> from jaxgibbs import networks, posterior
        >>> net, train = networks.mlp((1,)), ([[-1.0], [1.0]], [-3.0, 3.0])
        >>> key = jax.random.key(0)
        >>> variables = net.init(key, jnp.ones((1, 1)))
        >>> post = langevin(
        ...     key, net, variables, train, likelihood="gaussian", epochs=2000, batch_size=None
        ... )
        >>> print(post.chains.mixed, posterior.predict_by_sampling(key, post, [[1.0]]).mean.round())
        True [[2.]]

    References:
        Asadi & Abbe, *Maximum multiscale entropy and neural network regularization* (2020).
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
    prior = {"prior_mean": prior_mean, "prior_variance": prior_variance}
    tempered = tempered_prior(model, **prior, temperature=temperature, alpha=alpha)
    density = LogDensity(model, tempered, examples)
    size = Batches.of(density.examples, batch_size).size
    steps = _checks.whole_number(epochs, "epochs") * Batches(density.examples, size).per_epoch
    run = _chains.planned(chains, steps, draws, check_bias, density.model.layout.size, _MORE_STEPS)
    given = _chains.checked_settings(step_size, ratio)
    found = _langevin(key, density, given, batch_size=size, run=run)
    _chains.warn_of_doubts(found, _MORE_STEPS)
    return Sampled(density.model, density.tempered, found)


@guarded
def _langevin(
    require: Require,
    key: jax.Array,
    density: LogDensity,
    given: Given,
    *,
    batch_size: int,
    run: Run,
) -> Chains:
    model, tempered, examples = density.model, density.tempered, density.examples
    batches, count = Batches(examples, batch_size), _rows.count(examples)
    spreads = model.layout.by_weight(jnp.sqrt(tempered.variances))
    judged = _rows.take(
        examples.x, np.unique(np.linspace(0, count - 1, _JUDGED_EXAMPLES).astype(int))
    )

    def weights(position: jax.Array) -> jax.Array:
        return tempered.uncentered(spreads * position)

    def energy(position: jax.Array, batch: Examples | None) -> jax.Array:
        # A smaller last batch weighs less, so that each example counts alike in an epoch.
        loss = density.loss(weights(position), examples if batch is None else batch)
        return loss * batches.per_epoch / tempered.schedule.temperature

    def batch(key: jax.Array) -> Examples | None:
        if batches.per_epoch == 1:
            return None
        return _rows.take(examples, jax.random.randint(key, (batch_size,), 0, count))

    def fold(key: jax.Array, update: Any, state: Any, first: jax.Array, last: jax.Array) -> Any:
        start = Start(first, batches.blank_order(), jnp.array(False))
        return batches.fold(update, state, lambda n: jax.random.fold_in(key, n), last, start)[0]

    def summaries(position: jax.Array) -> jax.Array:
        outputs = model.at(weights(position)).outputs(judged)
        if isinstance(model.likelihood, Categorical):
            outputs -= outputs.mean(axis=-1, keepdims=True)  # which no prediction depends on
        chosen = np.unique(np.linspace(0, outputs.size - 1, _JUDGED_OUTPUTS).astype(int))
        return jnp.append(density.loss(weights(position), examples), outputs.ravel()[chosen])

    target = Target(
        model.layout.sizes, tempered.shares, energy, batches.per_epoch, batch, fold, summaries
    )
    start = jnp.tile(tempered.centered(model.weights) / spreads, (run.chains, 1))
    found = _chains.sample(require, target, given, key, start, run)
    return found._replace(draws=jax.vmap(jax.vmap(weights))(found.draws))
