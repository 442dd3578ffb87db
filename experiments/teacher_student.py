"""Asadi & Abbe's Figures 1 and 2: a student's risk against alpha, and a control with a wide prior.

Writes a figure, and the table behind it, to experiments/figures.
"""

import argparse
import csv
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from rich.progress import track

from jaxgibbs import networks, posterior

jax.config.update("jax_enable_x64", True)

WIDTH, TEACHER_DEPTH, STUDENT_DEPTH, EXAMPLES = 10, 2, 4, 30
FRESH_INPUTS, DRAWS = 500, 8
PRIORS = {"Figure 1": 5e-5, "Figure 2": 5e-4, "control": 5e-2}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--teachers", type=int, default=50)
parser.add_argument("--alphas", type=int, default=21, help="how many, from 0 to 1")
parser.add_argument("--temperatures", type=int, default=29, help="how many, 10^-9.5 to 10^-2.5")
parser.add_argument("--output", type=Path, default=Path(__file__).parent / "figures")
options = parser.parse_args()
options.output.mkdir(parents=True, exist_ok=True)

teacher = networks.residual(TEACHER_DEPTH, weight_variance=0.1)
student = networks.residual(STUDENT_DEPTH, weight_variance=0)
alphas = np.linspace(0, 1, options.alphas)
temperatures = np.logspace(-9.5, -2.5, options.temperatures)


def draw_task(key: jax.Array) -> tuple[posterior.Curvature, jax.Array, jax.Array, jax.Array]:
    """One teacher: the training loss, expanded at zero weights, and two sets of fresh data."""
    teacher_key, input_key, draw_key = jax.random.split(key, 3)
    x = jax.random.normal(input_key, (EXAMPLES + 2 * FRESH_INPUTS, WIDTH))
    y = teacher.apply(teacher.init(teacher_key, x), x)["logits"]
    # With this noise, the summed negative log-likelihood is the mean squared loss plus a constant.
    curvature = posterior.gauss_newton(
        student,
        student.init(key, x),
        (x[:EXAMPLES], y[:EXAMPLES]),
        likelihood="gaussian",
        noise_variance=EXAMPLES / 2,
    )
    return curvature, x[EXAMPLES:], y[EXAMPLES:], draw_key


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None, None))
def best_risk(task: tuple, prior_variance: float, alpha: float) -> tuple[jax.Array, jax.Array]:
    """The risk on one fresh set at the temperature that is best on the other, and that one."""
    curvature, x, y, key = task

    def risks(temperature: jax.Array) -> jax.Array:
        post = posterior.gibbs(
            curvature, prior_variance=prior_variance, temperature=temperature, alpha=alpha
        )
        drawn = posterior.sample(key, post, DRAWS)
        outputs = jax.vmap(student.apply, in_axes=(0, None))(drawn, x)["logits"]
        return ((outputs - y) ** 2).sum(axis=-1).mean(axis=0).reshape(2, -1).mean(axis=1)

    for_choosing, for_reporting = jax.lax.map(risks, temperatures).T
    best = for_choosing.argmin()
    return for_reporting[best], jnp.asarray(temperatures)[best]


tasks = jax.jit(jax.vmap(draw_task))(jax.random.split(jax.random.key(0), options.teachers))
figure, axes = plt.subplots(2, 3, figsize=(12, 6), sharex=True, layout="constrained")
table = [
    ["prior_variance", "alpha", "risk_mean", "risk_sd", "beats_both_ends", "temperature_median"]
]
for (title, variance), (top, bottom) in zip(PRIORS.items(), axes.T, strict=True):
    results = [np.array(best_risk(tasks, variance, alpha)) for alpha in track(alphas, title)]
    risk, chosen = np.stack(results, axis=1)  # each over (alpha, teacher)
    for ax, values in [(top, risk), (bottom, risk - risk[0])]:
        ax.plot(alphas, values.mean(axis=1), marker="o", markersize=3, label="mean")
        band = np.percentile(values, [10, 90], axis=1)
        ax.fill_between(alphas, *band, alpha=0.2, linewidth=0, label="10th to 90th percentile")
    top.set_title(f"{title}: prior variance {variance:g}")
    bottom.axhline(0, color="gray", linewidth=0.8)
    bottom.set_xlabel("alpha")
    wins = (risk < risk[[0, -1]].min(axis=0)).sum(axis=1)
    columns = [alphas, risk.mean(axis=1), risk.std(axis=1, ddof=1), wins, np.median(chosen, axis=1)]
    table += [[f"{value:.4g}" for value in (variance, *row)] for row in zip(*columns, strict=True)]

axes[0, 0].set_ylabel("population risk")
axes[1, 0].set_ylabel("change from alpha 0, by teacher")
axes[0, 0].legend(title=f"{options.teachers} teachers", fontsize="small", title_fontsize="small")
figure.savefig(options.output / "teacher-student.png", dpi=100)
with (options.output / "teacher-student.csv").open("w") as file:
    csv.writer(file, lineterminator="\n").writerows(table)
