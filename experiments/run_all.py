"""Runs every experiment and then the verdicts. Run it again, and it goes on where it stopped."""

import subprocess
import sys
from pathlib import Path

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
    "regularizer",
    "theorems",
    "teacher_student",
    "alpha",
    "certificate",
    "ising",
]


def run(name: str) -> None:
    print(f"== {name}", flush=True)
    script = Path(__file__).with_name(f"{name}.py")
    with subprocess.Popen([sys.executable, script, *sys.argv[1:]]) as child:
        try:
            child.wait()
        except KeyboardInterrupt:
            child.wait()  # Ctrl-C reached it too, and it is saving
            sys.exit("Stopped. The same command goes on from here.")
    if child.returncode:
        sys.exit(f"{name} failed. The same command goes on from here.")


options = parse(__doc__)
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
