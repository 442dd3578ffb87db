"""Posteriors and curvatures on disk: an archive of arrays with a JSON header, and no pickle."""

import dataclasses
import hashlib
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgibbs import datasets
from jaxgibbs._core import _checks, _saving
from jaxgibbs.networks import Network
from jaxgibbs.networks._network import checked_network
from jaxgibbs.posterior import _curvature, _encoding, _matching, _posterior
from jaxgibbs.posterior._curvature import Curvature
from jaxgibbs.posterior._data import Streamed
from jaxgibbs.posterior._expansion import Batch, Fit
from jaxgibbs.posterior._posterior import Posterior

FORMAT_VERSION = 1
_HEADER, _CHECKSUM = "jaxgibbs_posterior", "checksum"


def save(
    fitted: Posterior | Curvature, path: str | os.PathLike[str], *, overwrite: bool = False
) -> None:
    """Writes a posterior or a curvature, with its weights. The file appears whole or not at all.

    It is a `.npz` archive of arrays, with a format version and a SHA-256 checksum. The network's
    code is not in it, only its outputs on a few made-up inputs, by which `load` knows it.

    Args:
        fitted: a `Posterior` or a `Curvature`. A curvature's file holds the training examples too,
            unless they were a stream. A "kernel" posterior's holds what each layer read of them.
        path: the file, usually ending in `.npz`. Its folder is made if need be.
        overwrite: whether to replace a file that exists.

    Returns:
        Nothing. `load` reads the file back.

    Raises:
        FileExistsError: if `path` exists and `overwrite` is False.
        OSError: if it cannot be written. Any earlier file is then untouched.

    Examples:
        >>> import jax, tempfile
        >>> from jaxgibbs import networks, posterior
        >>> net, train = networks.mlp((1,)), ([[-1.0], [1.0]], [-3.0, 3.0])
        >>> variables = net.init(jax.random.key(0), jnp.ones((1, 1)))
        >>> curvature = posterior.gauss_newton(net, variables, train, likelihood="gaussian")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(posterior.laplace(curvature), f"{folder}/posterior.npz")
        ...     os.listdir(folder)
        ['posterior.npz']

    References:
        NumPy's `numpy.lib.format`, which describes the archive and its arrays.
    """
    if isinstance(fitted, _posterior.Sampled):
        raise TypeError(
            "save takes no posterior from langevin. Save its arrays yourself: posterior.sample "
            "gives variables, and post.chains.draws holds every draw as a vector."
        )
    if not isinstance(fitted, Posterior | Curvature):
        raise TypeError(
            f"save takes a Posterior or a Curvature, but got a {type(fitted).__name__}. "
            "Of what tune returns, save the .posterior."
        )
    if _checks.holds_traced(fitted):
        raise TypeError(
            "save cannot run under jit, vmap or grad. Return the result, and save that."
        )
    if isinstance(fitted, Posterior):
        model = _posterior.checked(fitted).model
    else:
        model = _curvature.checked(fitted).expansion.model
    encoder = _encoding.Encoder()
    header = {
        "format_version": FORMAT_VERSION,
        "dtype": str(model.weights.dtype),
        "network": encoder.encoded(_matching.described(model)),
        "content": encoder.encoded(fitted),
    }
    arrays = {_HEADER: np.frombuffer(json.dumps(header).encode(), np.uint8), **encoder.arrays}
    with _saving.whole_or_not(path, overwrite=overwrite) as draft, draft.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays, **{_CHECKSUM: _checksum(arrays)})
        file.flush()
        os.fsync(file)


def load(
    path: str | os.PathLike[str], net: Network, *, train: datasets.Stream | None = None
) -> Any:
    """Reads what `save` wrote, in this or any earlier release.

    Args:
        path: the file.
        net: the network that it was made for. The weights come from the file.
        train: for a curvature that was made from a stream, that stream again. Only work that reads
            the examples needs it, as `gibbs` does.

    Returns:
        The `Posterior` or the `Curvature`.

    Raises:
        ValueError: if the file is damaged or has a newer format, if `net` computes something else
            than the saved network did, or if JAX's precision is not that of the file.

    Examples:
        >>> import jax, tempfile
        >>> from jaxgibbs import networks, posterior
        >>> net, train = networks.mlp((1,)), ([[-1.0], [1.0]], [-3.0, 3.0])
        >>> variables = net.init(jax.random.key(0), jnp.ones((1, 1)))
        >>> curvature = posterior.gauss_newton(net, variables, train, likelihood="gaussian")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(curvature, f"{folder}/curvature.npz")
        ...     load(f"{folder}/curvature.npz", net)
        Curvature(dense, sizes=(2,))

    References:
        NumPy's `numpy.lib.format`, which describes the archive and its arrays.
    """
    path, net = Path(path).expanduser(), checked_network(net)
    header, arrays = _read(path)
    if (dtype := header["dtype"]) != str(jnp.result_type(float)):
        raise ValueError(
            f"{path} was computed in {dtype}, and its accuracy was judged for that. Call "
            f'jax.config.update("jax_enable_x64", {dtype == "float64"}) before you load it.'
        )
    described = _encoding.Decoder(arrays).decoded(header["network"])
    fitted = _encoding.Decoder(arrays, *_matching.restored(described, net, path)).decoded(
        header["content"]
    )
    if train is None:
        return fitted
    if not isinstance(train, datasets.Stream):
        raise TypeError(f"train must come from datasets.batches, but is a {type(train).__name__}.")
    if not (isinstance(fitted, Curvature) and isinstance(fitted.expansion.data, Streamed)):
        raise ValueError(f"{path} holds all that it needs, so leave out train.")
    expansion = dataclasses.replace(fitted.expansion, data=Streamed(train))
    found = expansion.total(_fit)
    if not all(
        np.allclose(*pair, rtol=1e-3, atol=0) for pair in zip(found, fitted.fit, strict=True)
    ):
        raise ValueError(f"train is not the stream that {path} was made from: its loss is another.")
    return dataclasses.replace(fitted, expansion=expansion)


def _fit(batch: Batch) -> Fit:
    return batch.fit(batch.model.outputs(batch.x))


def _read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    damaged = ValueError(f"{path} is damaged, or is no saved posterior. Restore it from a copy.")
    with path.open("rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            header = json.loads(arrays[_HEADER].tobytes())
            version = int(header["format_version"])
        except (
            *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
            *(ValueError, LookupError, TypeError, AttributeError),
        ) as error:
            raise damaged from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than the version "
            f"{FORMAT_VERSION} that this jaxgibbs reads. Upgrade jaxgibbs."
        )
    if not np.array_equal(arrays.pop(_CHECKSUM, ()), _checksum(arrays)):
        raise ValueError(f"{path} is damaged: its checksum does not match. Restore it from a copy.")
    return header, arrays


def _checksum(arrays: dict[str, Any]) -> np.ndarray:
    checksum = hashlib.sha256()
    for name in sorted(arrays):
        array = np.asarray(arrays[name], order="C")
        checksum.update(f"{name} {array.dtype.str} {array.shape}".encode())
        checksum.update(array.ravel().view(np.uint8).data)
    return np.frombuffer(checksum.digest(), np.uint8)
