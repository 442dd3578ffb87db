"""Where a GPU's time goes, from JAX's profiler."""

import collections
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

LONGEST = 8


def profile(job: Callable[[], Any]) -> dict[str, Any] | None:
    """The kernels that take longest, with those that differ only by a number taken together."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            began = time.perf_counter()
            jax.block_until_ready(job())
            wall = time.perf_counter() - began
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    seconds, calls = collections.Counter(), collections.Counter()
    planes = (plane for plane in data.planes if "GPU" in plane.name)
    for line in (line for plane in planes for line in plane.lines if "Stream" in line.name):
        for event in line.events:
            name = re.sub(r"^void |[<(].*|(_\d+)+$", "", event.name)
            seconds[name] += event.duration_ns / 1e9
            calls[name] += 1
    if not seconds:
        return None
    longest = [[name, calls[name], total] for name, total in seconds.most_common(LONGEST)]
    return {"wall": wall, "busy": seconds.total(), "calls": calls.total(), "longest": longest}
