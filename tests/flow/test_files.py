import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from jaxgibbs import flow, plot
from jaxgibbs.flow import _files
from support import small_sweep


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "result.nc"


def test_a_result_comes_back_unchanged(result, full_result, path):
    flow.save(full_result, path)
    xr.testing.assert_identical(flow.load(path), full_result)
    path.unlink()
    result.i_x[1], result.diverged[1] = np.nan, True
    result = result.assign_coords(split=np.array(["entraînement", "held out"], object))
    flow.save(result, path)
    loaded = flow.load(path)
    xr.testing.assert_identical(loaded, result)
    for name in result.variables:
        assert loaded[name].dtype == result[name].dtype
    assert list(path.parent.iterdir()) == [path]


def test_format_1_still_opens():
    result = flow.load(Path(__file__).parents[1] / "fixtures" / "format-1.nc")
    assert result.i_x.shape == (5, 4, 2, 3, 1)
    assert set(result) == {"i_x", "i_y", "i_xbar", "loss", "accuracy", "diverged"}
    assert result.layer.values.tolist() == ["hidden_1", "hidden_2", "logits"]
    assert json.loads(result.attrs["settings"])["batch_size"] == 16
    np.testing.assert_allclose(result.i_x, result.i_y + result.i_xbar, atol=1e-6)
    assert plot.overview(result).axes


def test_format_2_still_opens():
    result = flow.load(Path(__file__).parents[1] / "fixtures" / "format-2.nc")
    assert result.i_y_shuffled.shape == (5, 4, 1, 2, 2)
    assert (result.r_same.dims[-1], result.second_overlap.dims[-1]) == ("layer", "split")
    np.testing.assert_allclose(2 ** result.i_x_ceiling[0], [[7, 50], [3, 50]], rtol=1e-6)
    assert "width=0.01" in json.loads(result.attrs["settings"])["estimators"]["bins"]
    assert plot.estimator_comparison(result).axes


def test_format_4_still_opens():
    result = flow.load(Path(__file__).parents[1] / "fixtures" / "format-4.nc")
    assert result.loss.dims == ("name", "learning_rate", "seed", "step", "split")
    assert result.g_part.values.tolist() == ["Dense_0", "Dense_1", "Dense_2"]
    assert result.never_learned.dtype == bool
    assert [json.loads(each)["notes"] for each in result.settings.values] == [{"n": 1}, {"n": 2}]
    assert plot.overview(result.sel(name="a"), hue="learning_rate").axes


def test_format_5_still_opens():
    result = flow.load(Path(__file__).parents[1] / "fixtures" / "format-5.nc")
    assert result.positions.values.tolist() == ["mean", "none"]
    assert (result.spread.dims[-1], result.probe_i_y.units) == ("layer", "bits")
    assert "loss" not in result
    assert plot.depth_curves(result, "probe_i_y").axes


def test_nothing_is_replaced_unasked_or_by_a_failed_save(result, path):
    flow.save(result, path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        flow.save(result.isel(seed=[0]), path)
    with pytest.raises(TypeError, match="Invalid value for attr"):
        flow.save(result.assign_attrs(unsavable=None), path, overwrite=True)
    xr.testing.assert_identical(flow.load(path), result)
    assert list(path.parent.iterdir()) == [path]
    flow.save(result.isel(seed=[0]), path, overwrite=True)
    assert flow.load(path).seed.size == 1


def test_a_newer_format_is_refused(result, path):
    flow.save(result.assign_attrs(format_version=flow.FORMAT_VERSION + 1), path)
    with pytest.raises(ValueError, match=r"newer .* Upgrade jaxgibbs"):
        flow.load(path)


def test_other_and_cut_files_are_refused(result, path):
    flow.save(result, path)
    content = path.read_bytes()
    for length in range(0, len(content), 97):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="damaged"):
            flow.load(path)
    result.drop_attrs().to_netcdf(path, engine="scipy")
    with pytest.raises(ValueError, match="not a jaxgibbs result"):
        flow.load(path)


def test_a_loaded_result_can_be_combined_and_saved_again(result, path):
    flow.save(result, path)
    loaded = flow.load(path)
    parts = [loaded, loaded.isel(seed=[0, 1], layer=[0, 2])]
    combined = xr.concat(parts, "net", "all", coords="different", compat="equals", join="outer")
    flow.save(combined, path, overwrite=True)
    with pytest.raises(ValueError, match="empty along"):
        flow.save(result.isel(step=[]), path, overwrite=True)
    xr.testing.assert_identical(flow.load(path), combined)


def test_format_3_still_opens():
    result = flow.load(Path(__file__).parents[1] / "fixtures" / "checkpoint-2" / "result.nc")
    assert result.attrs["format_version"] == 3
    assert result.i_y_shuffled.shape == (5, 3, 1, 2, 2)
    np.testing.assert_allclose(result.i_x, result.i_y + result.i_xbar, atol=1e-5)


def test_any_flipped_bit_is_refused(result, path):
    flow.save(result, path)
    content, rng = path.read_bytes(), np.random.default_rng(0)
    for place in [*range(400), *rng.integers(len(content), size=400)]:
        flipped = bytes([content[place] ^ 1 << rng.integers(8)])
        path.write_bytes(content[:place] + flipped + content[place + 1 :])
        with pytest.raises(ValueError, match=r"result\.nc is.* damaged"):
            flow.load(path)


def test_xarray_alone_reads_a_file_and_what_it_changes_can_be_saved_again(result, path):
    flow.save(result, path)
    opened = xr.load_dataset(path)
    xr.testing.assert_equal(opened, result)
    flow.save(opened.isel(seed=[1]), path, overwrite=True)
    xr.testing.assert_identical(flow.load(path), result.isel(seed=[1]))


def test_a_result_beyond_netcdfs_limit_is_written_seed_by_seed(result, path, monkeypatch):
    narrowed = result.isel(split=0)  # which makes scalars of some coordinates
    monkeypatch.setattr(_files, "MOST_BYTES_IN_A_PIECE", narrowed.i_x.nbytes - 1)
    flow.save(narrowed, path)
    assert xr.load_dataset(path).encoding["unlimited_dims"] == {"seed"}
    xr.testing.assert_identical(flow.load(path), narrowed)
    with pytest.raises(ValueError, match="could not be saved"):
        small_sweep()


def test_a_failed_write_names_the_file_and_the_cause(result, path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"Cannot write {path}: File too large"):
            flow.save(result, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    path.touch()
    with pytest.raises(OSError, match="a file stands where its folder should"):
        flow.save(result, path / "inside.nc")
