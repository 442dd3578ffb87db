import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from jaxgibbs import information

pytestmark = pytest.mark.usefixtures("strict_dtypes")


def binary_entropy(p):
    return (special.entr(p) + special.entr(1 - p)) / np.log(2)


def mutual_information(tables):
    margins = tables.sum(-1, keepdims=True) * tables.sum(-2, keepdims=True)
    return special.rel_entr(tables, margins).sum(axis=(-1, -2)) / np.log(2)


def test_a_binary_symmetric_source_follows_its_closed_form():
    curve = information.bottleneck_curve([[45, 5], [5, 45]])
    flip = np.append(0, np.geomspace(1e-9, 0.5, 100_000))
    i_x, i_y = 1 - binary_entropy(flip), 1 - binary_entropy(0.1 + 0.8 * flip)
    best = np.argmin(i_x - np.array(curve.beta)[:, None] * i_y, axis=1)
    assert_allclose([curve.i_x, curve.i_y], [i_x[best], i_y[best]], atol=1e-3)
    assert curve.converged.all()
    assert not information.bottleneck_curve([[45, 5], [5, 45]], iterations=2).converged.all()


def test_no_channel_on_a_grid_does_better():
    joint = np.array([[0.3, 0.02, 0], [0.1, 0.25, 0.03], [0, 0, 0], [0.02, 0.08, 0.2]])
    curve = information.bottleneck_curve(joint)
    rows = [(a / 8, b / 8, (8 - a - b) / 8) for a in range(9) for b in range(9 - a)]
    channels, joint = np.array(list(itertools.product(rows, repeat=3))), joint[[0, 1, 3]]
    i_x = mutual_information(joint.sum(axis=1)[:, None] * channels)
    i_y = mutual_information(joint.T @ channels)
    beta, found_x, found_y = np.float64(curve[:3])
    best = np.min(i_x - beta[:, None] * i_y, axis=1)
    assert (found_x - beta * found_y <= best + 1e-5 * beta).all()
    assert_allclose(found_y[-1], mutual_information(joint), atol=1e-5)
    assert (np.diff(found_x) >= -1e-5).all()


def test_a_label_that_the_input_fixes_costs_its_own_entropy():
    labels = np.repeat([0, 1, 2], [150, 75, 75])
    curve = information.bottleneck_curve(np.eye(3)[labels], [0.9, 1.1, 50])
    assert_allclose([curve.i_x, curve.i_y], [[0, 1.5, 1.5]] * 2, atol=1e-4)


def test_many_labels_get_enough_clusters():
    assert_allclose(information.bottleneck_curve(np.eye(200), [5]).i_y, np.log2(200), atol=1e-4)


@pytest.mark.parametrize(
    ("joint", "betas", "message"),
    [
        ([1, 2], None, "a table over"),
        ([[1, -1], [1, 1]], None, "negative"),
        ([[0, 0], [0, 0]], None, "all zeros"),
        ([[1, 0], [0, 1]], -np.ones(50), "betas must be positive"),
    ],
)
def test_faults_are_named(joint, betas, message):
    with pytest.raises(ValueError, match=message):
        information.bottleneck_curve(joint, betas)
