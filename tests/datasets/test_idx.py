import gzip
import struct
import sys
import tracemalloc

import numpy as np
import pytest

from jaxgibbs import datasets
from support import assert_loaded, idx_bytes, write_idx_folder

IMAGES = "train-images-idx3-ubyte"


@pytest.mark.parametrize("separator", ["-", "."])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_every_spelling_reads_without_tfds(tmp_path, monkeypatch, separator, suffix):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    raw = write_idx_folder(tmp_path, separator, suffix)
    assert_loaded(datasets.load("mnist", directory=str(tmp_path)), raw)
    assert_loaded(datasets.from_idx(tmp_path), raw)


def test_misleading_names_are_harmless(tmp_path):
    raw = write_idx_folder(tmp_path, ".", "")
    for path in list(tmp_path.iterdir()):
        path.rename(f"{path}.gz")
    (tmp_path / IMAGES).mkdir()
    assert_loaded(datasets.from_idx(tmp_path), raw)


def test_wider_types_are_big_endian_and_unscaled(tmp_path):
    write_idx_folder(tmp_path, suffix="")
    images = np.linspace(-5, 300, 400, dtype=np.float32).reshape(20, 4, 5)
    (tmp_path / IMAGES).write_bytes(idx_bytes(images, code=0x0D))
    for path in tmp_path.glob("t10k-*"):
        path.unlink()
    np.testing.assert_array_equal(datasets.from_idx(tmp_path)[0][0], images[..., None], strict=True)


def test_a_test_split_is_whole_or_absent(tmp_path):
    write_idx_folder(tmp_path, suffix="")
    (tmp_path / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(FileNotFoundError, match=r"no t10k-labels-idx1-ubyte or t10k-labels\.idx1"):
        datasets.from_idx(tmp_path)
    (tmp_path / "t10k-images-idx3-ubyte").unlink()
    assert datasets.from_idx(tmp_path)[1] is None
    with pytest.raises(FileNotFoundError, match="no t10k-images"):
        datasets.load("mnist", tmp_path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_cut_anywhere_is_refused(tmp_path, pack):
    write_idx_folder(tmp_path, suffix="")
    content = pack((tmp_path / IMAGES).read_bytes())
    for length in range(len(content)):
        (tmp_path / IMAGES).write_bytes(content[:length])
        with pytest.raises(ValueError, match=f"{IMAGES} .*truncated"):
            datasets.from_idx(tmp_path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_lying_header_is_refused_before_allocation(tmp_path, pack):
    write_idx_folder(tmp_path, suffix="")
    (tmp_path / IMAGES).write_bytes(pack(struct.pack(">4I", 0x803, 10**6, 28, 28) + bytes(100)))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="784,000,000 bytes, but the file holds 100"):
            datasets.from_idx(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>Not found</html>", "not an IDX file"),
        (idx_bytes(np.zeros((20, 4, 5), np.uint8)) + b"\0", "too long"),
        (idx_bytes(np.zeros((19, 4, 5), np.uint8)), "19 rows and 20 labels"),
        (idx_bytes(np.zeros((0, 4, 5), np.uint8)), "no examples"),
    ],
    ids=["html", "too long", "too few", "empty"],
)
def test_other_faults_are_named(tmp_path, content, message):
    write_idx_folder(tmp_path, suffix="")
    (tmp_path / IMAGES).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        datasets.from_idx(tmp_path)


def test_emnists_names_are_read_and_one_of_several_sets_is_chosen(tmp_path):
    def write_set(name):
        raw = write_idx_folder(tmp_path / "made")
        for path in (tmp_path / "made").iterdir():
            path.rename(tmp_path / f"{name}-{path.name.replace('t10k', 'test')}")
        return raw

    raw = write_set("emnist-digits")
    assert_loaded(datasets.from_idx(tmp_path), raw)
    write_set("emnist-letters")
    with pytest.raises(ValueError, match=r"emnist-letters.*Name one"):
        datasets.from_idx(tmp_path)
    assert_loaded(datasets.from_idx(tmp_path / "emnist-digits"), raw)


def test_no_split_is_dropped_or_left_on_another_scale(tmp_path):
    (images, labels), _ = write_idx_folder(tmp_path)
    (tmp_path / "val-images-idx3-ubyte").write_bytes(idx_bytes(images.astype("f4"), 0x0D))
    (tmp_path / "val-labels-idx1-ubyte").write_bytes(idx_bytes(labels))
    with pytest.raises(ValueError, match="read_splits"):
        datasets.from_idx(tmp_path)
    assert_loaded([datasets.read_splits(tmp_path)["val"]], [(images, labels)])
