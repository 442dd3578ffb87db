"""The experiments run and resume, and the verdicts follow from their tables by the stated rule."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from claims import generalization, judge
from support import write_idx_folder

ROOT = Path(__file__).parents[1]
COMMITTED = ROOT / "docs" / "papers"


def run(script, *arguments):
    command = [sys.executable, ROOT / "experiments" / f"{script}.py", *arguments]
    return subprocess.check_output(command, text=True)


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_file())


@pytest.mark.examples
def test_one_command_runs_them_all_and_goes_on_where_it_stopped(tmp_path):
    images, output = tmp_path / "images", tmp_path / "output"
    write_idx_folder(images)
    quick = ["--scale", "quick", "--output", output, "--mnist", images, "--fashion-mnist", images]
    x, quick = (
        np.random.default_rng(0).normal(size=(30, 2)),
        [*quick, "--uci", tmp_path / "uci.npz"],
    )
    arrays = {"x": x, "y": np.sin(x).sum(axis=1), "test_rows": np.arange(6).reshape(2, 3)}
    sets = ["concrete", "energy", "yacht"]
    np.savez(quick[-1], **{f"{name}_{kind}": a for name in sets for kind, a in arrays.items()})
    patterns = np.random.default_rng(0).integers(2, size=(40, 12))
    np.savez(tmp_path / "patterns.npz", x=patterns, y=patterns[:, 0])
    quick += ["--patterns", tmp_path / "patterns.npz"]
    started = re.findall(r"^== (\w+)$", run("run_all", *quick), re.M)
    scripts = {path.stem for path in (ROOT / "experiments").glob("*.py")}
    assert {*started, "run_all"} == scripts
    assert names(output) == names(COMMITTED)
    for path in COMMITTED.glob("*.csv"):
        assert list(pd.read_csv(output / path.name)) == list(pd.read_csv(path)), path.name

    for name, columns in [
        ("alpha", ["nll"]),
        ("spread", ["multiscale", "narrowed", "ordinary"]),
        ("uci", ["nll"]),
        ("outliers", ["nll", "auroc"]),
        ("teacher-student", ["risk_mean", "risk_sd"]),
    ]:
        assert np.isfinite(pd.read_csv(output / f"{name}.csv")[columns]).all(axis=None)
    certificates = pd.read_csv(output / "certificate.csv")
    assert ((certificates.train_error < certificates.bound) & (certificates.bound <= 1)).all()
    # These two are exact at any scale, but for one in the last digit.
    for name, tolerance in [("ising", 0.0011), ("theorems", 1e-5)]:
        found, committed = (pd.read_csv(each / f"{name}.csv") for each in (output, COMMITTED))
        np.testing.assert_allclose(found, committed[: len(found)], atol=tolerance)

    table = output / "regularizer.csv"
    unbroken = table.read_text()
    table.unlink()
    (output / ".resume" / "regularizer.finished").unlink()
    started = re.findall(r"^== (\w+)$", run("run_all", *quick), re.M)
    assert started == ["regularizer", "verdicts"]
    assert table.read_text() == unbroken


@pytest.mark.examples
def test_the_committed_verdicts_follow_from_the_committed_tables(tmp_path):
    for path in COMMITTED.glob("*.csv"):
        shutil.copy(path, tmp_path)
    run("verdicts", "--output", tmp_path)
    assert (tmp_path / "verdicts.md").read_bytes() == (COMMITTED / "verdicts.md").read_bytes()


@pytest.mark.parametrize(
    ("values", "reached", "agreeing", "verdict"),
    [
        ([2] * 9 + [0], True, "9 of 10", "holds"),
        ([2] * 8 + [0] * 2, True, "8 of 10", "holds in part"),
        ([2] * 5 + [0] * 5, True, "5 of 10", "holds in part"),
        ([2] * 4 + [0] * 6, True, "4 of 10", "does not hold"),
        ([1, 3], True, "0 of 2, and the mean", "holds in part"),
        ([2, 2, 0, 0], [True, True, False, False], "2 of 2", "holds"),
        ([2, 2, 2], [True, False, False], "3 of 3", "not tested"),
        ([np.nan, np.nan, 2], True, "1 of 3", "does not hold"),
    ],
)
def test_the_rule(values, reached, agreeing, verdict):
    case = judge.judge("", "2", values, judge.close_to(2), reached=reached)
    assert (case.agreeing, case.verdict) == (agreeing, verdict)


@pytest.mark.parametrize(
    ("verdicts", "overall"),
    [
        (["holds", "not tested"], "holds"),
        (["holds", "does not hold"], "holds in part"),
        (["not tested"], "not tested"),
    ],
)
def test_a_claim_sums_up_its_cases_without_the_controls(verdicts, overall):
    cases = [judge.Case("", "", "", "", each) for each in verdicts]
    control = judge.Case("", "", "", "", "does not hold", control=True)
    assert judge.Claim("", "", [*cases, control]).verdict == overall


def test_generalization_is_not_tested_while_one_network_is_a_mistake_short(tmp_path):
    for data in ("mnist", "fashion_mnist"):
        table = pd.read_csv(COMMITTED / f"{data}-generalization.csv")
        table["accuracy"], table["i_xbar"] = 1.0, 2 * table.test_accuracy
        table.loc[(table.varied == "width") & (table.value == 64), "accuracy"] = 59_999 / 60_000
        table.to_csv(tmp_path / f"{data}-generalization.csv", float_format="%.5g")
    by_width, by_examples = generalization.claims(tmp_path)
    assert (by_width.verdict, by_examples.verdict) == ("not tested", "holds")
    assert by_examples.cases[0].ours == "1.00 ± 0.00"
