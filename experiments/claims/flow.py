"""Lan & Barner on the information in each layer, and on the other estimators."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from claims.judge import (
    TIE,
    ZERO_LOSS,
    Claim,
    by_seed,
    close_to,
    judge,
    near_zero,
    never_falls,
    never_rises,
    zero_loss,
)

_SMALL = "MLP1-small-weights"


def synthetic(folder: Path) -> Iterator[Claim]:
    table = pd.read_csv(folder / "synthetic-flow-seeds.csv")
    run = f"[Figures 8 and 9](synthetic-flow.png), {table.epoch.max():g} epochs."
    i_x = functools.partial(by_seed, table, "i_x")
    small = "MLP1 from weights a tenth the size"
    yield Claim(
        "I(X;F1) reaches 2 bits with ReLU",
        run,
        [
            judge(name, "2", i_x(network=network).hidden_1, close_to(2), control=network == _SMALL)
            for name, network in [("MLP1", "MLP1"), (small, _SMALL)]
        ],
    )
    yield Claim(
        "I(X;F1) reaches 0.47 bits with tanh",
        run,
        [judge("MLP2", "0.47", i_x(network="MLP2").hidden_1, close_to(0.47))],
    )
    yield Claim(
        "The information starts near 0",
        "I(X;F) by layer before training. It grows with the range of the weights and of the "
        "pixels, and the paper gives neither.",
        [
            judge(name, "near 0", i_x(network=network, epoch=0), near_zero, control=name == small)
            for name, network in [("MLP1", "MLP1"), ("MLP2", "MLP2"), (small, _SMALL)]
        ],
    )
    arrivals = [by_seed(table, "informed_at", network=name).logits for name in ("MLP1", "MLP2")]
    arrivals = np.stack(arrivals, axis=1)
    arrived = np.isfinite(arrivals).all(axis=1)
    yield Claim(
        "Tanh learns more slowly than ReLU",
        f"{run} The epochs that MLP1 and MLP2, from the same weights, take until the output's "
        "I(Y;F) passes 0.99 bits.",
        [
            judge(
                "the order",
                "about 20, about 200",
                arrivals,
                lambda epochs: epochs[0] < epochs[1],
                reached=arrived,
                seen=f"{arrived.sum()} arrived",
                digits=".0f",
            )
        ],
    )
    yield Claim(
        "I(X;F) has another order in each network",
        f"{run} By layer, at zero loss.",
        [
            judge(
                name,
                paper,
                i_x(network=name),
                lambda bits, order=order: never_rises(bits[order]),
                **zero_loss(table, network=name),
            )
            for name, paper, order in [
                ("MLP1", "F1 ≥ F2 ≥ FY", [0, 1, 2]),
                ("MLP2", "FY ≥ F1 ≥ F2", [2, 0, 1]),
                ("MLP3", "FY ≥ F2 ≥ F1", [2, 1, 0]),
            ]
        ],
    )
    yield Claim(
        "A layer of one unit has no information",
        f"{run} The first row is true by definition, since a softmax over one unit is 1. The "
        "network still classifies through that unit, so it is no sign of a backward flow.",
        [
            judge("MLP3, I(X;F1)", "0", i_x(network="MLP3").hidden_1, near_zero),
            judge(
                "MLP3, I(Xbar;F) by layer",
                "near 0",
                by_seed(table, "i_xbar", network="MLP3"),
                near_zero,
            ),
        ],
    )


def orderings(folder: Path) -> Iterator[Claim]:
    sets = ("synthetic", "mnist", "fashion_mnist")
    table = pd.concat(pd.read_csv(folder / f"{data}-flow-seeds.csv") for data in sets)
    epochs = table[table.network != _SMALL].groupby("network", sort=False).epoch.max()
    names = {network: f"{network}, {epoch:g} epochs" for network, epoch in epochs.items()}
    of = functools.partial(by_seed, table)
    figures = (
        "Figures [8 and 9](synthetic-flow.png), [12](mnist-flow.png) and "
        "[15](fashion_mnist-flow.png), on the training set."
    )

    def rises(network: str) -> np.ndarray:
        return np.stack([np.diff(of(q, network=network)).max(axis=1) for q in ("i_x", "i_y")], 1)

    yield Claim(
        "The data-processing inequalities fail (equation 4)",
        f"{figures} The greatest rise from one layer to the next, of I(X;F) and of I(Y;F). A layer "
        "never reads the unit that is drawn from the one before, so a rise in the Gibbs measure "
        "refutes no inequality for the activations. The paper finds no rise in MLP1.",
        [
            judge(name, "a rise", rises(network), lambda bits: bits.max() > TIE)
            for network, name in names.items()
            if network != "MLP1"
        ],
    )
    yield Claim(
        "I(Y;F) rises with depth (equation 24)",
        f"{figures} By layer.",
        [judge(name, "rises", of("i_y", network=n), never_falls) for n, name in names.items()],
    )
    yield Claim(
        "I(Xbar;F) falls with depth (equation 29)",
        f"{figures} By layer.",
        [judge(name, "falls", of("i_xbar", network=n), never_rises) for n, name in names.items()],
    )
    h_y = {network: of("h_y", network=network).iloc[0, 0] for network in names}
    yield Claim(
        "The output's I(X;F) reaches H(Y) at zero loss",
        f"Section 4.5. {figures}",
        [
            judge(
                name,
                f"{h_y[network]:.2f}",
                of("i_x", network=network).logits,
                close_to(h_y[network]),
                **zero_loss(table, network=network),
                digits=".3f",
            )
            for network, name in names.items()
        ],
    )


def estimators(folder: Path) -> Iterator[Claim]:
    table = pd.read_csv(folder / "synthetic-estimators-seeds.csv")
    run = f"[Figures 10 and 11](synthetic-estimators.png), {table.epoch.max():g} epochs."
    usual, coarse = ["30 bins", "KDE variance 0.1"], ["5 bins", "KDE variance 1"]
    yield Claim(
        "Bins and KDE overstate I(X;F1)",
        f"{run} The paper takes 2 bits as the truth for MLP1, and its Gibbs value for MLP2. Both "
        "leave out the noise, by which the 256 images carry 8 bits. It gives no settings for the "
        "estimators, so the controls are coarser ones.",
        [
            judge(
                f"{network}, {estimator}",
                f"above {bits}",
                by_seed(table, "i_x", network=network, estimator=estimator).hidden_1,
                lambda found, bits=bits: found[0] > bits + TIE,
                control=estimator in coarse,
            )
            for estimator in usual + coarse
            for network, bits in [("MLP1", 2), ("MLP2", 1)]
        ],
    )
    bins, kde = ({"estimator": estimator} for estimator in usual)
    yield Claim(
        "Bins put the output's I(Y;F) below H(Y) at zero loss",
        run,
        [
            judge(
                network,
                paper,
                by_seed(table, "i_y", network=network, **bins).output,
                lambda bits: bits[0] < 1 - TIE,
                **zero_loss(table, network=network, **bins),
            )
            for network, paper in [("MLP1", "0.8"), ("MLP2", "below 1")]
        ],
    )
    losses = {
        network: by_seed(table, "loss_when_informed", network=network, **kde).output
        for network in ("MLP1", "MLP2")
    }
    yield Claim(
        "KDE puts it at H(Y) before the loss is zero",
        f"{run} The loss at the first measured epoch with more than 0.99 bits.",
        [
            judge(
                network,
                "above 0",
                loss,
                lambda nats: nats[0] >= ZERO_LOSS,
                reached=loss.notna(),
                seen=f"{loss.count()} arrived",
            )
            for network, loss in losses.items()
        ],
    )
