"""What one measurement holds."""

import dataclasses
from typing import Any

import jax

from jaxgibbs import information
from jaxgibbs.flow._split import STATIC


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Measurement:
    """What `measure` finds.

    Attributes:
        i_x: I(X;F) in bits, over (layer, estimator).
        i_y: I(Y;F) in bits, likewise. It and the next two are NaN if there are no classes.
        i_xbar: I(Xbar;F) in bits, likewise.
        i_y_shuffled: I(Y;F) for shuffled labels, likewise; None without the baseline.
        spread: each layer's overall scale, as `information.spread` gives it.
        loss: the mean loss; by default the negative log-likelihood, in nats. None for activations.
        accuracy: the share of labels that are predicted correctly; None if there are no labels.
        rmse: the root of the mean squared error over all outputs; None unless Gaussian.
        diagnostics: by name, each diagnostic's values over the layers, and each probe's value.
        diverged: whether a weight or the loss is not finite. All of the above are then NaN.
        ceilings: in bits. `log_units` is over the layers, and the last two over (layer, estimator).
        chance: the likelihood's loss, the accuracy or the rmse of the best constant prediction.
        log_loss: the likelihood's own loss, if `loss` is yours; otherwise None.
        layers: the names along the layer axis.
        widths: the units of those layers.
        positions: how each one's positions were measured, or "none" if it has none.
        estimators: the names along the estimator axis.
        axes: the names and labels of the axes of each of the `diagnostics`.
        descriptions: JSON with the meaning and the unit of those `diagnostics` that are ours.
        settings: JSON that describes the network and the functions that measured it.
    """

    i_x: jax.Array
    i_y: jax.Array
    i_xbar: jax.Array
    i_y_shuffled: jax.Array | None
    spread: jax.Array
    loss: Any
    accuracy: jax.Array | None
    rmse: jax.Array | None
    diagnostics: dict[str, jax.Array]
    diverged: jax.Array
    ceilings: information.Ceilings
    chance: dict[str, jax.Array]
    log_loss: jax.Array | None
    layers: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    widths: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    positions: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    estimators: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    axes: tuple[Any, ...] = dataclasses.field(metadata=STATIC, repr=False)
    descriptions: str = dataclasses.field(metadata=STATIC, repr=False)
    settings: str = dataclasses.field(metadata=STATIC, repr=False)
