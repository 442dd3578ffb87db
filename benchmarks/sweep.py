"""Times a sweep of MLP4 beside what a user would write instead, and prints a Markdown table.

Each way runs in a process of its own, so that its compilation and peak memory are its own.
"""

import argparse
import importlib
import importlib.metadata
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor

import workload

WAYS = {
    "training: jaxgibbs": ("with_jaxgibbs", "sweep", {"epochs": 1, "measured": False}),
    "training: plain JAX, vmap of scan": ("with_jax", "train", {"shared_order": False}),
    "training: plain JAX, one shared order": ("with_jax", "train", {"shared_order": True}),
    "training: PyTorch seed loop": ("with_torch", "seed_loop", {"fused": False}),
    "training: PyTorch seed loop, fused Adam": ("with_torch", "seed_loop", {"fused": True}),
    "training: PyTorch batched weights, one shared order": ("with_torch", "batched", {}),
    "training: the matrix products alone": ("with_jax", "products", {}),
    "measuring: jaxgibbs": ("with_jaxgibbs", "sweep", {"epochs": 0}),
    "measuring: plain JAX": ("with_jax", "measure", {}),
    "both: jaxgibbs": ("with_jaxgibbs", "sweep", {"epochs": 1}),
    "both: jaxgibbs, 5 epochs": ("with_jaxgibbs", "sweep", {"epochs": 5}),
}


def time_way(name: str, examples: int, seeds: int, repeats: int) -> str:
    module, function, options = WAYS[name]
    job = getattr(importlib.import_module(module), function)(
        workload.make(examples, seeds), **options
    )
    first, *later = timeit.repeat(job, number=1, repeat=1 + repeats)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    return f"| {name} | {first:.1f} | {min(later):.1f} | {peak:.2f} |"


def time_command() -> str:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        command = [sys.executable, "-m", "jaxgibbs", "flow"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return f"\n`jaxgibbs flow`, from start to exit: {time.perf_counter() - began:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=60_000)
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=2, help="timed calls after the first")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names of ways to run")
    options = parser.parse_args()

    names = [name for name in WAYS if any(part in name for part in options.only)]
    libraries = ["jax", *["torch"] * any("PyTorch" in name for name in names)]
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in libraries), "\n")
    print("| way | first call (s) | best later call (s) | peak memory (GB) |")
    print("| --- | ---: | ---: | ---: |", flush=True)
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            row = process.submit(time_way, name, options.examples, options.seeds, options.repeats)
            print(row.result(), flush=True)
    if any(part in "the command" for part in options.only):
        print(time_command())


if __name__ == "__main__":
    main()
