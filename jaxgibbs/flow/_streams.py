"""A stream's batches, checked one by one and stacked into blocks for the device."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgibbs import datasets
from jaxgibbs._core import _fingerprint, _memory, _rows
from jaxgibbs.datasets._stream import BatchError, each_batch, failure
from jaxgibbs.flow._split import Split

# One call to the device takes this much, which hides the cost of the call itself.
_BLOCK_BYTES, _MOST_BATCHES = 2**23, 64
# Each shape has a program of its own.
_MOST_SHAPES = 32


class Block(NamedTuple):
    """Batches of one shape along a new first axis, of which the first `filled` are real."""

    batches: Split
    filled: np.int32


class Feed:
    """`read(batch)` checks one of the stream's batches, and returns it as a `Split`."""

    def __init__(self, name: str, stream: datasets.Stream, read: Callable[[Any], Split]) -> None:
        self.name, self.stream, self._read = name, stream, read
        self.first = read(stream.first)
        self._shapes: set[Any] = set()

    def epoch(self, number: int = 0, skip: int = 0) -> Iterator[Split]:
        return each_batch(self.name, self.stream, self._like_the_first, number, skip)

    def from_step(self, step: int) -> Iterator[Split]:
        """Training's batches, without end."""
        epoch, skip = divmod(step, len(self.stream))
        later = map(self.epoch, itertools.count(epoch + 1))
        return itertools.chain(self.epoch(epoch, skip), itertools.chain.from_iterable(later))

    @functools.cached_property
    def checksum(self) -> str | None:
        """Of the first epoch; None if reading that again gives other batches."""

        def of_a_pass() -> str:
            digest = hashlib.sha256()
            for leaf in (leaf for batch in self.epoch() for leaf in jax.tree.leaves(batch)):
                digest.update(_fingerprint.of_array(leaf).encode())
            return f"{len(self.stream)} batches with checksum {digest.hexdigest()[:16]}"

        return found if (found := of_a_pass()) == of_a_pass() else None

    def require_repeatable(self, purpose: str) -> str:
        if self.checksum is None:
            raise ValueError(
                f"The {self.name} stream gives other batches each time it is read, but {purpose} "
                "needs one that repeats itself. Give datasets.batches a function of the epoch's "
                "number, and seed any shuffling and augmenting with that number."
            )
        return self.checksum

    def whole(self) -> Split:
        """The first epoch as arrays, for what cannot be measured batch by batch."""
        why = "for other estimators than Gibbs, the baseline, probes or very many classes"
        way_out = "Measure those on a part of the data, given as arrays."
        size = len(self.stream) * _memory.size_in_bytes(self.first)
        _memory.require_on_device(2 * size, f"Holding the {self.name} stream {why}", way_out)
        batches = [jax.tree.map(np.array, batch) for batch in self.epoch()]
        if len({_form(_rows.shaped(batch, 1)) for batch in batches}) > 1:
            raise ValueError(
                f"The {self.name} stream must be joined into one array {why}, but its examples "
                f"differ in shape. {way_out}"
            )
        return jax.tree.map(lambda *parts: np.concatenate(parts), *batches).as_whole()

    def _like_the_first(self, given: Any) -> Split:
        batch = self._read(given)
        contents = [(list(_rows.by_path(each)), each.num_classes) for each in (batch, self.first)]
        if contents[0] != contents[1]:
            raise ValueError("It holds other arrays than the first batch.")
        self._shapes.add(_form(batch))
        if len(self._shapes) > _MOST_SHAPES:
            raise ValueError(
                f"The batches have more than {_MOST_SHAPES} shapes, and each needs a compilation. "
                "Pad them to a few lengths, and mark the padding with ignore_label."
            )
        return batch


class Blocks:
    """Stacks batches as they come. One block can be read ahead, while the device is busy."""

    def __init__(self, feed: Feed, step: int | None) -> None:
        """For training from that step, or with None for one pass of measuring."""
        self._feed, self._taken = feed, step or 0
        self._batches = feed.epoch() if step is None else feed.from_step(step)
        self._left_over: list[Split] = []
        self._ahead: list[Block | BatchError | None] = []

    def take(self, prepare: Callable[[Block], Any], most: int = _MOST_BATCHES) -> tuple[int, Any]:
        """The number of batches in the next block, 0 at the end, and `prepare(block)`.

        That is the block that was read ahead, or else one of up to `most` batches.
        """
        self.read_ahead(most)
        if isinstance(block := self._ahead.pop(), BatchError):
            raise block
        if block is None:
            return 0, None
        try:
            prepared = prepare(block)
        except Exception as error:  # a new shape, which one of the user's functions cannot take
            epoch, index = divmod(self._taken, len(self._feed.stream))
            raise failure(self._feed.name, epoch, index, error) from error
        self._taken += int(block.filled)
        return int(block.filled), prepared

    def read_ahead(self, most: int = _MOST_BATCHES) -> None:
        """An error waits until its block is taken, so that the work in hand is finished."""
        if most and not self._ahead:
            try:
                self._ahead.append(self._stacked(most))
            except BatchError as error:
                self._ahead.append(error)

    def _stacked(self, most: int) -> Block | None:
        first = self._left_over.pop() if self._left_over else next(self._batches, None)
        if first is None:
            return None
        stack, filled = blank_block(first).batches, 0
        rest = itertools.islice(self._batches, min(most, _rows.count(stack)) - 1)
        for batch in itertools.chain([first], rest):
            if _form(batch) != _form(first):
                self._left_over.append(batch)
                break
            # Copied at once, since a loader may reuse its buffers.
            for slots, leaf in zip(*map(jax.tree.leaves, (stack, batch)), strict=True):
                slots[filled] = leaf
            filled += 1
        return Block(stack, np.int32(filled))


def blank_block(like: Split) -> Block:
    length = min(max(_BLOCK_BYTES // _memory.size_in_bytes(like), 1), _MOST_BATCHES)
    return Block(jax.tree.map(lambda a: np.zeros((length, *a.shape), a.dtype), like), np.int32(0))


def _form(batch: Split) -> tuple[Any, ...]:
    return tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(batch))
