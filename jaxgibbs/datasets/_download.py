"""IDX archives fetched through tensorflow-datasets, which knows their addresses and hashes."""

import os
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path

from jaxgibbs.datasets._idx import FILE_NAMES

_PATIENCE_SECONDS = 7.0


def fetch(name: str) -> Path:
    """The folder that holds the data set's archives, downloaded if they are not there yet."""
    data_dir = Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()
    folder = data_dir / "downloads" / "jaxgibbs" / name
    archives = [folder / f"{file}.gz" for split in FILE_NAMES.values() for file in split]
    if not all(archive.is_file() for archive in archives):
        _download(name, folder)
    return folder


def _download(name: str, folder: Path) -> None:
    way_out = (
        "Put its four IDX files in a folder, and use "
        f'datasets.load("{name}", directory=FOLDER) or jaxgibbs flow --data FOLDER.'
    )
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise ImportError(f"Downloading {name} needs tensorflow-datasets. {way_out}") from error

    # Preparing the data set would need TensorFlow; the download manager alone does not.
    url_infos = tfds.builder_cls(name).url_infos
    urls = {info.filename: url for url, info in url_infos.items()}
    first_url = next(iter(url_infos))
    if obstacle := _obstacle(first_url):
        raise ConnectionError(f"Cannot download {name} from {first_url}: {obstacle}. {way_out}")

    folder.mkdir(parents=True, exist_ok=True)
    # Only whole files with the right hash reach the folder.
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        manager = tfds.download.DownloadManager(
            download_dir=scratch, url_infos=url_infos, force_checksums_validation=True
        )
        try:
            paths = manager.download(urls)
        except tfds.download.download_manager.NonMatchingChecksumError as error:
            raise ConnectionError(f"The {name} download has a wrong checksum. {way_out}") from error
        except (OSError, tfds.download.DownloadError) as error:
            raise ConnectionError(f"The {name} download failed: {error} {way_out}") from error
        for file_name, path in paths.items():
            Path(path).replace(folder / file_name)


def _obstacle(url: str) -> str | None:
    """Why a download cannot start, if so. Offline, TFDS itself would retry for minutes."""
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
