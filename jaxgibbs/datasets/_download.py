"""Downloading IDX archives, whose addresses and hashes tensorflow-datasets knows."""

import hashlib
import os
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path

_ARCHIVES = [
    f"{split}-{role}-ubyte.gz"
    for split in ("train", "t10k")
    for role in ("images-idx3", "labels-idx1")
]
_PATIENCE_SECONDS = 7.0


def fetch(name: str) -> Path:
    """The folder that holds the data set's archives, downloaded if they are not there yet."""
    data_dir = Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()
    folder = data_dir / "downloads" / "jaxgibbs" / name
    if not all((folder / archive).is_file() for archive in _ARCHIVES):
        _download(name, folder)
    return folder


def _download(name: str, folder: Path) -> None:
    import requests

    way_out = (
        "Put its four IDX files in a folder, and use "
        f'datasets.load("{name}", directory=FOLDER) or jaxgibbs flow --data FOLDER.'
    )
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise ImportError(f"Downloading {name} needs tensorflow-datasets. {way_out}") from error

    infos = tfds.builder_cls(name).url_infos
    missing = {url: info for url, info in infos.items() if not (folder / info.filename).is_file()}
    if obstacle := _obstacle(first_url := next(iter(missing))):
        raise ConnectionError(f"Cannot download {name} from {first_url}: {obstacle}. {way_out}")

    folder.mkdir(parents=True, exist_ok=True)
    for url, info in missing.items():
        # TFDS's own downloader would wait for ever on a server that falls silent.
        try:
            response = requests.get(url, timeout=2 * _PATIENCE_SECONDS)
            response.raise_for_status()
        except OSError as error:
            raise ConnectionError(f"The {name} download failed: {error} {way_out}") from error
        if hashlib.sha256(response.content).hexdigest() != info.checksum:
            raise ConnectionError(f"The {name} download has a wrong checksum. {way_out}")
        # Only whole files reach the folder.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            Path(scratch, info.filename).write_bytes(response.content)
            Path(scratch, info.filename).replace(folder / info.filename)


def _obstacle(url: str) -> str | None:
    """Why a download cannot start, if so."""
    import requests

    answer: Future[str | None] = Future()

    def ask() -> None:
        try:
            with requests.get(url, stream=True, timeout=2 * _PATIENCE_SECONDS) as response:
                answer.set_result(None if response.ok else f"HTTP status {response.status_code}")
        except OSError as error:
            answer.set_result(f"no connection ({type(error).__name__})")

    # A socket's time-out covers neither the name look-up nor the sum over a host's addresses.
    threading.Thread(target=ask, daemon=True).start()
    try:
        return answer.result(_PATIENCE_SECONDS)
    except TimeoutError:
        return f"no answer in {_PATIENCE_SECONDS:g} seconds"
