"""Numbers that differ between the runs of one vmapped batch, and the functions that name them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax

Settings = Mapping[str, Any]


def names_taken(function: Any, positional: int) -> list[str]:
    """Its arguments that can be given by name, after those that it is given by position."""
    if not callable(function):
        return []
    parameters = list(inspect.signature(function).parameters.values())
    return [
        each.name
        for place, each in enumerate(parameters)
        if each.kind is each.KEYWORD_ONLY
        or (each.kind is each.POSITIONAL_OR_KEYWORD and place >= positional)
    ]


def given(function: Any, settings: Settings, positional: int) -> Callable[..., Any]:
    """The function, with each setting that it names bound to it."""
    if not settings or not (names := settings.keys() & names_taken(function, positional)):
        return function

    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments, **{name: settings[name] for name in names})
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                f"A function needs a plain Python number for one of {sorted(names)}, as optax's "
                "schedules do for their lengths. But all cells share one program, so it "
                "gets a traced array. Use arithmetic or jnp.where on it. Or run one sweep for "
                "each value, and join them with flow.combine."
            ) from error
        except Exception as error:
            error.add_note(
                f"The function was given {sorted(names)} from the grid, as traced arrays."
            )
            raise

    return call
