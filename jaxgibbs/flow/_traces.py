"""The operations and constants in a traced function.

They show every change to a number, even one that no probe reaches. But they also change with the
libraries, so they are evidence only where `environment` is the same.
"""

import collections
import functools
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxgibbs import _checks
from jaxgibbs.flow._result import versions


def environment() -> str:
    return _checksum(f"{versions()} {jax.local_devices()[0].device_kind} {_own_source()}".encode())


def fingerprint(function: Callable[..., Any], *arguments: Any) -> str:
    """It ignores names, and the order of the operations."""
    parts = _walk(jax.make_jaxpr(function)(*arguments))
    described = (f"{name} {[*map(digest, constants)]}" for name, constants in parts)
    return _checksum(" ".join(sorted(described)).encode())


def operations(function: Callable[..., Any], *arguments: Any) -> collections.Counter[str]:
    return collections.Counter(name for name, _ in _walk(jax.make_jaxpr(function)(*arguments)))


def digest(array: Any) -> str:
    values = np.asarray(jax.random.key_data(array) if _checks.is_key(array) else array, order="C")
    checksum = _checksum(values.ravel().view(np.uint8).data)
    return f"{values.dtype}{list(values.shape)} with checksum {checksum}"


def _walk(traced: Any) -> Iterator[tuple[str, list[Any]]]:
    for constant in getattr(traced, "consts", ()):
        yield "constant", [constant]
    jaxpr = getattr(traced, "jaxpr", traced)
    yield "outputs", _literals(jaxpr.outvars)
    for equation in jaxpr.eqns:
        yield equation.primitive.name, _literals(equation.invars)
        for parameter in equation.params.values():
            for inner in parameter if isinstance(parameter, tuple) else [parameter]:
                if isinstance(inner, core.Jaxpr | core.ClosedJaxpr):
                    yield from _walk(inner)


def _literals(atoms: Any) -> list[Any]:
    return [atom.val for atom in atoms if isinstance(atom, core.Literal)]


@functools.cache
def _own_source() -> str:
    """Two checkouts can share a version number."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return _checksum(b"".join(path.read_bytes() for path in paths))


def _checksum(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
