"""Is the student's gain alpha's own? The control is alpha 0 under the prior with the same mean."""

import jax
import numpy as np
import pandas as pd

from common import records
from common.options import parse
from common.teachers import STUDENT_DEPTH, best_risk, tasks_and_temperatures

jax.config.update("jax_enable_x64", True)

# The best on average in teacher_student.py, under both of the paper's priors.
ALPHA, PRIOR_VARIANCES = 0.7, (5e-5, 5e-4)

options = parse(__doc__)
teachers = options.size(paper=(50, 0)).seeds
problem, ones = tasks_and_temperatures(options, teachers), np.ones(STUDENT_DEPTH)
narrowing = (1 - ALPHA) ** np.arange(STUDENT_DEPTH)[::-1]
posteriors = {"ordinary": (ones, 0.0), "multiscale": (ones, ALPHA), "narrowed": (narrowing, 0.0)}
tables = []
for variance in PRIOR_VARIANCES:
    risks = {
        name: np.asarray(best_risk(*problem, variance * shares, alpha)[0])
        for name, (shares, alpha) in posteriors.items()
    }
    tables.append(pd.DataFrame({"prior_variance": variance, "seed": range(teachers), **risks}))
records.save_table(options, "narrowed-prior", pd.concat(tables))
