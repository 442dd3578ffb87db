"""From a call's network, data and options to a plan, and splits that are ready for the device."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs import datasets
from jaxgibbs._core import _checks, _memory, _rows
from jaxgibbs._core._sums import chunk_rows
from jaxgibbs._training._likelihood import Bernoulli, Categorical
from jaxgibbs.flow._layers import Layer
from jaxgibbs.flow._plan import Measuring, Plan, make_plan
from jaxgibbs.flow._reader import Reader
from jaxgibbs.flow._split import Split
from jaxgibbs.flow._streams import Feed
from jaxgibbs.networks import Layers, Network, Variables
from jaxgibbs.networks._network import ModuleNetwork, checked_network
from jaxgibbs.networks._trial import passes_trial


class Data(NamedTuple):
    """A split that is a stream has a feed. If it is `streamed`, it holds only its first batch.

    Attributes:
        variables: those that were given, or else the shapes of those that training will make.
        names: the labels that the class indices stand for, where those are known.
        sound: None, unless a trace kept the network's trial from raising. Then whether it passed.
    """

    plan: Plan
    variables: Variables
    train: Split | None
    splits: dict[str, Split]
    train_feed: Feed | None
    feeds: dict[str, Feed]
    names: np.ndarray | None
    sound: jax.Array | None


def read(
    key: jax.Array,
    net: Any,
    variables: Variables | None,
    train: Any,
    splits: Mapping[str, Any],
    options: Measuring,
) -> Data:
    """Checks everything. For training, `variables` is None; for measuring alone, `train` is."""
    net = checked_network(net)

    def init(x: Any) -> Variables:
        if variables is not None:
            return variables
        # JAX remembers a function's trace, but the user's own may read a global that has changed.
        traced = net.init if isinstance(net, ModuleNetwork) else lambda key, x: net.init(key, x)
        shapes = jax.eval_shape(traced, key, _rows.shaped(x, 1))
        needed = _memory.size_in_bytes(shapes)
        _memory.require_on_device(needed, "One seed's weights", "Use a smaller network.")
        return shapes

    sources = [("train", train)] * (variables is None) + list(splits.items())
    reader = Reader(
        net, init, options.likelihood, options.ignore_label, sources, list(splits.items())
    )
    plan = make_plan(reader, reader.shapes(reader.x, sources[0][0]), options)

    def one(name: str, data: Any, *, measured: bool) -> tuple[Split, Feed | None]:
        check = functools.partial(_checked, reader, plan, name, measured=measured)
        if not isinstance(data, datasets.Stream):
            return check(data, streamed=False), None
        known_tokens = _token_check(plan, variables, name)
        feed = Feed(name, data, lambda batch: known_tokens(check(batch, streamed=True)))
        first = feed.first
        if measured and plan.holds_layers(len(data) * first.classes.size, first.num_classes):
            return feed.whole(), feed
        return first, feed

    training, train_feed = (
        (None, None) if variables is not None else one("train", train, measured=False)
    )
    found = {name: one(name, data, measured=True) for name, data in splits.items()}
    # The training inputs are usually measured too, and need no second copy.
    arrays = training, [split for split, _ in found.values()]
    distinct = {id(leaf): leaf for leaf in jax.tree.leaves(arrays)}
    on_host = [leaf for leaf in distinct.values() if not isinstance(leaf, jax.Array)]
    way_out = "Give it in batches, with datasets.batches."
    _memory.require_on_device(_memory.size_in_bytes(on_host), "The data", way_out)
    on_device = {identity: jnp.asarray(leaf) for identity, leaf in distinct.items()}
    training, in_order = jax.tree.map(lambda leaf: on_device[id(leaf)], arrays)
    measured = dict(zip(splits, in_order, strict=True))
    return Data(
        plan,
        reader.variables,
        training,
        measured,
        train_feed,
        {name: feed for name, (_, feed) in found.items() if feed},
        train.classes if isinstance(train, datasets.NumberedSplit) else reader.names,
        _trial(reader, plan, variables, training, measured),
    )


def _checked(reader: Reader, plan: Plan, name: str, data: Any, **kind: bool) -> Split:
    split = reader.split(name, data, **kind)
    shapes = reader.shapes(split.x, name)
    differs = _rows.shaped(split.x, 1) != _rows.shaped(reader.x, 1)
    for layer in plan.layers if kind["measured"] and differs else ():
        if (own := layer.sized(shapes, split.x)) != layer:
            found = f"{own.width} units instead of {layer.width}"
            if own.width == layer.width:
                found = f"{own.repeats} positions instead of {layer.repeats}"
            raise ValueError(
                f"{reader.mismatch(split.x, name)}, so layer {layer.name!r} has {found}. Pad the "
                'inputs alike, pass positions="mean", or leave it out with layers=.'
            )
    return split


def _trial(
    reader: Reader, plan: Plan, variables: Any, train: Split | None, measured: dict[str, Split]
) -> jax.Array | None:
    """Raises if the network would give wrong numbers on any of the data."""

    def goes_in_parts(name: str, split: Split) -> bool:
        count = _rows.count(split.x)
        made = sum(int(np.prod(shape)) for shape in reader.shapes(split.x, name).values()) // count
        return split.streamed or count > chunk_rows(made)

    inputs = {name: split.x for name, split in measured.items()}
    tried = {id(leaf) for leaf in jax.tree.leaves(inputs)}
    if train is not None and any(id(leaf) not in tried for leaf in jax.tree.leaves(train.x)):
        inputs["training"] = train.x
    in_parts = any(goes_in_parts(*each) for each in measured.items())
    passed = passes_trial(
        variables,
        inputs,
        net=_with_views(plan),
        classifies=isinstance(plan.likelihood, Categorical | Bernoulli),
        separate_layers=(*(layer.name for layer in plan.layers), "logits") if in_parts else (),
        # Pairs, since a model's bare squeeze() would drop the axis of a single example.
        smallest_batch=2,
    )
    return passed if _checks.is_traced(passed) else None


def _with_views(plan: Plan) -> Network:
    """Views are computed in parts too, so they must pass the same trial."""
    views = tuple(layer for layer in plan.layers if layer.view is not None)
    return plan.net._replace(apply=_Viewed(plan.net.apply, views)) if views else plan.net


@dataclasses.dataclass(frozen=True)
class _Viewed:
    """Equal for equal views, so that a repeated call compiles nothing."""

    apply: Callable[..., Layers]
    views: tuple[Layer, ...]

    def __call__(self, variables: Variables, x: Any) -> Layers:
        layers = self.apply(variables, x)
        return Layers(
            [*((each.name, each.given(layers, x)) for each in self.views), *layers.items()]
        )


def _token_check(plan: Plan, variables: Any, name: str) -> Callable[[Split], Split]:
    """Looks up a batch's tokens only if some lie beyond all that came before them."""
    seen: dict[Any, np.ndarray] = {}

    def is_new(path: str, leaf: np.ndarray) -> bool:
        before = seen.get((path, leaf.shape[1:]))
        both = leaf if before is None else np.concatenate([leaf, before])
        seen[path, leaf.shape[1:]] = ends = np.stack([both.min(axis=0), both.max(axis=0)])
        return before is None or bool((ends != before).any())

    def check(batch: Split) -> Split:
        tokens = {path: a for path, a in _rows.by_path(batch.x).items() if a.dtype.kind in "iu"}
        if sum(is_new(path, np.asarray(leaf)) for path, leaf in tokens.items()):
            options: Any = {"classifies": False, "separate_layers": (), "smallest_batch": 2}
            passes_trial(variables, {name: batch.x}, net=plan.net, **options)
        return batch

    return check
