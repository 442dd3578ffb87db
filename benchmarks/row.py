"""One row of the suite: a piece of work, the ways to do it, and how they are timed."""

import importlib
import resource
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

import kernels

Job = Callable[[], Any]
# After its first call, a way is timed until it has had this long, or this many calls.
SECONDS_PER_WAY, MOST_CALLS = 15, 7


class Options(NamedTuple):
    """`sizes` is "cpu", "accelerator" or "tiny". `images` is a folder of IDX files, or None."""

    sizes: str
    images: str | None
    profile: bool

    def choose(self, *, cpu: Any, accelerator: Any, tiny: Any) -> Any:
        return {"cpu": cpu, "accelerator": accelerator, "tiny": tiny}[self.sizes]


class Way(NamedTuple):
    """Another way to do a row's work.

    Attributes:
        prepare: returns the job. It may import a library that is not installed.
        peer: whether it does the same work as well. If not, it is only a yardstick.
        share: the part of the work that the job does, where the whole would take too long.
    """

    prepare: Callable[[], Job]
    peer: bool = True
    share: float = 1


class Row(NamedTuple):
    """Where our job and another both return a NumPy array, their answers are compared.

    Attributes:
        operations: the float32 additions and multiplications that the work cannot do without.
        traffic: the bytes that it must read or write.
        profiled: a shorter job of the same kind, where ours is too long to profile.
        seconds_per_way: more than usual, where the ways differ by less than one call's noise.
    """

    work: str
    operations: float
    traffic: float
    ours: Job
    others: Mapping[str, Way] = {}
    profiled: Job | None = None
    seconds_per_way: float = SECONDS_PER_WAY


def measure(row: Row, options: Options) -> dict[str, Any]:
    # Ours goes first and alone, so that the peak is its own.
    first, answer = timed(row.ours)
    peak = peak_bytes()
    jobs, others = {"ours": row.ours}, {}
    for name, way in row.others.items():
        try:
            jobs[name] = way.prepare()
        except ModuleNotFoundError as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
            continue
        _, theirs = timed(jobs[name])
        comparable = answer is not None and theirs is not None
        difference = abs(np.asarray(answer, float) - theirs).max() if comparable else None
        others[name] = {"peer": way.peer, "share": way.share, "difference": difference}
    best = best_times(jobs, 1 if options.sizes == "tiny" else MOST_CALLS, row.seconds_per_way)
    for name, found in others.items():
        found["seconds"] = best[name] / found["share"]
    return {
        "work": row.work,
        "operations": row.operations,
        "traffic": row.traffic,
        "compile_seconds": max(first - best["ours"], 0),
        "seconds": best["ours"],
        "peak_bytes": peak,
        "others": others,
        "kernels": kernels.profile(row.profiled or row.ours) if options.profile else None,
    }


def timed(job: Job) -> tuple[float, Any]:
    """Its seconds, and its answer if that is a NumPy array."""
    began = time.perf_counter()
    answer = jax.block_until_ready(job())
    return time.perf_counter() - began, answer if isinstance(answer, np.ndarray) else None


def best_times(
    jobs: Mapping[str, Job], calls: int, patience: float = SECONDS_PER_WAY
) -> dict[str, float]:
    """The jobs take turns, so that a slow spell of the machine hits them all."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(calls):
        for name, job in jobs.items():
            if sum(times[name]) < patience:
                if jax.default_backend() == "cpu" and calls > 1:
                    time.sleep(0.2)  # BLAS threads spin for a moment, and would slow the next job
                times[name].append(timed(job)[0])
    return {name: min(seconds) for name, seconds in times.items()}


def peak_bytes() -> int:
    """Of the accelerator, or on a CPU of the whole process or its largest child."""
    if jax.default_backend() != "cpu":
        return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    whose = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return max(resource.getrusage(each).ru_maxrss for each in whose) * unit


def jitted(function: Callable[..., Any], *arguments: Any) -> Job:
    """A job for a JAX function at full precision, with its arguments already on the device."""
    compiled, arguments = jax.jit(function), jax.device_put(arguments)

    def job() -> Any:
        with jax.default_matmul_precision("highest"):
            return compiled(*arguments)

    return job


def in_torch(
    name: str, *arguments: Any, module: str = "with_torch", **options: Any
) -> Callable[[], Job]:
    """Prepares a job of that module, which is imported only then."""
    return lambda: getattr(importlib.import_module(module), name)(*arguments, **options)


def answering(job: Job) -> Job:
    """The same job, with its few numbers brought to the host to be compared."""
    return lambda: np.asarray(job())
