"""Ctrl-C, put off until a sweep can stop with nothing lost."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import xarray as xr


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a sweep. The message says how to go on.

    Attributes:
        result: a Dataset of the steps that were measured, or None if there are none.
    """

    def __init__(self, message: str, result: xr.Dataset | None = None) -> None:
        super().__init__(message)
        self.result = result


@contextlib.contextmanager
def deferred() -> Iterator[threading.Event]:
    """Yields an event that the first Ctrl-C sets. A second one interrupts as usual."""
    pressed = threading.Event()
    # Only the main thread gets signals, and a program's own handler is its own business.
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield pressed
        return

    def note(*_: Any) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pressed.set()

    signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
