"""Measuring activations that were saved, or that another framework computed."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgibbs import information
from jaxgibbs._core import _checks, _examples, _labels
from jaxgibbs.flow._against import Against
from jaxgibbs.flow._layers import Positions
from jaxgibbs.flow._measure import measure
from jaxgibbs.flow._measurement import Measurement
from jaxgibbs.flow._plan import Function
from jaxgibbs.networks import Layers, Network
from jaxgibbs.networks._network import ModuleNetwork

# A label that no target will equal.
_IGNORED = -(2**30)


def measure_activations(
    activations: Mapping[str, ArrayLike],
    labels: ArrayLike | None = None,
    *,
    targets: ArrayLike | None = None,
    positions: Positions = "flatten",
    channels_first: bool | None = None,
    ignore_label: int | str | None = None,
    estimators: Mapping[str, information.Estimator] | None = None,
    baseline: bool | None = None,
    diagnostics: Mapping[str, Function] | None = None,
    key: jax.Array | None = None,
) -> Measurement:
    """Measures layers that you have as arrays, such as saved ones or PyTorch's, with no network.

    `collect` turns one such measurement, or one for each step, into the Dataset that `plot` and
    `save` take. It has no loss and no accuracy.

    Args:
        activations: finite arrays by name, in the order of the layers, each (examples, ...). One
            named `"logits"` goes last.
        labels: the classes to measure against, as in `information.gibbs`. Whole numbers or strings
            of shape (examples, positions) label each position. Without any, there is only I(X;F).
        targets: continuous values, (examples, ...), for `against("targets")`.
        positions: as in `sweep`.
        channels_first: whether a layer's units come ahead of its positions, as in PyTorch's
            convolutions. By default they come last, as in Flax and in transformers, but for PyTorch
            tensors you must say which.
        ignore_label: a label, such as that of padding, whose rows are left out.
        estimators: as in `sweep`.
        baseline: as in `sweep`.
        diagnostics: as in `sweep`.
        key: as in `measure`.

    Returns:
        A `Measurement`.

    Examples:
        >>> from jaxgibbs import flow
        >>> layers = {"faint": 0.1 * np.eye(4), "strong": 50 * np.eye(4)}
        >>> result = flow.collect(measure_activations(layers, ["a", "b", "a", "b"]))
        >>> [round(bits, 2) for bits in result.i_y.values.ravel().tolist()]
        [0.0, 1.0]
    """
    _checks.require_names(activations, "activations", '{"block_1": a, "block_2": b}')
    x = {
        name: _checks.real_rows(each, f"activations[{name!r}]")
        for name, each in activations.items()
    }
    labels = None if labels is None else _labels.plain_array(labels, "labels")
    reads_positions = positions != "flatten" or _may_label_positions(labels, list(x.values()))
    for name in (name for name, each in x.items() if each.ndim > 2):
        if (
            channels_first is None
            and reads_positions
            and hasattr(activations[name], "requires_grad")
        ):
            raise ValueError(
                f"Layer {name!r} has shape {x[name].shape}, and its units could be on the second "
                "axis or the last. Pass channels_first=True for a convolution, or else False."
            )
        if channels_first:
            x[name] = x[name].transpose(0, *range(2, x[name].ndim), 1)
    first = next(iter(x.values()))
    if targets is None:
        if any(
            isinstance(f, Against) and f.other == "targets" for f in (diagnostics or {}).values()
        ):
            raise TypeError('against("targets") needs them. Pass targets= to measure_activations.')
        targets = np.zeros(len(first), np.float32)
    else:
        targets = _examples.host_rows(targets, "The targets")
        _checks.same_length(first, targets, "activations")
    classes = () if labels is None else (_classes(labels, list(x.values()), ignore_label),)
    found = measure(
        _passing_on(tuple(x), classes[0].ndim if classes else 1),
        {"params": {}},
        (x, targets, *classes),
        likelihood=None,
        ignore_label=None if ignore_label is None else _IGNORED,
        loss=_no_loss,
        layers=list(x),
        positions=positions,
        estimators=estimators,
        baseline=baseline,
        diagnostics=diagnostics,
        key=key,
    )
    settings = json.loads(found.settings) | dict.fromkeys(["network", "weights", "loss"])
    settings["ignore_label"] = np.asarray(ignore_label).item()
    return dataclasses.replace(found, loss=None, settings=json.dumps(settings))


def _may_label_positions(labels: np.ndarray | None, layers: list[Any]) -> bool:
    """Whether the labels fit the layers' positions, with the units either first or last."""
    if labels is None or labels.shape[1:] in ((), (1,)):
        return False
    return all(each.ndim > 2 and labels.shape[1] in each.shape[1:3] for each in layers)


def _classes(labels: np.ndarray, layers: list[Any], ignore_label: Any) -> np.ndarray:
    """An index for each example, or for each position."""
    if labels.ndim < 2 or any(each.shape[:-1][: labels.ndim] != labels.shape for each in layers):
        labels = _labels.label_vector(labels)
    _checks.same_length(layers[0], labels, "activations")
    indices = _labels.renumber(labels.ravel())[1].reshape(labels.shape)
    return indices if ignore_label is None else np.where(labels == ignore_label, _IGNORED, indices)


def _no_loss(outputs: jax.Array, targets: Any) -> jax.Array:
    return jnp.zeros(len(outputs))


@functools.lru_cache(maxsize=8)
def _passing_on(names: tuple[str, ...], labelled_axes: int) -> Network:
    """A network whose layers are its inputs. It is kept, so that repeated calls share programs."""

    def apply(variables: Any, x: Mapping[str, jax.Array]) -> Layers:
        layers = Layers((name, x[name]) for name in names)
        # Every network ends in logits, whose shape tells which rows have labels.
        layers.setdefault("logits", jnp.zeros((*x[names[0]].shape[:labelled_axes], 1)))
        layers.move_to_end("logits")
        return layers

    return ModuleNetwork(lambda key, x: {"params": {}}, apply)
