"""Shwartz-Ziv & Tishby on compression, and Saxe et al.'s answer."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from claims.judge import Case, Claim, Test, by_seed, judge

# Bits that I(X;T) must fall from its peak, and the training accuracy of a seed that counts.
COMPRESSED, FITTED = 0.5, 0.9


def claims(folder: Path) -> Iterator[Claim]:
    if not (folder / "classic-seeds.csv").exists():
        return
    table = pd.read_csv(folder / "classic-seeds.csv")
    of = functools.partial(by_seed, table)
    run = (
        f"[The classic plane](classic.png), {table.epoch.max():g} epochs. Seeds count if they "
        f"reach {FITTED:.0%} training accuracy."
    )
    fall = f"How far I(X;T) ends below its peak. A fall of {COMPRESSED} bits is compression."

    def judged(name: str, paper: str, values: Any, test: Test, network: str, **more: Any) -> Case:
        fitted = of("accuracy", network=network, estimator="bins").hidden_5.to_numpy() > FITTED
        return judge(name, paper, values, test, reached=fitted, seen="too few fit", **more)

    yield Claim(
        "With tanh, the last hidden layer compresses",
        f"{run} {fall}",
        [
            judged(
                estimator,
                "falls",
                of("fall", network="tanh", estimator=estimator).hidden_5,
                lambda bits: bits[0] > COMPRESSED,
                "tanh",
                control=estimator != "bins",
            )
            for estimator in ("bins", "adaptive bins")
        ],
    )
    yield Claim(
        "With ReLU, no hidden layer compresses",
        f"{run} {fall} By layer.",
        [
            judged(
                estimator,
                "no fall",
                of("fall", network="relu", estimator=estimator),
                lambda bits: bits.max() < COMPRESSED,
                "relu",
                control=estimator != "bins",
            )
            for estimator in ("bins", "adaptive bins")
        ],
    )
    yield Claim(
        "The gradients drift at first, and then diffuse",
        f"{run} The ratio of the gradient's mean to its spread over batches, averaged over the "
        "hidden layers: its greatest value, and its last.",
        [
            judged(
                network,
                "above 1, below 1",
                pd.concat(
                    [
                        of(f"{when}_ratio", network=network, estimator="bins").mean(axis=1)
                        for when in ("peak", "last")
                    ],
                    axis=1,
                ),
                lambda ratios: ratios[0] > 1 > ratios[1],
                network,
            )
            for network in ("tanh", "relu")
        ],
    )
