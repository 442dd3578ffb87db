"""Hashes of what arrays hold and of what functions compute, the same on every device."""

import hashlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgibbs._core import _checks, _device, _jaxprs


class Fingerprint(NamedTuple):
    """What a function computes.

    Attributes:
        checksum: of its program, from which the arguments that it does not read are dropped.
        complete: False if part of the work is outside the program, as in a Python callback.
        reads: which of the arguments' leaves are left.
    """

    checksum: str
    complete: bool
    reads: list[int]


def of_array(array: Any) -> str:
    values = np.asarray(jax.random.key_data(array) if _checks.is_key(array) else array, order="C")
    checksum = _checksum(values.ravel().view(np.uint8).data)
    return f"{values.dtype}{list(values.shape)} with checksum {checksum}"


def of_function(function: Callable[..., Any], *arguments: Any) -> Fingerprint:
    """Of its lowered program for arguments of these shapes, with every constant and no names."""
    leaves, structure = jax.tree.flatten(arguments)
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in map(_abstract, leaves)]

    def flat(*leaves: Any) -> list[Any]:
        return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

    traced = jax.jit(flat).trace(*shapes)
    on_host = [
        equation
        for equation in _jaxprs.all_equations(traced.jaxpr)
        if "callback" in equation.primitive.name or equation.primitive.name == "debug_print"
    ]
    # A callback without results, such as a debug print, changes no number.
    calls_python = any(equation.outvars for equation in on_host)
    # A callback is lowered by the default device's backend, which must then be a CPU too.
    device = jax.local_devices(backend="cpu")[0] if on_host else _device.default()
    try:
        with jax.default_device(device):
            text = traced.lower(lowering_platforms=("cpu",)).as_text()
    except NotImplementedError:  # a kernel that exists only for an accelerator
        return Fingerprint("", False, [])
    checksum = _checksum_of_module(text)
    # JAX may make arguments of large constants, whose values are then not in the text.
    if "jax.const" in text:
        constants = map(of_array, _jaxprs.constants(traced.jaxpr))
        checksum = _checksum(" ".join([checksum, *constants]).encode())
    return Fingerprint(checksum, not calls_python, _jaxprs.arguments_read(traced.jaxpr))


def of_trace(function: Callable[..., Any], *arguments: Any) -> str:
    """Quicker than `of_function` and fit for use under a trace, but good for one process only."""

    def numbers(*arguments: Any) -> list[Any]:
        leaves = jax.tree.leaves(function(*arguments))
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array | np.generic | float | int)]

    traced = jax.make_jaxpr(numbers)(*arguments)
    known = (each for each in _jaxprs.constants(traced) if not _checks.is_traced(each))
    text = re.sub(r" at 0x\w+", "", str(traced))
    return _checksum(" ".join([text, *map(of_array, known)]).encode())


def _abstract(leaf: Any) -> Any:
    return leaf if hasattr(leaf, "dtype") else jax.typeof(leaf)


def _checksum_of_module(text: str) -> str:
    """Each function is known by its body, since the names and the sharing of helpers can vary."""
    _, *parts = re.split(r'^ *func\.func \w+ @("[^"]*"|[\w.$-]+)', text.rstrip("}\n"), flags=re.M)
    bodies, known = dict(zip(parts[::2], parts[1::2], strict=True)), {}

    def checksum(name: str) -> str:
        if name not in known:
            body = re.sub(
                r'(?<=\bcall @)("[^"]*"|[\w.$-]+)', lambda m: checksum(m[0]), bodies[name]
            )
            known[name] = _checksum(body.strip().encode())
        return known[name]

    return checksum("main")


def _checksum(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
