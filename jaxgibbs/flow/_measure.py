"""Measuring one set of weights on one split."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs import information
from jaxgibbs._core import _checks, _labels, _memory
from jaxgibbs._core._examples import Examples, checked_inputs
from jaxgibbs._core._reals import TwoParts
from jaxgibbs._core._sums import CHUNK_ROWS, map_over_chunks, sum_over_chunks
from jaxgibbs._training._likelihood import Categorical, checked_examples, mean_loss
from jaxgibbs.flow._functions import takes_key
from jaxgibbs.flow._observers import View
from jaxgibbs.flow._plan import AXES, Function, Measuring, Plan, make_plan
from jaxgibbs.information._ceilings import from_limits, own_limit
from jaxgibbs.networks import Layers, Network, Variables
from jaxgibbs.networks._network import FlaxNetwork, checked_network
from jaxgibbs.networks._trial import passes_trial

STATIC = {"static": True}
# Folded into a measurement's key. Each layer's depth is too, and stays far below it.
_SHUFFLE = 2**31 - 1
# An estimator holds about this many copies of the layer that it is working on.
_WORKING_COPIES = 4
# The names that a result keeps for itself.
_RESERVED = {
    *(*AXES, "epoch", "width", "i_y_shuffled", "loss", "accuracy", "diverged"),
    *(*information.Information._fields, *information.Ceilings._fields),
}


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
    loss: Function | None = None,
    layers: Iterable[str] | None = None,
    estimators: Mapping[str, information.Estimator] | None = None,
    baseline: bool | None = None,
    diagnostics: Mapping[str, Function] | None = None,
    probes: Mapping[str, Function] | None = None,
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
    options = Measuring(loss, layers, estimators, baseline, diagnostics, probes)
    plan = make_plan(net, variables, x, options)
    examples = checked_examples(Categorical(), x, data[1], plan.num_classes, "data")
    for each in plan.estimators + plan.diagnostics:
        if key is None and takes_key(each.function):
            raise TypeError(f"{each.name!r} is random. Pass key= to measure.")
    key = jax.random.key(0) if key is None else _checks.single_key(key)
    (examples,) = after_trial(plan, variables, {"data": examples})
    calls = [*plan.calls(key, variables, [examples])]
    if not isinstance(net, FlaxNetwork):
        calls.append(("the network", net.apply, variables, x))
    if loss is not None:
        logits = jax.ShapeDtypeStruct((len(x), plan.num_classes), jnp.result_type(float))
        calls.append(("the loss", loss, logits, examples.y))
    plan = plan.as_of_now(calls)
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
    keys = {layer.name: jax.random.fold_in(key, layer.depth) for layer in plan.layers}
    layers = functools.cache(lambda: _whole_layers(plan, variables, x))
    whole = View(variables, layers, keys, labelings, plan.num_classes)

    def summarize(x: jax.Array, *labelings: jax.Array) -> Any:
        layers, y = plan.net.apply(variables, x), labelings[0]
        loss = len(y) * mean_loss(Categorical().loss, layers["logits"], y)
        correct = (layers["logits"].argmax(axis=1) == y).sum(dtype=loss.dtype)
        chunk = whole._replace(layers=layers.copy, labelings=list(labelings))
        return TwoParts.of(loss), TwoParts.of(correct), [o.summarize(chunk) for o in plan.observers]

    with jax.default_matmul_precision("highest"):
        shapes = jax.eval_shape(plan.net.apply, variables, x).values()
        units = sum(layer.size for layer in shapes) // len(x)
        cross_entropy, correct, totals = sum_over_chunks(summarize, x, *labelings, made=units)
        loss = cross_entropy.value / len(x)
        if plan.loss is not None:
            # A user's loss need not be a sum over chunks: it may weigh the classes, for one.
            logits = map_over_chunks(lambda chunk: plan.net.apply(variables, chunk)["logits"], x)
            loss = mean_loss(plan.loss, logits, y)
        found = [o.finish(each, whole) for o, each in zip(plan.observers, totals, strict=True)]
    bits = jnp.stack(found[: len(plan.estimators)], axis=1)
    diagnostics = _under_free_names(found[len(plan.estimators) :])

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
        estimators=tuple(each.name for each in plan.estimators),
        settings=plan.settings(),
    )


def _whole_layers(plan: Plan, variables: Variables, x: jax.Array) -> Layers:
    """Computed chunk by chunk, so that only layers that are then read take memory."""
    widths = [layer.width for layer in plan.layers]
    _memory.require_on_device(
        len(x) * (sum(widths) + _WORKING_COPIES * max(widths)) * jnp.result_type(float).itemsize,
        f"Holding {sum(widths):,} units of {len(x):,} examples for the estimators",
        "Choose fewer layers with layers=, or measure on fewer examples. Gibbs alone holds none.",
    )
    shapes = jax.eval_shape(plan.net.apply, variables, x)
    names = [name for name, layer in shapes.items() if layer.shape[:1] == x.shape[:1]]

    def layers(chunk: jax.Array) -> Layers:
        found = plan.net.apply(variables, chunk)
        return Layers((name, found[name]) for name in names)

    return map_over_chunks(layers, x)


def _under_free_names(found: list[dict[str, jax.Array]]) -> dict[str, jax.Array]:
    named: dict[str, jax.Array] = {}
    for name, values in (item for each in found for item in each.items()):
        if name in {*named, *_RESERVED} or not re.fullmatch(r"[a-zA-Z]\w*", name, re.ASCII):
            raise ValueError(
                f"{name!r} cannot name a diagnostic or a probe. A name must be new to the result, "
                "start with a letter, and hold only letters, digits and underscores."
            )
        named[name] = values
    return named


def _ceilings(plan: Plan, y: jax.Array) -> information.Ceilings:
    widths = np.array([layer.width for layer in plan.layers])
    limits = np.array(
        [[own_limit(each.function, len(y), width) for each in plan.estimators] for width in widths]
    )
    return from_limits(y, widths, limits, num_classes=plan.num_classes)
