"""Timing and tables, for the benchmarks that run in one process."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def best_times(jobs: list[Callable[[], Any]], repeats: int) -> list[float]:
    """In milliseconds. The jobs take turns, so that a slow spell of the machine hits them all."""
    times = np.empty((repeats, len(jobs)))
    for repeat, job in np.ndindex(times.shape):
        # BLAS threads spin for a moment after a call, and would slow the next job.
        time.sleep(0.2)
        began = time.perf_counter()
        jax.block_until_ready(jobs[job]())
        times[repeat, job] = 1e3 * (time.perf_counter() - began)
    return times.min(axis=0).tolist()


def compiled(function: Callable[..., Any], *arguments: Any) -> tuple[Callable[[], Any], float, int]:
    """The call, its seconds of compilation, and the bytes that it holds, inputs included."""
    began = time.perf_counter()
    program = jax.jit(function).lower(*arguments).compile()
    seconds, memory = time.perf_counter() - began, program.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return functools.partial(program, *arguments), seconds, held


def print_header(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n| --- |{' ---: |' * (len(columns) - 1)}")
