"""Results on disk, as NetCDF."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

# Format 2 only adds to format 1, whose files therefore open as they are.
FORMAT_VERSION = 2
# A mark in a result's `encoding`, which no file keeps.
WRITTEN_ELSEWHERE = "written_by_another_process"


def save(result: xr.Dataset, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Writes a result as NetCDF. The file appears whole or not at all.

    Of the processes that shared a sweep, only the first writes, so all can run one script.

    Raises:
        FileExistsError: if `path` exists and `overwrite` is False.
    """
    if "format_version" not in result.attrs:
        raise ValueError(
            "This Dataset has no format_version, so load would refuse it. Pass a result of "
            "flow.sweep or flow.collect, or write other data with its own to_netcdf."
        )
    if empty := [axis for axis, size in result.sizes.items() if size == 0]:
        raise ValueError(f"This result is empty along {empty}, which NetCDF 3 cannot hold.")
    if result.encoding.get(WRITTEN_ELSEWHERE):
        return
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as scratch:
        draft = Path(scratch, "result.nc")
        # A loaded result remembers its old dtypes, and would cast changed values back to them.
        result.drop_encoding().to_netcdf(draft, engine="scipy")
        try:
            # Creating the file claims the name in one step, even against another process.
            path.touch(exist_ok=overwrite)
        except FileExistsError:
            raise FileExistsError(f"{path} exists. Pass overwrite=True to replace it.") from None
        draft.replace(path)


def load(path: str | os.PathLike[str]) -> xr.Dataset:
    """Reads a saved result into memory, exactly as it was saved.

    Raises:
        ValueError: if the file is damaged, is not a result, or has a newer format.
    """
    import xarray as xr

    path = Path(path).expanduser()
    with path.open("rb") as file:
        try:
            result = xr.load_dataset(file, engine="scipy")
        except (ValueError, TypeError, LookupError, OSError) as error:
            raise ValueError(f"{path} is not a NetCDF 3 file, or is damaged.") from error
    version = result.attrs.get("format_version")
    if not isinstance(version, int | np.integer):
        raise ValueError(f"{path} is not a jaxgibbs result: it has no format_version.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than the version "
            f"{FORMAT_VERSION} that this jaxgibbs reads. Upgrade jaxgibbs."
        )
    return result
