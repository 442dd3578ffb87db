import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

from jaxgibbs import information, plot, posterior

PANELS = [plot.information_plane, plot.information_curves, plot.loss_curves, plot.accuracy_curves]


def lines(ax, kind=None):
    return [line for line in ax.lines if line.get_gid() == kind]


def test_the_plane_draws_each_layers_mean_path(result):
    ax = plot.information_plane(result, split="test").axes[0]
    mean = result.sel(split="test", estimator="gibbs").mean("seed")
    assert [text.get_text() for text in ax.get_legend().texts] == ["hidden_1", "hidden_2", "logits"]
    for line, layer in zip(lines(ax), result.layer.values, strict=True):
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
    assert len(lines(ax)) == values.shape[-1]
    for index, (line, band) in enumerate(zip(lines(ax), ax.collections, strict=True)):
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
    assert len(lines(figure.axes[0])) == narrowed.layer.size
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


def test_the_ceilings_that_apply_are_drawn_and_named(full_result):
    def drawn(quantity, estimator, **options):
        ax = plot.information_curves(full_result, quantity, estimator=estimator, **options).axes[0]
        heights = [line.get_ydata()[0] for line in lines(ax, "ceiling")]
        return [(text.get_text(), height) for text, height in zip(ax.texts, heights, strict=True)]

    def bits(count):
        return pytest.approx(np.log2(count))

    assert drawn("i_x", "gibbs") == [("log units", bits(3)), ("log units", bits(7))]
    assert drawn("i_x", "bins") == [("log examples", bits(50))]
    assert drawn("i_y", "bins") == [("$H(Y)$", full_result.h_y.item())]
    assert drawn("i_y", "bins", ceilings=False) == []
    plane = plot.information_plane(full_result, estimator="bins").axes[0]
    assert lines(plane, "ceiling")[0].get_xdata()[0] == bits(50)
    assert max(plane.get_xlim()[0], plane.get_ylim()[0]) <= 0


def test_the_baseline_and_the_bottleneck_curve_are_drawn(full_result):
    expected = full_result.i_y_shuffled.sel(estimator="bins", split="train").mean("seed").T
    ax = plot.information_curves(full_result, "i_y", estimator="bins").axes[0]
    assert_allclose([line.get_ydata() for line in lines(ax, "baseline")], expected, rtol=1e-6)
    curve = information.BottleneckCurve([9, 2], [1, 0.5], [0.8, 0.4], [True, True])
    ax = plot.information_plane(full_result, estimator="bins", bottleneck=curve).axes[0]
    (crosses,) = [each for each in ax.collections if each.get_gid() == "baseline"]
    assert_allclose(crosses.get_offsets()[:, 1], expected[:, -1], rtol=1e-6)
    assert_allclose(lines(ax)[-1].get_data(), [[0, 0.5, 1], [0, 0.4, 0.8]])


def test_estimators_stand_side_by_side(full_result):
    figure = plot.estimator_comparison(full_result)
    grid = np.reshape(figure.axes[:6], (3, 2))
    assert [ax.get_title() for ax in grid[0]] == ["gibbs", "bins"]
    expected = full_result.i_x.sel(estimator="bins", layer="hidden_1", split="train").mean("seed")
    assert_allclose(grid[1, 1].lines[0].get_ydata(), expected, rtol=1e-6)


@pytest.mark.parametrize("split", [None, "train"])
def test_diagnostics_and_probes_are_drawn(full_result, split):
    for name in ("r_same", "second_overlap"):
        ax = plot.diagnostic_curves(full_result, name, split=split).axes[0]
        expected = np.atleast_2d(full_result[name].isel(split=0).mean("seed").T)
        assert_allclose([line.get_ydata() for line in ax.lines], expected, rtol=1e-6)
    with pytest.raises(ValueError, match=r"no diagnostic 'r'; it has .*'r_same'"):
        plot.diagnostic_curves(full_result, "r")


def test_reliability_draws_each_predictions_filled_bins():
    logs = np.log(np.float32([[0.9, 0.1], [0.1, 0.9], [0.6, 0.4], [0.4, 0.6]]))
    prediction = posterior.ClassPrediction(logs, 0 * logs, logs)
    ax = plot.reliability({"mine": prediction}, [0, 0, 0, 1], bins=4).axes[0]
    assert_allclose(ax.lines[1].get_xydata(), [[0.6, 1], [0.9, 0.5]], rtol=1e-6)
    assert [text.get_text() for text in ax.get_legend().texts] == ["mine: 0.400"]


def test_the_regression_band_is_sorted_and_adds_the_noise():
    mean = np.float32([[0, 2], [0, 0], [0, 1]])
    prediction = posterior.RegressionPrediction(mean, np.full((3, 2), 9.0), 16.0)
    ax = plot.regression_band([[2], [0], [1]], prediction, output=1, level=0.6827).axes[0]
    assert_allclose(ax.lines[0].get_xydata(), [[0, 0], [1, 1], [2, 2]])
    tops = [band.get_paths()[0].vertices[:, 1].max() for band in ax.collections]
    assert_allclose(tops, [2 + 3, 2 + 5], rtol=1e-4)
    with pytest.raises(ValueError, match=r"x must have shape \(3, 1\)"):
        plot.regression_band(mean, prediction)


def test_names_stay_text(full_result):
    names = {"layer": ["_fc2", "cost $5_$"], "split": ["$_$"], "estimator": ["_a", "$b^$"]}
    result = full_result.assign_coords(names)
    for figure in (
        plot.overview(result, estimator="$b^$"),
        plot.estimator_comparison(result),
        plot.diagnostic_curves(result.rename(r_same="$^$"), "$^$"),
    ):
        figure.canvas.draw()
        legend = figure.legends[0] if figure.legends else figure.axes[0].get_legend()
        assert [text.get_text() for text in legend.get_texts()][:2] == names["layer"]


@pytest.fixture
def grid(result):
    """Two cells. In the second, seed 0 diverged and seeds 1 and 2 never learned."""
    other = result.copy(deep=True).assign(loss=2 * result.loss)
    other.diverged[0], other.never_learned[1:3] = True, True
    return xr.concat([result, other], xr.DataArray([0.001, 0.01], dims="rate", name="rate"))


def test_a_hue_has_a_colour_and_a_count_for_each_label(grid):
    ax = plot.loss_curves(grid, hue="rate").axes[0]
    assert [text.get_text() for text in ax.get_legend().texts] == [
        "0.001",
        "0.01 (1 diverged, 2 never learned)",
        "train",
        "test",
    ]
    drawn = [line for line in ax.lines if len(line.get_xdata())]
    assert [(line.get_color(), line.get_marker()) for line in drawn] == [
        (color, marker) for color in ("C0", "C1") for marker in "os"
    ]
    assert_allclose(drawn[3].get_ydata(), grid.loss[1, 1:, :, 1].mean("seed"), rtol=1e-6)
    single = plot.loss_curves(grid.sel(rate=0.01)).axes[0].get_legend()
    assert single.get_title().get_text() == "4 seeds (1 diverged, 2 never learned)"


def test_every_figure_takes_a_hue(grid, full_result):
    for draw in [*PANELS, plot.overview, plot.estimator_comparison]:
        draw(grid, hue="rate").canvas.draw()
    assert (
        plot.information_curves(full_result, "i_y", hue="estimator").axes[0].get_title()
        == "train split"
    )
    assert plot.diagnostic_curves(full_result, "r_same", hue="layer").axes
    with pytest.raises(ValueError, match="hue='rate'"):
        plot.loss_curves(grid)
    with pytest.raises(ValueError, match="hue must be one of"):
        plot.loss_curves(grid, hue="width")


def test_a_band_can_be_the_confidence_interval_of_the_mean(result):
    train = result.sel(split="train")
    (band,) = plot.loss_curves(train, band="confidence").axes[0].collections
    corners = band.get_paths()[0].vertices
    expected = stats.ttest_1samp(train.loss[:, -1], 0).confidence_interval()
    assert_allclose(np.unique(corners[corners[:, 0] == 3, 1]), expected, rtol=1e-5)
    assert not plot.loss_curves(train, band=None).axes[0].collections
    with pytest.raises(ValueError, match="band must be"):
        plot.loss_curves(train, band="sd")
