"""From the commands' words to a network and an optimiser."""

import enum
import math
import re
from typing import NamedTuple


class Activation(enum.StrEnum):
    """Each is a function of that name in jax.nn."""

    relu = enum.auto()
    tanh = enum.auto()
    sigmoid = enum.auto()
    identity = enum.auto()
    leaky_relu = enum.auto()
    elu = enum.auto()
    gelu = enum.auto()
    silu = enum.auto()
    softplus = enum.auto()


class Initializer(enum.StrEnum):
    """Each is a function of that name in jax.nn.initializers."""

    lecun_normal = enum.auto()
    lecun_uniform = enum.auto()
    glorot_normal = enum.auto()
    glorot_uniform = enum.auto()
    he_normal = enum.auto()
    he_uniform = enum.auto()


class Optimizer(enum.StrEnum):
    adam = enum.auto()
    adamw = enum.auto()
    sgd = enum.auto()


class Defaults(NamedTuple):
    hidden_widths: tuple[int, ...]
    initializer: Initializer
    learning_rate: float
    batch_size: int | None
    epochs: int


# Lan & Barner's networks for the synthetic set and for MNIST.
MLP1 = Defaults((8, 6), Initializer.glorot_uniform, 0.01, None, 1000)
MLP4 = Defaults((96, 32), Initializer.lecun_normal, 0.001, 128, 300)


def parse_widths(text: str, classes: int) -> tuple[int, ...]:
    if not re.fullmatch(r"\s*[1-9]\d*([,\s-]+[1-9]\d*)*\s*", text):
        raise ValueError(f"--widths must be positive whole numbers, like 96,32,10, not {text!r}.")
    widths = tuple(map(int, re.findall(r"\d+", text)))
    # Too wide an output would train without complaint, as a network that nobody meant.
    if widths[-1] != classes:
        raise ValueError(
            f"The labels do not fit the output layer: they have {classes} classes, but the last of "
            f"--widths is {widths[-1]}. End the widths with {classes}."
        )
    return widths


def parse_rates(texts: list[str]) -> list[float]:
    try:
        rates = [float(part) for text in texts for part in text.replace(",", " ").split()]
    except ValueError:
        rates = []
    # A decimal comma would otherwise pass for a list, with 0,01 as the rates 0 and 1.
    if not rates or any(re.search(r"(^|[,\s])0,\d+([,\seE]|$)", text) for text in texts):
        raise ValueError(
            f"--learning-rate must be numbers with a decimal point, like 0.001,0.01, not {texts}."
        )
    if not all(0 <= rate < math.inf for rate in rates):
        raise ValueError("--learning-rate must be finite and not negative.")
    if len(set(rates)) < len(rates):
        raise ValueError(f"--learning-rate holds a value twice: {rates}.")
    return rates


def optimizer_settings(
    name: Optimizer, learning_rate: float, momentum: float | None, weight_decay: float | None
) -> dict[str, float]:
    """The keyword arguments of the optax optimiser of that name."""
    if momentum is not None and name != Optimizer.sgd:
        raise ValueError("--momentum needs --optimizer sgd.")
    if weight_decay is not None and name != Optimizer.adamw:
        raise ValueError("--weight-decay needs --optimizer adamw.")
    if name == Optimizer.adamw and weight_decay is None:
        weight_decay = 1e-4
    given = {"learning_rate": learning_rate, "momentum": momentum, "weight_decay": weight_decay}
    settings = {option: value for option, value in given.items() if value is not None}
    for option, value in settings.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"--{option.replace('_', '-')} must be finite and not negative.")
    return settings
