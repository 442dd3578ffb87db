"""From each seed's numbers to a verdict, by one rule for all claims."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

HOLDS, IN_PART, FAILS, UNTESTED = "holds", "holds in part", "does not hold", "not tested"
CLOSE, NEAR_ZERO, TIE, ZERO_LOSS, CORRELATED = 0.05, 0.1, 0.01, 0.01, 0.5
RULE = f"""\
| verdict | rule |
| --- | --- |
| {HOLDS} | At least 90% of the seeds agree. |
| {IN_PART} | At least half agree, or their mean does, since the paper reports means. |
| {FAILS} | Neither. |
| {UNTESTED} | Fewer than half reached the claim's condition. Otherwise only those that did count. |

A value agrees within {CLOSE}, and is near 0 below {NEAR_ZERO} bits. In an ordering, {TIE} bits is a
tie. The loss is zero below {ZERO_LOSS} nats. A correlation over settings must pass
{CORRELATED}, since noise alone would make it positive half of the time."""

Test = Callable[[np.ndarray], Any]


class Case(NamedTuple):
    """One row of a claim's table. A control is ours, and does not count towards the claim."""

    name: str
    paper: str
    ours: str
    agreeing: str
    verdict: str
    control: bool = False


class Claim(NamedTuple):
    title: str
    text: str
    cases: list[Case]

    @property
    def verdicts(self) -> list[str]:
        return [case.verdict for case in self.cases if not case.control]

    @property
    def checks_differ(self) -> bool:
        return any(case.control and case.verdict not in self.verdicts for case in self.cases)

    @property
    def verdict(self) -> str:
        tested = set(self.verdicts) - {UNTESTED}
        return IN_PART if len(tested) > 1 else tested.pop() if tested else UNTESTED


def verdict(agreeing: int, seeds: int, mean_agrees: bool) -> tuple[str, str]:
    """Who agrees, in words, and what follows from that."""
    share = f"{agreeing} of {seeds}"
    if 10 * agreeing >= 9 * seeds:
        return share, HOLDS
    if mean_agrees:
        return f"{share}, and the mean", IN_PART
    return share, IN_PART if 2 * agreeing >= seeds else FAILS


def judge(
    name: str,
    paper: str,
    values: Any,
    test: Test,
    *,
    reached: Any = True,
    seen: str = "",
    digits: str = ".2f",
    control: bool = False,
) -> Case:
    """Judges `values`, one row for each seed.

    Args:
        reached: which seeds met the claim's condition.
        seen: what is said of that condition if too few did.
    """
    values = np.asarray(values, float).reshape(len(values), -1)
    counted = values[np.broadcast_to(reached, len(values))]
    tested = 2 * len(counted) >= len(values)
    shown = counted if tested else values
    ours = ", ".join(spread(column, digits) for column in shown.T)
    agreeing = sum(bool(test(row)) for row in shown)
    share, found = verdict(agreeing, len(shown), bool(test(shown.mean(axis=0))))
    if not tested:
        return Case(name, paper, f"{ours}; {seen}", share, UNTESTED, control)
    return Case(name, paper, ours, share, found, control)


def spread(values: np.ndarray, digits: str = ".2f") -> str:
    mean = f"{np.mean(values):z{digits}}"
    return mean if len(values) == 1 else f"{mean} ± {np.std(values, ddof=1):{digits}}"


def by_seed(table: pd.DataFrame, column: str, across: str = "layer", **where: Any) -> pd.DataFrame:
    """Seeds by the labels of `across`, in the table's order. At the last epoch, unless told."""
    for name, value in where.items():
        table = table[table[name] == value]
    if "reading" not in where:
        table = table[table.epoch == table.epoch.max()]
    return table.pivot(index="seed", columns=across, values=column)[table[across].unique()]


def zero_loss(table: pd.DataFrame, **where: Any) -> dict[str, Any]:
    """The options of `judge` for a claim that is made once the loss is zero."""
    loss = by_seed(table, "loss", **where).iloc[:, 0].to_numpy()
    return {"reached": loss < ZERO_LOSS, "seen": f"loss {spread(loss, '.3f')}"}


def close_to(paper: float | Sequence[float], within: float = CLOSE) -> Test:
    return lambda values: (abs(values - paper) <= within).all()


def near_zero(values: np.ndarray) -> bool:
    return bool((values < NEAR_ZERO).all())


def correlated(values: np.ndarray) -> bool:
    return bool((values > CORRELATED).all())


def never_falls(values: np.ndarray) -> bool:
    return bool((np.diff(values) >= -TIE).all())


def never_rises(values: np.ndarray) -> bool:
    return never_falls(-values)
