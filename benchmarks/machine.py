"""The hardware and the versions, and the two rates from which floors are counted."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from row import MOST_CALLS, Options, best_times, jitted

LIBRARIES = ("jaxgibbs", "jax", "flax", "optax", "numpy", "torch", "laplace-torch", "laplax")


def default_sizes() -> str:
    return "cpu" if jax.default_backend() == "cpu" else "accelerator"


def describe(options: Options) -> dict[str, Any]:
    side = options.choose(cpu=4096, accelerator=16_384, tiny=64)
    square = jax.random.normal(jax.random.key(0), (side, side))
    rows = jax.random.normal(jax.random.key(1), (side, 4 * side))
    jobs = {"product": jitted(jnp.matmul, square, square), "read": jitted(jnp.sum, rows)}
    seconds = best_times(jobs, MOST_CALLS)
    installed = {
        each.name.replace("_", "-"): each.version for each in importlib.metadata.distributions()
    }
    return {
        "device": processor() if jax.default_backend() == "cpu" else jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "cores": os.cpu_count(),
        "versions": {"python": platform.python_version()}
        | {name: installed[name] for name in LIBRARIES if name in installed},
        "operations_per_second": 2 * side**3 / seconds["product"],
        "bytes_per_second": rows.nbytes / seconds["read"],
    }


def processor() -> str:
    listing = Path("/proc/cpuinfo")
    model = listing.exists() and re.search(r"model name\s*: (.*)", listing.read_text())
    return model[1] if model else platform.processor()
