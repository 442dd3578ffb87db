"""Progress on standard error: a bar in a terminal, and a few plain lines in a log."""

import contextlib
import datetime
import threading
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

_LOG_LINES = 10


@contextlib.contextmanager
def reporting(label: str, total: int, *, enabled: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that any thread may call with the amount of work it has just done."""
    console = rich.console.Console(stderr=True, highlight=False, soft_wrap=True)
    if not enabled:
        yield lambda amount: None
    elif console.is_interactive:
        columns = (*rich.progress.Progress.get_default_columns(), rich.progress.TimeElapsedColumn())
        with rich.progress.Progress(*columns, console=console) as bar:
            task = bar.add_task(label, total=total)
            yield lambda amount: bar.advance(task, amount)
    else:
        yield _log_lines(console, label, total)


def _log_lines(console: rich.console.Console, label: str, total: int) -> Callable[[int], None]:
    lock, began, done = threading.Lock(), time.monotonic(), 0

    def advance(amount: int) -> None:
        nonlocal done
        with lock:
            before, done = done, done + amount
            if done * _LOG_LINES // total > before * _LOG_LINES // total:
                elapsed = time.monotonic() - began
                spent, left = _clock(elapsed), _clock(elapsed * (total - done) / done)
                console.print(f"{label}: {100 * done // total:3}% in {spent}, {left} left")

    return advance


def _clock(seconds: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=round(seconds))
