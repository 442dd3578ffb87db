"""Taking runs through their steps in short legs, between which they can be saved or stopped."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from jaxgibbs._core import _blas
from jaxgibbs.datasets._stream import BatchError
from jaxgibbs.flow._measurement import Measurement
from jaxgibbs.flow._sweep import _progress
from jaxgibbs.flow._sweep._groups import Groups
from jaxgibbs.flow._sweep._interrupt import Stop
from jaxgibbs.flow._sweep._wave import Position, Saver, Wave

# A signal is noticed only between legs.
_SECONDS_PER_LEG = 0.5


class Outcome(NamedTuple):
    """On the host. A signal or a batch's error may have cut it short.

    Attributes:
        table: arrays over (run, step, ...).
        variables: for each wave, the leaves of its final variables, if those were asked for.
    """

    table: Measurement
    variables: list[list[np.ndarray]]
    signal: int
    error: BatchError | None


def drive(
    groups: Groups,
    runs: int,
    steps: np.ndarray,
    weights_at: int | None,
    saver: Saver,
    stop: Stop,
    label: str | None,
) -> Outcome:
    """Measures at `steps`, and trains on to `weights_at`. No `label` means no progress bar."""
    saved, last = saver.saved, int(steps[-1]) if weights_at is None else weights_at
    waves = _waves(runs, groups.held * groups.runs, saved)
    saver.require_room(max(map(len, waves)))
    if groups.train_feed and len(waves) > 1:
        groups.train_feed.require_repeatable("a sweep whose runs do not all fit in memory at once")
    work = sum(len(part) * _work_left(steps, last, saved.get(part)) for part in waves)
    tables: list[Measurement] = []
    variables, shown = [], label is not None and groups.devices.leads
    with _progress.reporting(f"{label}{', resumed' * bool(saved)}", work, enabled=shown) as report:
        for part in waves:
            wave = Wave(groups, part, steps, saver.restore(part))
            saver.save_first(wave)
            with _blas.one_thread(min(groups.concurrent, len(wave.states)) > 1):
                error = _through_steps(wave, last, stop, report, saver)
            # After an error, the hosts' runs may be at different steps.
            if error is None or groups.devices.processes == 1:
                saver.save(wave)
            table = wave.measured_at(steps)
            # A result has the same steps for all of its runs.
            if table.loss.shape[1] == len(steps) or not tables:
                tables.append(table)
            if error or groups.devices.of_each(stop.signal).any():
                break
            if weights_at is not None:
                variables.append(wave.variables())
            del wave  # its states make room for the next one's
        saver.finish_writing()
    signal = int(groups.devices.of_each(stop.signal).max())
    return Outcome(_joined(tables), variables, signal, error)


def _joined(tables: list[Measurement]) -> Measurement:
    table = jax.tree.map(lambda *parts: np.concatenate(parts), *tables)
    # These are the same throughout, but for rounding if the sweep moved to another device.
    ceilings, chance = jax.tree.map(
        lambda each: np.broadcast_to(each[:1, :1], each.shape), (table.ceilings, table.chance)
    )
    return dataclasses.replace(table, ceilings=ceilings, chance=chance)


def _waves(runs: int, most: int, saved: Iterable[range]) -> list[range]:
    """Those that were saved, and new ones of up to `most` runs for the rest."""
    edges = sorted({0, runs}.union(*((part.start, part.stop) for part in saved)))
    spans = itertools.starmap(range, itertools.pairwise(edges))
    return [
        part
        for span in spans
        for part in (
            [span] if span in saved else [span[at : at + most] for at in range(0, len(span), most)]
        )
    ]


def _work_left(steps: np.ndarray, last: int, saved: Position | None) -> int:
    """For one run, counting a measurement as one step."""
    step, measured = saved or (0, steps[:0])
    return max(last - step, 0) + len(np.setdiff1d(steps, measured))


def _through_steps(
    wave: Wave, last: int, stop: Stop, report: Callable[[int], None], saver: Saver
) -> BatchError | None:
    """Trains and measures up to step `last`, or until any process is stopped or has a bad batch."""
    devices, stride, pool = wave.groups.devices, 1, ThreadPoolExecutor(wave.groups.concurrent)

    def give_up() -> bool:
        # Measuring can be slow, and changes no state. Hosts, though, must stay in step.
        return bool(stop.signal) and devices.processes == 1

    try:
        while (left := wave.rows < len(wave.steps)) or wave.step < last:
            target = int(wave.steps[wave.rows]) if left else last
            began, first, found, error = time.perf_counter(), wave.step, None, None
            try:
                if target > first:
                    wave.train(target, stride, pool.map, report)
                else:
                    found = wave.measure(pool.map, give_up)
            except BatchError as raised:
                error = raised
            mine = time.perf_counter() - began, stop.signal, error is not None
            seconds, stopped, failed = devices.of_each(mine).max(0)
            if failed:
                return error or BatchError("A stream failed in another process.")
            if found is not None:
                wave.record(found)
                report(len(wave.runs))
            if stopped:
                return None
            if wave.step > first:
                stride = max(1, int((wave.step - first) * _SECONDS_PER_LEG / seconds))
            saver.save_if_due(wave)
    finally:
        pool.shutdown(cancel_futures=True)
    return None
