"""The arguments that put a user's model in training or in evaluation mode."""

import inspect
from collections.abc import Mapping
from typing import Any

# The usual names of the switch, each with its value in training.
SWITCHES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}

# The two that Flax's own layers have, in which True freezes a layer.
FREEZING = ("deterministic", "use_running_average")


def switches(*, training: bool) -> dict[str, bool]:
    return {name: value == training for name, value in SWITCHES.items()}


def is_switch(name: str, value: Any) -> bool:
    return name in SWITCHES and isinstance(value, bool | None)


def call_kwargs(
    model: Any, offered: Mapping[str, Any], given: Any, option: str, inputs: int = 1
) -> dict[str, Any]:
    """Those `offered` that the model's `__call__` names, overridden by all that the user gave."""
    name = type(model).__name__
    if not callable(model):
        raise TypeError(f"{name} cannot be adapted: it has no __call__.")
    if not isinstance(given, Mapping | None):
        raise TypeError(f'{option} must be a dict, such as {{"train": True}}, but is {given!r}.')
    signature = inspect.signature(model.__call__)
    kwargs = {key: value for key, value in offered.items() if key in signature.parameters}
    kwargs.update(given or {})
    try:
        signature.bind(*["x"] * inputs, **kwargs)
    except TypeError as error:
        raise TypeError(
            f"{name} cannot be called on an input with the arguments {list(kwargs)}: {error}. "
            f"Give the others that it needs in {option}. If they are further inputs, wrap it in a "
            "model that takes them all as one tuple or dict."
        ) from None
    return kwargs


def has_dropout(module: Any) -> bool:
    """Whether this is a dropout or an attention layer, of either kind of Flax, that drops any."""
    rate = getattr(module, "rate" if type(module).__name__ == "Dropout" else "dropout_rate", 0)
    return hasattr(module, "deterministic") and isinstance(rate, float | int) and rate > 0


def in_evaluation_mode(model: Any, way_to_train: str) -> ValueError:
    return ValueError(
        f"{type(model).__name__} is wholly in evaluation mode, so it is unclear whether training "
        f"should use its dropout and update its batch statistics. If so, {way_to_train}. "
        "To train it as it is, with those frozen, pass train_kwargs={}."
    )


def no_switch(model: Any, layer: Any) -> ValueError:
    return ValueError(
        f"{type(model).__name__} has a {type(layer).__name__}, but no known switch puts it in "
        "training mode. Give train_kwargs and eval_kwargs, or train_kwargs={} to train it as it is."
    )
