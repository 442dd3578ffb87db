import subprocess
import sys

PROBE = """
import sys, jax
before = dict(jax.config.values)
from jaxgibbs import *
print([name for name, value in before.items() if jax.config.values[name] != value])
print([m for m in ("tensorflow_datasets", "matplotlib", "xarray", "flax.nnx") if m in sys.modules])
"""


def test_importing_changes_no_setting_and_loads_nothing_heavy():
    assert subprocess.check_output([sys.executable, "-c", PROBE], text=True) == "[]\n[]\n"
