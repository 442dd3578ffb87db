"""Downloads, with the addresses that tensorflow-datasets gives moved to loopback."""

import dataclasses
import functools
import hashlib
import http.server
import socket
import sys
import threading

import pytest
import tensorflow_datasets as tfds

from jaxgibbs import datasets
from jaxgibbs.datasets import _download
from support import assert_loaded, write_idx_folder


@pytest.fixture
def served(tmp_path):
    return tmp_path / "served"


@pytest.fixture
def raw(served):
    return write_idx_folder(served)


@pytest.fixture
def move_to(monkeypatch, served, raw):
    def move(name, port):
        moved = {}
        for info in tfds.builder_cls(name).url_infos.values():
            content = (served / info.filename).read_bytes()
            moved[f"http://127.0.0.1:{port}/{info.filename}"] = dataclasses.replace(
                info,
                size=type(info.size)(len(content)),
                checksum=hashlib.sha256(content).hexdigest(),
            )
        monkeypatch.setattr(tfds.builder_cls(name), "url_infos", moved)

    return move


@pytest.fixture
def server(served):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "kmnist"])
def test_downloads_once_without_tensorflow(name, server, move_to, raw, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    move_to(name, server.server_port)
    assert_loaded(datasets.load(name), raw)
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    assert_loaded(datasets.load(name), raw)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(b"other"), "wrong checksum"),
        (lambda path: path.unlink(), "404"),
    ],
)
def test_a_failed_download_is_not_kept(spoil, message, server, move_to, served, raw):
    move_to("mnist", server.server_port)
    archive = served / "train-labels-idx1-ubyte.gz"
    content = archive.read_bytes()
    spoil(archive)
    with pytest.raises(ConnectionError, match=f"{message}.*directory=FOLDER"):
        datasets.load("mnist")
    archive.write_bytes(content)
    assert_loaded(datasets.load("mnist"), raw)


@pytest.mark.parametrize(("listens", "message"), [(False, "no connection"), (True, "no answer")])
def test_no_network_says_how_to_use_a_folder(listens, message, move_to, monkeypatch):
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        if listens:
            mute.listen()
            monkeypatch.setattr(_download, "_PATIENCE_SECONDS", 0.5)
        move_to("mnist", mute.getsockname()[1])
        with pytest.raises(ConnectionError, match=f"{message}.*--data FOLDER"):
            datasets.load("mnist")


def test_a_download_that_stalls_midway_times_out(server, move_to, monkeypatch):
    def stall(handler, source, destination):
        destination.write(source.read(10))
        given_up.wait(30)

    given_up = threading.Event()
    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "copyfile", stall)
    monkeypatch.setattr(_download, "_PATIENCE_SECONDS", 0.5)
    move_to("mnist", server.server_port)
    with pytest.raises(ConnectionError, match=r"timed out.*directory=FOLDER"):
        datasets.load("mnist")
    given_up.set()


def test_no_tfds_says_how_to_use_a_folder(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(ImportError, match=r"needs tensorflow-datasets.*directory=FOLDER"):
        datasets.load("mnist")
