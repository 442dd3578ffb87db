"""A user's examples, as arrays or as a stream, read in pieces of checked arrays."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxgibbs import datasets
from jaxgibbs._core import _memory, _rows
from jaxgibbs._core._examples import Examples
from jaxgibbs.datasets._stream import each_batch
from jaxgibbs.posterior._linearize import _layout
from jaxgibbs.posterior._linearize._layout import Layout
from jaxgibbs.posterior._model import Model

# The count only sets sizes, of batches and of samples. Past this many, an estimate will do.
_MOST_COUNTED = 2**15


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Streamed:
    """A stream as part of a pytree. One that was saved to a file has lost its loader."""

    stream: datasets.Stream | None
    name: str = "train"

    def count(self, model: Model) -> int:
        """The number of examples, which is an estimate for a long stream."""
        total = 0
        for batches, (_, batch) in enumerate(self._batches(model), start=1):
            if (total := total + len(batch.y)) > _MOST_COUNTED:
                return total * len(self.stream or ()) // batches
        return total

    def pieces(self, model: Model, most: Any) -> Iterator[tuple[Layout, Examples]]:
        """Small batches of one shape are joined, up to `most(layout)` examples."""
        for layout, alike in itertools.groupby(self._batches(model), lambda each: each[0]):
            waiting: list[Examples] = []
            for _, batch in alike:
                if waiting and sum(len(each.y) for each in [*waiting, batch]) > most(layout):
                    yield layout, _joined(waiting)
                    waiting = []
                waiting.append(batch)
            yield layout, _joined(waiting)

    def _batches(self, model: Model) -> Iterator[tuple[Layout, Examples]]:
        if self.stream is None:
            raise ValueError(
                "This needs the training examples, but the curvature was made from a stream, which "
                "its file does not hold. Give it again, as in posterior.load(path, net, train=...)."
            )
        known: dict[Any, Layout] = {}

        def checked(batch: Any) -> tuple[Layout, Examples]:
            # A loader may write its next batch over this one.
            layout, examples = model.read(batch, self.name, known)
            return layout, jax.tree.map(lambda leaf: leaf.copy(), examples)

        return each_batch(self.name, self.stream, checked)


def in_memory(model: Model, data: Any, name: str) -> Examples:
    """All of a split on the device, for work that takes its examples in any order."""
    if not isinstance(data, datasets.Stream):
        return _layout.widened(model.read(data, name, {})[1])
    stream = Streamed(data, name)
    each = _memory.size_in_bytes(_rows.first(model.read(data.first, name, {})[1]))
    needed = 2 * each * stream.count(model)
    _memory.require_on_device(needed, f"Holding the {name} stream", "Give a part of it.")
    (_, examples), *others = itertools.islice(stream.pieces(model, lambda _: np.inf), 2)
    if others:
        raise ValueError(
            f"The {name} stream is held in memory here, so its examples need one shape. "
            "Pad all batches to the same length."
        )
    return examples


def _joined(batches: list[Examples]) -> Examples:
    return _layout.widened(jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches))
