"""Lan & Barner on whether activations are i.i.d., and on the activation function."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from claims.judge import CLOSE, Case, Claim, by_seed, close_to, judge, never_rises, spread

_PRINTED = 0.005
_ALMOST_FITTED = 0.99


def correlations(folder: Path) -> Iterator[Claim]:
    table = pd.read_csv(folder / "correlations-seeds.csv")
    run = f"[Figure 2](correlations.png), {table.epoch.max():g} epochs."
    layers = ["input", "hidden_1", "hidden_2", "softmax"]
    paper, different = [0.43, 0.55, 0.79, 0.84], [0.29, 0.29, 0.27, 0.33]
    same = by_seed(table, "signed_same")[layers]
    yield Claim(
        "Same-label correlation rises with depth",
        f"{run} The values are the input's, the hidden layers' and the softmax's.",
        [judge("the order", str(paper)[1:-1], same, lambda r: (np.diff(r) > 0).all())],
    )
    magnitudes = {pairs: by_seed(table, f"absolute_{pairs}") for pairs in ("same", "different")}
    on_logits = "with the logits for the softmax, absolute"
    yield Claim(
        "The correlations have the printed values",
        f"{run} For the same label and for different ones, as magnitudes.",
        [
            judge(
                layer,
                str(printed)[1:-1],
                np.stack([each[layer] for each in magnitudes.values()], axis=1),
                close_to(printed),
                control=layer == "logits",
            )
            for layer, printed in [
                *zip(layers, zip(paper, different, strict=True), strict=True),
                ("logits", (paper[-1], different[-1])),
            ]
        ],
    )
    yield Claim(
        "Different-label correlation is stable with depth",
        f"{run} Stable is within {CLOSE} of one value. Equation 7 is signed, and the paper's "
        "matrices show magnitudes, so both are given.",
        [
            judge(
                name,
                str(different)[1:-1],
                values,
                lambda r: np.ptp(r) <= 2 * CLOSE,
                control=name == on_logits,
            )
            for name, values in [
                ("signed", by_seed(table, "signed_different")[layers]),
                ("absolute", magnitudes["different"][layers]),
                (on_logits, magnitudes["different"][[*layers[:-1], "logits"]]),
            ]
        ],
    )


def weights(folder: Path) -> Iterator[Claim]:
    table = pd.read_csv(folder / "weight-conditions-seeds.csv")
    run = f"[Figure 14](weight-conditions.png), {table.epoch.max():g} epochs."

    def rise(field: str, layer: str, paper: str, control: bool = False) -> Case:
        ends = [by_seed(table, field, epoch=0)[layer], by_seed(table, field)[layer]]
        values, name = np.stack(ends, axis=1), f"{field}, {layer}"
        return judge(name, paper, values, lambda pair: pair[1] > 2 * pair[0], control=control)

    yield Claim(
        "Units' weights come to overlap in training",
        f"{run} The mean overlap before and after, which must at least double. The cosine rises "
        "only if the weights align, and not if they merely grow.",
        [rise("overlap", layer, "near 0, then rising") for layer in ("hidden_2", "hidden_3")]
        + [rise("cosine", layer, "", control=True) for layer in ("hidden_2", "hidden_3")],
    )
    accuracy = by_seed(table, "accuracy").iloc[:, 0].to_numpy()
    yield Claim(
        "Trained units are not identically distributed",
        f"{run} The slope of equation 47, and the one that it requires, which must be at least "
        f"twice as steep. The paper's training accuracy is very close to 100%, which we take as "
        f"{_ALMOST_FITTED:.0%}.",
        [
            judge(
                layer,
                paper,
                np.stack([by_seed(table, name)[layer] for name in ("slope", "required_slope")], 1),
                lambda pair: abs(pair[1]) > 2 * abs(pair[0]),
                reached=accuracy >= _ALMOST_FITTED,
                seen=f"accuracy {spread(100 * accuracy, '.1f')}%",
                digits=".4f",
            )
            for layer, paper in [("hidden_2", "-0.0001, -0.396"), ("hidden_3", "-0.0025, -0.296")]
        ],
    )


def tables(folder: Path) -> Iterator[Claim]:
    table = pd.read_csv(folder / "features-seeds.csv")
    printed, ours = (
        table[table.seed == "paper"].set_index("activation"),
        table[table.seed != "paper"],
    )

    def follows(name: str, column: str, paper: dict[str, float]) -> Case:
        values, shown = printed[column][list(paper)], ", ".join(f"{v:.2f}" for v in paper.values())
        case = judge(name, shown, [values], close_to(list(paper.values()), _PRINTED))
        return case._replace(agreeing="no seeds")

    def of_each(*values: float) -> dict[str, float]:
        return dict(zip(printed.index, values, strict=True))

    yield Claim(
        "Tables 2 and 3 follow from Table 1",
        "[Recomputed](features.png) from the linear outputs that Table 1 prints, to the printed "
        "digits, for linear, ReLU, tanh and sigmoid units.",
        [
            follows("H(F1) given Image0", "h_f_given_image0", of_each(0, 0, 2.53, 2.84)),
            follows("H(F1)", "h_f", of_each(2, 2, 3, 3)),
            follows("I(X;F1)", "i_x", of_each(2, 2, 0.47, 0.16)),
            follows("I(Y;F1), without tanh", "i_y", {"linear": 1, "ReLU": 1, "sigmoid": 0.16}),
        ],
    )
    trained = by_seed(pd.read_csv(folder / "synthetic-flow-seeds.csv"), "i_y", network="MLP2")
    yield Claim(
        "Table 3's I(Y;F1) is 0.35 for tanh",
        "In Table 1, images of one label have the same signs, so that I(Y;F1) equals I(X;F1). The "
        "paper may have taken this value from a network trained with tanh, which is the check.",
        [
            follows("from Table 1", "i_y", {"tanh": 0.35}),
            judge("MLP2, trained", "0.35", trained.hidden_1, close_to(0.35), control=True),
        ],
    )
    accuracy = by_seed(ours, "accuracy", "activation").linear.to_numpy()
    yield Claim(
        "Saturating activations keep less information",
        f"I(X;F1) of the four images, with ReLU, tanh and sigmoid on the first layer of a fitted "
        f"MLP1, after {ours.epoch.max():g} epochs.",
        [
            judge(
                "the order",
                "2.00, 0.47, 0.16",
                by_seed(ours, "i_x", "activation")[["ReLU", "tanh", "sigmoid"]],
                never_rises,
                reached=accuracy == 1,
                seen=f"accuracy {spread(100 * accuracy, '.1f')}%",
            )
        ],
    )
