"""The names that a result keeps for itself."""

import re
from collections.abc import Container

from jaxgibbs import information

AXES = ("seed", "step", "split", "layer", "estimator")
FLAGS = ("diverged", "never_learned")
RESERVED = frozenset(
    {
        *(*AXES, *FLAGS, "epoch", "width", "settings", "i_y_shuffled", "loss", "accuracy"),
        *("chance_loss", "chance_accuracy", "chance_rmse"),
        *(*information.Information._fields, *information.Ceilings._fields),
    }
)


def require_free(name: str, taken: Container[str], what: str) -> None:
    """NetCDF, and access as an attribute, limit the characters."""
    if name in RESERVED or name in taken or not re.fullmatch(r"[a-zA-Z]\w*", name, re.ASCII):
        raise ValueError(
            f"{name!r} cannot name {what}. A name must be new to the result, start with a letter, "
            "and hold only letters, digits and underscores."
        )
