"""The examples in the README and the docs, and the benchmarks, all run."""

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
    for name in ("mnist", "fashion_mnist", "kmnist"):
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


# Each row that is run, with the peers whose answers can be compared with ours.
COMPARED = {
    **{name: [] for name in ("sweep", "training", "measuring", "checkpoint")},
    **{name: [] for name in ("grid", "stream", "classes", "wide", "lenet", "gibbs-lengths")},
    "gibbs": ["plain JAX", "PyTorch"],
    "kde-compact": ["PyTorch in float64"],
    "kde-remote": ["PyTorch in float64"],
    "binned": ["NumPy"],
    "ksg-narrow": ["SciPy's k-d tree, on one core"],
    **{name: [] for name in ("noisy_channel", "matrix_renyi", "discrete-uneven", "gaussian")},
    **{name: [] for name in ("laplace-dense", "laplace-kernel", "laplace-transformer")},
}


def test_benchmarks_run_and_their_peers_get_our_answers():
    command = [sys.executable, ROOT / "benchmarks" / "run.py", "--tiny", "--only", *COMPARED]
    printed = subprocess.check_output(command, text=True)
    found = json.loads(Path("benchmarks.json").read_text())
    assert found["machine"]["versions"]["jax"] == importlib.metadata.version("jax")
    assert list(found["rows"]) == list(COMPARED)
    for name, row in found["rows"].items():
        assert f"| `{name}` | {row['work']} |" in printed
        assert min(row["seconds"], row["peak_bytes"], row["traffic"]) > 0
        differences = {
            peer: other["difference"]
            for peer, other in row["others"].items()
            if other["peer"] and other["difference"] is not None
        }
        assert differences.keys() >= set(COMPARED[name])
        assert all(difference < 1e-4 for difference in differences.values())


def test_the_candidates_for_a_gpu_run_and_agree_with_float64():
    work = ["mlp", "lenet", "gibbs", "kde-remote", "gaussian"]
    command = [sys.executable, ROOT / "benchmarks" / "candidates.py", "--tiny", "--only", *work]
    printed = subprocess.check_output(command, text=True)
    found = json.loads(Path("candidates.json").read_text())
    for name, truth, changed in zip(work, found[::2], found[1::2], strict=True):
        assert f"| `{name}` | all at once |" in printed
        assert 0 < abs(np.subtract(changed["answer"], truth["answer"])).max() < 1e-5


def test_the_performance_page_shows_the_committed_results():
    page = runpy.run_path(ROOT / "benchmarks" / "report.py")["page"]()
    assert page == (ROOT / "docs" / "performance.md").read_text()
    assert "| `sweep` |" in page
