"""Times the multiscale solvers beside the price of an ordinary Gibbs distribution.

Prints two Markdown tables. Every input is float32, and every row's times come from one run.
"""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from jaxgibbs import discrete, gaussian, multiscale
from timing import best_times, compiled, print_header

LITERAL_DEPTH, VARIANCE, ALPHA = 8, 1.0, 0.5


def solve(*problem: Any) -> tuple[Any, jax.Array]:
    solution = multiscale.min_relative_entropy(*problem)
    return solution.distribution, solution.free_energy


def literal(hessian: jax.Array) -> jax.Array:
    """The paper's steps for the precision alone: invert, marginalise, invert, mix."""
    size = len(hessian)
    precision = answer = hessian + jnp.eye(size) / VARIANCE
    for kept in range(size - size // LITERAL_DEPTH, 0, -size // LITERAL_DEPTH):
        marginal = jnp.linalg.inv(jnp.linalg.inv(precision)[:kept, :kept])
        precision = (1 - ALPHA) * marginal + ALPHA * jnp.eye(kept) / VARIANCE
        answer = answer.at[:kept, :kept].add(precision - marginal)
    return answer


def gaussian_row(size: int, depths: list[int], repeats: int, with_literal: bool) -> str:
    rng = np.random.default_rng(0)
    jacobian = rng.normal(size=(256, size)).astype(np.float32) / 16
    on_host = jacobian.T @ jacobian + np.eye(size, dtype=np.float32)
    hessian = jnp.asarray(on_host)
    energy = gaussian.Quadratic(hessian, jnp.asarray(jacobian[0]))
    prior = gaussian.from_covariance(jnp.zeros(size), VARIANCE)
    schedules = [multiscale.schedule(1.0, ALPHA, depth) for depth in depths]
    scales = [gaussian.decimation([size // depth] * depth) for depth in depths]
    solvers, seconds, held = zip(
        *(compiled(solve, energy, prior, *pair) for pair in zip(schedules, scales, strict=True)),
        strict=True,
    )
    jobs = [
        functools.partial(scipy.linalg.lapack.spotrf, on_host.T, lower=True, clean=False),
        compiled(jnp.linalg.cholesky, hessian)[0],
        *solvers,
    ]
    lapack, cholesky, *ours = best_times(jobs, repeats)
    slow = f"{best_times([compiled(literal, hessian)[0]], 1)[0]:,.0f}" if with_literal else ""
    times = " | ".join(f"{each:,.1f}" for each in (lapack, cholesky, *ours))
    ratios = f"{max(ours) / cholesky:.2f} | {max(ours) / lapack:.2f}"
    rest = f"{max(held) / hessian.nbytes:.1f} | {max(seconds):.1f} | {slow}"
    return f"| {size:,} | {times} | {ratios} | {rest} |"


def discrete_rows(states: int, repeats: int) -> list[str]:
    rng, shape = np.random.default_rng(0), (states // 10_000, 10, 10, 10, 10)
    energy, log_prior = jnp.asarray(rng.normal(size=(2, states)), jnp.float32)
    sizes = [states // 10**scale for scale in range(5)]
    maps = [rng.permutation(size) ** 2 // (10 * size) for size in sizes[:-1]]
    kinds = {"decimation": discrete.decimation(shape), "uneven cells": discrete.coarsening(maps)}
    softmax = compiled(lambda f, log_q: jax.nn.log_softmax(log_q - f), energy, log_prior)[0]
    rows = []
    for name, scales in kinds.items():
        schedule = multiscale.schedule(1.0, ALPHA, scales.depth)
        solver, seconds, held = compiled(solve, energy, log_prior, schedule, scales)
        ordinary, ours = best_times([softmax, solver], repeats)
        per_state = f"{1e6 * ours / states:.0f} | {held / states:.0f}"
        rows.append(
            f"| {name} | {states:,} | {ordinary:.1f} | {ours:,.1f} | {per_state} | {seconds:.1f} |"
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[512, 1024, 2048, 4096, 8192])
    parser.add_argument("--depths", type=int, nargs="+", default=[2, 8, 32])
    parser.add_argument("--literal-up-to", type=int, default=4096, help="its largest size")
    parser.add_argument("--states", type=int, nargs="+", default=[10**6, 3 * 10**6, 10**7])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    print_header(
        "P",
        "LAPACK (ms)",
        "JAX Cholesky (ms)",
        *(f"depth {depth} (ms)" for depth in options.depths),
        "slowest / JAX",
        "slowest / LAPACK",
        "matrices held",
        "compile (s)",
        f"literal, depth {LITERAL_DEPTH} (ms)",
    )
    for size in options.sizes:
        with_literal = size <= options.literal_up_to
        print(gaussian_row(size, options.depths, options.repeats, with_literal), flush=True)
    print_header(
        "scales",
        "states",
        "softmax (ms)",
        "solver (ms)",
        "ns a state",
        "bytes a state",
        "compile (s)",
    )
    rows = [discrete_rows(states, options.repeats) for states in options.states]
    print("\n".join(row for kind in zip(*rows, strict=True) for row in kind))


if __name__ == "__main__":
    main()
