"""Keeping compiled programs between runs. Only the command does, since the setting is global."""

import contextlib
import os
from pathlib import Path

import jax

_MOST_BYTES = 2**27


def keep_programs() -> None:
    """In a folder that only the user can write, since what it holds is run."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    # Without a home to write in, the command compiles each time.
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxgibbs")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
