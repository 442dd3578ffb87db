import json

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

from jaxgibbs import flow, information, plot, posterior

PANELS = [plot.information_plane, plot.information_curves, plot.loss_curves, plot.accuracy_curves]


def lines(ax, kind=None):
    """Those that hold data. The default is the curves, without ceilings or baselines."""
    kinds = [kind] if kind else [None, "layer", "split"]
    return [line for line in ax.lines if line.get_gid() in kinds and len(line.get_xdata())]


def keys(legend):
    return [text.get_text() for text in legend.get_texts()]


def test_the_plane_draws_each_layers_mean_path(result):
    ax = plot.information_plane(result, split="test").axes[0]
    mean = result.sel(split="test", estimator="gibbs").mean("seed")
    assert [text.get_text() for text in ax.get_legend().texts] == ["hidden_1", "hidden_2", "logits"]
    for line, layer in zip(lines(ax, "path"), result.layer.values, strict=True):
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


@pytest.mark.parametrize(
    "draw",
    [
        plot.information_curves,
        plot.information_plane,
        plot.depth_curves,
        plot.overview,
        plot.estimator_comparison,
    ],
)
def test_a_seed_with_a_nan_is_left_out_of_the_figure_and_counted(result, draw):
    result.i_x[0, -1, 0, 1] = result.i_y[0, -1, 0, 1] = np.nan
    result.never_learned[0] = True
    figure, expected = draw(result), draw(result.isel(seed=slice(1, None)))
    for ax, other in zip(figure.axes, expected.axes, strict=True):
        for line, same in zip(ax.lines, other.lines, strict=True):
            assert_allclose(line.get_xydata(), same.get_xydata(), equal_nan=False)
    legend = figure.legends[0] if figure.legends else figure.axes[0].get_legend()
    assert legend.get_title().get_text() == "4 seeds (1 left out for NaN)"


def test_a_nan_counts_only_where_it_is_drawn_and_never_costs_every_seed(result):
    def caption(figure):
        return figure.axes[0].get_legend().get_title().get_text()

    result.loss[0, 1, 1] = np.nan
    assert caption(plot.loss_curves(result.sel(split="train"))) == "5 seeds"
    figure = plot.loss_curves(result.expand_dims(rate=[0.1]), hue="rate")
    assert caption(figure) == "rate, 5 seeds each"
    assert keys(figure.axes[0].get_legend())[0] == "0.1 (1 left out for NaN)"
    result.loss[1:, 2, 1] = np.nan
    figure = plot.loss_curves(result)
    assert caption(figure) == "5 seeds (5 with gaps)"
    assert_allclose(figure.axes[0].lines[1].get_ydata(), result.loss[..., 1].values.mean(0), 1e-6)


@pytest.mark.parametrize("axis", ["seed", "step", "split", "layer", "estimator"])
def test_a_narrowed_result_still_draws(result, axis):
    narrowed = result.isel({axis: 0})
    figure = plot.information_plane(narrowed)
    assert len(lines(figure.axes[0], "path")) == narrowed.layer.size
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
    for options, message in [
        ({"labels": ["a"]}, "labels must be a dict"),
        ({"colors": "reddish"}, "names no colour map"),
        ({"colors": ["red"]}, "has 1 colours"),
        ({"colors": {"logits": "reddish"}}, "'reddish', which is not a colour"),
        ({"ax": [None]}, "ax must be one Matplotlib Axes"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            plot.information_plane(result, **options)
    with pytest.raises(ValueError, match=r"no step 5; it has \[0, 4, 8, 12\]"):
        plot.depth_curves(result, step=5)
    with pytest.raises(ValueError, match="one of the layers' variables"):
        plot.depth_curves(result, "loss")
    with pytest.raises(ValueError, match="only one step"):
        plot.plane_animation(result.isel(step=0))
    result.diverged[:] = True
    with pytest.raises(ValueError, match="All 5 seeds diverged"):
        plot.information_plane(result)
    assert not plt.get_fignums()


def test_the_ceilings_that_apply_are_drawn_and_named(full_result):
    def drawn(quantity, estimator, **options):
        ax = plot.information_curves(full_result, quantity, estimator=estimator, **options).axes[0]
        heights = [line.get_ydata()[0] for line in lines(ax, "ceiling")]
        return heights, [(text.get_text(), text.xy[1]) for text in ax.texts]

    def bits(count):
        return pytest.approx(np.log2(count))

    assert drawn("i_x", "gibbs") == ([bits(3), bits(7)], [("log units", bits(7))])
    assert drawn("i_x", "bins") == ([bits(50)], [("log examples", bits(50))])
    assert drawn("i_y", "bins")[1] == [("$H(Y)$", full_result.h_y.item())]
    assert drawn("i_y", "bins", ceilings=False) == ([], [])
    plane = plot.information_plane(full_result, estimator="bins").axes[0]
    assert lines(plane, "ceiling")[0].get_xdata()[0] == bits(50)
    assert max(plane.get_xlim()[0], plane.get_ylim()[0]) <= 0


def test_the_baseline_and_the_bottleneck_curve_are_drawn(full_result):
    expected = full_result.i_y_shuffled.sel(estimator="bins", split="train").mean("seed").T
    ax = plot.information_curves(full_result, "i_y", estimator="bins").axes[0]
    assert_allclose([line.get_ydata() for line in lines(ax, "baseline")], expected, rtol=1e-6)
    curve = information.BottleneckCurve([9, 2], [1, 0.5], [0.8, 0.4], [True, True])
    ax = plot.information_plane(full_result, estimator="bins", bottleneck=curve).axes[0]
    crosses = [line.get_ydata()[0] for line in lines(ax, "baseline")]
    assert_allclose(crosses, expected[:, -1], rtol=1e-6)
    assert_allclose(lines(ax)[-1].get_data(), [[0, 0.5, 1], [0, 0.4, 0.8]])


def test_estimators_stand_side_by_side(full_result):
    figure = plot.estimator_comparison(full_result)
    grid = np.reshape(figure.axes[:6], (3, 2))
    assert [ax.get_title() for ax in grid[0]] == ["gibbs, temperature 1", "bins"]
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
        figure.draw_without_rendering()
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
    style = {"labels": {0.001: "slow", "rate": "step size"}, "colors": {0.001: "navy"}}
    for draw in [*PANELS, plot.depth_curves, plot.overview, plot.estimator_comparison]:
        figure = draw(grid, hue="rate", **style)
        legend = figure.legends[0] if figure.legends else figure.axes[0].get_legend()
        assert (keys(legend)[0], legend.legend_handles[0].get_color()) == ("slow", "navy")
        assert legend.get_title().get_text() == "step size, 5 seeds each"
    assert (
        plot.information_curves(full_result, "i_y", hue="estimator").axes[0].get_title()
        == "Information about the label\ntrain split"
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


def test_a_list_or_a_colour_map_colours_the_layers_in_order(result):
    def colors(chosen):
        ax = plot.information_curves(result, colors=chosen).axes[0]
        return [line.get_color() for line in lines(ax)]

    assert colors(["red", "green", "blue"]) == ["red", "green", "blue"]
    assert_allclose(colors("cividis"), plt.get_cmap("cividis")([0, 0.45, 0.9]))


def test_the_layers_are_joined_at_each_epoch(result):
    result.i_x[:, :, :, 1] = np.nan  # as for a layer that only another sweep has
    ax = plot.information_plane(result, join_layers=True).axes[0]
    (joins,) = [each for each in ax.collections if each.get_gid() == "joins"]
    mean = result.isel(split=0, estimator=0, layer=[0, 2]).mean("seed")
    assert_allclose(joins.get_segments(), np.stack([mean.i_x, mean.i_y], axis=-1), rtol=1e-6)
    assert_allclose(joins.get_array(), result.epoch)


def test_each_frame_shows_the_plane_up_to_its_epoch_on_the_same_axes(result, tmp_path):
    frames = []

    def note(*_):
        (ax,) = plt.gcf().axes
        path = lines(ax, "path")[0].get_xdata().tolist()
        frames.append((ax.get_title().splitlines()[0], path, ax.viewLim.bounds, ax.bbox.bounds))

    animation = plot.plane_animation(result, frames=2)
    animation.save(tmp_path / "a.gif", "pillow", progress_callback=note)
    first, last = frames
    assert (first[0], last[0]) == ("Information plane at epoch 0", "Information plane at epoch 3")
    mean = result.i_x[:, :, 0, 0, 0].mean("seed")
    assert_allclose(first[1] + last[1], [mean[0], *mean], rtol=1e-6)
    assert first[2:] == last[2:]


def test_depth_curves_draw_the_last_step_or_a_chosen_one(full_result):
    mean = full_result.mean("seed").isel(split=0)
    ax = plot.depth_curves(full_result, "i_y", estimator="bins").axes[0]
    assert_allclose(lines(ax)[0].get_ydata(), mean.i_y[-1, :, 1], rtol=1e-6)
    assert_allclose(lines(ax, "baseline")[0].get_ydata(), mean.i_y_shuffled[-1, :, 1], rtol=1e-6)
    assert_allclose(lines(ax, "ceiling")[0].get_ydata(), mean.i_y_ceiling[:, 1])
    assert [tick.get_text() for tick in ax.get_xticklabels()] == mean.layer.values.tolist()
    ax = plot.depth_curves(full_result, "r_same", step=4).axes[0]
    assert_allclose(lines(ax)[0].get_ydata(), mean.r_same.sel(step=4), rtol=1e-6)
    assert ax.get_title() == "r_same\ntrain split, epoch 1"


def measured_with(result, estimator="gibbs", positions=("none",) * 3):
    settings = json.loads(result.attrs["settings"]) | {"estimators": {"gibbs": estimator}}
    changed = result.assign_coords(positions=("layer", np.array(positions, object)))
    return changed.assign_attrs(settings=json.dumps(settings))


@pytest.mark.parametrize(
    ("estimator", "positions", "said"),
    [
        ("gibbs(temperature=2.0)", "none", "temperature 2, train split"),
        ("gibbs(temperature='spread')", "none", "temperature = spread, train split"),
        ("gibbs", "flatten", "temperature 1, train split, positions flattened"),
        ("gibbs_of_mine", "each", "train split, positions taken one by one"),
    ],
)
def test_titles_say_how_the_layers_were_measured(result, estimator, positions, said):
    figure = plot.information_curves(measured_with(result, estimator, [positions, "none", "none"]))
    title = figure.axes[0].get_title().replace("\n", " ")
    assert title == f"Information about the input gibbs, {said}"


def test_the_legend_says_where_lines_were_measured_differently(result):
    mixed = measured_with(result, positions=["flatten", "mean", "none"])
    legend = plot.information_curves(mixed).axes[0].get_legend()
    assert keys(legend) == ["hidden_1 (flattened)", "hidden_2 (averaged)", "logits"]
    other = measured_with(result, "gibbs(temperature=0.5)", ["mean"] * 3).isel(layer=[0, 2])
    ax = plot.depth_curves(flow.combine({"a": result, "b": other}, "net"), hue="net").axes[0]
    assert keys(ax.get_legend())[:2] == [
        "a (temperature 1)",
        "b (temperature 0.5, positions averaged)",
    ]
    assert lines(ax)[1].get_xdata().tolist() == [1, 3]


@pytest.fixture
def with_diagnostics(result):
    values = result.i_x.isel(estimator=0, drop=True)
    in_bits = values.assign_attrs(long_name="I(Y;T) by a probe", units="bits")
    spread = values.where(result.step > 0).drop_attrs().assign_attrs(long_name="scale")
    return result.assign(p=in_bits, p_standard_error=in_bits, r=values.drop_attrs(), spread=spread)


def test_the_overview_adds_the_spread_and_the_diagnostics_in_bits(with_diagnostics):
    spread, probe = plot.overview(with_diagnostics).axes[6:]
    assert (spread.get_ylabel(), spread.get_yscale()) == ("scale", "log")
    assert spread.get_xlim() == probe.get_xlim()
    assert probe.get_ylabel() == "I(Y;T) by a probe (bits)"


def test_saved_activations_are_drawn_against_depth(with_diagnostics):
    saved = with_diagnostics.isel(seed=[0], step=[-1])
    saved = saved.drop_vars(["loss", "accuracy", "diverged", "never_learned"])
    plane, *others = plot.overview(saved).axes
    assert not plane.child_axes
    assert [ax.get_xlabel() for ax in others] == ["layer"] * 5
    assert_allclose(lines(others[0])[0].get_ydata(), saved.i_x[0, 0, 0, :, 0])
    assert plot.estimator_comparison(saved).axes[1].get_xlabel() == "layer"
    for draw in (plot.loss_curves, plot.accuracy_curves):
        with pytest.raises(ValueError, match="saved activations"):
            draw(saved)
