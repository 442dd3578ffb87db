"""Measuring one set of weights on one split, as pure functions."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _labels, _memory, _rewrite, _rows
from jaxgibbs._core._examples import Examples
from jaxgibbs._core._reals import TwoParts
from jaxgibbs._core._sums import chunk_rows, map_over_chunks, sum_over_chunks
from jaxgibbs._training._batches import Batches
from jaxgibbs._training._loss import mean_loss
from jaxgibbs._training._settings import Settings
from jaxgibbs.flow import _gradients, _names
from jaxgibbs.flow._functions import is_ours
from jaxgibbs.flow._measurement import Measurement
from jaxgibbs.flow._observers import View
from jaxgibbs.flow._plan import KINDS, Call, Plan
from jaxgibbs.flow._split import Split
from jaxgibbs.information._ceilings import from_counts, own_limit
from jaxgibbs.networks import Layers, Variables

# Folded into a measurement's key. Each layer's depth is too, and stays far below them.
_SHUFFLE, _BATCHES = 2**31 - 1, 2**31 - 2
# An estimator holds about this many copies of the layer that it is working on.
_WORKING_COPIES = 4


class Totals(NamedTuple):
    """Sums over examples, all as `TwoParts`."""

    loss: Any  # with the number of examples or positions in it; None if the whole split is needed
    scores: dict[str, TwoParts]
    counts: TwoParts
    observed: list[Any]


class Subject(NamedTuple):
    """What is measured: a network at some weights, with one cell's settings."""

    key: jax.Array
    variables: Variables
    settings: Settings


def summarize(plan: Plan, subject: Subject, split: Split, like: Any) -> Totals:
    """For a whole split, or for one batch of a stream whose first targets are `like`."""
    in_chunks = _loss_goes_in_chunks(plan, subject, split)

    def of_chunk(chunk: Split, labelings: list[jax.Array]) -> Any:
        layers = _rewrite.model(plan.net.apply)(subject.variables, chunk.x)
        outputs, loss = layers["logits"], None
        if in_chunks:
            mean, count = plan.mean_loss(outputs, chunk.y, subject.settings)
            loss = TwoParts.of(jnp.where(count > 0, mean * count, 0)), TwoParts.of(count)
        # A stream's outputs may differ in length, unless measuring them has fixed their shape.
        varies = split.streamed and plan.layers[-1].name != "logits"
        pooled = max(plan.positions, (outputs.ndim - 2) * varies)
        sums = plan.likelihood.sums(outputs.astype(float), chunk.y, like, pooled)
        if plan.loss is not None and plan.likelihood_name is not None:
            mean, count = mean_loss(plan.likelihood, None, outputs, chunk.y)
            sums |= {"log_loss": mean * count, "log_loss_terms": count}
        view = _view(plan, subject, chunk, layers.copy, labelings, whole=False)
        return loss, jax.tree.map(TwoParts.of, sums), [o.summarize(view) for o in plan.observers]

    made, labelings = (
        _values_made(plan, subject.variables, split),
        _labelings(plan, subject.key, split),
    )
    with jax.default_matmul_precision("highest"):
        loss, sums, observed = sum_over_chunks(of_chunk, split, labelings, made=made)
    shape = jax.eval_shape(plan.net.apply, subject.variables, split.x)["logits"].shape
    counts = _labels.counts(split.classes, split.num_classes or 1, split.kept)
    return Totals(loss, sums | plan.likelihood.tallies(split.y, shape[1:]), counts, observed)


def observe(
    subject: Subject, split: Split, totals: Totals | None, sound: Any, *, plan: Plan
) -> Measurement:
    """`totals` are a stream's, and are otherwise found here. For `sound`, see `Data`."""
    totals = summarize(plan, subject, split, split.y) if totals is None else totals
    layers = functools.cache(lambda: _whole_layers(plan, subject.variables, split))
    whole = _view(plan, subject, split, layers, _labelings(plan, subject.key, split), whole=True)
    with jax.default_matmul_precision("highest"):
        if totals.loss is None:
            outputs = _in_chunks(plan, subject.variables, split, ["logits"])["logits"]
            loss, _ = plan.mean_loss(outputs, split.y, subject.settings)
        else:
            loss = totals.loss[0].value / totals.loss[1].value
        found = [o.finish(t, whole) for o, t in zip(plan.observers, totals.observed, strict=True)]
    sums = {name: each.value for name, each in totals.scores.items()}
    scores, chance = plan.likelihood.scores(sums)

    diagnostics: dict[str, jax.Array] = {}
    axes = {}
    for name, both in (item for each in found[len(plan.estimators) :] for item in each.items()):
        _names.require_free(name, [*diagnostics, *scores], "a diagnostic or a probe")
        diagnostics[name], axes[name] = both
    checked = jax.tree.leaves((loss, subject.variables["params"]))
    finite = jnp.array([jnp.isfinite(leaf).all() for leaf in checked]).all()
    finite = finite if sound is None else finite & sound
    bits, loss, scores, diagnostics = jax.tree.map(
        lambda values: jnp.where(finite, values, jnp.nan),
        (jnp.stack(found[: len(plan.estimators)], axis=1), loss, scores, diagnostics),
    )
    ceilings = _ceilings(plan, split, totals.counts.value)
    if not split.num_classes:
        bits = bits.at[..., 1:].set(jnp.nan)
        ceilings = ceilings._replace(h_y=ceilings.h_y * jnp.nan, i_y_ceiling=bits[:, :, 0, 1])
    i_x, i_y, i_xbar = jnp.unstack(bits[:, :, 0], axis=-1)
    return Measurement(
        i_x=i_x,
        i_y=i_y,
        i_xbar=i_xbar,
        i_y_shuffled=bits[:, :, 1, 1] if plan.baseline else None,
        loss=loss,
        accuracy=scores.get("accuracy"),
        rmse=scores.get("rmse"),
        diagnostics=diagnostics,
        diverged=~finite,
        ceilings=ceilings,
        chance=chance,
        log_loss=sums["log_loss"] / sums["log_loss_terms"] if "log_loss" in sums else None,
        layers=tuple(layer.name for layer in plan.layers),
        widths=tuple(layer.width for layer in plan.layers),
        estimators=tuple(each.name for each in plan.estimators),
        axes=tuple(axes.items()),
        settings=plan.settings(),
    )


def calls(
    plan: Plan, key: jax.Array, variables: Variables, splits: Sequence[Split]
) -> Iterator[Call]:
    """Those of the user's estimators, diagnostics and probes, apart from the network."""

    def call(observer: Any, key: jax.Array, variables: Variables, seen: Any, grads: Any) -> Any:
        def view(layers: Layers, split: Split) -> View:
            subject = Subject(key, variables, {})
            found = _view(plan, subject, split, layers.copy, [split.classes], whole=True)
            return found._replace(keys=dict.fromkeys(found.keys, key), gradients=lambda: grads)

        return [observer.call(view(*each)) for each in seen]

    for kind in KINDS:
        for each in (each for each in getattr(plan, kind) if not is_ours(each.function)):
            seen = [(jax.eval_shape(plan.net.apply, variables, s.x), s) for s in splits]
            name, grads = f"the {kind[:-1]} {each.name!r}", (variables["params"],) * 2
            yield name, functools.partial(call, each), key, variables, seen, grads


def _view(
    plan: Plan,
    subject: Subject,
    split: Split,
    layers: Callable[[], Layers],
    labelings: list[jax.Array],
    *,
    whole: bool,
) -> View:
    def measured(array: jax.Array) -> jax.Array:
        """A chunk keeps its ignored rows, since their number varies."""
        array = array.reshape(-1, *array.shape[1 + plan.positions :])
        if not whole or split.kept is None:
            return array
        if split.count is None:
            raise TypeError(
                "With ignore_label, estimators other than Gibbs and diagnostics need labels that "
                "are not traced. Close over the data, instead of passing it to jit or vmap."
            )
        return array[jnp.flatnonzero(split.kept, size=split.count)]

    def rows(name: str) -> jax.Array:
        found = measured(layers()[name])
        if plan.one_logit and name == "logits":
            return jnp.pad(found.reshape(-1, 1), ((0, 0), (1, 0)))
        return found

    def loss(params: Any, batch: Examples) -> Any:
        outputs = plan.net.apply({**subject.variables, "params": params}, batch.x)["logits"]
        return plan.mean_loss(outputs, batch.y, subject.settings)

    def gradients() -> Any:
        batches = Batches.of(Examples(split.x, split.y), plan.batch_size)
        key = jax.random.fold_in(subject.key, _BATCHES)
        return _gradients.moments(loss, subject.variables["params"], batches, key)

    return View(
        subject.variables,
        split,
        layers,
        rows,
        lambda: [measured(each) for each in labelings],
        functools.cache(gradients),
        {layer.name: jax.random.fold_in(subject.key, layer.depth) for layer in plan.layers},
    )


def _labelings(plan: Plan, key: jax.Array, split: Split) -> list[jax.Array]:
    if not plan.baseline:
        return [split.classes]
    key, classes = jax.random.fold_in(key, _SHUFFLE), split.classes.ravel()
    if split.kept is None:
        return [split.classes, jax.random.permutation(key, classes).reshape(split.classes.shape)]
    # Both orders have the kept rows first, so those trade classes only with each other.
    ignored, order = ~split.kept.ravel(), jax.random.permutation(key, len(classes))
    sources = order[jnp.argsort(ignored[order], stable=True)]
    shuffled = classes.at[jnp.argsort(ignored, stable=True)].set(classes[sources])
    return [split.classes, shuffled.reshape(split.classes.shape)]


def _loss_goes_in_chunks(plan: Plan, subject: Subject, split: Split) -> bool:
    """A user's loss need not be a sum over chunks: it may weigh the classes, for one.

    So it is given the whole split, unless that is a stream, or has large outputs for which the loss
    returns separate values.
    """
    if (own := plan.own_loss(subject.settings)) is None or split.streamed:
        return True
    outputs = jax.eval_shape(plan.net.apply, subject.variables, split.x)["logits"]
    return outputs.ndim > 2 and any(
        jax.tree.leaves(jax.tree.map(jnp.ndim, jax.eval_shape(own, outputs, split.y)))
    )


def _values_made(plan: Plan, variables: Variables, split: Split) -> int:
    shapes = jax.eval_shape(plan.net.apply, variables, split.x).values()
    return sum(layer.size for layer in shapes) // _rows.count(split.x)


def _in_chunks(plan: Plan, variables: Variables, split: Split, names: list[str]) -> Layers:
    def layers(chunk: Any) -> Layers:
        found = _rewrite.model(plan.net.apply)(variables, chunk)
        return Layers((name, found[name]) for name in names)

    return map_over_chunks(layers, split.x, rows=chunk_rows(_values_made(plan, variables, split)))


def _whole_layers(plan: Plan, variables: Variables, split: Split) -> Layers:
    """Computed chunk by chunk, so that only layers that are then read take memory."""
    rows, widths = split.classes.size, [layer.width for layer in plan.layers]
    copies = 0 if plan.streams else _WORKING_COPIES
    _memory.require_on_device(
        rows * (sum(widths) + copies * max(widths)) * jnp.result_type(float).itemsize,
        f"Holding {sum(widths):,} units of {rows:,} examples for the estimators",
        "Choose fewer layers with layers=, or measure on fewer examples.",
    )
    shapes, count = jax.eval_shape(plan.net.apply, variables, split.x), _rows.count(split.x)
    return _in_chunks(
        plan, variables, split, [n for n in shapes if shapes[n].shape[:1] == (count,)]
    )


def _ceilings(plan: Plan, split: Split, counts: jax.Array) -> Any:
    # Only Gibbs can be measured without a count, and its limit does not depend on it.
    limits = [
        [own_limit(each.function, split.count or 1, layer.width) for each in plan.estimators]
        for layer in plan.layers
    ]
    return from_counts(counts, np.array([layer.width for layer in plan.layers]), np.array(limits))
