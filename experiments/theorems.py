"""Asadi & Abbe's Theorems 1 to 6, each on random problems small enough for brute force."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import optimize, stats

from common import records
from common.options import parse
from jaxgibbs import bounds, discrete, gaussian, multiscale

jax.config.update("jax_enable_x64", True)

STATES, GRID = 24, np.linspace(-6, 6, 41)
CELLS = discrete.coarsening([np.arange(STATES) % 7, np.arange(7) % 3])
POINTS = np.stack(np.meshgrid(GRID, GRID, GRID, indexing="ij"), axis=-1)
BOUNDED = {"n": 10_000, "input_norm": 1.0, "target_norm": 1.0}
DEPTH = 3
WEIGHTS = np.linspace(-1, 1, 5) / DEPTH


def total_variation(log_p: jax.Array, log_q: jax.Array) -> float:
    p, q = (jax.nn.softmax(jnp.ravel(each)) for each in (log_p, log_q))
    return float(abs(p - q).sum() / 2)


@jax.jit
@jax.value_and_grad
def objective(
    log_p: jax.Array, energy: jax.Array, prior: jax.Array | None, temperatures: jax.Array
) -> jax.Array:
    if prior is None:
        regularizer = -multiscale.entropy(log_p, temperatures, CELLS)
    else:
        regularizer = multiscale.relative_entropy(log_p, prior, temperatures, CELLS)
    return discrete.mean_energy(log_p, energy) + regularizer


def minimum(*problem: np.ndarray | None) -> np.ndarray:
    """By descent over all distributions, which knows nothing of the paper's algorithms."""
    return optimize.minimize(objective, np.zeros(STATES), problem, "BFGS", jac=True, tol=1e-10).x


def distance_from_gaussian(rng: np.random.Generator, temperatures: np.ndarray) -> float:
    """Marginalize-Tilt on a fine grid, where any shape could come out, against the Gaussian."""
    root, linear = rng.normal(size=(3, 3)) / 2, rng.normal(size=3) / 2
    energy = ((POINTS @ root) ** 2).sum(axis=-1) / 2 - POINTS @ linear
    on_grid = multiscale.min_relative_entropy(
        energy, -(POINTS**2).sum(axis=-1), temperatures, discrete.decimation(energy.shape)
    )
    exact = multiscale.min_relative_entropy(
        gaussian.Quadratic(root @ root.T, linear),
        gaussian.from_covariance(np.zeros(3), np.full(3, 0.5)),
        temperatures,
        gaussian.decimation((1, 1, 1)),
    )
    density = gaussian.log_density(exact.distribution, POINTS.reshape(-1, 3))
    return total_variation(on_grid.distribution, density)


@jax.jit
def learned(losses: jax.Array, temperatures: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each set's mean loss, the posterior under a uniform prior, and its divergences."""
    scales, prior = discrete.decimation(losses.shape[1:]), jnp.zeros(losses.shape[1:])

    def of_set(loss: jax.Array) -> tuple[jax.Array, jax.Array]:
        log_p = multiscale.min_relative_entropy(loss, prior, temperatures, scales).distribution
        return jnp.exp(log_p), multiscale.kl_by_scale(log_p, prior, scales)

    return jax.vmap(of_set)(losses)


def risks_and_bounds(rng: np.random.Generator) -> dict[str, float]:
    """An example is one of two points, so a training set is known by how often it has the first."""
    (outputs, targets), chance, n = rng.uniform(-1, 1, (2, 2)), rng.uniform(0.2, 0.8), BOUNDED["n"]
    for weights in np.meshgrid(*[WEIGHTS] * DEPTH, indexing="ij"):
        outputs = outputs + np.tanh(weights[..., None] * outputs)
    of_first, of_second = np.moveaxis((outputs - targets) ** 2, -1, 0)
    counts = np.arange(n + 1)
    sets = stats.binom.pmf(counts, n, chance)
    training = np.multiply.outer(counts / n, of_first - of_second) + of_second
    population = chance * of_first + (1 - chance) * of_second
    # The comparator is on the best weights alone.
    its_kls = np.log(len(WEIGHTS)) * np.arange(DEPTH, 0, -1)
    posteriors, kls = map(
        np.asarray, learned(training, bounds.optimal_temperatures(its_kls, **BOUNDED))
    )

    def mean(risks: np.ndarray) -> float:
        return sets @ (posteriors * risks).reshape(n + 1, -1).sum(axis=1)

    return {
        "gap": mean(population - training),
        "gap_bound": float(bounds.generalization_gap(sets @ kls, **BOUNDED)),
        "excess": mean(population) - population.min(),
        "excess_bound": float(bounds.excess_risk(its_kls, **BOUNDED)),
    }


def trial(seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    (energy, prior), temperatures = rng.normal(size=(2, STATES)), rng.uniform(0.5, 2, size=3)
    first = multiscale.max_entropy(energy, temperatures, CELLS).distribution
    second = multiscale.min_relative_entropy(energy, prior, temperatures, CELLS).distribution
    # Six layers of four values each, with a random prior and a comparator on one state.
    layers = rng.normal(size=(4,) * 6)
    comparator = np.where(np.arange(layers.size) == rng.integers(layers.size), 0, -np.inf)
    scales = discrete.decimation(layers.shape)
    kls = multiscale.kl_by_scale(comparator.reshape(layers.shape), layers, scales)
    return {
        "seed": seed,
        "algorithm_1": total_variation(first, minimum(energy, None, temperatures)),
        "algorithm_2": total_variation(second, minimum(energy, prior, temperatures)),
        "gaussian": distance_from_gaussian(rng, temperatures),
        "multiscale_bound": float(bounds.excess_risk(kls, **BOUNDED)),
        "single_scale_bound": float(bounds.single_scale(kls[0], **BOUNDED)),
        "hoeffding_bound": float(bounds.hoeffding(kls[0], **BOUNDED)),
        **risks_and_bounds(rng),
    }


options = parse(__doc__)
trials = [trial(seed) for seed in range(options.size(paper=(50, 0)).seeds)]
records.save_table(options, "theorems", pd.DataFrame(trials))
