"""A cold 4 x 4 Ising lattice, whose block spins are kept uncertain by a multiscale entropy.

All 65,536 states are enumerated, so the answer is exact.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np

from common import records
from common.options import parse
from jaxgibbs import discrete, multiscale

TEMPERATURE, ALPHAS_SHOWN, DRAWS = 1.5, (0.0, 0.3, 0.6, 0.9), 8
SCALES = ("16 spins", "4 block spins", "their sum")

options = parse(__doc__)
spins = 2 * np.indices((2,) * 16).reshape(16, -1).T.reshape(-1, 4, 4) - 1
energy = -sum((spins * np.roll(spins, 1, axis)).sum(axis=(1, 2)) for axis in (1, 2))
# A block spin is the majority of its 2 x 2 block. The block's first spin breaks a tie.
blocks = 2 * spins.reshape(-1, 2, 2, 2, 2).sum(axis=(2, 4)) + spins[:, ::2, ::2] > 0
pattern_of_state = blocks.reshape(-1, 4) @ [8, 4, 2, 1]
scales = discrete.coarsening([pattern_of_state, np.bitwise_count(np.arange(16))])


def summarize(log_p: jax.Array, energy: jax.Array) -> tuple[jax.Array, jax.Array]:
    return discrete.mean_energy(log_p, energy), multiscale.entropy_by_scale(log_p, scales)


def solve(
    alpha: jax.Array, energy: jax.Array, scales: discrete.Scales
) -> tuple[jax.Array, tuple, tuple]:
    """The multiscale answer, and the ordinary Gibbs distribution of the same mean energy."""
    schedule = multiscale.schedule(TEMPERATURE, alpha, scales.depth)
    log_p = multiscale.max_entropy(energy, schedule, scales).distribution
    ours = summarize(log_p, energy)
    ordinary = multiscale.max_entropy(energy, [TEMPERATURE, 0, 0], scales, mean_energy=ours[0])
    return log_p, ours, summarize(ordinary.distribution, energy)


alphas = np.linspace(0, 1, 21)
solve_each = jax.jit(jax.vmap(solve, in_axes=(0, None, None)))
log_ps, (mean_energies, entropies), (_, ordinary_entropies) = solve_each(alphas, energy, scales)

figure = plt.figure(figsize=(11, 3.9), layout="constrained")
left, right = figure.subfigures(1, 2)
ax = left.subplots()
for scale, name in enumerate(SCALES):
    ax.plot(alphas, entropies[:, scale], color=f"C{scale}", label=name)
    ax.plot(alphas, ordinary_entropies[:, scale], color=f"C{scale}", linestyle=":")
ax.plot([], [], color="gray", linestyle=":", label="ordinary Gibbs, same mean energy")
ax.set(xlabel="alpha", ylabel="entropy (nats)", title=f"Entropy by scale, at s₁ = {TEMPERATURE}")
ax.legend(fontsize="small")
right.suptitle("Draws")
for alpha, row in zip(ALPHAS_SHOWN, right.subplots(len(ALPHAS_SHOWN), DRAWS), strict=True):
    index = abs(alphas - alpha).argmin()
    states = discrete.sample(jax.random.fold_in(jax.random.key(0), index), log_ps[index], DRAWS)
    for ax, lattice in zip(row, spins[states], strict=True):
        ax.imshow(lattice, cmap="gray", vmin=-1.4, vmax=1.1)
        ax.set(xticks=[], yticks=[])
    row[0].set_ylabel(f"alpha {alpha:g}", fontsize="small")
records.save_figure(options, "ising", figure, "Block spins on a 4 x 4 lattice", "exact")

names = [
    f"{kind}_{scale}" for kind in ("entropy", "ordinary") for scale in ("spins", "blocks", "sum")
]
table = np.column_stack([alphas, mean_energies, entropies, ordinary_entropies])
header = ",".join(["alpha", "mean_energy", *names])
np.savetxt(options.output / "ising.csv", table, "%.3f", ",", header=header, comments="")
