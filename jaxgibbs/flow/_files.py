"""Results on disk, as NetCDF 3 with a checksum."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from jaxgibbs._core import _saving

if TYPE_CHECKING:
    import xarray as xr

# Each format only adds to the one before, so older files open as they are.
FORMAT_VERSION = 5
# A mark in a result's `encoding`, which no file keeps.
WRITTEN_ELSEWHERE = "written_by_another_process"
# NetCDF 3 holds no more in one variable, or in one record of all variables along an unlimited axis.
MOST_BYTES_IN_A_PIECE = 2**31 - 2**10

# The first attribute holds the file's SHA-256, as it is with zeros in the place of that hash.
_CHECKSUM, _LEAD, _ZEROS = "jaxgibbs_checksum", "jaxgibbs-sha256:", "0" * 64
_HEAD_BYTES = 2**16
_SCALAR_AXIS = "jaxgibbs_scalar"


def save(result: xr.Dataset, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Writes a result as NetCDF, with a checksum. The file appears whole or not at all.

    Of the processes that shared a sweep, only the first writes, so all can run one script.

    Args:
        result: a Dataset from `sweep`, `collect` or `combine`, or a selection from one.
        path: the file, usually ending in `.nc`. Its folder is made if need be.
        overwrite: whether to replace a file that exists.

    Raises:
        FileExistsError: if `path` exists and `overwrite` is False.
        OSError: if it cannot be written. Any earlier file is then untouched.

    Examples:
        >>> import tempfile
        >>> import xarray as xr
        >>> result = xr.Dataset({"loss": ("seed", [0.5])}, attrs={"format_version": FORMAT_VERSION})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(result, f"{folder}/result.nc")
        ...     load(f"{folder}/result.nc").identical(result)
        True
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
    with _saving.whole_or_not(path, overwrite=overwrite) as draft:
        _write(result, draft)


def load(path: str | os.PathLike[str]) -> xr.Dataset:
    """Reads a saved result into memory, exactly as it was saved.

    Args:
        path: a file that `save` or the command wrote, in this or any earlier release.

    Returns:
        The xarray Dataset that was saved.

    Raises:
        ValueError: if the file is damaged, is not a result, or has a newer format.

    Examples:
        >>> import tempfile
        >>> import xarray as xr
        >>> result = xr.Dataset({"loss": ("seed", [0.5])}, attrs={"format_version": FORMAT_VERSION})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(result, f"{folder}/result.nc")
        ...     print(load(f"{folder}/result.nc").loss.values)
        [0.5]
    """
    import xarray as xr

    path = Path(path).expanduser()
    changed = ValueError(
        f"{path} is damaged: its checksum does not match. Restore it from a copy. If you changed "
        "it with another program, read it with xarray.load_dataset, and save that with flow.save."
    )
    with path.open("rb") as file:
        place, stored, found = _checksums(file)
        if stored != found:
            raise changed
        try:
            result = xr.load_dataset(file, engine="scipy")
        except (ValueError, TypeError, LookupError, OSError) as error:
            raise ValueError(f"{path} is not a NetCDF 3 file, or is damaged.") from error
    if result.attrs.pop(_CHECKSUM, None) is not None and place is None:
        raise changed
    version = result.attrs.get("format_version")
    if not isinstance(version, int | np.integer):
        raise ValueError(f"{path} is not a jaxgibbs result: it has no format_version.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than the version "
            f"{FORMAT_VERSION} that this jaxgibbs reads. Upgrade jaxgibbs."
        )
    if "positions" in result.coords and result.positions.dtype == object:
        # Joining results leaves NaN for a layer that one lacks, which NetCDF holds as "".
        result.positions.values[result.positions.values == ""] = np.nan
    return result.isel({_SCALAR_AXIS: 0}, missing_dims="ignore")


def _write(result: xr.Dataset, path: Path) -> None:
    # A loaded result remembers its old dtypes, and would cast changed values back to them.
    plain, unlimited = _in_pieces(result.drop_encoding())
    others = {name: value for name, value in result.attrs.items() if name != _CHECKSUM}
    plain.attrs = {_CHECKSUM: _LEAD + _ZEROS, **others}
    with path.open("w+b") as file:
        plain.to_netcdf(file, engine="scipy", unlimited_dims=unlimited)
    with path.open("r+b") as file:
        place, _, checksum = _checksums(file)
        assert place is not None
        file.seek(place)
        file.write(checksum)
        file.flush()
        os.fsync(file)


def _in_pieces(result: xr.Dataset) -> tuple[xr.Dataset, list[str]]:
    """A large result is written one seed at a time, or along whichever axis comes first."""
    variables = result.variables
    largest = max(variables.values(), key=lambda each: each.nbytes)
    if largest.nbytes <= MOST_BYTES_IN_A_PIECE:
        return result, []
    axis = largest.dims[0]
    along = [each for each in variables.values() if axis in each.dims]
    piece = sum(each.nbytes for each in along) // result.sizes[axis]
    rest = [each.nbytes for each in variables.values() if axis not in each.dims]
    if max([piece, *rest]) > MOST_BYTES_IN_A_PIECE or any(each.dims[0] != axis for each in along):
        raise ValueError(
            "NetCDF 3 holds a result of this size only in pieces of under 2 GiB along a first "
            "axis that its variables share. Save it in parts, or transpose it."
        )
    # SciPy would write a scalar over the second piece.
    scalars = {
        name: each.set_dims(_SCALAR_AXIS) for name, each in variables.items() if not each.ndim
    }
    return result.assign(scalars), [str(axis)]


def _checksums(file: BinaryIO) -> tuple[int | None, bytes, bytes]:
    """Where its checksum stands, what that is, and what it should be. Older files have none."""
    before, lead, after = file.read(_HEAD_BYTES).partition(_LEAD.encode())
    if not lead:
        file.seek(0)
        return None, b"", b""
    checksum = hashlib.sha256(before + lead + _ZEROS.encode() + after[len(_ZEROS) :])
    while block := file.read(2**20):
        checksum.update(block)
    file.seek(0)
    return len(before + lead), after[: len(_ZEROS)], checksum.hexdigest().encode()
