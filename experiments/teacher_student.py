"""Asadi & Abbe's Figures 1 and 2: a student's risk against alpha.

One control is a wide prior. The other is alpha 0 under the narrowed prior that has the same mean.
"""

import functools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from rich.progress import track

from common import records
from common.options import parse
from jaxgibbs import networks, posterior

jax.config.update("jax_enable_x64", True)

WIDTH, TEACHER_DEPTH, STUDENT_DEPTH, EXAMPLES = 10, 2, 4, 30
FRESH_INPUTS, DRAWS = 500, 8
PRIORS = {"Figure 1": 5e-5, "Figure 2": 5e-4, "control": 5e-2}

options = parse(__doc__)
teachers = options.size(paper=(50, 0)).seeds
teacher = networks.residual(TEACHER_DEPTH, weight_variance=0.1)
student = networks.residual(STUDENT_DEPTH, weight_variance=0)
alphas = np.linspace(0, 1, options.choose(21, quick=3))
temperatures = np.logspace(-9.5, -2.5, options.choose(29, quick=3))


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
def best_risk(task: tuple, prior_variance: np.ndarray, alpha: float) -> tuple[jax.Array, jax.Array]:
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


def narrowed(variance: float, alpha: float) -> np.ndarray:
    """For each layer. At alpha 1 the earlier ones would be 0, which a prior cannot be."""
    return variance * np.maximum((1 - alpha) ** np.arange(STUDENT_DEPTH)[::-1], 1e-9)


tasks = jax.jit(jax.vmap(draw_task))(jax.random.split(jax.random.key(0), teachers))
figure, axes = plt.subplots(2, 3, figsize=(12, 6), sharex=True, layout="constrained")
tables = []
for (title, variance), (top, bottom) in zip(PRIORS.items(), axes.T, strict=True):
    results = [
        [
            *best_risk(tasks, narrowed(variance, 0), alpha),
            best_risk(tasks, narrowed(variance, alpha), 0 * alpha)[0],
        ]
        for alpha in track(alphas, title)
    ]
    risk, chosen, control = np.stack(results, axis=1)  # each over (alpha, teacher)
    for ax, values in [(top, risk), (bottom, risk - risk[0])]:
        ax.plot(alphas, values.mean(axis=1), marker="o", markersize=3, label="mean")
        band = np.percentile(values, [10, 90], axis=1)
        ax.fill_between(alphas, *band, alpha=0.2, linewidth=0, label="10th to 90th percentile")
    for ax, values in [(top, control), (bottom, control - risk[0])]:
        ax.plot(alphas, values.mean(axis=1), "--", label="alpha 0, with the narrowed prior")
    top.set_title(f"{title}: prior variance {variance:g}")
    bottom.axhline(0, color="gray", linewidth=0.8)
    bottom.set_xlabel("alpha")
    columns = {
        "prior_variance": variance,
        "alpha": alphas,
        "risk_mean": risk.mean(axis=1),
        "risk_sd": risk.std(axis=1, ddof=1),
        "beats_both_ends": (risk < risk[[0, -1]].min(axis=0)).sum(axis=1),
        "narrowed_mean": control.mean(axis=1),
        "beats_narrowed": (risk < control).sum(axis=1),
        "gap_half_width": [records.half_width(each) for each in risk - control],
        "temperature_median": np.median(chosen, axis=1),
        "teachers": teachers,
    }
    tables.append(pd.DataFrame(columns))

axes[0, 0].set_ylabel("population risk")
axes[1, 0].set_ylabel("change from alpha 0, by teacher")
records.share_legend(figure, axes[0])
records.save_figure(options, "teacher-student", figure, "Risk by alpha", f"{teachers} teachers")
records.save_table(options, "teacher-student", pd.concat(tables))
