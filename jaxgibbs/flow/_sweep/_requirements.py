"""What must hold before a sweep starts, since it would otherwise fail only at its end."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxgibbs._core import _memory
from jaxgibbs.flow import _files, _names
from jaxgibbs.flow._sweep._devices import Devices
from jaxgibbs.flow._sweep._groups import Groups


def require_same_call(devices: Devices, facts: Mapping[str, Any]) -> None:
    """Hosts that disagree would hang, or fill one result with the seeds of different sweeps."""
    shared = devices.on_leader(lambda: list(facts))
    checksums = devices.of_each([zlib.crc32(str(facts.get(name)).encode()) for name in shared])
    differing = [name for name, row in zip(shared, checksums.T, strict=True) if np.ptp(row)]
    if differing:
        raise ValueError(
            f"The processes differ in {', '.join(differing)}. Each must make the same call, with "
            "all of the data. For a separate sweep in each, pass devices=jax.local_devices()."
        )


def require_room_for_result(
    groups: Groups, grid: Mapping[str, Any], runs: int, steps: int, with_variables: bool
) -> None:
    """Room for its names, and room in memory and in a file."""
    shapes, cells = groups.measurement_shapes, groups.job.grid.cells
    taken = {*shapes.diagnostics, *(axis for _, axes in shapes.axes for axis, _ in axes)}
    for name in grid:
        _names.require_free(name, taken | {"rmse"}, "an axis of the grid")
    each = _memory.size_in_bytes(shapes) // groups.runs * steps
    way_out = "Measure less often, with measure_at=flow.log_steps(...)"
    fewer = "fewer seeds" + " or a smaller grid" * bool(grid)
    size = f"{runs // cells:,} seeds" + f" in each of the grid's {cells:,} cells" * bool(grid)
    # The table is copied as its steps are picked and its waves joined, and again as it is saved.
    what = f"A result of {size}, and {steps:,} measured steps,"
    _memory.require(3 * each * runs, what, f"{way_out}, or use {fewer}.")
    if each * runs // (groups.job.grid.shape or (runs,))[0] > _files.MOST_BYTES_IN_A_PIECE:
        raise ValueError(
            f"{what} could not be saved, since it has over 2 GiB for each label of its first axis. "
            f"{way_out}."
        )
    if with_variables:
        needed = _memory.size_in_bytes(groups.state_shapes.variables) // groups.runs * runs
        what, way_out = f"The variables of {size}", f"Use {fewer}, or leave out return_variables."
        _memory.require(3 * needed, what, way_out)
        _memory.require_on_device(needed, what, way_out)
