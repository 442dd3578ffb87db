"""Data that arrives in batches, from any loader."""

from __future__ import annotations

import copy
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import xarray as xr

# Counting a loader that has no length stops here, since it may have no end.
_MOST_COUNTED = 10**6
_AGAIN = (
    "Sweeps and posteriors read it several times. Pass a list, a loader, or a "
    "function that starts it anew, as in datasets.batches(lambda epoch: my_generator())."
)


class BatchError(ValueError):
    """A stream's batch was wrong, or could not be read. The message names it.

    Attributes:
        result: a Dataset of the steps that a sweep had measured until then, or None.
    """

    result: xr.Dataset | None = None


class Stream:
    """Batches that can be read again and again, from `datasets.batches`.

    `len(stream)` is the number of batches in an epoch, and iterating gives those of epoch 0.

    Attributes:
        first: a copy of the first batch, which tells the shapes.
    """

    def __init__(self, start: Callable[[int], Iterable[Any]], length: int, first: Any) -> None:
        self._start, self._length, self.first = start, length, first

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self.epoch(0)

    def __repr__(self) -> str:
        return f"Stream({len(self)} batches)"

    def epoch(self, number: int) -> Iterator[Any]:
        """That epoch's batches. It raises a ValueError if there are more or fewer than before."""
        count = 0
        for count, batch in enumerate(self._start(number), start=1):
            if count > len(self):
                break
            yield batch
        if count != len(self):
            found = "more" if count > len(self) else f"only {count}"
            raise ValueError(
                f"The loader should give {len(self)} batches in each epoch, but gave {found}. "
                "If two passes over it cannot be open at once, as with PyTorch's "
                "persistent_workers, measure on a second loader."
            )


def batches(loader: Iterable[Any] | Callable[..., Iterable[Any]]) -> Stream:
    """Makes a loader into a split for `flow.sweep`, `flow.measure` and `posterior.gauss_newton`.

    Only a few batches are on the device at a time, and the next ones load while it computes. All
    seeds of a sweep train on the same batches in the same order, so they differ only in their
    initial weights and their noise. Shuffling is the loader's job.

    Args:
        loader: anything that can be iterated again, such as a list, or a grain, tf.data or PyTorch
            loader. Or a function that returns an iterable, given the epoch's number if it takes an
            argument. Each batch is `(x, y)` or `(x, y, classes)`, as any other split is. A loader
            without a length is read through once, to count its batches.

    Returns:
        A `Stream`. A sweep with a checkpoint needs one that gives the same batches whenever it
        reads the same epoch. To shuffle such a stream, seed the order with the epoch's number.

    Raises:
        ValueError: if the loader is empty, has no end, or can be read only once.

    Examples:
        >>> import numpy as np
        >>> x, y = np.ones((100, 4)), np.arange(100) % 2
        >>> def shuffled(epoch):
        ...     for rows in np.array_split(np.random.default_rng(epoch).permutation(100), 5):
        ...         yield x[rows], y[rows]
        >>> batches(shuffled)
        Stream(5 batches)
    """
    if isinstance(loader, Stream):
        return loader
    start = _starter(loader)
    one_pass = start(0)
    length = _length(one_pass)
    # Two looks, since a loader may only pass on what a single generator has left.
    peeked = [iter(start(0)), iter(start(0))]
    firsts = [copy.deepcopy(next(each, None)) for each in peeked]
    if length == 0 or (length is None and firsts[0] is None):
        raise ValueError("The loader gives no batches. Is its batch size larger than its data?")
    shared = peeked[0] is peeked[1] and inspect.isgenerator(peeked[0])
    del peeked
    if length is None:
        length = sum(1 for _ in itertools.islice(one_pass, _MOST_COUNTED + 1))
        if length > _MOST_COUNTED:
            raise _endless()
    if shared or firsts[1] is None or next(iter(start(0)), None) is None:
        raise ValueError(f"The loader can be read only once. {_AGAIN}")
    if not isinstance(firsts[0], tuple | list) or len(firsts[0]) not in (2, 3):
        raise TypeError(
            f"Each batch must be a pair (x, y), but the first is a {type(firsts[0]).__name__}. "
            "Map the loader, as in lambda: ((each['image'], each['label']) for each in loader)."
        )
    if isinstance(firsts[0][1], int | float | str) or getattr(firsts[0][1], "shape", None) == ():
        raise ValueError(
            "The loader gives single examples. Batch them first, as a DataLoader does."
        )
    return Stream(start, length, firsts[0])


def each_batch(
    name: str,
    stream: Stream,
    function: Callable[[Any], Any],
    epoch: int = 0,
    skip: int = 0,
) -> Iterator[Any]:
    """Maps over one epoch. Any error, the loader's own included, comes to name its batch."""
    index = 0
    try:
        for batch in stream.epoch(epoch):
            if index >= skip:
                yield function(batch)
            index += 1
    except Exception as error:
        raise failure(name, epoch, index, error) from error


def failure(name: str, epoch: int, index: int, error: Exception) -> BatchError:
    cause = error if isinstance(error, ValueError | TypeError) else repr(error)
    return BatchError(
        f"The {name} stream failed at batch {index} of epoch {epoch}, counting from 0: {cause}"
    )


def _starter(loader: Any) -> Callable[[int], Iterable[Any]]:
    if isinstance(loader, Iterator):
        raise ValueError(f"A {type(loader).__name__} can be read only once. {_AGAIN}")
    if isinstance(loader, Iterable) or hasattr(loader, "__getitem__"):
        return lambda epoch: loader
    if not callable(loader):
        raise TypeError(f"loader must be an iterable of batches, but is {loader!r}.")
    parameters = inspect.signature(loader).parameters.values()
    if any(each.name == "epoch" or each.default is each.empty for each in parameters):
        return loader
    return lambda epoch: loader()


def _length(one_pass: Any) -> int | None:
    try:
        length = len(one_pass)
    except TypeError as error:
        if "infinite" in str(error):  # tf.data
            raise _endless() from None
        return None
    if length > sys.maxsize // 2**32:  # grain
        raise _endless()
    return length


def _endless() -> ValueError:
    return ValueError(
        "The loader seems to have no end, but one pass over it must be one epoch. "
        "Remove its repeat(), or cut it to a number of batches."
    )
