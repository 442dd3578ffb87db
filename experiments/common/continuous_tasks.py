"""The 40 tasks of Czyż et al., "Beyond Normal" (2023), generated from their descriptions.

A transformed task maps each side one to one, so it has the mutual information of its base.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

Map = Callable[[np.ndarray], np.ndarray]


class Task(NamedTuple):
    nats: float
    sample: Callable[[np.random.Generator, int], list[np.ndarray]]

    def mapped(self, of_a: Map, of_b: Map | None = None) -> "Task":
        def sample(rng: np.random.Generator, count: int) -> list[np.ndarray]:
            a, b = self.sample(rng, count)
            return [of_a(a), (of_b or of_a)(b)]

        return Task(self.nats, sample)


def normal(covariance: np.ndarray) -> Task:
    side = len(covariance) // 2
    blocks = covariance[:side, :side], covariance[side:, side:], covariance
    of_a, of_b, of_both = (np.linalg.slogdet(block)[1] for block in blocks)
    root = np.linalg.cholesky(covariance)
    return Task(
        (of_a + of_b - of_both) / 2,
        lambda rng, count: np.hsplit(rng.normal(size=(count, 2 * side)) @ root.T, 2),
    )


def dense(side: int, correlation: float = 0.5) -> Task:
    return normal(correlation + (1 - correlation) * np.eye(2 * side))


def two_pairs(side: int) -> Task:
    cross = np.diag(0.8 * (np.arange(side) < 2))
    return normal(np.block([[np.eye(side), cross], [cross, np.eye(side)]]))


def student(side: int, degrees: int) -> Task:
    def term(total: int) -> float:
        return special.gammaln(total / 2) - total / 2 * special.digamma(total / 2)

    def sample(rng: np.random.Generator, count: int) -> list[np.ndarray]:
        scales = np.sqrt(degrees / rng.chisquare(degrees, (count, 1)))
        return np.hsplit(scales * rng.normal(size=(count, 2 * side)), 2)

    return Task(term(degrees) + term(degrees + 2 * side) - 2 * term(degrees + side), sample)


def additive(half_width: float) -> Task:
    def sample(rng: np.random.Generator, count: int) -> list[np.ndarray]:
        a = rng.uniform(size=(count, 1))
        return [a, a + rng.uniform(-half_width, half_width, a.shape)]

    narrow = half_width <= 0.5
    return Task(half_width - np.log(2 * half_width) if narrow else 1 / (4 * half_width), sample)


def bimodal(share: float, first: float, second: float) -> Map:
    """From a standard normal to a mixture of two, with these means."""
    grid = np.linspace(first - 8, second + 8, 100_001)
    levels = share * special.ndtr(grid - first) + (1 - share) * special.ndtr(grid - second)
    return lambda x: np.interp(special.ndtr(x), levels, grid)


def wiggly(*waves: tuple[float, float, float]) -> Map:
    return lambda x: x + sum(size * np.sin(rate * x + phase) for size, rate, phase in waves)


def half_cube(x: np.ndarray) -> np.ndarray:
    return x * np.sqrt(abs(x))


def swiss_roll(x: np.ndarray) -> np.ndarray:
    angle = 1.5 * np.pi * (1 + 2 * x)
    return np.hstack([angle * np.cos(angle), angle * np.sin(angle)]) / 21


def spiral(first: int) -> Map:
    """Turns a coordinate and the next by the squared norm over the dimension."""

    def turned(x: np.ndarray) -> np.ndarray:
        plane = (x[:, first] + 1j * x[:, first + 1]) * np.exp(1j * (x**2).mean(axis=1))
        return np.column_stack([x[:, :first], plane.real, plane.imag, x[:, first + 2 :]])

    return turned


def tasks() -> dict[str, Task]:
    pair = dense(1, 0.75)
    found = {
        "normal 1": pair,
        "normal CDF 1": pair.mapped(special.ndtr),
        "bimodal 1": pair.mapped(bimodal(0.3, 0, 5), bimodal(0.5, -1, 3)),
        "wiggly 1": pair.mapped(
            wiggly((0.4, 1, 0), (0.2, 1.7, 1), (0.03, 3.3, -2.5)),
            wiggly((-0.4, 0.4, 0), (0.17, 1.3, 3.5), (0.02, 4.3, -2.5)),
        ),
        "half-cube 1": pair.mapped(half_cube),
        "Swiss roll": pair.mapped(special.ndtr).mapped(swiss_roll, np.asarray),
        **{f"additive {width}": additive(width) for width in (0.1, 0.75)},
        **{f"dense {side}": dense(side) for side in (2, 3, 5, 25, 50)},
        **{f"two pairs {side}": two_pairs(side) for side in (2, 3, 5, 25)},
    }
    for side in (3, 5, 25):
        base, uniform = two_pairs(side), two_pairs(side).mapped(special.ndtr)
        found[f"normal CDF {side}"] = uniform
        found[f"half-cube {side}"] = base.mapped(half_cube)
        found[f"spiral {side}"] = base.mapped(spiral(0), spiral(1))
        found[f"CDF then spiral {side}"] = uniform.mapped(spiral(0), spiral(1))
    for side, degrees in [(1, 1), (2, 1), (2, 2), (3, 2), (3, 3), (5, 2), (5, 3)]:
        found[f"Student {side} with {degrees} degrees"] = student(side, degrees)
    for side, degrees in [(1, 1), (2, 1), (3, 2), (5, 2)]:
        found[f"asinh {side} with {degrees} degrees"] = student(side, degrees).mapped(np.arcsinh)
    return found
