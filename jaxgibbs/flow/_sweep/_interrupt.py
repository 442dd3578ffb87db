"""Ctrl-C and SIGTERM, put off until a sweep can stop with nothing lost."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import signal
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import xarray as xr

# jax.distributed takes SIGTERM with a handler in C, which `signal` can neither see nor put back.
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a sweep. The message says how to go on.

    Attributes:
        result: a Dataset of the steps that were measured, or None if there are none.
        signal: the number of the signal.
        save_failed: whether the checkpoint lacks some of the work, since a save failed.
    """

    def __init__(
        self,
        message: str,
        result: xr.Dataset | None = None,
        signal: int = signal.SIGINT,
        save_failed: bool = False,
    ) -> None:
        super().__init__(message)
        self.result, self.signal, self.save_failed = result, signal, save_failed


@dataclasses.dataclass
class Stop:
    """The number of the signal that has asked this process to stop, or 0."""

    signal: int = 0


@contextlib.contextmanager
def deferred() -> Iterator[Stop]:
    """A second Ctrl-C interrupts as usual. A second SIGTERM does not, since launchers repeat it."""
    stop, usual = (
        Stop(),
        {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL},
    )

    def note(number: int, _: Any) -> None:
        stop.signal = number
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)

    with contextlib.ExitStack() as stack:
        for number, handler in usual.items():
            # Only the main thread gets signals, and a program's own handler is its own business.
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and signal.getsignal(number) is handler:
                stack.callback(_set_handler, number, _get_handler(number))
                stack.callback(signal.signal, number, signal.signal(number, note))
        yield stop
