import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxgibbs import datasets

X, Y = np.arange(12.0).reshape(6, 2), np.array([2, 0, 1, 1, 0, 2])


@pytest.fixture
def read(tmp_path):
    def write_and_read(*unnamed, **arrays):
        np.savez_compressed(tmp_path / "data.npz", *unnamed, **arrays)
        return datasets.from_npz(tmp_path / "data.npz")

    return write_and_read


@pytest.mark.parametrize(
    "labels",
    [Y, 10 * Y - 5, Y + 1.0, Y[:, None], np.eye(3)[Y], np.array(["ant", "bee", "ñu"])[Y]],
)
def test_any_label_values_become_indices(read, labels):
    (x, y), test = read(x=X, y=labels)
    assert_array_equal(x, X)
    assert_array_equal(y, Y)
    assert test is None


def test_usual_names_are_understood(read):
    for train, _ in (read(X, Y), read(X=X, y=Y), read(x_train=X, y_train=Y, other=[None])):
        assert_array_equal(train[0], X)
        assert_array_equal(train[1], Y)


def test_both_splits_share_one_numbering(read):
    train, test = read(x=X, y=10 * Y, x_test=X[:2], y_test=[20, 30])
    assert_array_equal(train[1], Y)
    assert_array_equal(test[1], [2, 3])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y.astype(object)}, "Cannot read y .* pickle"),
        ({"x": X, "y": Y[:5]}, "6 rows and 5 labels"),
        ({"x": X[:0], "y": Y[:0]}, "no examples"),
        ({"x": X, "y": Y + 0.5}, "bin continuous targets"),
        ({"x": X, "y": np.where(Y, Y, np.nan)}, "label NaN"),
        ({"x": X, "outcome": Y}, r"no array y; it holds \['x', 'outcome'\]"),
        ({"x": X, "images": X, "y": Y}, "several arrays that could be x"),
        ({"x": X, "y": Y, "x_test": X}, "no array y_test"),
        ({"x": X, "y": Y, "x_test": X, "y_test": Y.astype(str)}, "text labels in one split"),
        ({"arr_0": X, "arr_1": X, "arr_2": Y}, "unnamed arrays"),
    ],
)
def test_faults_are_named(read, arrays, message):
    with pytest.raises(ValueError, match=message):
        read(**arrays)


def test_other_and_cut_files_are_refused(tmp_path):
    path = tmp_path / "data.npz"
    np.savez(path, x=X, y=Y)
    for content in (path.read_bytes()[:-30], b"", b"x,y\n1,2\n"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"not an \.npz archive, or is damaged"):
            datasets.from_npz(path)
