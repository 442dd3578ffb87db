"""How much memory a job may take, and the refusal when it needs more."""

import math
from typing import Any

import jax
import psutil

# The rest is left to allocators, libraries' scratch space and other programs.
_USABLE_SHARE = 0.8


def usable_bytes(device: Any = None) -> int:
    """Free memory on an accelerator, or on the host if `device` is a CPU or None."""
    stats = device and device.platform != "cpu" and device.memory_stats()
    if stats:
        return int(_USABLE_SHARE * (stats["bytes_limit"] - stats["bytes_in_use"]))
    return int(_USABLE_SHARE * psutil.virtual_memory().available)


def size_in_bytes(tree: Any) -> int:
    """The size of a pytree of arrays, or of their shapes and dtypes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def require(needed: int, what: str, way_out: str, device: Any = None) -> None:
    require_within(usable_bytes(device), needed, what, way_out)


def require_on_device(needed: int, what: str, way_out: str) -> None:
    require(needed, what, way_out, jax.local_devices()[0])


def require_within(usable: int, needed: int, what: str, way_out: str) -> None:
    if needed > usable:
        raise MemoryError(
            f"{what} would take {needed / 1e9:,.2f} GB of memory, "
            f"but {usable / 1e9:,.2f} GB can be used. {way_out}"
        )
