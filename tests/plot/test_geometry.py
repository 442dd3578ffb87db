"""Where things land once a figure is rendered."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from matplotlib.text import Text

from jaxgibbs import plot

# Matplotlib only warns when it gives up on a layout.
pytestmark = pytest.mark.filterwarnings("error")
LONG = "encoder/block_{}/attention/output_projection"


def deep(result, count, name=LONG):
    """Two cells of `count` layers, whose ceilings are of several kinds and lie close together."""
    result = result.isel(layer=np.arange(count) % 2, seed=[0, 1])
    units = xr.DataArray(np.linspace(3, 2.9, count), dims="layer")
    result = result.assign_coords(
        layer=[name.format(index) for index in range(count)],
        log_units=units,
        log_examples=2.95,
        i_x_ceiling=units.clip(max=2.95).where(units > 2.9, 2.89),
    )
    return xr.concat([result, result], xr.Variable("rate", [0.1, 0.2]))


def box(artist):
    return artist.get_window_extent()


def is_inside(inner, outer):
    return (inner.min >= outer.min - 1).all() and (inner.max <= outer.max + 1).all()


def assert_well_laid_out(figure, least_inches):
    figure.draw_without_rendering()
    legends = figure.legends + [ax.get_legend() for ax in figure.axes if ax.get_legend()]
    bars = [bar for ax in figure.axes for bar in ax.child_axes]
    parts = [box(each) for each in (*legends, *figure.texts, *figure.axes)]
    parts += [bar.get_tightbbox() for bar in bars]
    for ax in figure.axes:
        assert min(box(ax).size) >= least_inches * figure.dpi
        parts += [
            box(text) for text in (ax.title, ax.xaxis.label, ax.yaxis.label) if text.get_text()
        ]
        assert all(is_inside(box(name), box(ax)) for name in ax.texts)
        low, high = ax.get_xlim()
        ticks = [each for each in ax.get_xticklabels() if low <= each.get_position()[0] <= high]
        for group in (ax.texts, ticks):
            assert not any(box(a).overlaps(box(b)) for a, b in itertools.combinations(group, 2))
    assert legends
    assert [part for part in parts if not is_inside(part, figure.bbox)] == []
    assert [(a, b) for a, b in itertools.combinations(parts, 2) if a.overlaps(b)] == []
    assert min(text.get_size() for text in figure.findobj(Text) if text.get_text()) >= 6.5


@pytest.mark.parametrize(
    ("draw", "count", "name"),
    [
        (plot.information_plane, 12, LONG),
        (plot.information_curves, 2, LONG + "/and_more" * 8),
        (plot.depth_curves, 20, "block_{}"),
        (plot.depth_curves, 20, LONG),
    ],
    ids=["plane", "curves", "short names by depth", "long names by depth"],
)
def test_a_panel_is_one_column_wide_and_names_every_layer(result, draw, count, name):
    before = dict(plt.rcParams)
    figure = draw(deep(result, count, name).isel(rate=0))
    assert_well_laid_out(figure, 1.7)
    assert figure.get_figwidth() == pytest.approx(3.3)
    shown = "".join(text.get_text().replace("\n", "") for text in figure.findobj(Text))
    assert all(name.format(index) in shown for index in range(count))
    assert dict(plt.rcParams) == before


@pytest.mark.parametrize(("count", "steps"), [(20, [0, 3]), (2, [3])])
def test_an_overview_is_two_columns_wide(result, count, steps):
    figure = plot.overview(deep(result.isel(step=steps), count), hue="rate")
    assert_well_laid_out(figure, 1.2)
    assert figure.get_figwidth() == pytest.approx(7)


@pytest.mark.parametrize("layout", [None, "constrained"])
def test_a_users_figure_keeps_its_size_and_has_room_for_the_legend(result, layout):
    figure, (left, right) = plt.subplots(1, 2, figsize=(7, 3), layout=layout)
    plot.information_plane(deep(result, 2), hue="rate", ax=left)
    plot.information_curves(deep(result, 20).isel(rate=0), ax=right)
    assert_well_laid_out(figure, 0.8)
    assert figure.get_size_inches().tolist() == [7, 3]
    assert "of 20 keys shown" in right.get_legend().get_title().get_text()


def test_a_legend_can_be_left_out_which_leaves_the_axes_in_place(result):
    ax = plt.subplots()[1]
    before = ax.get_position().bounds
    plot.loss_curves(result, legend=False, ax=ax)
    assert (ax.get_legend(), ax.get_position().bounds) == (None, before)


def test_epochs_over_many_decades_have_ticks_that_stay_apart(result):
    wide = result.assign_coords(epoch=("step", [0, 0.002, 1, 3000]))
    assert_well_laid_out(plot.loss_curves(wide, ax=plt.subplots(figsize=(2.4, 2.4))[1]), 0.8)
