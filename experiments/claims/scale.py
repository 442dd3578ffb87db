"""Which of Lan & Barner's findings on MLP4 survive once the layers' scale is taken out."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from claims.judge import TIE, Case, Claim, Test, by_seed, judge, never_falls, never_rises

_MEASURES = {"gibbs": "at temperature 1", "scale-free": "with the spread as temperature"}


def claims(folder: Path) -> Iterator[Claim]:
    table = pd.read_csv(folder / "scale-seeds.csv")
    run = f"[MLP4 on MNIST](scale.png), after {table.epoch.max():g} epochs."
    of = functools.partial(by_seed, table)

    def cases(paper: str, values: Callable[..., Any], test: Test) -> list[Case]:
        return [
            judge(words, paper, values(estimator=name), test, control=name == "gibbs")
            for name, words in _MEASURES.items()
        ]

    def start_and_end(estimator: str) -> np.ndarray:
        ends = of("i_x", estimator=estimator, epoch=0), of("i_x", estimator=estimator)
        return np.column_stack([each.hidden_1 for each in ends])

    def greatest_rises(estimator: str) -> np.ndarray:
        return np.stack(
            [np.diff(of(q, estimator=estimator)).max(axis=1) for q in ("i_x", "i_y")], 1
        )

    yield Claim(
        "Without scale, I(X;F1) rises through training",
        f"{run} Before training, and at the end.",
        cases("rises", start_and_end, lambda bits: bits[1] > bits[0] + TIE),
    )
    yield Claim(
        "Without scale, I(Y;F) rises with depth",
        f"{run} By layer.",
        cases("rises", functools.partial(of, "i_y"), never_falls),
    )
    yield Claim(
        "Without scale, I(Xbar;F) falls with depth",
        f"{run} By layer.",
        cases("falls", functools.partial(of, "i_xbar"), never_rises),
    )
    yield Claim(
        "Without scale, the data-processing inequalities fail",
        f"{run} The greatest rise from one layer to the next, of I(X;F) and of I(Y;F).",
        cases("both rise", greatest_rises, lambda bits: bits.min() > TIE),
    )
    probed = {
        split: of(column, estimator="gibbs")
        for split, column in [("training", "probe_i_y"), ("test", "test_probe_i_y")]
    }
    yield Claim(
        "The last layer knows more of the label than the first",
        f"{run} A linear probe's bound on I(Y;T), by layer. The network itself has seen the labels "
        "of the training images.",
        [
            judge(f"on {split} images", "rises", bits, lambda b: b[-1] > b[0] + TIE, digits=".3f")
            for split, bits in probed.items()
        ],
    )
