"""Measuring one set of weights on one split, as pure functions."""

import functools
import json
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
from jaxgibbs.flow._plan import KINDS, Call, Plan
from jaxgibbs.flow._split import Split
from jaxgibbs.flow._view import Arrays, View
from jaxgibbs.information._arguments import activation_matrix, on_device
from jaxgibbs.information._ceilings import from_counts, own_limit
from jaxgibbs.information._temperature import unit_variances
from jaxgibbs.networks import Layers, Variables

# Folded into a measurement's key. Each layer's depth is too, and stays far below them.
_SHUFFLE, _BATCHES, _POSITIONS = 2**31 - 1, 2**31 - 2, 2**31 - 3
# An estimator holds about this many copies of the layer that it is working on.
_WORKING_COPIES = 4


class Totals(NamedTuple):
    """Sums over examples, all as `TwoParts`."""

    loss: Any  # with the number of examples or positions in it; None if the whole split is needed
    scores: dict[str, TwoParts]
    counts: TwoParts
    observed: list[Any]
    variances: TwoParts  # see `_variances`
    earlier: TwoParts  # the same from the pass before, to which a chunk adds nothing

    def anew(self) -> "Totals":
        """For the start of a second pass."""
        return jax.tree.map(jnp.zeros_like, self)._replace(earlier=self.variances)


class Subject(NamedTuple):
    """What is measured: a network at some weights, with one cell's settings."""

    key: jax.Array
    variables: Variables
    settings: Settings


def summarize(
    plan: Plan, subject: Subject, split: Split, like: Any, so_far: Totals | None = None
) -> Totals:
    """For a whole split, or for one batch of a stream whose first targets are `like`."""
    in_chunks = _loss_goes_in_chunks(plan, subject, split)
    blank = TwoParts.of(jnp.zeros((2, len(plan.layers))))
    spreads = _spreads(blank if so_far is None else so_far.earlier)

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
        view = _view(
            plan, subject, chunk, lambda: _arrays(plan, layers, chunk.x), labelings, spreads
        )
        observed = [each.summarize(view) for each in plan.observers]
        return loss, jax.tree.map(TwoParts.of, sums), observed, TwoParts.of(_variances(view))

    made, labelings = (
        _values_made(plan, subject.variables, split),
        _labelings(plan, subject.key, split),
    )
    with jax.default_matmul_precision("highest"):
        loss, sums, observed, variances = sum_over_chunks(of_chunk, split, labelings, made=made)
    shape = jax.eval_shape(plan.net.apply, subject.variables, split.x)["logits"].shape
    counts = _labels.counts(split.classes, split.num_classes or 1, split.kept)
    sums |= plan.likelihood.tallies(split.y, shape[1:])
    return Totals(loss, sums, counts, observed, variances, blank)


def observe(
    subject: Subject, split: Split, totals: Totals | None, sound: Any, *, plan: Plan
) -> Measurement:
    """`totals` are a stream's, and are otherwise found here. For `sound`, see `Data`."""
    for _ in range(plan.passes if totals is None else 0):
        # The compiler drops all of a first pass but its variances.
        totals = summarize(plan, subject, split, split.y, totals and totals.anew())
    assert totals is not None
    arrays = functools.partial(_whole_arrays, plan, subject.variables, split)
    whole = _view(plan, subject, split, arrays, _labelings(plan, subject.key, split))
    with jax.default_matmul_precision("highest"):
        if totals.loss is None:
            outputs = _in_chunks(plan, subject.variables, split, lambda layers, _: layers["logits"])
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
    bits = jnp.stack(found[: len(plan.estimators)], axis=1)
    bits, spread, loss, scores, diagnostics = jax.tree.map(
        lambda values: jnp.where(finite, values, jnp.nan),
        (bits, _spreads(totals.variances), loss, scores, diagnostics),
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
        spread=spread,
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
        positions=tuple(layer.positions for layer in plan.layers),
        estimators=tuple(each.name for each in plan.estimators),
        axes=tuple(axes.items()),
        descriptions=json.dumps(
            {n: d for o in plan.observers for n, d in o.descriptions().items()}
        ),
        settings=plan.settings(),
    )


def calls(
    plan: Plan, key: jax.Array, variables: Variables, splits: Sequence[Split]
) -> Iterator[Call]:
    """Those of the user's views, estimators, diagnostics and probes, apart from the network."""

    def call(observer: Any, key: jax.Array, variables: Variables, seen: Any, grads: Any) -> Any:
        def view(layers: Layers, split: Split) -> View:
            arrays = functools.partial(_arrays, plan, layers.copy(), split.x)
            found = _view(plan, Subject(key, variables, {}), split, arrays, [split.classes])
            keys = dict.fromkeys(found.keys, key)
            return found._replace(keys=keys, shared_key=key, gradients=lambda: grads)

        return [observer.call(view(*each)) for each in seen]

    for layer in (layer for layer in plan.layers if layer.view is not None):
        shapes = jax.eval_shape(plan.net.apply, variables, splits[0].x)
        yield f"the view {layer.name!r}", layer.given, shapes, splits[0].x
    for kind in KINDS:
        for each in (each for each in getattr(plan, kind) if not is_ours(each.function)):
            seen = [(jax.eval_shape(plan.net.apply, variables, s.x), s) for s in splits]
            name, grads = f"the {kind[:-1]} {each.name!r}", (variables["params"],) * 2
            yield name, functools.partial(call, each), key, variables, seen, grads


def _view(
    plan: Plan,
    subject: Subject,
    split: Split,
    arrays: Callable[[], Arrays],
    labelings: list[jax.Array],
    spreads: jax.Array | None = None,
) -> View:
    """A chunk's is given the `spreads` of a first pass, and the whole split's has none."""

    def loss(params: Any, batch: Examples) -> Any:
        outputs = plan.net.apply({**subject.variables, "params": params}, batch.x)["logits"]
        return plan.mean_loss(outputs, batch.y, subject.settings)

    def gradients() -> Any:
        batches = Batches.of(Examples(split.x, split.y), plan.batch_size)
        key = jax.random.fold_in(subject.key, _BATCHES)
        return _gradients.moments(loss, subject.variables["params"], batches, key)

    chosen = {layer.name: layer for layer in plan.layers}
    return View(
        variables=subject.variables,
        split=split,
        whole=spreads is None,
        chosen=chosen,
        arrays=functools.cache(arrays),
        labelings=labelings,
        spreads={} if spreads is None else dict(zip(chosen, spreads, strict=True)),
        gradients=functools.cache(gradients),
        keys={name: jax.random.fold_in(subject.key, each.depth) for name, each in chosen.items()},
        shared_key=jax.random.fold_in(subject.key, _POSITIONS),
    )


def _arrays(plan: Plan, layers: Layers, x: Any) -> Arrays:
    return Arrays(layers, Layers((each.name, each.measured(layers, x)) for each in plan.layers))


def _variances(chunk: View) -> jax.Array:
    """For each layer, the sum of its rows' variances over the units, and the number of rows."""

    def sums(name: str) -> jax.Array:
        found = unit_variances(on_device(activation_matrix(chunk.rows(name))))
        kept = np.ones(len(found), bool) if (kept := chunk.kept(name)) is None else kept
        return jnp.array([jnp.where(kept, found, 0).sum(), kept.sum()], float)

    return jnp.stack([sums(name) for name in chunk.chosen], axis=1)


def _spreads(variances: TwoParts) -> jax.Array:
    total, rows = variances.value
    return jnp.sqrt(total / jnp.maximum(rows, 1))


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


def _in_chunks(plan: Plan, variables: Variables, split: Split, keep: Callable[..., Any]) -> Any:
    """`keep(layers, x)` for the whole split."""

    def kept(chunk: Any) -> Any:
        return keep(_rewrite.model(plan.net.apply)(variables, chunk), chunk)

    return map_over_chunks(kept, split.x, rows=chunk_rows(_values_made(plan, variables, split)))


def _whole_arrays(plan: Plan, variables: Variables, split: Split) -> Arrays:
    """Computed chunk by chunk, so that only what is then read takes memory."""
    rows, sizes = split.classes.size, [layer.width * layer.repeats for layer in plan.layers]
    copies = 0 if plan.streams else _WORKING_COPIES
    _memory.require_on_device(
        rows * (sum(sizes) + copies * max(sizes)) * jnp.result_type(float).itemsize,
        f"Holding {sum(sizes):,} units of {rows:,} examples for the estimators",
        "Choose fewer layers with layers=, or measure on fewer examples.",
    )
    shapes, count = jax.eval_shape(plan.net.apply, variables, split.x), _rows.count(split.x)
    names = [name for name in shapes if shapes[name].shape[:1] == (count,)]

    def keep(layers: Layers, x: Any) -> Arrays:
        return _arrays(plan, layers, x)._replace(given=Layers((n, layers[n]) for n in names))

    return _in_chunks(plan, variables, split, keep)


def _ceilings(plan: Plan, split: Split, counts: jax.Array) -> Any:
    # Only Gibbs can be measured without a count, and its limit does not depend on it.
    limits = [
        [
            own_limit(each.function, (split.count or 1) * layer.repeats, layer.width)
            for each in plan.estimators
        ]
        for layer in plan.layers
    ]
    widths, repeats = np.array([(layer.width, layer.repeats) for layer in plan.layers]).T
    return from_counts(counts, widths, np.array(limits), repeats[:, None])
