import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxgibbs import datasets


def test_images_are_a_noisy_ramp_in_four_orientations():
    (x, y), (test_x, _) = datasets.load("synthetic")
    assert_array_equal(y, [0, 1] * 128)
    assert_allclose(x.mean(axis=(1, 2)), 0, atol=1e-5)
    assert_allclose(x.std(axis=(1, 2)), 1, atol=1e-5)

    ramp = np.array([[32 * min(r, c) / (32 - abs(r - c)) for c in range(32)] for r in range(32)])
    for index, clean in enumerate([ramp, np.rot90(ramp, 2), np.fliplr(ramp), np.flipud(ramp)]):
        noise = x[index::4, ..., 0] * np.sqrt(ramp.var() + 0.1) + ramp.mean() - clean
        assert_allclose(noise.var(), 0.1, rtol=0.02)

    assert_array_equal(x, datasets.load("synthetic")[0][0])
    assert not np.array_equal(x, test_x)


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="choose from synthetic, mnist, fashion_mnist"):
        datasets.load("cifar10")
    with pytest.raises(ValueError, match="Leave directory out"):
        datasets.load("synthetic", "data")
