"""Taking seeds through their steps in short legs, between which they can be saved or stopped."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxgibbs.flow._measure import Measurement
from jaxgibbs.flow._sweep import _progress
from jaxgibbs.flow._sweep._interrupt import Stop
from jaxgibbs.flow._sweep._sizing import Groups
from jaxgibbs.flow._sweep._wave import Position, Saver, Wave

# A signal is noticed only between legs.
_SECONDS_PER_LEG = 0.5


def drive(
    groups: Groups,
    seeds: int,
    steps: np.ndarray,
    saver: Saver,
    stop: Stop,
    *,
    progress: bool,
) -> tuple[Measurement, int]:
    """Host arrays over (seed, step, ...), and the signal that may have cut them short, or 0."""
    saved = saver.saved
    waves = _waves(seeds, groups.held * groups.seeds, saved)
    saver.require_room(max(map(len, waves)))
    work = sum(len(part) * _work_left(steps, saved.get(part)) for part in waves)
    label = f"{seeds} seeds" + (", resumed" if saved else "")
    tables: list[Measurement] = []
    with _progress.reporting(label, work, enabled=progress and groups.devices.leads) as report:
        for part in waves:
            wave = Wave(groups, part, steps, saver.restore(part))
            saver.save_first(wave)
            _through_steps(wave, stop, report, saver)
            saver.save(wave)
            table = wave.measured_at(steps)
            # A result has the same steps for all of its seeds.
            if table.loss.shape[1] == len(steps) or not tables:
                tables.append(table)
            if groups.devices.of_each(stop.signal).any():
                break
            del wave  # its states make room for the next one's
        saver.finish_writing()
    return _joined(tables), int(groups.devices.of_each(stop.signal).max())


def _joined(tables: list[Measurement]) -> Measurement:
    table = jax.tree.map(lambda *parts: np.concatenate(parts), *tables)
    # The ceilings are the same throughout, but for rounding if the sweep moved to another device.
    ceilings = jax.tree.map(lambda each: np.broadcast_to(each[:1, :1], each.shape), table.ceilings)
    return dataclasses.replace(table, ceilings=ceilings)


def _waves(seeds: int, most: int, saved: Iterable[range]) -> list[range]:
    """Those that were saved, and new ones of up to `most` seeds for the rest."""
    edges = sorted({0, seeds}.union(*((part.start, part.stop) for part in saved)))
    spans = itertools.starmap(range, itertools.pairwise(edges))
    return [
        part
        for span in spans
        for part in (
            [span] if span in saved else [span[at : at + most] for at in range(0, len(span), most)]
        )
    ]


def _work_left(steps: np.ndarray, saved: Position | None) -> int:
    """For one seed, counting a measurement as one step."""
    step, measured = saved or (0, steps[:0])
    return max(int(steps[-1]) - step, 0) + len(np.setdiff1d(steps, measured))


def _through_steps(
    wave: Wave,
    stop: Stop,
    report: Callable[[int], None],
    saver: Saver,
) -> None:
    """Trains and measures to the wave's last step, or until any process is told to stop."""
    groups, stride = wave.groups, 1
    devices = groups.devices

    def train(last: int, group: int) -> None:
        states = groups.advance(wave.states[group], wave.step, last, resumed=wave.resumed)
        wave.states[group] = jax.block_until_ready(states)
        report(wave.seeds_in(group) * (last - wave.step))

    def measure(group: int) -> Measurement | None:
        # Measuring can be slow, and changes no state. Hosts, though, must stay in step.
        if stop.signal and devices.processes == 1:
            return None
        found = jax.block_until_ready(groups.observe(wave.states[group], wave.step))
        report(wave.seeds_in(group))
        return found

    pool, each_group = ThreadPoolExecutor(groups.concurrent), range(len(wave.states))
    try:
        while wave.rows < len(wave.steps):
            target, began = int(wave.steps[wave.rows]), time.perf_counter()
            length = min(target - wave.step, stride)
            if length:
                list(pool.map(functools.partial(train, wave.step + length), each_group))
                wave.step, wave.resumed = wave.step + length, False
            else:
                found = [each for each in pool.map(measure, each_group) if each is not None]
                if len(found) == len(each_group):
                    wave.record(found)
            seconds, stopped = devices.of_each([time.perf_counter() - began, stop.signal]).max(0)
            if stopped:
                return
            if length:
                stride = max(1, int(length * _SECONDS_PER_LEG / seconds))
            saver.save_if_due(wave)
    finally:
        pool.shutdown(cancel_futures=True)
