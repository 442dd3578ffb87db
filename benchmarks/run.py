"""Runs the suite on the device that is present, prints its tables, and writes them as JSON.

Each row has a process of its own, so that its compilation and its peak memory are its own.
"""

import argparse
import json
import multiprocessing
import operator
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import machine
import report
import row
import rows_estimators
import rows_first_calls
import rows_models
import rows_multiscale
import rows_posterior
import rows_study
import rows_sweep

ROWS = (
    rows_sweep.ROWS
    | rows_models.ROWS
    | rows_study.ROWS
    | rows_first_calls.ROWS
    | rows_estimators.ROWS
    | rows_multiscale.ROWS
    | rows_posterior.ROWS
)


def measure(name: str, options: row.Options) -> dict[str, Any]:
    return row.measure(ROWS[name](options), options)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help=", ".join(ROWS)
    )
    parser.add_argument("--output", type=Path, default="benchmarks.json", help="the JSON file")
    parser.add_argument("--images", help="a folder of MNIST's IDX files; random pixels by default")
    parser.add_argument("--update", action="store_true", help="add to this machine's own file")
    parser.add_argument("--profile", action="store_true", help="list each row's GPU kernels too")
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    given = parser.parse_args()

    # JAX would otherwise take the GPU memory that PyTorch needs.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    sizes = "tiny" if given.tiny else apart(machine.default_sizes)
    options = row.Options(sizes, given.images, given.profile)
    # Nothing is learned from a tiny row's timings, so those share this process.
    run = operator.call if given.tiny else apart
    if given.update:
        found = json.loads(given.output.read_text())
    else:
        found = {"machine": run(machine.describe, options), "rows": {}}
    for name in given.only:
        print(f"{name} ...", file=sys.stderr, flush=True)
        found["rows"][name] = run(measure, name, options)
        given.output.write_text(json.dumps(found, indent=1) + "\n")
    print(report.tables(found))
    for name, measured in found["rows"].items():
        if measured["kernels"]:
            print("\n" + report.profile(name, measured["kernels"]))


if __name__ == "__main__":
    main()
