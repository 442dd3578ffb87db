"""Asadi & Abbe's Figures 1 and 2: a student's risk against alpha, and a wide prior as control."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from rich.progress import track

from common import records
from common.options import parse
from common.teachers import best_risk, tasks_and_temperatures

jax.config.update("jax_enable_x64", True)

PRIORS = {"Figure 1": 5e-5, "Figure 2": 5e-4, "control": 5e-2}

options = parse(__doc__)
teachers = options.size(paper=(50, 0)).seeds
tasks, temperatures = tasks_and_temperatures(options, teachers)
alphas = np.linspace(0, 1, options.choose(21, quick=3))
figure, axes = plt.subplots(2, 3, figsize=(12, 6), sharex=True, layout="constrained")
tables = []
for (title, variance), (top, bottom) in zip(PRIORS.items(), axes.T, strict=True):
    results = [
        np.array(best_risk(tasks, temperatures, variance, alpha)) for alpha in track(alphas, title)
    ]
    risk, chosen = np.stack(results, axis=1)  # each over (alpha, teacher)
    for ax, values in [(top, risk), (bottom, risk - risk[0])]:
        ax.plot(alphas, values.mean(axis=1), marker="o", markersize=3, label="mean")
        band = np.percentile(values, [10, 90], axis=1)
        ax.fill_between(alphas, *band, alpha=0.2, linewidth=0, label="10th to 90th percentile")
    top.set_title(f"{title}: prior variance {variance:g}")
    bottom.axhline(0, color="gray", linewidth=0.8)
    bottom.set_xlabel("alpha")
    columns = {
        "prior_variance": variance,
        "alpha": alphas,
        "risk_mean": risk.mean(axis=1),
        "risk_sd": risk.std(axis=1, ddof=1),
        "beats_both_ends": (risk < risk[[0, -1]].min(axis=0)).sum(axis=1),
        "temperature_median": np.median(chosen, axis=1),
        "teachers": teachers,
    }
    tables.append(pd.DataFrame(columns))

axes[0, 0].set_ylabel("population risk")
axes[1, 0].set_ylabel("change from alpha 0, by teacher")
axes[0, 0].legend(fontsize="small")
records.save_figure(options, "teacher-student", figure, "Risk by alpha", f"{teachers} teachers")
records.save_table(options, "teacher-student", pd.concat(tables))
