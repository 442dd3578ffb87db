"""From the commands' words to data, widths and an optimiser."""

import enum
import math
import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from jaxgibbs import datasets

Data = Annotated[
    str, typer.Option(help=f"{', '.join(datasets.NAMES)}, a folder of IDX files, or an .npz file.")
]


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


def read_data(data: str) -> dict[str, Any]:
    """The splits of a named set, an IDX folder or an .npz file."""
    path = Path(data).expanduser()
    test: Any
    if data == "synthetic":
        # Its test split differs only by faint noise, and would repeat every number.
        train, test = datasets.load(data)[0], None
    elif data in datasets.NAMES:
        train, test = datasets.load(data)
    elif path.is_dir():
        train, test = datasets.from_idx(path)
    elif path.exists():
        train, test = datasets.from_npz(path)
    else:
        raise FileNotFoundError(
            f"--data {data} is neither a folder, a file, nor one of {', '.join(datasets.NAMES)}."
        )
    return {"train": train} if test is None else {"train": train, "test": test}


def subset(split: tuple[Any, Any], examples: int | None) -> tuple[Any, Any]:
    """Always the same random choice, since the first rows of a sorted file hold few classes."""
    x, y = split
    if examples is None or examples >= len(x):
        return split
    rows = np.random.RandomState(0).permutation(len(x))[:examples]
    return x[rows], y[rows]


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
