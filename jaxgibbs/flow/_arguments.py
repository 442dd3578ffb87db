"""Checks of the options that name functions or splits."""

from collections.abc import Mapping
from typing import Any


def require_function_or_none(value: Any, name: str, form: str) -> None:
    if not (value is None or callable(value)):
        raise TypeError(f"{name} must be a function, {form}, but is {value!r}.")


def require_names(value: Any, name: str, example: str) -> None:
    if not (isinstance(value, Mapping) and value and all(isinstance(key, str) for key in value)):
        raise TypeError(f"{name} must be a dict with one or more names, such as {example}.")
