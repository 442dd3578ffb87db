"""Finding the best of a grid of settings, without trying them all."""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

# A longer list is first visited at about this many places.
_COARSE_PLACES = 9
# A loss that is higher by this share is clearly worse.
_CLEARLY = 0.02


class Trial(NamedTuple):
    """One setting that `tune` tried, with its score.

    Attributes:
        prior_variance: the variance of the prior on each weight.
        temperature: the temperature of the finest scale.
        alpha: each coarser scale's share of the temperatures, as in `multiscale.schedule`.
        loss: the mean negative log-likelihood of the validation data, or the negative log evidence,
            in nats. It is NaN if the setting was refused.
    """

    prior_variance: float
    temperature: float
    alpha: float
    loss: float


class Grids(NamedTuple):
    """Each in rising order."""

    variances: list[float]
    temperatures: list[float]
    alphas: list[float]

    def corner(self, end: int) -> Trial:
        return Trial(self.variances[end], self.temperatures[end], self.alphas[end], math.nan)

    def edges(self, best: Trial) -> list[str]:
        """Says where a better setting may lie beyond the grids. Alpha has nothing beyond 0 or 1."""
        names = "prior_variances", "temperatures", "alphas"
        return [
            f"{value:.3g} is the {'least' if value == grid[0] else 'greatest'} of {name}, so give "
            f"a wider grid as {name}= if you want to look further"
            for name, grid, value in zip(names, self, best, strict=False)
            if len(grid) > 1
            and value in (grid[0], grid[-1])
            and not (name == "alphas" and value in (0, 1))
        ]


def rank(trial: Trial) -> tuple[bool, float]:
    return (True, 0) if math.isnan(trial.loss) else (False, trial.loss)


def search(best_of: Callable[[list[Trial]], Trial], grids: Grids, *, dear: bool) -> list[Trial]:
    """`dear` is for solves that take far longer under a wider prior."""
    variances, temperatures, alphas = grids
    by_ratio = collections.defaultdict(list)
    for variance in variances:
        for temperature in temperatures:
            by_ratio[round(math.log(variance / temperature), 6)].append((variance, temperature))
    ratios = sorted(by_ratio)
    stride, tried = math.ceil(len(ratios) / _COARSE_PLACES), {}

    def rank_at(alpha: float, place: int) -> tuple[bool, float]:
        if (alpha, place) not in tried:
            settings = by_ratio[ratios[place]]
            tried[alpha, place] = best_of([Trial(*each, alpha, math.nan) for each in settings])
        return rank(tried[alpha, place])

    place = 0
    for alpha in alphas:
        rank_of = functools.partial(rank_at, alpha)
        if stride == 1:
            place = min(range(len(ratios)), key=rank_of)
        elif alpha == alphas[0]:
            place = _scan(rank_of, len(ratios), stride, dear)
        place = _descend(rank_of, len(ratios), place)
    return sorted(tried.values(), key=rank)


def refused_beside(trials: list[Trial]) -> list[Trial]:
    """The best trial's neighbours, in prior variance over temperature, that were refused."""
    best = trials[0]
    alike = [each for each in trials if each.alpha == best.alpha]
    alike.sort(key=lambda each: each.prior_variance / each.temperature)
    place = next(place for place, each in enumerate(alike) if each is best)
    return [each for each in alike[max(place - 1, 0) : place + 2] if math.isnan(each.loss)]


def least(rank_of: Callable[[int], Any], length: int) -> int:
    """The best place in a short list, or a best one nearby after a coarse look at a longer list."""
    stride = math.ceil(length / 4)
    return _descend(rank_of, length, min(range(0, length, stride), key=rank_of))


def _scan(rank_of: Callable[[int], Any], length: int, stride: int, dear: bool) -> int:
    """From the narrowest prior, until two steps are worse, or if `dear` one is clearly worse."""
    best = 0
    for place in range(0, length, stride):
        if rank_of(place) <= rank_of(best):
            best = place
            continue
        (refused, loss), least = rank_of(place), rank_of(best)[1]
        if place - best >= 2 * stride or (
            dear and (refused or loss - least > _CLEARLY * abs(least))
        ):
            break
    return best


def _descend(rank_of: Callable[[int], Any], length: int, place: int) -> int:
    while True:
        near = [each for each in (place, place - 1, place + 1) if 0 <= each < length]
        if (best := min(near, key=rank_of)) == place:
            return place
        place = best
