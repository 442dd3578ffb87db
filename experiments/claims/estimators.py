"""Lan & Barner on bins and KDE."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from claims.judge import TIE, ZERO_LOSS, Claim, by_seed, judge, zero_loss

_BINS, _KDE = ("30 bins", "5 bins"), ("KDE variance 0.1", "KDE variance 1")


def _settings(usual: str, coarse: str) -> Iterator[tuple[str, dict[str, str], bool]]:
    """Each row's name, where its values are, and whether it is a control."""
    for network, estimator, control in [
        ("MLP1", usual, False),
        ("MLP2", usual, False),
        ("MLP1", coarse, True),
        ("MLP1-noisy", usual, True),
    ]:
        yield f"{network}, {estimator}", {"network": network, "estimator": estimator}, control


def claims(folder: Path) -> Iterator[Claim]:
    table = pd.read_csv(folder / "synthetic-estimators-seeds.csv")
    run = f"[Figures 10 and 11](synthetic-estimators.png), {table.epoch.max():g} epochs."
    yield Claim(
        "Bins and KDE overstate I(X;F1)",
        f"{run} We take the paper's truths: 2 bits for MLP1, and the Gibbs value of 0.47 for MLP2. "
        "Both leave out the noise, with which the paper counts 2.38 bits, and 256 distinct images "
        "carry 8. The checks have a coarser estimator, or noise of variance 0.1 added after the "
        "images are standardised.",
        [
            judge(
                name,
                "above 1" if where["network"] == "MLP2" else "above 2",
                by_seed(table, "i_x", **where).hidden_1,
                lambda bits, at=where: bits[0] > (0.47 if at["network"] == "MLP2" else 2) + TIE,
                control=control,
            )
            for name, where, control in [*_settings(*_BINS), *_settings(*_KDE)]
        ],
    )
    yield Claim(
        "Bins put the output's I(Y;F) below H(Y) at zero loss",
        run,
        [
            judge(
                name,
                "below 1" if where["network"] == "MLP2" else "0.8",
                by_seed(table, "i_y", **where).output,
                lambda bits: bits[0] < 1 - TIE,
                **zero_loss(table, **where),
                control=control,
            )
            for name, where, control in _settings(*_BINS)
        ],
    )
    yield Claim(
        "KDE puts the output's I(Y;F) at H(Y) before the loss is zero",
        f"{run} The loss at the first measured epoch with more than 0.99 bits, or 0 if none has.",
        [
            judge(
                name,
                "above 0",
                by_seed(table, "loss_when_informed", **where).output.fillna(0),
                lambda nats: nats[0] >= ZERO_LOSS,
                control=control,
            )
            for name, where, control in _settings(*_KDE)
        ],
    )
