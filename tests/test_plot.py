import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from jaxgibbs import plot

PANELS = [plot.information_plane, plot.information_curves, plot.loss_curves, plot.accuracy_curves]


def test_the_plane_draws_each_layers_mean_path(result):
    ax = plot.information_plane(result, split="test").axes[0]
    mean = result.sel(split="test", estimator="gibbs").mean("seed")
    assert [text.get_text() for text in ax.get_legend().texts] == ["hidden_1", "hidden_2", "logits"]
    for line, layer in zip(ax.lines, result.layer.values, strict=True):
        path = mean.sel(layer=layer)
        assert_allclose(line.get_data(), [path.i_x, path.i_y], rtol=1e-6)


@pytest.mark.parametrize(
    ("draw", "name"),
    [
        (lambda result: plot.information_curves(result, "i_xbar"), "i_xbar"),
        (plot.loss_curves, "loss"),
        (plot.accuracy_curves, "accuracy"),
    ],
)
def test_curves_are_means_with_percentile_bands(result, draw, name):
    ax = draw(result).axes[0]
    values = (result[name][:, :, 0, :, 0] if name == "i_xbar" else result[name]).values
    assert len(ax.lines) == values.shape[-1]
    for index, (line, band) in enumerate(zip(ax.lines, ax.collections, strict=True)):
        assert_allclose(line.get_data(), [result.epoch, values[..., index].mean(0)], rtol=1e-6)
        outline = band.get_paths()[0].vertices
        edges = outline[outline[:, 0] == 2, 1]
        assert_allclose(
            [edges.min(), edges.max()], np.percentile(values[:, 2, index], [10, 90]), 1e-6
        )


@pytest.mark.parametrize("draw", PANELS)
def test_draws_into_the_users_axes(result, draw):
    figure = plt.figure()
    left, right = figure.subfigures(1, 2)[0].subplots(1, 2)
    assert draw(result, ax=right) is figure
    assert right.lines
    assert not left.lines
    assert plt.get_fignums() == [figure.number]


def test_diverged_seeds_are_left_out_and_counted(result):
    result.diverged[0], result.loss[0, 2:] = True, np.nan
    ax = plot.loss_curves(result).axes[0]
    assert_allclose(ax.lines[0].get_ydata(), result.loss[1:, :, 0].mean("seed"), rtol=1e-6)
    assert ax.get_legend().get_title().get_text() == "4 seeds (1 diverged)"


@pytest.mark.parametrize("axis", ["seed", "step", "split", "layer", "estimator"])
def test_a_narrowed_result_still_draws(result, axis):
    narrowed = result.isel({axis: 0})
    figure = plot.information_plane(narrowed)
    figure.canvas.draw()
    assert len(figure.axes[0].lines) == narrowed.layer.size
    assert len(plot.loss_curves(narrowed).axes[0].lines) == narrowed.split.size


def test_results_still_draw_after_where_and_concat(result):
    expected = result.loss[:, 1:, 0].mean("seed")
    other = result.assign_coords(estimator=["other"])
    for changed in (
        result.where(result.epoch > 0, drop=True),
        result.assign(diverged=result.diverged.astype(int)),
        xr.concat([result, other], "estimator", data_vars="all"),
    ):
        line = plot.loss_curves(changed).axes[0].lines[0]
        assert_allclose(line.get_ydata()[-3:], expected, rtol=1e-6)
    with pytest.raises(ValueError, match=r"extra axes \['rate'\]"):
        plot.loss_curves(result.expand_dims(rate=[0.1, 0.2]))


def test_faults_are_named_and_leave_no_figure(result):
    with pytest.raises(ValueError, match=r"no split 'valid'; it has \['train', 'test'\]"):
        plot.overview(result, split="valid")
    with pytest.raises(ValueError, match="quantity must be one of"):
        plot.information_curves(result, "i_z")
    with pytest.raises(ValueError, match="before reducing"):
        plot.loss_curves(result.mean("seed"))
    result.diverged[:] = True
    with pytest.raises(ValueError, match="All 5 seeds diverged"):
        plot.information_plane(result)
    assert not plt.get_fignums()
