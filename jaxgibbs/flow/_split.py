"""One split, as the arrays that are trained on and measured."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxgibbs._core import _checks

STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Split:
    """Where each position has a class of its own, a position is an example for measuring.

    Attributes:
        classes: indices for each example or position. Without any, all are 0.
        kept: which of those are measured; None for all.
        num_classes: 0 if there are none.
        count: how many are measured, if that is known.
        streamed: whether the arrays are only one batch of a stream.
    """

    x: Any
    y: Any
    classes: Any
    kept: Any
    num_classes: int = dataclasses.field(metadata=STATIC)
    count: int | None = dataclasses.field(metadata=STATIC)
    streamed: bool = dataclasses.field(metadata=STATIC)

    def as_whole(self) -> "Split":
        """With its count, unless a trace hides that."""
        count = self.classes.size if self.kept is None else None
        if self.kept is not None and not _checks.is_traced(self.kept):
            count = int(np.asarray(self.kept).sum())
        if count == 0:
            raise ValueError("Every label of a split is the ignore_label, so nothing is measured.")
        return dataclasses.replace(self, count=count, streamed=False)
