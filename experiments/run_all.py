"""Runs every experiment and then the verdicts. Run it again, and it goes on where it stopped."""

import runpy
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt

from common.options import parse

SCRIPTS = [
    "correlations",
    "features",
    "synthetic_flow",
    "synthetic_estimators",
    "image_flow",
    "generalization",
    "weight_conditions",
    "image_estimators",
    "scale",
    "classic",
    "beyond_normal",
    "regularizer",
    "theorems",
    "teacher_student",
    "narrowed_prior",
    "spread",
    "sampler",
    "alpha",
    "uci",
    "outliers",
    "certificate",
    "ising",
]


def run(name: str) -> None:
    print(f"== {name}", flush=True)
    try:
        runpy.run_path(str(Path(__file__).with_name(f"{name}.py")), run_name="__main__")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from here.")
    except Exception as error:
        error.add_note(f"{name} failed. The same command goes on from here.")
        raise
    # The next script starts as it would by itself, and with the memory free again.
    jax.config.update("jax_enable_x64", in_float64)
    jax.clear_caches()
    plt.close("all")


options, in_float64 = parse(__doc__), jax.config.jax_enable_x64
options.resume.mkdir(exist_ok=True)
settings = f"scale {options.scale}, seeds {options.seeds}, epochs {options.epochs}"
for name in SCRIPTS:
    mark = options.resume / f"{name}.finished"
    if mark.exists() and mark.read_text() == settings:
        print(f"== {name} has finished. To run it again, delete {mark}")
        continue
    mark.unlink(missing_ok=True)
    run(name)
    mark.write_text(settings)
run("verdicts")
