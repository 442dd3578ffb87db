"""Holding BLAS to one thread. Its threads spin as they wait, which is ruinous on shared cores."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import threadpoolctl

# Matrices up to this side gain nothing from more threads.
SMALL_SIDE = 1024

# The limit is the whole process's, so the first caller in sets it and the last one out lifts it.
_lock, _limit, _callers = threading.Lock(), contextlib.ExitStack(), 0


@contextlib.contextmanager
def one_thread(wanted: bool) -> Iterator[None]:
    global _callers
    with _lock:
        if wanted and not _callers:
            _limit.enter_context(_libraries().limit(limits=1))
        _callers += wanted
    try:
        yield
    finally:
        with _lock:
            _callers -= wanted
            if not _callers:
                _limit.close()


@functools.cache
def _libraries() -> threadpoolctl.ThreadpoolController:
    import scipy.linalg  # noqa: F401  JAX loads its LAPACK from here, but only once it needs it

    return threadpoolctl.ThreadpoolController().select(user_api="blas")
