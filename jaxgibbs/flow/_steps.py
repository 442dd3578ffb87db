"""Counting optimiser steps, and choosing those at which to measure."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxgibbs._core import _checks

_MOST_STEPS = np.iinfo(np.int32).max - 1


def steps_per_epoch(examples: int, batch_size: int | None) -> int:
    """The optimiser steps in one epoch. A last, smaller batch is a step of its own.

    Args:
        examples: the size of the training set.
        batch_size: the examples in each step, or None for all of them.

    Returns:
        `ceil(examples / batch_size)`. For a stream, use `len(stream)` instead.

    Examples:
        >>> steps_per_epoch(60_000, 128), steps_per_epoch(256, None)
        (469, 1)
    """
    examples = _checks.whole_number(examples, "examples")
    if batch_size is None:
        return 1
    return -(-examples // _checks.whole_number(batch_size, "batch_size"))


def log_steps(last_step: int, count: int = 50) -> np.ndarray:
    """`count` distinct steps from 0 to `last_step`, evenly spaced on a log scale, for `measure_at`.

    Where that spacing is finer than one step, every step is taken.

    Args:
        last_step: the epochs times `steps_per_epoch`.
        count: how many steps to choose, at least 2.

    Returns:
        The steps in rising order, as an array of integers.

    Examples:
        >>> log_steps(1000, 5).tolist()
        [0, 1, 10, 100, 1000]
    """
    last_step = _checks.whole_number(last_step, "last_step", minimum=0)
    count = _checks.whole_number(count, "count", minimum=2)
    if count > last_step:
        return np.arange(last_step + 1)
    steps = [0, 1][: count - 1]
    # The ratio is taken anew each time, since rounding uses up the early steps faster.
    for left in range(count - len(steps), 1, -1):
        ideal = steps[-1] * (last_step / steps[-1]) ** (1 / left)
        steps.append(max(round(ideal), steps[-1] + 1))
    return np.array([*steps, last_step])


def steps_to_measure(measure_at: Any, epochs: int, per_epoch: int) -> np.ndarray:
    """The user's choice of steps, checked, in rising order and without repeats."""
    last_step = _checks.whole_number(epochs, "epochs", minimum=0) * per_epoch
    if last_step > _MOST_STEPS:
        raise ValueError(f"epochs={epochs} makes {last_step:,} steps; the most is {_MOST_STEPS:,}.")
    if measure_at is None:
        return np.arange(0, last_step + 1, per_epoch, dtype=np.int32)
    steps = np.asarray(list(measure_at) if isinstance(measure_at, Iterable) else measure_at)
    if steps.ndim != 1 or not steps.size or steps.dtype.kind not in "iuf":
        raise ValueError(f"measure_at must list one or more step numbers, but is {measure_at!r}.")
    wrong = (steps < 0) | (steps > last_step) | (steps != np.round(steps))
    if wrong.any():
        raise ValueError(
            f"measure_at holds {steps[wrong][0]}, but steps are whole numbers from 0 to "
            f"{last_step} ({epochs} epochs of {per_epoch} steps)."
        )
    return np.unique(steps).astype(np.int32)
