"""Asadi & Abbe on the multiscale Gibbs distribution."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from claims.judge import Case, Claim, close_to, judge, verdict

_SAME_DISTRIBUTION = 1e-6


def theorems(folder: Path) -> Iterator[Claim]:
    table = pd.read_csv(folder / "theorems.csv")

    def distance(name: str, column: str) -> Case:
        return judge(name, "0", table[column], close_to(0, _SAME_DISTRIBUTION), digits=".0e")

    yield Claim(
        "Algorithms 1 and 2 find the optimum (Theorems 1 and 2)",
        "The total variation distance from a direct minimisation, on "
        "[random problems](theorems.csv) "
        f"with 24 states and 3 scales. It must be below {_SAME_DISTRIBUTION:g}.",
        [distance("Algorithm 1", "algorithm_1"), distance("Algorithm 2", "algorithm_2")],
    )
    yield Claim(
        "Gaussians stay Gaussian (Theorem 3)",
        "The same distance, from the Gaussian answer to Marginalize-Tilt on a grid of 41³ points.",
        [distance("3 weights", "gaussian")],
    )
    yield Claim(
        "The generalisation and excess risk are bounded (Theorems 4 and 6)",
        "These hold in expectation, for weights of bounded norm, and their constant here is ours. "
        "Each is summed exactly over all training sets of 10,000 examples, for three layers of one "
        "weight with five values. The value, and then its bound.",
        [
            judge(
                name,
                "below",
                table[[column, f"{column}_bound"]],
                lambda both: both[0] <= both[1],
                digits=".2g",
            )
            for name, column in [("the generalisation gap", "gap"), ("the excess risk", "excess")]
        ],
    )
    yield Claim(
        "The multiscale bound is the tighter (Theorem 5)",
        "It and a single-scale bound, for 6 layers of 4 values, a random prior, and a comparator "
        "on one state. The check takes the single-scale bound from Hoeffding's inequality.",
        [
            judge(
                name,
                "lower" * (column == "single_scale_bound"),
                table[["multiscale_bound", column]],
                lambda bounds: bounds[0] < bounds[1],
                control=column == "hoeffding_bound",
            )
            for name, column in [
                ("the paper's", "single_scale_bound"),
                ("Hoeffding's", "hoeffding_bound"),
            ]
        ],
    )


def teacher_student(folder: Path) -> Iterator[Claim]:
    table, cases = pd.read_csv(folder / "teacher-student.csv"), []
    for variance, rows in table.groupby("prior_variance"):
        best = rows.loc[rows.risk_mean.iloc[1:-1].idxmin()]
        ends, wins, teachers = rows.iloc[[0, -1]], int(best.beats_both_ends), int(best.teachers)
        shown = [ends.iloc[0], best, ends.iloc[1]]
        control = variance == table.prior_variance.max()
        cases.append(
            Case(
                f"prior variance {variance:g}, alpha {best.alpha:g}",
                "" if control else "lowest between the ends",
                ", ".join(f"{row.risk_mean:.2f} ± {row.risk_sd:.2f}" for row in shown),
                *verdict(wins, teachers, best.risk_mean < ends.risk_mean.min()),
                control,
            )
        )
    yield Claim(
        "An intermediate alpha beats both ends",
        "[Figures 1 and 2](teacher-student.png), with a teacher for each seed. The risk at alpha "
        "0, at the alpha between that is best on average, and at 1. The setting's sizes are ours.",
        cases,
    )
    yield Claim(
        "Alpha beats the ordinary posterior that has the same mean",
        "This control is ours. The risk at alpha 0.7, and at alpha 0 under the prior that is "
        "narrowed to match, each at its best temperature. [Table](narrowed-prior.csv).",
        [
            judge(
                f"prior variance {variance:g}",
                "",
                rows[["multiscale", "narrowed"]],
                lambda risks: risks[0] < risks[1],
                digits=".3f",
            )
            for variance, rows in pd.read_csv(folder / "narrowed-prior.csv").groupby(
                "prior_variance"
            )
        ],
    )
