"""How much memory a job may take, and the refusal when it needs more."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil

from jaxgibbs._core import _device

# The rest is left to allocators, libraries' scratch space and other programs.
_USABLE_SHARE = 0.8
_OWN_GROUPS, _CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controllers that a line of _OWN_GROUPS names: the folder, the files of the limit and the
# use, and the prefix of the statistics. The first is for version 2, and the second for version 1.
_GROUP_FILES = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def usable_bytes(device: Any = None) -> int:
    """Free memory on an accelerator, or on the host if `device` is a CPU or None.

    The host's also stands in for that of an accelerator which reports no limit.
    """
    stats = (device and device.platform != "cpu" and device.memory_stats()) or {}
    if stats.get("bytes_limit"):
        free = stats["bytes_limit"] - stats.get("bytes_in_use", 0)
    else:
        free = min([psutil.virtual_memory().available, *_left_in_groups(), *_left_to_process()])
    return max(int(_USABLE_SHARE * free), 0)


def size_in_bytes(tree: Any) -> int:
    """The size of a pytree of arrays, or of their shapes and dtypes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def require(needed: int, what: str, way_out: str, device: Any = None) -> None:
    require_within(usable_bytes(device), needed, what, way_out)


def require_on_device(needed: int, what: str, way_out: str) -> None:
    require(needed, what, way_out, _device.default())


def require_within(usable: int, needed: int, what: str, way_out: str) -> None:
    if needed > usable:
        raise MemoryError(
            f"{what} would take {needed / 1e9:,.2f} GB of memory, "
            f"but {usable / 1e9:,.2f} GB can be used. {way_out}"
        )


def _left_in_groups() -> Iterator[int]:
    """Under the limit of each Linux control group that holds us, as containers and Slurm set."""
    lines = _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        for controller in _GROUP_FILES.keys() & controllers.split(","):
            folder, limit, used, prefix = _GROUP_FILES[controller]
            own = Path(path.lstrip("/"))
            # A container sees only the end of its path, and a group without a limit says "max".
            for group in (_CONTROL_GROUPS / folder / each for each in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError):
                    left = int((group / limit).read_text()) - int((group / used).read_text())
                    yield left + _file_cache(group, prefix)


def _file_cache(group: Path, prefix: str) -> int:
    """It counts as used, but gives way when memory is needed."""
    path = group / "memory.stat"
    stats = dict(map(str.split, path.read_text().splitlines())) if path.exists() else {}
    return sum(int(stats.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))


def _left_to_process() -> Iterator[int]:
    """Under `ulimit`, and under a Slurm job's request, which Slurm may enforce by polling."""
    process = psutil.Process()
    used = process.memory_info()
    if psutil.LINUX:
        for kind, counted in [(psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)]:
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - counted
    per_node, per_cpu, cpus = (
        int(os.environ.get(f"SLURM_{name}") or 0)
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if megabytes := per_node or per_cpu * cpus:
        yield megabytes * 2**20 - used.rss
