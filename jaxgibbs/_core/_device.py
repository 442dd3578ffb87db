"""The device that new work goes to. `jax.default_backend` ignores `jax.default_device`."""

from typing import Any

import jax


def default() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def is_cpu() -> bool:
    if jax.config.jax_default_device is None:  # type: ignore[attr-defined]
        return jax.default_backend() == "cpu"
    return default().platform == "cpu"
