"""Judges the papers' claims from the experiments' tables, and writes verdicts.md beside them."""

import collections
import re
import sys
import textwrap

from claims import activations, classic, estimators, flow, generalization, judge, multiscale, scale
from common.options import parse

PAPERS = {
    "Lan & Barner": [
        activations.correlations,
        activations.weights,
        activations.tables,
        flow.synthetic,
        flow.orderings,
        estimators.claims,
        generalization.claims,
    ],
    "Our controls on generalisation": [generalization.controls],
    "Our controls on scale": [scale.claims],
    "Shwartz-Ziv & Tishby, and Saxe et al.": [classic.claims],
    "Asadi & Abbe": [multiscale.theorems, multiscale.teacher_student],
}
INTRODUCTION = """\
# Verdicts

`experiments/verdicts.py` writes this page from the tables beside it. Information is in bits, and
our values are means ± standard deviations over seeds. Where a paper leaves a setting open, the
choice is ours, and may be the cause of a difference. [Experiments](../experiments.md) gives those
choices, the hardware and the figures. Rows in italics are checks that count towards no verdict."""


def table(header: str, rows: list[list[str]]) -> str:
    columns = header.split(" | ")
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in [columns, ["---"] * len(columns), *rows]
    )


def summary(claim: judge.Claim) -> list[str]:
    anchor = re.sub(r"[^\w -]", "", claim.title.lower()).replace(" ", "-")
    counts = collections.Counter(claim.verdicts)
    remarks = [f"{name}: {count}" for name, count in counts.items() if len(counts) > 1]
    remarks += ["differs under a check"] * claim.checks_differ
    return [f"[{claim.title}](#{anchor})", f"**{claim.verdict}**", "; ".join(remarks)]


def section(claim: judge.Claim) -> str:
    rows = [
        [f"*{case.name}*", *case[1:4], f"*{case.verdict}*"] if case.control else list(case[:5])
        for case in claim.cases
    ]
    cases = table("case | paper | ours | seeds that agree | verdict", rows)
    text = textwrap.fill(claim.text, 100, break_on_hyphens=False)
    return f"### {claim.title}\n\n{text}\n\n{cases}"


folder = parse(__doc__).output
try:
    claims = {name: [c for each in topics for c in each(folder)] for name, topics in PAPERS.items()}
except FileNotFoundError as error:
    sys.exit(f"{error.filename} is missing. Run experiments/run_all.py with the same options.")
claims = {paper: found for paper, found in claims.items() if found}
parts = [INTRODUCTION]
for paper, found in claims.items():
    parts.append(table(f"{paper} | verdict | cases", [summary(claim) for claim in found]))
parts += ["## The rule", judge.RULE]
for paper, found in claims.items():
    parts += [f"## {paper}", *map(section, found)]
(folder / "verdicts.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
print(f"Wrote {folder / 'verdicts.md'}")
