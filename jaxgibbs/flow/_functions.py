"""What can be told of a user's functions, models and optimisers without calling them."""

import dataclasses
import functools
import inspect
from typing import Any

import flax.linen as nn

from jaxgibbs import information
from jaxgibbs.flow._gradients import gradient_statistics


class Described:
    """A function of ours that wraps an `estimator`, and whose `repr` says all about it."""

    other: str
    estimator: Any


def takes_key(function: Any) -> bool:
    """Whether it needs one from us. A key that the user has bound to it stays in force."""
    key = inspect.signature(function).parameters.get("key")
    return key is not None and (key.default is key.empty or key.default is None)


def unbound(function: Any) -> Any:
    return function.func if isinstance(function, functools.partial) else function


def is_ours(function: Any) -> bool:
    if isinstance(function, Described):
        return is_ours(function.estimator)
    return any(
        unbound(function) is each for each in (*vars(information).values(), gradient_statistics)
    )


def describe(value: Any) -> str:
    """A function's name with the arguments bound to it, free of memory addresses."""
    if isinstance(value, Described):
        return repr(value)
    if isinstance(value, functools.partial):
        return _call(describe(value.func), value.args, value.keywords)
    if isinstance(value, nn.Module):
        names = [f.name for f in dataclasses.fields(value) if f.name not in ("parent", "name")]
        return _call(type(value).__name__, (), {name: getattr(value, name) for name in names})
    if inspect.ismethod(value):
        return f"{type(value.__self__).__name__}.{value.__name__}"
    if callable(value):
        return getattr(value, "__qualname__", type(value).__name__).split(".<locals>")[0]
    if isinstance(value, list | tuple) and any(map(callable, value)):
        return _call("", value, {})
    return repr(value)


def state_names(state: Any) -> list[str]:
    """The kinds of state that an optimiser keeps, which is all that it tells of itself."""
    if not isinstance(state, tuple):
        return []
    own = [type(state).__name__] if hasattr(state, "_fields") else []
    return own + [name for part in state for name in state_names(part)]


def _call(name: str, arguments: Any, keywords: dict[str, Any]) -> str:
    named = [f"{keyword}={describe(bound)}" for keyword, bound in keywords.items()]
    return f"{name}({', '.join([*map(describe, arguments), *named])})"
