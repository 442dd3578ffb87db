"""Lan & Barner on I(Xbar;F1) as a measure of generalisation."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from claims.judge import FAILS, HOLDS, TIE, Case, Claim, by_seed, correlated, judge

_DATA = {"mnist": "MNIST", "fashion_mnist": "Fashion-MNIST"}
_FIGURES = "Figures [13](mnist-generalization.png) and [16](fashion_mnist-generalization.png)."


def _across_settings(name: str, table: pd.DataFrame, varied: str, reading: str) -> Case:
    i_xbar, test, fit = (
        by_seed(table, column, "value", varied=varied, reading=reading).dropna().to_numpy()
        for column in ("i_xbar", "test_accuracy", "accuracy")
    )
    return judge(
        name,
        "positive",
        stats.pearsonr(i_xbar, test, axis=1).statistic,
        correlated,
        reached=reading != "best fit" or (fit == 1).all(axis=1),
        seen=f"{(fit == 1).sum()} of {fit.size} runs fitted, the worst {fit.min():.1%}",
    )


def _across_seeds(name: str, table: pd.DataFrame) -> Case:
    rows = table[(table.varied == "seeds") & (table.reading == "equal steps")]
    found = stats.pearsonr(rows.i_xbar, rows.test_accuracy)
    low, high = found.confidence_interval()
    ours = f"{found.statistic:.2f}, from {low:.2f} to {high:.2f}"
    return Case(name, "", ours, f"{len(rows)} pooled", HOLDS if low > 0 else FAILS)


def _random_labels(name: str, table: pd.DataFrame, reading: str) -> Case:
    count = table.value[table.varied == "random-labels"].iloc[0]
    true, random, fit = (
        by_seed(table, column, "value", varied=varied, reading=reading)[count]
        for column, varied in [
            ("i_xbar", "examples"),
            ("i_xbar", "random-labels"),
            ("accuracy", "random-labels"),
        ]
    )
    return judge(
        f"{name}, {reading}",
        "",
        np.stack([true, random], axis=1),
        lambda bits: bits[0] > bits[1] + TIE,
        reached=reading != "best fit" or fit == 1,
        seen=f"random labels fitted to {fit.mean():.1%}",
    )


def _tables(folder: Path) -> dict[str, pd.DataFrame]:
    return {name: pd.read_csv(folder / f"{key}-generalization.csv") for key, name in _DATA.items()}


def claims(folder: Path) -> Iterator[Claim]:
    tables = _tables(folder)
    method = (
        f"{_FIGURES} Each seed's correlation over the settings, with every network read when it is "
        "first measured at 100% training accuracy, or else at its best."
    )
    by_width, by_examples = (
        [_across_settings(name, table, varied, "best fit") for name, table in tables.items()]
        for varied in ("width", "examples")
    )
    narrow = [
        _across_settings(f"{name}, below 512", table[table.value < 512], "width", "best fit")
        for name, table in tables.items()
    ]
    yield Claim(
        "I(Xbar;F1) tracks test accuracy as the width varies",
        f"{method} The checks leave out the wide networks, whose runs may be shorter.",
        by_width + [case._replace(control=True) for case in narrow],
    )
    yield Claim("I(Xbar;F1) tracks it as the number of examples varies", method, by_examples)


def controls(folder: Path) -> Iterator[Claim]:
    tables = _tables(folder)
    yield Claim(
        "I(Xbar;F1) tracks test accuracy at equal steps or epochs",
        f"{_FIGURES} The paper's correlation, with no condition. Its own readings differ in the "
        "length of training too, which equal steps leave out. The ceiling, log2(width), still "
        "rises with the width.",
        [
            _across_settings(f"{name}, by {varied}, {reading}", table, varied, reading)._replace(
                paper=""
            )
            for varied, reading in [
                ("width", "equal steps"),
                ("examples", "equal steps"),
                ("examples", "equal epochs"),
            ]
            for name, table in tables.items()
        ],
    )
    yield Claim(
        "I(Xbar;F1) tells the better seeds of one network",
        "The correlation across seeds, with its 95% interval, which must lie above 0.",
        [_across_seeds(name, table) for name, table in tables.items()],
    )
    yield Claim(
        "I(Xbar;F1) is lower for random labels",
        "I(Xbar;F1) with true labels, and with shuffled ones, which cannot generalise.",
        [
            _random_labels(name, table, reading)
            for name, table in tables.items()
            for reading in ("best fit", "equal steps")
        ],
    )
