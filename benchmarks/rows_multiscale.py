"""The multiscale solvers in float32, with the free energy and every check."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import with_jax
from jaxgibbs import discrete, gaussian, multiscale
from row import Options, Row, Way, in_torch, jitted

DEPTH, ALPHA = 8, 0.5


def solve(*problem: Any) -> tuple[Any, jax.Array]:
    solution = multiscale.min_relative_entropy(*problem)
    return solution.distribution, solution.free_energy


def quadratic(size: int) -> tuple[np.ndarray, np.ndarray]:
    """A Hessian and a linear term."""
    jacobian = np.random.default_rng(0).standard_normal((256, size), np.float32) / 16
    return jacobian.T @ jacobian + np.eye(size, dtype=np.float32), jacobian[0]


def gaussian_row(options: Options) -> Row:
    size = options.choose(cpu=4096, accelerator=16_384, tiny=64)
    on_host, linear = quadratic(size)
    hessian, prior = jnp.asarray(on_host), gaussian.from_covariance(jnp.zeros(size), 1.0)

    def ours(depth: int) -> Any:
        scales = gaussian.decimation([size // depth] * depth)
        energy = gaussian.Quadratic(hessian, linear)
        return jitted(solve, energy, prior, multiscale.schedule(1.0, ALPHA, depth), scales)

    literal = functools.partial(with_jax.literal_tilt, depth=DEPTH, alpha=ALPHA)
    others = {
        "the paper's steps in JAX": Way(lambda: jitted(literal, hessian)),
        "jaxgibbs at 32 scales": Way(lambda: ours(32), peer=False),
        "one Cholesky in JAX": Way(lambda: jitted(jnp.linalg.cholesky, hessian), peer=False),
        "one Cholesky in PyTorch": Way(in_torch("cholesky", on_host), peer=False),
    }
    work = f"{size:,} dimensions, {DEPTH} scales"
    return Row(work, size**3 / 3, 2 * on_host.nbytes, ours(DEPTH), others)


def discrete_row(uneven: bool, options: Options) -> Row:
    states = options.choose(cpu=10**7, accelerator=10**7, tiny=10**4)
    rng, sizes = np.random.default_rng(0), [states // 10**scale for scale in range(4)]
    energy, log_prior = rng.standard_normal((2, states), np.float32)
    scales = discrete.decimation((states // 10_000, 10, 10, 10, 10))
    if uneven:
        scales = discrete.coarsening([rng.permutation(size) ** 2 // (10 * size) for size in sizes])
    ours = jitted(solve, energy, log_prior, multiscale.schedule(1.0, ALPHA, 5), scales)
    plain = functools.partial(jitted, lambda f, q: jax.nn.log_softmax(q - f), energy, log_prior)
    others = {"one scale, by log_softmax": Way(plain, peer=False)}
    return Row(f"{states:,} states, 5 scales", 0, 3 * energy.nbytes, ours, others)


ROWS = {
    "gaussian": gaussian_row,
    "discrete": functools.partial(discrete_row, False),
    "discrete-uneven": functools.partial(discrete_row, True),
}
