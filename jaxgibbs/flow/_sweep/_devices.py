"""The devices of a sweep, and what their processes tell each other."""

import functools
import pickle
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

RUN_AXIS = "run"
# A message between hosts passes through every device's memory, so a long one goes in pieces.
_PIECE_BYTES = 2**24

Answer = TypeVar("Answer")


class Devices(NamedTuple):
    """A mesh with one axis, for the runs. If it spans hosts, all must call the same methods."""

    mesh: Mesh

    @property
    def local(self) -> list[Any]:
        return self.mesh.local_devices

    @property
    def processes(self) -> int:
        return len({device.process_index for device in self.mesh.devices})

    @property
    def leads(self) -> bool:
        """Whether this process is the one that writes files and shows progress."""
        return self.processes == 1 or jax.process_index() == 0

    @property
    def by_run(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(RUN_AXIS))

    def replicate(self, tree: Any) -> Any:
        """A copy on each device. An array that is in the tree twice is copied once."""
        everywhere = NamedSharding(self.mesh, PartitionSpec())
        copies = {
            identity: jax.make_array_from_single_device_arrays(
                leaf.shape, everywhere, [jax.device_put(leaf, device) for device in self.local]
            )
            for identity, leaf in {id(leaf): leaf for leaf in jax.tree.leaves(tree)}.items()
        }
        return jax.tree.map(lambda leaf: copies[id(leaf)], tree)

    def scatter(self, array: np.ndarray) -> jax.Array:
        # Copies, since a CPU would otherwise train in the host array's own memory.
        return jax.make_array_from_callback(
            array.shape, self.by_run, lambda rows: array[rows].copy()
        )

    def gather(self, tree: Any) -> Any:
        """Arrays that are sharded by run, whole and on the host."""
        if self.processes == 1:
            return jax.device_get(tree)
        return multihost_utils.process_allgather(tree, tiled=True)

    def of_each(self, numbers: Any) -> np.ndarray:
        """Every process's numbers, one row each. They travel as bytes, so that none is narrowed."""
        row = np.atleast_1d(np.asarray(numbers, np.float64))
        if self.processes == 1:
            return row[None]
        return multihost_utils.process_allgather(row.view(np.uint8)).view(np.float64)

    def on_leader(self, function: Callable[[], Answer]) -> Answer:
        """Runs it in the leading process. All get its answer or its error, so none waits."""
        if self.processes == 1:
            return function()
        answer, error = None, None
        if self.leads:
            try:
                answer = function()
            except (ValueError, OSError, MemoryError) as raised:
                error = raised
        answer, error = pickle.loads(self._broadcast(pickle.dumps((answer, error))))
        if error is not None:
            raise error
        return answer

    def _broadcast(self, message: bytes) -> bytes:
        length = int(self.of_each(len(message))[0, 0])
        # Each new size would be compiled for.
        size = min(_PIECE_BYTES, 1 << length.bit_length())
        pieces = (message[at : at + size].ljust(size) for at in range(0, length, size))
        arrays = map(functools.partial(np.frombuffer, dtype=np.uint8), pieces)
        return b"".join(multihost_utils.broadcast_one_to_all(each) for each in arrays)[:length]


def choose_devices(devices: Iterable[Any] | None, data: jax.Array, runs: int) -> Devices:
    """The user's choice, or else all devices of the kind that holds the data."""
    if devices is None:
        default = jax.config.jax_default_device  # type: ignore[attr-defined]
        platform = next(iter(data.devices())).platform
        devices = [default] if isinstance(default, jax.Device) else jax.devices(platform)
    chosen = list(devices) if isinstance(devices, Iterable) else [devices]
    if not all(isinstance(device, jax.Device) for device in chosen):
        raise TypeError(f"devices must list devices, as jax.devices() does, but is {devices!r}.")
    if len(set(chosen)) < len(chosen) or len({device.platform for device in chosen}) != 1:
        raise ValueError(f"devices must list distinct devices of one platform, but is {chosen}.")
    processes = {device.process_index for device in chosen}
    if processes == {jax.process_index()}:
        chosen = chosen[:runs]
    elif len(processes) < jax.process_count():
        raise ValueError(
            "devices must all belong to this process, or include some from every process, "
            f"but belong to the processes {sorted(processes)}."
        )
    return Devices(Mesh(np.array(chosen), (RUN_AXIS,)))
