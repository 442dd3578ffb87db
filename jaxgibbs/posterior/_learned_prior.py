"""A certificate whose prior is a network that was trained on another part of the examples."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgibbs import datasets
from jaxgibbs._core import _checks, _reals, _rows
from jaxgibbs._core._examples import Examples
from jaxgibbs._training import _forward, _optimizers, _step
from jaxgibbs._training._batches import Batches
from jaxgibbs.networks import Network, Variables
from jaxgibbs.networks._network import checked_network
from jaxgibbs.posterior import _certify, _density, _error, _model, _variational
from jaxgibbs.posterior._certify import Certificate, Terms
from jaxgibbs.posterior._linearize import _layout, _operations
from jaxgibbs.posterior._model import Model
from jaxgibbs.posterior._posterior import Posterior
from jaxgibbs.posterior._prior import tempered_prior

# The prior's draws move the logits by about this many nats, which changes few decisions.
_LOGIT_NOISE = 0.15
_PROBES, _EXAMPLES_PER_PROBE = 32, 16
_POSTERIOR_EPOCHS, _POSTERIOR_BATCH = 2, 128


class SplitCertificate(NamedTuple):
    """Print it for its two statements. Each holds on its own with probability `1 - delta`.

    Attributes:
        certificate: the `Certificate` of the posterior, from the held-out examples.
        posterior: the `Posterior` that it covers.
        prior_mean: the variables of the trained network, on which the prior is centred.
        held_out: the row numbers of the examples that this network never saw.
        held_out_error: its error on them.
        test_set_bound: on its true error, from the binomial distribution.
    """

    certificate: Certificate
    posterior: Posterior
    prior_mean: Variables
    held_out: np.ndarray
    held_out_error: float
    test_set_bound: float

    def __str__(self) -> str:
        return (
            f"{self.certificate}\nThe network at the prior's mean has an error of "
            f"{self.held_out_error:.4f} on the same examples. With the same probability, its true "
            f"error is at most {_certify.rounded_up(self.test_set_bound)}, by the test-set bound."
        )


def split_and_certify(
    key: jax.Array,
    net: Network,
    train: Any,
    *,
    optimizer: optax.GradientTransformation,
    epochs: int,
    batch_size: int | None,
    held_out: float = 0.3,
    augment: Callable[..., Any] | None = None,
    groups: Any = None,
    delta: float = 0.05,
    draws: int | None = None,
    independent_prior: bool = False,
    priors: int = 1,
) -> SplitCertificate:
    """Trains a classifier on a random part of the examples, and certifies it on the rest.

    The trained network is the prior's mean. The prior's variance is set from the same part, so it
    costs nothing. A posterior is then trained on the held-out examples, and certified as by
    `certify`. With e errors of the trained network among those n, its test-set bound is the
    largest p with `P(Binomial(n, p) <= e) >= delta / priors`. That is often the lower bound.

    Args:
        key: a random key, for the split, the initial weights, the training and the draws.
        net: the network. It is initialised here.
        train: a pair of inputs and labels. A stream of them is read into memory.
        optimizer: trains the prior's network on the cross-entropy, with its dropout and batch
            statistics.
        epochs: its passes over the examples that are not held out.
        batch_size: its batch size, or None for all.
        held_out: the share of the examples that is kept for the bounds.
        augment: `augment(key, x, y) -> (x, y)`, applied to each of its batches.
        groups: as in `gauss_newton`. All weights are trained, and only these get a posterior. By
            default it is the last layer, which is the quickest to certify.
        delta: the probability that a bound fails.
        draws: as in `certify`.
        independent_prior: declares that the arrays which the network or `augment` bring with
            them, such as pretrained weights, were fixed without these examples. A network that
            starts from the key alone needs no declaration.
        priors: the number of calls, planned beforehand, from which you will report the best. A
            different key, network or training setting is another call. It costs `log(priors)`.

    Returns:
        A `SplitCertificate`. Print it for its statements.

    Examples:
        >>> from jaxgibbs import networks
        >>> net, y = networks.mlp((2,)), np.arange(1000) % 2
        >>> training = {"optimizer": optax.adam(0.1), "epochs": 50, "batch_size": None}
        >>> found = split_and_certify(jax.random.key(0), net, (y[:, None] - 0.5, y), **training)
        >>> print(f"{found.test_set_bound:.4f}", found.certificate.bound < 0.05)
        0.0099 True

    References:
        Pérez-Ortiz et al., *Tighter risk certificates for neural networks* (2021).
        Langford, *Tutorial on practical prediction theory for classification* (2005).
    """
    keys = jax.random.split(_checks.single_key(key), 6)
    split_key, start_key, train_key, probe_key, posterior_key, draw_key = keys
    terms, net = Terms.checked(delta, draws, priors), checked_network(net)
    _checks.require_flags(independent_prior=independent_prior)
    _checks.require_function_or_none(augment, "augment", "augment(key, x, y)")
    optimizer = _optimizers.checked(optimizer)
    epochs = _checks.whole_number(epochs, "epochs", minimum=0)
    if _checks.holds_traced((key, train, terms)):
        raise TypeError("split_and_certify cannot run under jit or vmap. Call it in a loop.")

    if not callable(net.init):
        raise TypeError(
            "split_and_certify trains the network from its start, so it needs net.init."
        )

    given = train.first if isinstance(train, datasets.Stream) else train
    x = _layout.widened(_rows.first(_model.inputs_of(given)))
    options = {"likelihood": "categorical", "noise_variance": None, "ignore_label": None}
    model, examples = _density.in_memory(
        net, net.init(start_key, x), train, groups=groups, **options
    )
    _error.require_classifier(model, "split_and_certify")
    size = Batches.of(examples, batch_size).size
    if groups is None:
        model = _with_last_layer(model, x)
    if not independent_prior:
        _require_no_arrays(model, start_key, _rows.shaped(examples, size), augment)

    rows, others = _split(split_key, len(examples.y), held_out)
    first, second = _rows.take(examples, others), _rows.take(examples, rows)
    # A network may set weights from the example that starts it, so that is not a held-out one.
    start = _layout.widened(net.init(start_key, _rows.first(first.x)))
    batches = Batches.of(first, batch_size)
    mean = _trained(train_key, model, start, batches, optimizer, epochs, augment)
    model = Model(model.layout, mean, model.likelihood)
    errors = int(jax.jit(_errors)(model, second))
    variance = float(jax.jit(_harmless_variance)(probe_key, model, first.x))

    # The divergence's own curvature sets the step, as in a running mean.
    reach = variance * len(rows) * float(_error.slope(errors / len(rows), 0.0, len(rows)))
    post = _variational.fitted(
        posterior_key,
        model,
        Batches.of(second, _POSTERIOR_BATCH),
        tempered_prior(model, prior_mean=mean, prior_variance=variance, temperature=1.0, alpha=0.0),
        optimizer=optax.sgd(lambda step: reach / (step + 10)),
        epochs=_POSTERIOR_EPOCHS,
        on_bound=True,
    )
    certificate = _certify.certified(draw_key, post, second, terms, variance_cost=0.0)
    bound = _test_set_bound(errors, len(rows), float(terms.delta) / terms.priors)
    return SplitCertificate(certificate, post, mean, rows, errors / len(rows), bound)


def _with_last_layer(model: Model, x: Any) -> Model:
    """The last that the outputs use: a head that they do not use is listed after it."""
    whole = model.layout
    scale = max((block.scale for block in whole.blocks if block.positions), default=whole.depth - 1)
    layout = _layout.make_layout(whole.net, model.variables, x, whole.inputs, [whole.groups[scale]])
    return Model(layout, model.variables, model.likelihood)


def _require_no_arrays(model: Model, key: jax.Array, batch: Examples, augment: Any) -> None:
    net, variables = model.layout.net, model.variables

    def of_network(key: jax.Array, variables: Variables, batch: Examples) -> Any:
        in_training = _forward.in_training(net, key, variables, batch.x)
        return net.init(key, batch.x), net.apply(variables, batch.x)["logits"], in_training

    def of_augment(key: jax.Array, variables: Variables, batch: Examples) -> Any:
        return augment and _forward.augmented(augment, key, batch, net, variables, model.likelihood)

    for function, name, advice in [
        (of_network, "The network", "give the adapter a function that builds the model from a key"),
        (of_augment, "augment", "let it use only its batch, as when it picks partners for mixup"),
    ]:
        program = jax.make_jaxpr(function)(key, variables, batch).jaxpr
        if shape := next(_operations.captured_shapes(program), None):
            raise ValueError(
                f"{name} brings an array of shape {shape} with it. If that holds or has seen these "
                "examples, the bound is false. If it was fixed without them, say so with "
                f"independent_prior=True. Otherwise {advice}."
            )


def _split(key: jax.Array, count: int, share: Any) -> tuple[np.ndarray, np.ndarray]:
    """The rows that are held out, and the others."""
    size = round(count * min(float(_reals.positive(share, "held_out")), 1))
    if not 1 < size < count:
        raise ValueError(
            f"held_out is a share between 0 and 1, and must leave examples on both sides, but "
            f"is {share} for {count:,} examples."
        )
    order = np.asarray(jax.random.permutation(key, count))
    return np.sort(order[:size]), np.sort(order[size:])


def _trained(
    key: jax.Array,
    model: Model,
    start: Variables,
    batches: Batches,
    optimizer: optax.GradientTransformation,
    epochs: int,
    augment: Any,
) -> Variables:
    net, likelihood = model.layout.net, model.likelihood

    def objective(key: jax.Array, variables: Variables, batch: Examples, _: Any) -> Any:
        if augment is not None:
            own = jax.random.fold_in(key, _forward.AUGMENT)
            batch = _forward.augmented(augment, own, batch, net, variables, likelihood)
        outputs, updated = _forward.in_training(net, key, variables, batch.x)
        return likelihood.loss(outputs.astype(float), batch.y).mean(), updated

    @jax.jit
    def train(key: jax.Array, start: Variables, batches: Batches) -> Variables:
        trainer = _step.Trainer(objective, optimizer, "highest")
        state, last = trainer.start(key, lambda _: start, {}), epochs * batches.per_epoch
        return batches.fold(trainer.update, state, state.keys.of_epoch, last)[0].evaluated

    found = train(key, start, batches)
    if not all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(found["params"])):
        raise ValueError("Training diverged: the weights are not finite. Lower the learning rate.")
    return found


def _errors(model: Model, examples: Examples) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return _error.are_wrong(model.outputs(examples.x), examples.y).sum()


def _harmless_variance(key: jax.Array, model: Model, x: Any) -> jax.Array:
    """From how far random steps in the weights move the linearised network's logits."""

    def mean_square(key: jax.Array) -> jax.Array:
        rows_key, step_key = jax.random.split(key)
        rows = jax.random.randint(rows_key, (_EXAMPLES_PER_PROBE,), 0, _rows.count(x))
        step = jax.random.normal(step_key, model.weights.shape)
        return model.changes(_rows.take(x, rows), step)[1].var(axis=1, ddof=1).mean()

    sensitivity = jax.lax.map(mean_square, jax.random.split(key, _PROBES)).mean()
    return jnp.minimum(_LOGIT_NOISE**2 / sensitivity, 1)


def _test_set_bound(errors: int, count: int, delta: float) -> float:
    """Clopper and Pearson's."""
    from scipy.special import betainccinv

    return float(betainccinv(errors + 1, count - errors, delta)) if errors < count else 1.0
