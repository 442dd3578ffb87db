import json

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

from jaxgibbs import flow, networks, plot
from support import KEY, SMALL, TRAIN, small_sweep


@pytest.fixture(scope="module")
def parts():
    options = SMALL | {"seeds": 3, "batch_size": 25, "splits": None, "progress": False}
    shallow = flow.sweep(KEY, networks.mlp((4, 3)), TRAIN, **options, notes={"a": 1, "b": 1})
    return {1: shallow, 2: small_sweep(notes={"a": 1, "b": 2})}


def test_combining_keeps_every_value_and_each_sweeps_settings(parts, tmp_path):
    both = flow.combine(parts, "depth")
    assert both.layer.values.tolist() == ["hidden_1", "hidden_2", "logits"]
    assert both.step.values.tolist() == [0, 2, 4, 6, 8, 12]
    assert both.diverged.dtype == both.never_learned.dtype == bool
    for depth, part in parts.items():
        own = both.sel(depth=depth).sel({axis: part[axis].values for axis in part.dims})
        for name in part.variables:
            assert own[name].variable.broadcast_equals(part[name].variable), name
        assert both.i_x.sel(depth=depth).count() == part.i_x.size
        assert json.loads(own.settings.item())["notes"] == {"a": 1, "b": depth}
    common = json.loads(both.attrs["settings"])
    assert common["notes"] == {"a": 1}
    assert "batch_size" not in common
    assert both.i_x.units == "bits"
    flow.save(both, tmp_path / "both.nc")
    xr.testing.assert_identical(flow.load(tmp_path / "both.nc"), both)

    ax = plot.accuracy_curves(both, hue="depth").axes[0]
    assert ax.get_legend().get_title().get_text() == "depth, 3 to 5 seeds each"
    assert_allclose(ax.lines[0].get_xydata(), np.c_[0:4, parts[1].accuracy.mean("seed")], 1e-6)
    assert plot.overview(both, hue="depth").axes


def test_combinations_nest_and_take_other_variables_and_selections(parts, result, full_result):
    both = flow.combine(parts, "depth")
    twice = flow.combine({"a": both, "b": both.sel(depth=2)}, "name")
    assert twice.settings.dims == ("name", "depth")
    assert twice.loss.sel(name="b").count(["seed", "step", "split"]).values.tolist() == [0, 40]
    mixed = flow.combine({0.5: result, 1.5: full_result}, "level")
    assert mixed.r_same.sel(level=0.5).isnull().all()
    assert mixed.r_same.count() == full_result.r_same.size
    assert mixed.width.dims == ("layer",)


def test_a_probes_own_axis_may_differ_in_length(result):
    parts = {n: result.assign(u=result.loss.expand_dims(u_axis_0=n, axis=-1)) for n in (2, 3)}
    counts = flow.combine(parts, "units").u.count(["seed", "step", "split"])
    assert counts.values.tolist() == [[40, 40, 0], [40, 40, 40]]


def test_what_cannot_be_combined_is_named(result):
    for arguments, error, message in [
        (([result], "a"), TypeError, "a dict and a name"),
        (({1: result.loss}, "a"), TypeError, "must be a Dataset"),
        (({1: result}, "width"), ValueError, "'width' cannot name the new axis"),
        (({1: result, "b": result}, "a"), TypeError, "all numbers or all strings"),
        (({1: result, 2: result.expand_dims(rate=[1, 2])}, "a"), ValueError, "lacks the axis"),
    ]:
        with pytest.raises(error, match=message):
            flow.combine(*arguments)


def test_differences_are_those_of_a_paired_t_test():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(3, 7, 2)) + 10 * rng.normal(size=(1, 7, 1))
    values[2, 4], values[0, 1:, 1] = np.nan, np.nan
    labelled = xr.DataArray(values, {"rate": [1, 2, 3], "seed": range(7), "split": ["a", "b"]})
    found = flow.compare(labelled, "rate", reference=2, confidence=0.9)
    assert found.pairs.values.tolist() == [[7, 1], [7, 7], [6, 6]]
    for rate, split in [(0, 0), (2, 0), (2, 1)]:
        test = stats.ttest_rel(values[rate, :, split], values[1, :, split], nan_policy="omit")
        interval = test.confidence_interval(0.9)
        assert_allclose([found.low[rate, split], found.high[rate, split]], interval)
        assert_allclose(found.difference[rate, split], np.mean(interval))
    assert not found.sel(rate=2)[["difference", "low", "high"]].to_array().any()
    assert np.isnan(found.low[0, 1])


def test_what_cannot_be_compared_is_named(result):
    with pytest.raises(TypeError, match="one variable"):
        flow.compare(result, "split")
    with pytest.raises(ValueError, match="no seed axis"):
        flow.compare(result.loss.mean("seed"), "split")
    with pytest.raises(ValueError, match=r"one of \['step', 'split'\]"):
        flow.compare(result.loss, "rate")
    with pytest.raises(ValueError, match="no label 'held'"):
        flow.compare(result.loss, "split", reference="held")
    with pytest.raises(ValueError, match="between 0 and 1"):
        flow.compare(result.loss, "split", confidence=95)
