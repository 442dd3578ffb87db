import json
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import matplotlib.image
import numpy as np
import pytest
import xarray as xr
from PIL import Image
from typer.testing import CliRunner

from jaxgibbs import datasets, flow, information
from jaxgibbs.cli import app
from jaxgibbs.cli._cache import keep_programs
from jaxgibbs.cli._output import stem
from support import KEY, NET, SMALL, TEST, TRAIN, write_idx_folder

X, Y = TRAIN


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sweeps(monkeypatch, result):
    """Puts a ready result in the place of training, and notes what was asked for."""
    calls = []

    def sweep(key, net, train, **options):
        calls.append(options | {"net": net, "train": train})
        return result

    monkeypatch.setattr(flow, "sweep", sweep)
    return calls


def jaxgibbs(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def assert_refused(line, message):
    outcome = jaxgibbs(line)
    assert outcome.exit_code == 1
    (error,) = outcome.stderr.splitlines()
    assert error.startswith("error: ")
    assert message in error


def test_the_command_is_the_python_call():
    names = np.array(["ant", "bee", "cat"])
    np.savez("bugs.npz", x=X, y=names[Y], x_test=TEST[0], y_test=names[TEST[1]])
    outcome = jaxgibbs(
        "flow --data bugs.npz --widths 7,5,3 --activation tanh --learning-rate 0.02 "
        "--batch-size 16 --epochs 3 --seeds 5 --group-size 2 --quiet"
    )
    assert (outcome.exit_code, outcome.stderr) == (0, "")
    saved = flow.load("flow-bugs.nc")
    xr.testing.assert_equal(saved, flow.sweep(KEY, NET, TRAIN, **SMALL, seeds=5, group_size=2))
    assert json.loads(saved.attrs["settings"])["notes"]["learning_rate"] == 0.02
    assert json.loads(saved.attrs["settings"])["classes"] == names.tolist()
    assert "Class 0 is 'ant', 1 is 'bee', 2 is 'cat'" in outcome.stdout
    assert matplotlib.image.imread("flow-bugs.png").std() > 0
    i_y = saved.i_y.sel(split="test", layer="hidden_2", step=12).values
    (row,) = [
        line for line in outcome.stdout.splitlines() if line.split()[:2] == ["test", "hidden_2"]
    ]
    assert row.split()[5:7] == [f"{i_y.mean():.3f}", f"({i_y.std(ddof=1):.3f})"]


def test_ctrl_c_writes_what_was_measured_and_says_how_to_go_on(monkeypatch, result):
    def sweep(*arguments, checkpoint, **options):
        assert checkpoint == "saved"
        raise flow.Interrupted("", result.sel(step=[0, 4]))

    monkeypatch.setattr(flow, "sweep", sweep)
    for name in ("flow-synthetic-partial.nc", "flow-synthetic-partial-2.nc"):
        outcome = jaxgibbs("flow --checkpoint saved")
        assert outcome.exit_code == 130
        assert "saved in saved: to go on, run the same command again" in outcome.stderr
        assert f"Measured up to step 4: {name}" in outcome.stderr
        xr.testing.assert_identical(flow.load(name), result.sel(step=[0, 4]))
    assert not Path("flow-synthetic.nc").exists()


def test_sigterm_has_its_own_status_and_trust_is_passed_on(monkeypatch):
    def sweep(*arguments, trust_checkpoint, **options):
        assert trust_checkpoint
        raise flow.Interrupted("", None, signal.SIGTERM)

    monkeypatch.setattr(flow, "sweep", sweep)
    assert jaxgibbs("flow --checkpoint saved --trust-checkpoint").exit_code == 143


def test_a_result_that_cannot_be_written_is_kept_elsewhere(monkeypatch, result, tmp_path):
    def sweep(*arguments, **options):
        Path("runs").rmdir()
        Path("runs").touch()
        return result

    monkeypatch.setattr(flow, "sweep", sweep)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    outcome = jaxgibbs("flow -o runs/")
    assert outcome.exit_code == 1
    spare = re.search("Cannot write runs/flow-synthetic.nc: .* is in (.*) instead", outcome.stderr)
    xr.testing.assert_identical(flow.load(spare[1]), result)


def test_every_split_of_a_file_is_measured(sweeps):
    np.savez("data.npz", x=X, y=Y, x_val=X[:5], y_val=Y[:5], x_test=X, y_test=Y)
    assert jaxgibbs("flow --data data.npz").exit_code == 0
    assert list(sweeps[0]["splits"]) == ["train", "val", "test"]


def test_the_default_is_the_papers_mlp1(sweeps):
    assert jaxgibbs("flow").exit_code == 0
    (call,) = sweeps
    assert (call["seeds"], call["epochs"], call["batch_size"]) == (50, 1000, None)
    assert call["net"].init.keywords["widths"] == (8, 6, 2)
    np.testing.assert_array_equal(call["train"][0], datasets.load("synthetic")[0][0])
    assert call["notes"] == {
        "data": "synthetic",
        "activation": "relu",
        "initializer": "glorot_uniform",
        "optimizer": "adam",
        "learning_rate": 0.01,
    }
    assert sorted(map(str, Path().iterdir())) == ["flow-synthetic.nc", "flow-synthetic.png"]


def test_an_idx_folder_gets_the_papers_mlp4(sweeps):
    write_idx_folder(Path("digits"))
    outcome = jaxgibbs(
        "flow --data digits/ --log-steps 4 --optimizer sgd --momentum 0.9 -o a/lr0.1"
    )
    assert outcome.exit_code == 0
    (call,) = sweeps
    assert call["net"].init.keywords["widths"] == (96, 32, 10)
    assert (call["epochs"], call["batch_size"], call["notes"]["momentum"]) == (300, 128, 0.9)
    assert call["measure_at"].tolist() == [0, 1, 17, 300]
    assert list(call["splits"]) == ["train", "test"]
    assert Path("a/lr0.1.nc").is_file()


@pytest.mark.parametrize("name", ["flow-synthetic.nc", "flow-synthetic.png"])
def test_nothing_is_overwritten_unasked(sweeps, name):
    Path(name).write_text("mine")
    assert_refused("flow", "--overwrite")
    assert (Path(name).read_text(), sweeps) == ("mine", [])
    assert jaxgibbs("flow --overwrite").exit_code == 0
    assert Path(name).read_bytes() != b"mine"


def test_a_name_taken_during_training_costs_neither_result(monkeypatch, result):
    def sweep(*args, **options):
        Path("flow-synthetic.nc").write_text("theirs")
        return result

    monkeypatch.setattr(flow, "sweep", sweep)
    assert "flow-synthetic-2.nc" in jaxgibbs("flow").stdout
    assert Path("flow-synthetic.nc").read_text() == "theirs"
    xr.testing.assert_identical(flow.load("flow-synthetic-2.nc"), result)


def test_output_may_be_a_new_folder_under_home(sweeps, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert jaxgibbs("flow --output=~/runs/").exit_code == 0
    assert sorted(map(str, Path().rglob("*.*"))) == [
        "home/runs/flow-synthetic.nc",
        "home/runs/flow-synthetic.png",
    ]
    assert_refused("flow --output=~/runs/flow-synthetic.nc", "--overwrite")


def test_an_unwritable_output_is_refused_before_training(sweeps):
    Path("file").touch()
    assert_refused("flow -o file/result", "Cannot write")
    assert not sweeps


def test_estimators_take_options_and_a_subset(sweeps):
    line = "--estimator kde:variance=1e-3:bound=lower --estimator binned:range=-1,1 --no-baseline"
    assert jaxgibbs(f"flow {line} --measure-examples 40").exit_code == 0
    (call,) = sweeps
    kde, bins = call["estimators"].values()
    assert (kde.func, kde.keywords) == (information.kde, {"variance": 1e-3, "bound": "lower"})
    assert (bins.keywords, call["baseline"]) == ({"range": (-1, 1)}, False)
    x, y = call["splits"]["train"]
    assert (len(call["train"][0]), len(x), set(y)) == (256, 40, {0, 1})


def test_the_table_marks_values_at_their_ceilings(monkeypatch, full_result):
    monkeypatch.setattr(flow, "sweep", lambda *args, **options: full_result)
    printed = jaxgibbs("flow").stdout
    gibbs, bins = (line.split() for line in printed.splitlines() if "hidden_1" in line)
    assert "*" not in "".join(gibbs)
    # Every row has its own bins, so even shuffled labels are known in full.
    spread = full_result.spread.sel(layer="hidden_1").isel(step=-1).mean().item()
    assert bins[3::2] == [f"{bits:.3f}" for bits in (np.log2(50), 1.5738, 4.0700, 1.5738, spread)]
    assert [cell.endswith("*") for cell in bins[4::2]] == [True, True, False, True, False]
    assert "* Within 1% of its ceiling" in printed
    assert_refused("plot flow-synthetic.nc --compare --estimator bins", "Leave out --estimator")


def test_diverged_seeds_are_named_and_the_result_kept(sweeps, result):
    result.diverged[3], result.loss[3] = True, np.nan
    printed = jaxgibbs("flow -o some").stdout
    assert "1 of 5 seeds diverged and are left out: [3]" in printed
    assert "nan" not in printed
    result.diverged[:] = True
    assert_refused("flow -o all", "All 5 seeds diverged")
    assert flow.load("all.nc").diverged.all()


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"y": Y[1:]}, "", "50 rows and 49 labels"),
        ({"x": X[:0], "y": Y[:0]}, "", "no examples"),
        ({"x": X * np.nan}, "", "NaN in example 0"),
        ({"y": Y.astype(object)}, "", "pickle"),
        ({}, "--widths 8,2", "labels do not fit the output layer"),
        ({}, "--widths 96,32", "End the widths with 3"),
        ({}, "--widths 8,0,3", "positive whole numbers"),
        ({}, "--momentum 0.9", "needs --optimizer sgd"),
        ({}, "--estimator mine", "Choose from gibbs, binned"),
        ({}, "--estimator kde:width=1", "options of kde are: variance, bound"),
        ({}, "--estimator kde:variance=0", "variance must be positive"),
        ({}, "--learning-rate nan", "must be finite"),
        ({}, "--data missing", "neither a folder, a file, nor one of"),
        ({}, "--data .", "has no train-images-idx3-ubyte"),
    ],
)
def test_bad_input_gets_one_line(arrays, options, message):
    np.savez("data.npz", **{"x": X, "y": Y} | arrays)
    assert_refused(f"flow --data data.npz {options}", message)
    assert list(Path().iterdir()) == [Path("data.npz")]


def test_plot_draws_a_saved_result_and_keeps_other_figures(result):
    flow.save(result, "run.nc")
    Path("run.png").write_text("mine")
    assert jaxgibbs("plot run.nc --split test").stdout == "Figure: run-2.png\n"
    assert matplotlib.image.imread("run-2.png").std() > 0
    assert_refused("plot run.nc -o run.png", "--overwrite")
    assert Path("run.png").read_text() == "mine"


def test_plot_animates_the_plane_as_a_gif(result):
    flow.save(result.isel(step=[0, -1]), "run.nc")
    assert jaxgibbs("plot run.nc --animate --join-layers").stdout == "Figure: run.gif\n"
    with Image.open("run.gif") as gif:
        assert gif.n_frames == 2
    assert_refused("plot run.nc -o run.gif", "--overwrite")
    assert_refused("plot run.nc --animate -o run.pdf", "End it with .gif")
    assert_refused("plot run.nc --compare -o other.gif", "Choose one of")


def test_plot_renames_and_colours_a_result_without_scores(result):
    saved = result.isel(step=[-1]).drop_vars(["loss", "accuracy"])
    flow.save(xr.concat([saved, saved], xr.Variable("rate", [0.5, 2.0])), "run.nc")
    jaxgibbs("plot run.nc --depth i_y --label 0.5=slow --color 2.0=#123456 -o depth.svg")
    drawn = Path("depth.svg").read_text()
    assert "slow" in drawn
    assert "#123456" in drawn
    assert_refused("plot run.nc --label hidden_9=last", "'hidden_1'")
    assert_refused("plot run.nc --animate", "only one step")


@pytest.mark.parametrize("data", ["a.b.npz", "a.b.csv", "a.b.tsv", "a.b.txt", "a.b"])
def test_outputs_are_named_without_the_datas_suffix(data):
    assert stem(None, "flow", data) == Path("flow-a.b")


def test_plot_names_what_is_wrong(result):
    flow.save(result.assign_attrs(format_version=99), "future.nc")
    assert_refused("plot future.nc", "Upgrade jaxgibbs")
    assert_refused("plot absent.nc", "absent.nc")


def test_posterior_prints_both_scores_and_draws_a_figure():
    np.savez("mine.npz", x=X, y=Y)
    outcome = jaxgibbs("posterior --data mine.npz --widths 4,3 --last-layer --structure diagonal")
    assert "32 examples to train, 8 to tune, 10 to test" in outcome.stdout
    (row,) = (line for line in outcome.stdout.splitlines() if "NLL" in line)
    plain, tuned, *on_test = map(float, row.split()[2:])
    assert tuned <= plain
    assert len(on_test) == 2
    assert matplotlib.image.imread("posterior-mine.png").std() > 0
    assert_refused("posterior --data mine.npz", "posterior-mine.png exists")


def test_posterior_refuses_a_structure_too_large_before_training(monkeypatch):
    monkeypatch.delattr(flow, "run")
    assert_refused("posterior --structure dense --widths 1000,2", 'Use structure="kernel"')


@pytest.mark.slow
def test_several_learning_rates_are_one_grid_with_a_paired_comparison():
    np.savez("blobs.npz", x=X, y=Y)
    outcome = jaxgibbs(
        "flow --data blobs.npz --widths 7,5,3 --activation tanh --batch-size 16 --epochs 3 "
        "--seeds 5 --learning-rate 0.02,0 --learning-rate 0.001 --quiet -o rates"
    )
    assert (outcome.exit_code, outcome.stderr) == (0, "")
    saved = flow.load("rates.nc")
    assert saved.learning_rate.values.tolist() == [0.02, 0, 0.001]
    stuck = saved.never_learned.sel(learning_rate=0).sum().item()
    assert f"Learning rate 0\n{stuck} of 5 seeds never learned" in outcome.stdout
    change = saved.accuracy[1, :, -1, 0].mean() - saved.accuracy[0, :, -1, 0].mean()
    assert re.search(rf"train +0 +{change:.4f} +-0.\d+ to \S+ +5", outcome.stdout)

    flow.save(flow.combine({8: saved, 32: saved}, "hidden"), "both.nc")
    assert_refused("plot both.nc", "--select learning_rate=0.02")
    assert_refused("plot both.nc --select hidden=9", "no label '9'")
    assert jaxgibbs("plot both.nc --select hidden=8").exit_code == 0
    for rates, message in [("0,01", "decimal point"), ("fast", "decimal point"), ("1,1", "twice")]:
        assert_refused(f"flow --learning-rate {rates}", message)


@pytest.mark.slow
def test_a_second_run_takes_its_programs_from_a_private_folder(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").resolve()))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    command, kept = [sys.executable, "-m", "jaxgibbs", "flow", "--epochs", "2", "--quiet"], []
    for name in "first", "second":
        assert not subprocess.run([*command, "--output", name], capture_output=True).returncode
        kept.append({path: path.stat().st_mtime_ns for path in Path("cache").glob("*/*-cache")})
    assert kept[0] == kept[1] != {}
    assert Path("cache/jaxgibbs").stat().st_mode & 0o777 == 0o700
    xr.testing.assert_equal(flow.load("first.nc"), flow.load("second.nc"))


def test_the_command_needs_no_folder_for_its_programs(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", "file")
    before = jax.config.jax_compilation_cache_dir
    keep_programs()
    assert jax.config.jax_compilation_cache_dir == before
