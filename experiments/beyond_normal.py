"""How far `mutual` and `ksg` are from the truth on 40 continuous tasks, with their defaults."""

import itertools
import math

import jax
import numpy as np
import pandas as pd

from common import continuous_tasks, records
from common.options import parse
from jaxgibbs import information

options = parse(__doc__)
tasks = list(continuous_tasks.tasks().items())[: options.choose(None, quick=2)]
seeds = options.seeds or options.choose(10, cpu=3, quick=2)
rows = []
for examples, (index, (name, task)), seed in itertools.product(
    options.choose([1000, 10_000], quick=[100]), enumerate(tasks), range(seeds)
):
    # Each task has its own draws, or the transformed ones would repeat their base's luck.
    a, b = task.sample(np.random.default_rng([index, seed]), examples)
    found = information.mutual(jax.random.key(seed), a, b)
    bits = {"mutual": found.bits, "standard_error": found.standard_error}
    bits["ksg"] = information.ksg(a, b)
    nats = {column: float(value) * math.log(2) for column, value in bits.items()}
    case = {"examples": examples, "task": name, "seed": seed, "truth": task.nats}
    rows.append({**case, **nats, "method": found.method})
table = pd.DataFrame(rows)
records.save_table(options, "beyond-normal", table)
errors = table[["mutual", "ksg"]].sub(table.truth, axis=0).abs()
print("Mean absolute errors, in nats:", errors.groupby(table.examples).mean(), sep="\n")
