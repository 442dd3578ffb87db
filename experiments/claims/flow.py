"""Lan & Barner on the information in each layer."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from claims.judge import (
    TIE,
    Claim,
    by_seed,
    close_to,
    correlated,
    judge,
    near_zero,
    never_falls,
    never_rises,
    zero_loss,
)

_SMALL = "MLP1-small-weights"
_PAPER_EPOCHS = {
    **dict.fromkeys(["MLP1", "MLP2", "MLP3"], 1000),
    **dict.fromkeys(["MLP4", "MLP5", "MLP6"], 300),
    **dict.fromkeys(["MLP8", "MLP9", "MLP10"], 500),
}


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
        "I(X;F) by layer before training, which bounds I(Y;F) too. It grows with the range of the "
        "weights and of the pixels, and the paper gives neither.",
        [
            judge(name, "near 0", i_x(network=network, epoch=0), near_zero, control=name == small)
            for name, network in [("MLP1", "MLP1"), ("MLP2", "MLP2"), (small, _SMALL)]
        ],
    )
    arrivals = pd.concat(
        {n: by_seed(table, "informed_at", network=n).logits for n in ("MLP1", "MLP2", "MLP3")},
        axis=1,
    ).fillna(table.epoch.max())
    yield Claim(
        "Tanh, or a layer of one unit, slows learning",
        f"{run} The epochs until the output's I(Y;F) passes 0.99 bits, or all of them if it never "
        f"does. The medians are {', '.join(f'{n:g}' for n in arrivals.median())}.",
        [
            judge(
                f"MLP1 and {slower}",
                paper,
                arrivals[["MLP1", slower]],
                lambda epochs: epochs[0] < epochs[1],
                digits=".0f",
            )
            for slower, paper in [("MLP2", "about 20, about 200"), ("MLP3", "about 20, over 100")]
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
        "All layers of MLP1 end with the same I(Y;F)",
        f"{run} By layer, at zero loss.",
        [
            judge(
                "MLP1",
                "1, 1, 1",
                by_seed(table, "i_y", network="MLP1"),
                close_to(1),
                **zero_loss(table, network="MLP1"),
            )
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

    def full_length(network: str) -> dict[str, Any]:
        """The layers change places as training goes on, so a shorter run decides nothing."""
        paper = _PAPER_EPOCHS[network]
        return {"reached": epochs[network] >= paper, "seen": f"the paper has {paper} epochs"}

    def rises(network: str) -> np.ndarray:
        return np.stack([np.diff(of(q, network=network)).max(axis=1) for q in ("i_x", "i_y")], 1)

    yield Claim(
        "The data-processing inequalities fail (equation 4)",
        f"{figures} The greatest rise from one layer to the next, of I(X;F) and of I(Y;F). A layer "
        "never reads the unit that is drawn from the one before, so a rise in the Gibbs measure "
        "refutes no inequality for the activations. The paper finds no rise in MLP1.",
        [
            judge(
                name,
                "both rise",
                rises(network),
                lambda bits: bits.min() > TIE,
                **full_length(network),
            )
            for network, name in names.items()
            if network != "MLP1"
        ],
    )
    yield Claim(
        "I(Y;F) rises with depth (equation 24)",
        f"{figures} By layer, and for MLP1 and MLP2 at zero loss.",
        [
            judge(
                name,
                "rises",
                of("i_y", network=network),
                never_falls,
                **(
                    zero_loss(table, network=network)
                    if network in ("MLP1", "MLP2")
                    else full_length(network)
                ),
            )
            for network, name in names.items()
        ],
    )
    yield Claim(
        "I(Xbar;F) falls with depth (equation 29)",
        f"{figures} By layer.",
        [
            judge(name, "falls", of("i_xbar", network=n), never_rises, **full_length(n))
            for n, name in names.items()
        ],
    )
    yield Claim(
        "I(X;F) has three orders in the three networks of each image set",
        f"{figures} How many different orders of the layers one seed's three networks show.",
        [
            judge(
                ", ".join(three),
                "3",
                [
                    len(np.unique(orders, axis=0))
                    for orders in np.stack([np.argsort(of("i_x", network=n)) for n in three], 1)
                ],
                close_to(3),
                **full_length(three[0]),
                digits=".1f",
            )
            for three in [("MLP4", "MLP5", "MLP6"), ("MLP8", "MLP9", "MLP10")]
        ],
    )
    yield Claim(
        "The output's I(Y;F) measures the fit to the training set",
        "Section 4.5. Each seed's correlation of it with the accuracy, over the measured steps.",
        [
            judge(names[n], "positive", of("r_with_accuracy", network=n).logits, correlated)
            for n in ("MLP4", "MLP8")
        ],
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
