import contextlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxgibbs import datasets

X, Y = np.arange(12.0).reshape(6, 2), np.array([2, 0, 1, 1, 0, 2])
IMAGES = (20 * X[:, None]).astype(np.uint8)


@pytest.fixture
def read(tmp_path):
    def write_and_read(*unnamed, **arrays):
        np.savez_compressed(tmp_path / "data.npz", *unnamed, **arrays)
        return datasets.from_npz(tmp_path / "data.npz")

    return write_and_read


@pytest.mark.parametrize(
    "labels",
    [Y, 10 * Y - 5, Y + 1.0, Y / 2, Y[:, None], np.eye(3)[Y], np.array(["ant", "bee", "ñu"])[Y]],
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
        ({"x": X, "y": Y.astype(object)}, "Python objects, which need pickle"),
        ({"x": X, "y": Y[:5]}, "6 rows and 5 labels"),
        ({"x": X[:0], "y": Y[:0]}, "no examples"),
        ({"x": X, "y": X[:, 0] + 0.5}, "bin continuous targets"),
        ({"x": X, "y": np.where(Y, Y, np.nan)}, "label NaN"),
        ({"x": X, "outcome": Y}, r"no array y; it holds \['x', 'outcome'\]"),
        ({"x": X, "images": X, "y": Y}, "several arrays that could be x"),
        ({"x": X, "y": Y, "x_test": X}, "no array y_test"),
        ({"x": X, "y": Y, "x_test": X, "y_test": np.full(6, "one")}, "different forms"),
        ({"x": X, "y": Y, "x_test": X[:, :1], "y_test": Y}, "must agree in shape"),
        ({"x": IMAGES, "y": Y, "x_test": IMAGES / 9 - 1, "y_test": Y}, "uint8.* scales may differ"),
        ({"x": X, "y": Y, "x_val": X, "y_val": Y}, r"splits \['val'\].*read_splits"),
        ({"x": X, "y": Y, "test_data": X, "test_targets": Y}, "test_data.* would not be read"),
        ({"x": X, "y": Y, "a": X[:3], "b": Y[:3]}, r"\['a'\], which may belong to a split"),
        ({"x": X, "y": Y, "test_mask": Y > 1}, r"ignore=\['test_mask'\]"),
        ({"x": X, "y": np.eye(3)[Y], "x_test": X, "y_test": Y + 1}, "different forms"),
        ({"x": X, "y": Y > 0, "x_test": X, "y_test": np.where(Y, 1, -1)}, "different forms"),
        ({"x": X, "y": Y, "x_test": X / 11, "y_test": Y}, "whole numbers.* scales may differ"),
        ({"x": IMAGES, "y": Y, "x_new": X, "y_new": Y}, "must agree in shape"),
        ({"x": X, "y": Y, "labelsDev": Y[:3]}, "labelsDev.* would not be read"),
        ({"x": X, "y": Y, "a": X[:3].T, "b": Y[:3]}, r"\['a'\], which may belong to a split"),
        ({"x": X, "y": Y, "a": X[:2], "b": Y[:2]}, r"\['a'\], which may belong to a split"),
        ({"x": X, "y": Y, "holdOut": Y[:3]}, "holdOut.* would not be read"),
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
        with pytest.raises(ValueError, match=r"Cannot read .* as an \.npz archive"):
            datasets.from_npz(path)


def test_damage_anywhere_is_refused_or_harmless(tmp_path):
    path = tmp_path / "data.npz"
    np.savez(path, x=X, y=Y)
    content = path.read_bytes()
    for place in range(len(content)):
        path.write_bytes(content[:place] + bytes([content[place] ^ 0x41]) + content[place + 1 :])
        with contextlib.suppress(ValueError):
            assert_array_equal(datasets.from_npz(path)[0][0], X)


def test_byte_images_are_scaled_and_byte_tables_are_not(read):
    table = X.astype(np.uint8)
    assert_array_equal(read(x=table, y=Y)[0][0], X)
    np.testing.assert_allclose(read(x=table[:, None], y=Y)[0][0][:, 0], X / 255, rtol=1e-7)


@pytest.mark.parametrize("other", [IMAGES.astype(np.float32), IMAGES.astype(int), IMAGES / 255])
def test_splits_get_one_scale_whichever_holds_the_bytes(read, other):
    for x, x_test in [(IMAGES, other), (other, IMAGES)]:
        for split in read(x=x, y=Y, x_test=x_test, y_test=Y):
            np.testing.assert_allclose(split[0], IMAGES / 255, rtol=1e-6)


@pytest.mark.parametrize("whole", [X.astype(np.uint8), X, IMAGES.astype(int), (X > 4)[:, None]])
def test_whole_numbers_follow_a_split_that_was_scaled_like_bytes(read, whole):
    if whole.dtype == bool:
        whole, scaled = whole.astype(np.uint8), whole.astype(float)
    else:
        scaled = whole / 255
    for split in read(x=whole, y=Y, x_test=scaled, y_test=Y):
        np.testing.assert_allclose(split[0], scaled, rtol=1e-6)


@pytest.mark.parametrize("spelled", [["0 ", "1 ", "2 "], ["0.0", "1.0", "2.0"]])
def test_splits_that_spell_their_labels_differently_get_one_numbering(read, spelled):
    for split in read(x=X, y=Y.astype(str), x_test=X, y_test=np.array(spelled)[Y]):
        assert_array_equal(split[1], Y)


@pytest.mark.parametrize(
    ("y", "y_test"),
    [
        ((Y / 10).astype(np.float32), Y / 10),
        (5 * Y, (5 * Y).astype(str)),
        (np.array(["a", "b", "ñ"])[Y], np.array([b"a", b"b", "ñ".encode()])[Y]),
    ],
)
def test_splits_get_one_numbering_whatever_their_dtypes(read, y, y_test):
    for split in read(x=X, y=y, x_test=X, y_test=y_test):
        assert_array_equal(split[1], Y)
        assert_array_equal(split.classes[Y], y)


@pytest.mark.parametrize("names", [("Xtest", "Ytest"), ("X-te", "Y-te"), ("testX", "test.labels")])
def test_a_test_split_is_found_however_it_is_spelled(read, names):
    beside = {"x_mean": X.mean(0), "y_mean": Y.mean(), "train_std": X.std(0), "index": np.arange(6)}
    beside |= {"covariance": np.cov(X.T), "std_dev": X.std(0)}
    _, test = read(x=X, y=Y, **dict(zip(names, (X[:2], Y[:2]), strict=True)), **beside)
    assert_array_equal(test[0], X[:2])


def test_every_split_can_be_read_and_other_arrays_left_out(tmp_path):
    arrays = {"val_images": X[:2], "val_labels": [7, 0], "x": X, "y": Y, "test_mask": Y > 0}
    np.savez(tmp_path / "data.npz", **arrays)
    splits = datasets.read_splits(tmp_path / "data.npz", ignore=["test_mask"])
    assert list(splits) == ["train", "val"]
    assert_array_equal(splits["val"][1], [3, 0])
