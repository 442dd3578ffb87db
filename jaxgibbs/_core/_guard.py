"""Checks of values inside compiled code: an error when they are concrete, NaN under a trace."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _checks
from jaxgibbs._core._compiled import Compiled

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
# Enough for a study that goes back and forth between its networks.
_KEPT = 32


class IllConditionedError(ValueError):
    """Rounding would make the result wrong, although the arguments are valid.

    Calling `jax.config.update("jax_enable_x64", True)` first is usually enough.
    """


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Requirement:
    met: jax.Array
    found: tuple[Any, ...]
    message: str = dataclasses.field(metadata={"static": True})
    error: type[ValueError] = dataclasses.field(metadata={"static": True})


class Require:
    """Collects what must hold for a result to be right, in the order in which to report it."""

    def __init__(self) -> None:
        self.requirements: list[_Requirement] = []

    def __call__(
        self, holds: Any, message: str, *found: Any, error: type[ValueError] = ValueError
    ) -> None:
        """Requires all of `holds`. `found` fills the braces in `message`."""
        self.requirements.append(
            _Requirement(jnp.all(holds), jax.lax.stop_gradient(found), message, error)
        )


def guarded(core: Callable[Concatenate[Require, Arguments], Result]) -> Callable[Arguments, Result]:
    """Compiles `core(require, ...)` at full matmul precision, and enforces what it requires.

    Its keyword-only arguments are static.
    """

    def nan_unless_met(args: Any, kwargs: Any, **static: Any) -> tuple[Result, list[_Requirement]]:
        require = Require()
        with jax.default_matmul_precision("highest"):
            result = core(require, *args, **kwargs, **static)
        met = jnp.array([each.met for each in require.requirements], bool).all()
        return jax.tree.map(functools.partial(_nan_unless, met), result), require.requirements

    nan_unless_met.__name__ = core.__name__
    compiled, names = Compiled(nan_unless_met, _KEPT), inspect.getfullargspec(core).kwonlyargs

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        static = {name: kwargs.pop(name) for name in names if name in kwargs}
        result, requirements = compiled(args, kwargs, **static)
        for each in requirements:
            if not _checks.holds_traced(each) and not each.met:
                raise each.error(each.message.format(*map(_show, each.found)))
        return result

    return call


def nan_where(wrong: Any, dtype: Any = None) -> jax.Array:
    """A factor that is NaN where `wrong`, and else 1. Unlike a selection, it spoils gradients."""
    factor = jnp.where(wrong, jnp.nan, 1)
    return factor if dtype is None else factor.astype(dtype)


def _nan_unless(met: jax.Array, value: jax.Array) -> jax.Array:
    if value.dtype == bool:
        return met & value
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return jnp.where(met, value, -1)
    return value * nan_where(~met, value.dtype)


def _show(value: Any) -> str:
    return np.array2string(
        np.asarray(value), formatter={"float_kind": "{:.6g}".format}, separator=", "
    )
