"""Times changes that might be faster on a GPU side by side, and checks each against float64.

Each has a process of its own, since XLA reads its options once. A few compile together, and then
they are timed one at a time.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import report
import row
from candidate_changes import CHANGES, Change, wrap
from candidate_work import WORK

TRUTH, PRESENT, ALL = "float64", "as it is", "all at once"
# One that takes longer to compile, or to be timed, is left out.
PATIENCE_SECONDS = 120


def change_of(work: str, name: str) -> Change:
    listed = CHANGES[work]
    return sum(listed.values(), Change()) if name == ALL else listed.get(name, Change())


def stages(work: str, name: str, tiny: bool) -> Iterator[dict[str, Any]]:
    """Yields once it has compiled, and again once it has been timed."""
    change = change_of(work, name)
    with contextlib.ExitStack() as stack:
        for target, value in change.patches.items():
            stack.enter_context(mock.patch(f"jaxgibbs.{target}", value))
        stack.callback(jax.config.update, "jax_enable_x64", False)
        jax.config.update("jax_enable_x64", name == TRUTH)
        jobs = WORK[work](tiny, wrap, **change.options)
        first, answer = row.timed(lambda: np.hstack([np.ravel(each) for each in jobs.answer()]))
        yield {"device": jax.devices()[0].device_kind, "first": first, "answer": answer.tolist()}
        yield {"seconds": row.best_times({name: jobs.timed}, 1 if tiny else 5, patience=1.5)[name]}


def serve(pipe: Connection, work: str, name: str) -> None:
    flags = change_of(work, name).flags
    text = (f"--{flag}={str(on).lower() if on is True else on}" for flag, on in flags.items())
    os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *text])
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    for found in stages(work, name, tiny=False):
        pipe.send(found)
        pipe.recv()


def together(batch: list[tuple[str, str]]) -> Iterator[dict[str, Any]]:
    """One that fails prints its error, and has no results."""
    context, running = multiprocessing.get_context("spawn"), []
    for work, name in batch:
        mine, theirs = context.Pipe()
        process = context.Process(target=serve, args=(theirs, work, name), daemon=True)
        process.start()
        theirs.close()
        running.append((process, mine, {"work": work, "name": name}))

    def receive(process: Any, pipe: Connection, found: dict[str, Any], until: float) -> None:
        with contextlib.suppress(EOFError, OSError):
            if pipe.poll(max(until - time.monotonic(), 0)):
                return found.update(pipe.recv())
        process.kill()

    until = time.monotonic() + PATIENCE_SECONDS
    for each in running:
        receive(*each, until)
    for process, pipe, found in running:
        if "answer" in found:
            pipe.send(None)
            receive(process, pipe, found, time.monotonic() + PATIENCE_SECONDS)
        process.kill()
        yield found


def in_this_process(work: str, name: str) -> dict[str, Any]:
    """XLA is only asked whether it knows the options."""
    jax.clear_caches()
    jax.jit(abs, compiler_options=dict(change_of(work, name).flags))(0)
    compiled, timed = stages(work, name, tiny=True)
    return {"work": work, "name": name} | compiled | timed


def table(results: list[dict[str, Any]]) -> str:
    known = {(each["work"], each["name"]): each for each in results if "seconds" in each}

    def cells(found: dict[str, Any]) -> list[str]:
        truth, present = (known.get((found["work"], name)) for name in (TRUTH, PRESENT))
        if "seconds" not in found:
            return ["failed", "", "", ""]
        error = truth and abs(np.subtract(found["answer"], truth["answer"])).max()
        return [
            f"{found['first']:.1f} s",
            report.duration(found["seconds"]),
            f"{present['seconds'] / found['seconds']:.2f}" if present else "",
            f"{error:.0e}" if truth else "",
        ]

    header = "work | candidate | first call | steady | gain | differs from float64 by"
    return report.table(header, ([f"`{r['work']}`", r["name"], *cells(r)] for r in results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=WORK, default=WORK, metavar="WORK", help=", ".join(WORK))
    add("--output", type=Path, default="candidates.json", help="the JSON file")
    add("--together", type=int, default=4, help="how many compile at once")
    add("--minutes", type=float, default=6, help="after which no more are started")
    add("--tiny", action="store_true", help="only check that everything runs")
    given, began, results = parser.parse_args(), time.monotonic(), []
    chosen = [
        (work, name)
        for work in given.only
        for name in ((TRUTH, ALL) if given.tiny else (TRUTH, PRESENT, *CHANGES[work]))
    ]
    for at in range(0, len(chosen), given.together):
        batch = chosen[at : at + given.together]
        if not given.tiny and time.monotonic() - began > 60 * given.minutes:
            print(f"Out of time. Left out: {chosen[at:]}", file=sys.stderr)
            break
        results += itertools.starmap(in_this_process, batch) if given.tiny else together(batch)
        given.output.write_text(json.dumps(results) + "\n")
    print(*{each["device"] for each in results if "device" in each}, table(results), sep="\n\n")


if __name__ == "__main__":
    main()
