"""Asadi & Abbe's teacher and student. The Gaussian posteriors need float64."""

import functools
from typing import Any

import jax
import numpy as np

from common.options import Options
from jaxgibbs import networks, posterior

WIDTH, TEACHER_DEPTH, STUDENT_DEPTH, EXAMPLES = 10, 2, 4, 30
FRESH_INPUTS, DRAWS = 500, 8
teacher = networks.residual(TEACHER_DEPTH, weight_variance=0.1)
student = networks.residual(STUDENT_DEPTH, weight_variance=0)


def tasks_and_temperatures(options: Options, teachers: int) -> tuple[tuple, np.ndarray]:
    tasks = jax.jit(jax.vmap(draw_task))(jax.random.split(jax.random.key(0), teachers))
    return tasks, np.logspace(-9.5, -2.5, options.choose(29, quick=3))


def draw_examples(key: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """One teacher's training examples and then two sets of fresh ones, and a key for draws."""
    teacher_key, input_key, draw_key = jax.random.split(key, 3)
    x = jax.random.normal(input_key, (EXAMPLES + 2 * FRESH_INPUTS, WIDTH))
    return x, teacher.apply(teacher.init(teacher_key, x), x)["logits"], draw_key


def risks(key: jax.Array, post: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    """Of drawn students, on each of the two fresh sets."""
    drawn = posterior.sample(key, post, DRAWS)
    outputs = jax.vmap(student.apply, in_axes=(0, None))(drawn, x)["logits"]
    return ((outputs - y) ** 2).sum(axis=-1).mean(axis=0).reshape(2, -1).mean(axis=1)


def draw_task(key: jax.Array) -> tuple[posterior.Curvature, jax.Array, jax.Array, jax.Array]:
    """One teacher: the training loss, expanded at zero weights, and two sets of fresh data."""
    x, y, draw_key = draw_examples(key)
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
@functools.partial(jax.vmap, in_axes=(0, None, None, None))
def best_risk(
    task: tuple, temperatures: jax.Array, prior_variance: float | np.ndarray, alpha: float
) -> tuple[jax.Array, jax.Array]:
    """The risk on one fresh set at the temperature that is best on the other, and that one."""
    curvature, x, y, key = task

    def at(temperature: jax.Array) -> jax.Array:
        post = posterior.gibbs(
            curvature, prior_variance=prior_variance, temperature=temperature, alpha=alpha
        )
        return risks(key, post, x, y)

    for_choosing, for_reporting = jax.lax.map(at, temperatures).T
    best = for_choosing.argmin()
    return for_reporting[best], temperatures[best]
