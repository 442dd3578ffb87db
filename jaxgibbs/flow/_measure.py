"""Measuring one set of weights on one split."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs import _checks, _labels, information
from jaxgibbs._examples import Examples, checked_examples, checked_inputs
from jaxgibbs._reals import TwoParts
from jaxgibbs._sums import CHUNK_ROWS, map_over_chunks, sum_over_chunks
from jaxgibbs.flow import _estimates, _retrace
from jaxgibbs.flow._loss import Loss, mean_loss
from jaxgibbs.flow._plan import Diagnostic, Plan, Probe, make_plan
from jaxgibbs.information._ceilings import from_limits, own_limit
from jaxgibbs.networks import Network, Variables
from jaxgibbs.networks._network import checked_network
from jaxgibbs.networks._trial import passes_trial

STATIC = {"static": True}
# Folded into a measurement's key. Each layer's depth is too, and stays far below it.
_SHUFFLE = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Measurement:
    """What `measure` finds.

    Attributes:
        i_x: I(X;F) in bits, over (layer, estimator).
        i_y: I(Y;F) in bits, likewise.
        i_xbar: I(Xbar;F) in bits, likewise.
        i_y_shuffled: I(Y;F) for shuffled labels, likewise; None without the baseline.
        loss: the mean loss; by default the cross-entropy, in nats.
        accuracy: the share of examples classified correctly.
        diagnostics: by name, each diagnostic's values over the layers, and each probe's value.
        diverged: whether a weight or the loss is not finite. All of the above are then NaN.
        ceilings: in bits. `log_units` is over the layers, and the last two over (layer, estimator).
        layers: the names along the layer axis.
        widths: the units of those layers.
        estimators: the names along the estimator axis.
        settings: JSON that describes the network and the functions that measured it.
    """

    i_x: jax.Array
    i_y: jax.Array
    i_xbar: jax.Array
    i_y_shuffled: jax.Array | None
    loss: jax.Array
    accuracy: jax.Array
    diagnostics: dict[str, jax.Array]
    diverged: jax.Array
    ceilings: information.Ceilings
    layers: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    widths: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    estimators: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    settings: str = dataclasses.field(metadata=STATIC, repr=False)


def measure(
    net: Network,
    variables: Variables,
    data: tuple[Any, Any],
    *,
    loss: Loss | None = None,
    layers: Iterable[str] | None = None,
    estimators: Mapping[str, information.Estimator] | None = None,
    baseline: bool | None = None,
    diagnostics: Mapping[str, Diagnostic] | None = None,
    probes: Mapping[str, Probe] | None = None,
    key: jax.Array | None = None,
) -> Measurement:
    """Measures the layers, the loss and the accuracy, for use in your own training loop.

    `collect` turns the measurements of a loop into a Dataset. The options are those of `sweep`.
    Make their functions once, outside the loop, since new ones are compiled anew.

    Args:
        net: the network, which runs in evaluation mode at full matmul precision.
        variables: its variables.
        data: a pair `(x, y)`, with labels in `range(outputs)`.
        key: needed only by estimators that take `key=`. Without it, the baseline has one fixed
            shuffle.

    Examples:
        >>> from jaxgibbs import datasets, networks
        >>> train, _ = datasets.load("synthetic")
        >>> net = networks.mlp((8, 6, 2))
        >>> found = measure(net, net.init(jax.random.key(0), train[0]), train)
        >>> found.layers, found.i_x.shape
        (('hidden_1', 'hidden_2', 'logits'), (3, 1))
    """
    net = checked_network(net)
    x = checked_inputs(data, "data")
    plan = make_plan(
        net,
        variables,
        x,
        loss=loss,
        layers=layers,
        estimators=estimators,
        baseline=baseline,
        diagnostics=diagnostics,
        probes=probes,
    )
    examples = checked_examples(x, data[1], plan.num_classes, "data")
    for name, function in plan.estimators + plan.diagnostics:
        if key is None and _estimates.takes_key(function):
            raise TypeError(f"{name!r} is random. Pass key= to measure.")
    key = jax.random.key(0) if key is None else _checks.single_key(key)
    (examples,) = after_trial(plan, variables, {"data": examples})
    plan = _retrace.as_of_now(plan, key, variables, examples)
    return measure_examples(key, variables, examples, plan)


def after_trial(
    plan: Plan,
    variables: Variables | None,
    measured: Mapping[str, Examples],
    train: Examples | None = None,
) -> list[Examples]:
    """The measured splits, unless the network would give wrong numbers on any of the data.

    Under a trace a refusal makes their labels invalid, and so makes every measurement NaN.
    """
    inputs = {name: split.x for name, split in measured.items()}
    in_chunks = max(map(len, inputs.values())) > CHUNK_ROWS
    if train is not None and not any(x is train.x for x in inputs.values()):
        inputs["training"] = train.x
    passed = passes_trial(
        variables,
        inputs,
        net=plan.net,
        classifies=True,
        separate_layers=(*(layer.name for layer in plan.layers), "logits") if in_chunks else (),
        # Pairs, since a model's bare squeeze() would drop the axis of a single example.
        smallest_batch=2,
    )
    if not _checks.is_traced(passed):
        return list(measured.values())
    return [Examples(x, jnp.where(passed, y, _labels.INVALID)) for x, y in measured.values()]


@functools.partial(jax.jit, static_argnames="plan")
def measure_examples(
    key: jax.Array, variables: Variables, examples: Examples, plan: Plan
) -> Measurement:
    x, y = examples
    labelings = [y]
    if plan.baseline:
        labelings.append(jax.random.permutation(jax.random.fold_in(key, _SHUFFLE), y))
    keys = [jax.random.fold_in(key, layer.depth) for layer in plan.layers]
    whole_layers = functools.cache(lambda: _estimates.whole_layers(plan, variables, x))

    def estimate(estimator: information.Estimator, index: int) -> jax.Array:
        if estimator is information.gibbs:
            return jnp.array([state.information() for state in states[index]])
        activations = whole_layers()[plan.layers[index].name]
        return _estimates.estimate(estimator, keys[index], activations, labelings, plan.num_classes)

    with jax.default_matmul_precision("highest"):
        summarize = functools.partial(_summarize, plan, variables)
        shapes = jax.eval_shape(plan.net.apply, variables, x).values()
        units = sum(layer.size for layer in shapes) // len(x)
        cross_entropy, correct, states = sum_over_chunks(summarize, x, *labelings, made=units)
        loss = cross_entropy.value / len(x)
        if plan.loss is not None:
            # A user's loss need not be a sum over chunks: it may weigh the classes, for one.
            logits = map_over_chunks(lambda chunk: plan.net.apply(variables, chunk)["logits"], x)
            loss = mean_loss(plan.loss, logits, y)
        bits = jnp.array(
            [[estimate(each, index) for _, each in plan.estimators] for index in range(len(keys))]
        )
        diagnostics = {}
        if plan.diagnostics or plan.probes:
            diagnostics = _estimates.diagnose(plan, keys, variables, whole_layers(), y)

    checked = jax.tree.leaves((loss, variables["params"]))
    finite = jnp.array([jnp.isfinite(leaf).all() for leaf in checked]).all()
    bits, loss, accuracy, diagnostics = jax.tree.map(
        lambda values: jnp.where(finite, values, jnp.nan),
        (bits, loss, correct.value / len(x), diagnostics),
    )
    i_x, i_y, i_xbar = jnp.unstack(bits[:, :, 0], axis=-1)
    return Measurement(
        i_x=i_x,
        i_y=i_y,
        i_xbar=i_xbar,
        i_y_shuffled=bits[:, :, 1, 1] if plan.baseline else None,
        loss=loss,
        accuracy=accuracy,
        diagnostics=diagnostics,
        diverged=~finite,
        ceilings=_ceilings(plan, y),
        layers=tuple(layer.name for layer in plan.layers),
        widths=tuple(layer.width for layer in plan.layers),
        estimators=tuple(name for name, _ in plan.estimators),
        settings=plan.settings(),
    )


def _summarize(
    plan: Plan, variables: Variables, x: jax.Array, *labelings: jax.Array
) -> tuple[TwoParts, TwoParts, list[list[information.GibbsState]]]:
    """One chunk's cross-entropy and correct answers, and its Gibbs states by layer and labeling."""
    layers, y = plan.net.apply(variables, x), labelings[0]
    loss = len(y) * mean_loss(None, layers["logits"], y)
    correct = (layers["logits"].argmax(axis=1) == y).sum(dtype=loss.dtype)
    streams = any(estimator is information.gibbs for _, estimator in plan.estimators)
    state = functools.partial(information.gibbs_state, num_classes=plan.num_classes)
    states = [
        [state(layers[layer.name], labels) for labels in labelings]
        for layer in (plan.layers if streams else ())
    ]
    return TwoParts.of(loss), TwoParts.of(correct), states


def _ceilings(plan: Plan, y: jax.Array) -> information.Ceilings:
    widths = np.array([layer.width for layer in plan.layers])
    limits = np.array(
        [[own_limit(each, len(y), width) for _, each in plan.estimators] for width in widths]
    )
    return from_limits(y, widths, limits, num_classes=plan.num_classes)
