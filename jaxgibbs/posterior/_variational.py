"""A Gaussian with independent coordinates, trained on the network's true loss or on its bound."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxgibbs._core import _blas, _checks, _fingerprint, _reals, _rows
from jaxgibbs._core._examples import Examples
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs._training import _optimizers, _step
from jaxgibbs._training._batches import Batches
from jaxgibbs.networks import Network, Variables
from jaxgibbs.posterior import _density, _error, _input_axes
from jaxgibbs.posterior._model import Model
from jaxgibbs.posterior._noise import Noisy
from jaxgibbs.posterior._posterior import Posterior
from jaxgibbs.posterior._prior import TemperedPrior, tempered_prior
from jaxgibbs.posterior._structures._explicit import Axes, Explicit, off_axes, on_axes

# How often the axes are found. All that is in the first half of training, so that the rest settles.
_TURNS = 8
# The error at which the bound's slope is taken is a mean over about this many batches.
_REMEMBERED = 32


class _MeanField(NamedTuple):
    """Along the axes. Both are zero at the prior."""

    offset: jax.Array
    log_stretch: jax.Array


def variational(
    key: jax.Array,
    net: Network,
    variables: Variables,
    train: Any,
    *,
    optimizer: optax.GradientTransformation,
    epochs: int,
    batch_size: int | None,
    objective: str = "likelihood",
    structure: str = "diagonal",
    likelihood: str = "categorical",
    groups: Any = None,
    noise_variance: ArrayLike | None = None,
    ignore_label: int | None = None,
    prior_mean: Any = None,
    prior_variance: ArrayLike = 1.0,
    temperature: ArrayLike = 1.0,
    alpha: ArrayLike = 0.0,
    initial_variance: ArrayLike | None = None,
) -> Posterior:
    """Minimises `E loss + sum_i s_i KL_i` over Gaussians with independent coordinates.

    The loss is that of the network itself, in evaluation mode. Dense layers are drawn afresh for
    each example, and other weights for each batch.

    Args:
        key: a random key, for the draws and the order of the examples.
        net: the network.
        variables: where the mean starts. Frozen weights and batch statistics stay as they are.
        train: a pair of inputs and targets. A stream of them is read into memory.
        optimizer: moves the means and the logarithms of the standard deviations. The result is
            its last step, so let the learning rate decay.
        epochs: passes over the examples.
        batch_size: None for all. Each epoch uses every example once, in a new order.
        objective: with `"likelihood"`, the loss is the summed negative log-likelihood. With
            `"bound"`, it is a smoothed count of errors, weighed against the divergence as the bound
            of `certify` weighs it. At temperature 1 and alpha 0 that minimises the bound itself.
        structure: with `"diagonal"`, the weights are independent. With `"kronecker"`, a Dense or
            Conv layer's weights are independent along the principal axes of its inputs. That gives
            much lower bounds where inputs are correlated, and each step takes longer.
        likelihood: as in `gauss_newton`.
        groups: as in `gauss_newton`.
        noise_variance: as in `gauss_newton`; 1 by default.
        ignore_label: as in `gauss_newton`.
        prior_mean: as in `gibbs`.
        prior_variance: as in `gibbs`.
        temperature: as in `gibbs`.
        alpha: as in `gibbs`.
        initial_variance: where every variance starts, unless the prior's is smaller. By default it
            is 1e-4, or the prior's for `objective="bound"`.

    Returns:
        A `Posterior`, for `predict_by_sampling` and `certify`.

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
        Kingma et al., *Variational dropout and the local reparameterization trick* (2015).
    """
    key = _checks.single_key(key)
    if objective not in ("likelihood", "bound"):
        raise ValueError(f'objective must be "likelihood" or "bound", but is {objective!r}.')
    if structure not in ("diagonal", "kronecker"):
        raise ValueError(f'structure must be "diagonal" or "kronecker", but is {structure!r}.')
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
    return fitted(
        key,
        model,
        Batches.of(examples, batch_size),
        tempered,
        optimizer=_optimizers.checked(optimizer),
        epochs=_checks.whole_number(epochs, "epochs", minimum=0),
        on_bound=objective == "bound",
        turns=structure == "kronecker",
        initial_variance=initial_variance,
    )


def fitted(
    key: jax.Array,
    model: Model,
    batches: Batches,
    tempered: TemperedPrior,
    *,
    optimizer: optax.GradientTransformation,
    epochs: int,
    on_bound: bool,
    turns: bool = False,
    initial_variance: Any = None,
) -> Posterior:
    if on_bound:
        _error.require_classifier(model, 'objective="bound"')
        if batches.size < 2:
            raise ValueError(
                'objective="bound" scales the logits by their spread in a batch, so it needs '
                "batches of 2 examples at least. A hundred or more work best."
            )
    if initial_variance is None:
        initial_variance = tempered.variances.max() if on_bound else 1e-4
    trace = _fingerprint.of_trace(
        *_optimizers.call_of(optimizer, _MeanField(*[model.weights] * 2), {})
    )
    with _blas.one_thread(turns and _input_axes.are_small(model.layout)):
        weights, covariance = _train(
            key,
            model,
            batches,
            tempered,
            _reals.positive(initial_variance, "initial_variance"),
            optimizer=optimizer,
            optimizer_trace=trace,
            epochs=epochs,
            on_bound=on_bound,
            turns=turns,
        )
    return Posterior(model.at(weights), tempered, weights, None, covariance, None)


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
    on_bound: bool,
    turns: bool,
) -> tuple[jax.Array, Explicit]:
    layout, count = model.layout, _rows.count(batches.examples)
    prior_root, shares = tempered.centered_prior().precision_root, layout.by_weight(tempered.shares)
    pin = functools.partial(jax.tree.map, lambda leaf: jnp.where(shares == 0, 0, leaf))

    def moments(field: _MeanField, axes: Axes | None) -> tuple[jax.Array, Explicit]:
        mean = tempered.uncentered(off_axes(layout, field.offset, axes))
        return mean, Explicit(prior_root * jnp.exp(-field.log_stretch), axes)

    def noisy(field: _MeanField, axes: Axes | None) -> Noisy:
        mean, covariance = moments(field, axes)
        return Noisy.of(model.at(mean), covariance, batches.examples.x)

    def objective(key: jax.Array, variables: Variables, batch: Examples, _: Any) -> Any:
        field = pin(variables["params"])
        # A scale's divergence weighs temperature / share, which can be infinite. Multiplying its
        # whole gradient by the share keeps that finite, and moves no stationary point.
        damped = jax.tree.map(lambda a, b: b + shares * (a - b), field, stop_gradient(field))
        outputs = noisy(damped, variables["axes"]).drawn(key, batch.x).outputs
        offset, stretch = field.offset * prior_root, 2 * field.log_stretch
        divergence = (offset**2 + jnp.expm1(stretch) - stretch).sum() / 2
        penalty = tempered.schedule.temperature / count * divergence
        if not on_bound:
            return model.likelihood.loss(outputs, batch.y).sum() / len(batch.y) + penalty, variables
        seen = jnp.minimum(variables["seen"] + len(batch.y), _REMEMBERED * batches.size)
        missed = _error.are_wrong(outputs, batch.y).mean(dtype=float)
        error = variables["error"] + (missed - variables["error"]) * len(batch.y) / seen
        slope = _error.slope(error, stop_gradient(divergence), count)
        loss = _error.smoothed(outputs, batch.y)
        return loss + penalty / slope, {**variables, "error": error, "seen": seen}

    def turned(key: jax.Array, variables: Variables) -> Variables:
        """The same mean along new axes. The variances keep their order, as the axes do."""
        field, old = pin(variables["params"]), variables["axes"]
        axes = _input_axes.found(key, noisy(field, old), batches.examples.x)
        offset = on_axes(layout, off_axes(layout, field.offset, old), axes)
        return {**variables, "params": field._replace(offset=offset), "axes": axes}

    train_key, axes_key = jax.random.split(key)
    trainer, last = _step.Trainer(objective, optimizer, "highest"), epochs * batches.per_epoch
    period = max(last // (2 * _TURNS), 1)

    def update(step: jax.Array, batch: Examples, state: _step.State) -> _step.State:
        if turns:
            is_due = (step % period == 0) & (step < period * _TURNS)
            turn = functools.partial(turned, axes_key)
            state = state._replace(variables=jax.lax.cond(is_due, turn, dict, state.variables))
        return trainer.update(step, batch, state)

    narrowing = jnp.minimum(jnp.log(initial_variance) / 2 + jnp.log(prior_root), 0)
    start = {
        "params": pin(_MeanField(tempered.centered(model.weights), narrowing)),
        "axes": _input_axes.unturned(layout) if turns else None,
        "error": jnp.zeros(()),
        "seen": jnp.zeros(()),
    }
    state = trainer.start(train_key, lambda _: start, {})
    final = batches.fold(update, state, state.keys.of_epoch, last)[0].evaluated
    mean, covariance = moments(pin(final["params"]), final["axes"])
    require(
        jnp.isfinite(mean) & jnp.isfinite(jnp.log(covariance.root**2)),
        "Training diverged: the posterior holds NaN or infinity. Lower the learning rate.",
    )
    return mean, covariance
