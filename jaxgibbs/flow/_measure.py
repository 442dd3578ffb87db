"""One measurement, for a user's own training loop."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs import information
from jaxgibbs._core import _checks
from jaxgibbs._core._compiled import Compiled
from jaxgibbs._core._sums import add_totals
from jaxgibbs.flow import _data, _observe
from jaxgibbs.flow._layers import Positions
from jaxgibbs.flow._measurement import Measurement
from jaxgibbs.flow._observe import Subject, Totals
from jaxgibbs.flow._plan import Function, Measuring, Plan
from jaxgibbs.flow._split import Split
from jaxgibbs.networks import Network, Variables
from jaxgibbs.networks._network import ModuleNetwork, require_params


def measure(
    net: Network,
    variables: Variables,
    data: Any,
    *,
    likelihood: str | None = "categorical",
    ignore_label: int | str | None = None,
    loss: Function | None = None,
    layers: Iterable[str] | None = None,
    positions: Positions = "flatten",
    views: Mapping[str, Function] | None = None,
    estimators: Mapping[str, information.Estimator] | None = None,
    baseline: bool | None = None,
    diagnostics: Mapping[str, Function] | None = None,
    probes: Mapping[str, Function] | None = None,
    batch_size: int = 128,
    key: jax.Array | None = None,
) -> Measurement:
    """Measures the layers, the loss and the accuracy, for use in your own training loop.

    `collect` turns the measurements of a loop into a Dataset. Make the functions that you pass
    once, outside the loop, since new ones are compiled anew.

    Args:
        net: the network. It runs in evaluation mode, at full matmul precision.
        variables: its variables.
        data: one split, in any form that `sweep` takes. String labels are numbered in sorted
            order, so the split must then hold every class.
        likelihood: as in `sweep`.
        ignore_label: as in `sweep`.
        loss: as in `sweep`.
        layers: as in `sweep`.
        positions: as in `sweep`.
        views: as in `sweep`.
        estimators: as in `sweep`.
        baseline: as in `sweep`.
        diagnostics: as in `sweep`.
        probes: as in `sweep`.
        batch_size: the size of the batches whose gradients a probe is given.
        key: needed only by estimators that take `key=`. Without it, the baseline and the batches
            have one fixed shuffle.

    Returns:
        A `Measurement`.

    Examples:
        >>> from jaxgibbs import datasets, networks
        >>> train, _ = datasets.load("synthetic")
        >>> net = networks.mlp((8, 6, 2))
        >>> found = measure(net, net.init(jax.random.key(0), train[0]), train)
        >>> found.layers, found.i_x.shape
        (('hidden_1', 'hidden_2', 'logits'), (3, 1))
    """
    require_params(variables)
    has_key, key = key is not None, jax.random.key(0) if key is None else _checks.single_key(key)
    options = Measuring(
        likelihood,
        ignore_label,
        loss,
        layers,
        estimators,
        baseline,
        diagnostics,
        probes,
        positions,
        views,
    )
    read = _data.read(key, net, variables, None, {"data": data}, options)
    plan, split = read.plan, read.splits["data"]
    for each in plan.estimators + plan.diagnostics:
        if not has_key and each.needs_key:
            raise TypeError(f"{each.name!r} is random. Pass key= to measure.")
    outputs = jax.eval_shape(net.apply, variables, split.x)["logits"]
    classes = plan.likelihood.num_classes(outputs.shape[1:]) or 2
    if read.names is not None and len(read.names) != classes:
        raise ValueError(
            f"The labels are {len(read.names)} distinct strings, but the network has {classes} "
            "classes, so it is unclear which output each one names. Number them as in training: "
            "np.searchsorted(np.unique(training_labels), labels)."
        )

    calls = [*_observe.calls(plan, key, variables, [split])]
    if not isinstance(net, ModuleNetwork):
        calls.append(("the network", net.apply, variables, split.x))
    if loss is not None:
        plan.require_ignoring(variables, split, {})
        calls.append(("the loss", loss, outputs.update(dtype=jnp.result_type(float)), split.y))
    plan = plan.as_of_now(calls)._replace(batch_size=_checks.whole_number(batch_size, "batch_size"))
    if not plan.holds_layers(split.count or 0, split.num_classes):
        # Nothing needs the count, and each new amount of padding would be compiled for.
        split = dataclasses.replace(split, count=None)
    subject = Subject(key, variables, {})
    totals: Totals | None = None
    for _ in range(plan.passes if split.streamed else 0):
        totals = totals and totals.anew()
        for batch in read.feeds["data"].epoch():
            # Copied, since a loader may reuse its buffers. Waiting keeps one batch ahead at most.
            batch = jax.tree.map(jnp.array, batch)
            totals = _add_batch(subject, jax.block_until_ready(totals), batch, split.y, plan=plan)
    return _measure(subject, split, totals, read.sound, plan=plan)


_measure = Compiled(_observe.observe)


@Compiled
def _add_batch(subject: Subject, totals: Any, batch: Split, like: Any, *, plan: Plan) -> Totals:
    found = _observe.summarize(plan, subject, batch, like, totals)
    return found if totals is None else add_totals(totals, found)
