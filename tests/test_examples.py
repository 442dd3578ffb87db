"""The examples in the README and the docs, the experiments and the benchmark all run."""

import importlib.metadata
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from jaxgibbs.cli import app
from support import write_idx_folder

pytestmark = pytest.mark.examples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def with_tiny_images(tmp_path, monkeypatch):
    """Tiny IDX files stand in for the downloads, and for the folder that the docs name."""
    monkeypatch.chdir(tmp_path)
    write_idx_folder(Path("data/mnist"))
    for name in ("mnist", "fashion_mnist"):
        write_idx_folder(Path(os.environ["TFDS_DATA_DIR"], "downloads", "jaxgibbs", name))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    text, namespace = page.read_text(encoding="utf-8"), {}
    for language, block in re.findall(r"^```(python|sh)\n(.*?)^```", text, re.M | re.S):
        if language == "python":
            exec(compile(block, page.name, "exec"), namespace)
            continue
        for command in re.findall(r"^jaxgibbs (.*)", block, re.M):
            outcome = CliRunner().invoke(app, shlex.split(command, comments=True))
            assert outcome.exit_code == 0, outcome.output
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists()


@pytest.mark.parametrize("data", ["synthetic", "mnist"])
def test_information_flow_experiment(data):
    script = ROOT / "experiments" / "information_flow.py"
    quick = ["--epochs", "2", "--seeds", "2", "--output", "."]
    subprocess.run([sys.executable, script, data, *quick], check=True)
    assert Path(f"flow-{data}.png").is_file()
    assert "train,hidden_1," in Path(f"flow-{data}.csv").read_text()


@pytest.mark.parametrize(
    "rows",
    [
        "sweep training measuring checkpoint",
        "gibbs kde-compact kde-remote noisy_channel binned matrix_renyi",
        "gaussian discrete-uneven laplace-dense laplace-kernel",
    ],
)
def test_benchmarks_run_and_their_peers_get_our_answers(rows):
    command = [sys.executable, ROOT / "benchmarks" / "run.py", "--tiny", "--only", *rows.split()]
    printed = subprocess.check_output(command, text=True)
    found = json.loads(Path("benchmarks.json").read_text())
    assert found["machine"]["versions"]["jax"] == importlib.metadata.version("jax")
    assert list(found["rows"]) == rows.split()
    for name, row in found["rows"].items():
        assert f"| `{name}` | {row['work']} |" in printed
        assert min(row["seconds"], row["peak_bytes"], row["traffic"]) > 0
        peers = [other for other in row["others"].values() if other["peer"]]
        assert all((peer["difference"] or 0) < 1e-4 for peer in peers)


def test_the_performance_page_shows_the_committed_results():
    page = runpy.run_path(ROOT / "benchmarks" / "report.py")["page"]()
    assert page == (ROOT / "docs" / "performance.md").read_text()
    assert "| `sweep` |" in page


def test_teacher_student_experiment():
    quick = ["--teachers", "2", "--alphas", "3", "--temperatures", "3", "--output", "."]
    subprocess.run(
        [sys.executable, ROOT / "experiments" / "teacher_student.py", *quick], check=True
    )
    assert Path("teacher-student.png").is_file()
    table = np.loadtxt("teacher-student.csv", delimiter=",", skiprows=1)
    assert table.shape == (9, 6)
    assert np.isfinite(table).all()


def test_ising_experiment_gives_the_committed_table():
    subprocess.run([sys.executable, ROOT / "experiments" / "ising.py", "--output", "."], check=True)
    paths = "ising.csv", ROOT / "experiments" / "figures" / "ising.csv"
    found, committed = (np.loadtxt(path, delimiter=",", skiprows=1) for path in paths)
    np.testing.assert_allclose(found, committed, atol=0.0011)  # one in the last digit


def test_estimators_experiment():
    quick = ["--epochs", "1", "--seeds", "2", "--output", "."]
    subprocess.run([sys.executable, ROOT / "experiments" / "estimators.py", *quick], check=True)
    assert Path("estimators.png").is_file()
    assert "kde,hidden_1," in Path("estimators.csv").read_text()


def test_regularizer_experiment():
    quick = ["--epochs", "1", "--seeds", "2", "--weights", "1", "--output", "."]
    script = ROOT / "experiments" / "regularizer.py"
    subprocess.run([sys.executable, script, "mnist", *quick], check=True)
    assert Path("regularizer.png").is_file()
    assert len(Path("regularizer.csv").read_text().splitlines()) == 3


def test_certificate_experiment():
    quick = ["--epochs", "1", "--draws", "10", "--output", "."]
    subprocess.run([sys.executable, ROOT / "experiments" / "certificate.py", *quick], check=True)
    bound, error = np.loadtxt("certificate.csv", delimiter=",", skiprows=1, usecols=(2, 3)).T
    assert ((error < bound) & (bound <= 1)).tolist() == [True] * 3


def test_alpha_experiment():
    quick = ["regression", "--seeds", "2", "--steps", "20", "--output", "."]
    subprocess.run([sys.executable, ROOT / "experiments" / "alpha.py", *quick], check=True)
    assert Path("alpha.png").is_file()
    nll = np.loadtxt("alpha.csv", delimiter=",", quotechar='"', skiprows=1, usecols=2)
    assert np.isfinite(nll).tolist() == [True] * 8
