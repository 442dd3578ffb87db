"""One seed, trained and measured in one pure function."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxgibbs import information
from jaxgibbs._core import _checks
from jaxgibbs._core._compiled import Compiled
from jaxgibbs._training._step import State
from jaxgibbs.flow._grid import Grid
from jaxgibbs.flow._job import Job, Training, make_job
from jaxgibbs.flow._layers import Positions
from jaxgibbs.flow._measurement import Measurement
from jaxgibbs.flow._plan import Function, Measuring
from jaxgibbs.flow._split import STATIC
from jaxgibbs.flow._steps import steps_to_measure
from jaxgibbs.networks import Network, Variables


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class History(Measurement):
    """The measurements of one run: a sweep's variables and axes, less the seed.

    Each array of a `Measurement` has the axes (step, split) in front, but for `diverged`.

    Attributes:
        diverged: whether a weight or the loss was not finite at any measured step.
        step: the number of updates made before each measurement.
        epoch: the same, counted in epochs.
        splits: the names along the split axis; `layers` and `estimators` name the other two.
    """

    step: jax.Array
    epoch: jax.Array
    splits: tuple[str, ...] = dataclasses.field(metadata=STATIC)


def run(
    key: jax.Array,
    net: Network,
    train: tuple[Any, ...],
    *,
    optimizer: optax.GradientTransformation,
    epochs: int,
    batch_size: int | None,
    likelihood: str | None = "categorical",
    ignore_label: int | str | None = None,
    loss: Function | None = None,
    penalty: Function | None = None,
    augment: Function | None = None,
    splits: Mapping[str, Any] | None = None,
    layers: Iterable[str] | None = None,
    positions: Positions = "flatten",
    views: Mapping[str, Function] | None = None,
    estimators: Mapping[str, information.Estimator] | None = None,
    baseline: bool | None = None,
    diagnostics: Mapping[str, Function] | None = None,
    probes: Mapping[str, Function] | None = None,
    measure_at: Iterable[int] | None = None,
) -> tuple[Variables, History]:
    """Trains one seed, and measures it on the way.

    It is pure: `jit` it, `vmap` it over keys or learning rates, or differentiate it. Seed `i` of a
    sweep is `run(jax.random.fold_in(key, i), ...)`. The arguments from `likelihood` on are those
    of `sweep`, which describes them in full.

    Args:
        key: sets the initial weights, the order of the batches, and all noise.
        net: the network.
        train: arrays `(x, y)`. A stream needs `sweep`, which runs on the host.
        optimizer: an optax optimiser.
        epochs: how many passes over `train`.
        batch_size: examples in each step, or None for all of them.
        likelihood: what the outputs mean: `"categorical"`, `"bernoulli"`, `"gaussian"` or None.
        ignore_label: a label, such as that of padding, which is neither trained on nor measured.
        loss: `loss(outputs, y)` gives each example's loss or their mean. The default is the
            negative log-likelihood, in nats.
        penalty: `penalty(variables, layers, y)` gives a number that is added to the loss in
            training.
        augment: `augment(key, x, y)` returns a changed training batch `(x, y)`.
        splits: the arrays to measure on, by name; the default is `{"train": train}`.
        layers: the names of the layers and views to measure; the default is all.
        positions: how to measure a layer with pixels or tokens: `"flatten"`, `"mean"` or `"each"`.
        views: further things to measure, as functions `view(layers)` by name.
        estimators: functions by name; the default is `{"gibbs": information.gibbs}`.
        baseline: whether to estimate I(Y;F) for shuffled labels too. By default it does so unless
            Gibbs is the only estimator.
        diagnostics: functions by name, which are called like estimators on each measured layer.
        probes: functions `probe(variables, layers, y)` by name, which measure the whole network.
        measure_at: step numbers, where step `n` comes after `n` updates. The default is step 0 and
            the end of each epoch.

    Returns:
        The variables after the last epoch, and the `History` of the measurements.

    Examples:
        >>> from jaxgibbs import datasets, networks
        >>> train, _ = datasets.load("synthetic")
        >>> variables, history = run(
        ...     jax.random.key(0), networks.mlp((8, 6, 2)), train,
        ...     optimizer=optax.adam(0.01), epochs=3, batch_size=None,
        ... )
        >>> history.step.tolist(), history.i_x.shape
        ([0, 1, 2, 3], (4, 1, 3, 1))
    """
    key = _checks.single_key(key)
    training = Training(optimizer, penalty, augment)
    measuring = Measuring(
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
    job, data = make_job(key, net, train, batch_size, splits, training, measuring, Grid())
    if data.train_feed or data.feeds:
        raise TypeError(
            "flow.run is a pure function, so it cannot read a stream. "
            "Use flow.sweep with seeds=1 and return_variables=True."
        )
    steps = steps_to_measure(measure_at, epochs, job.batches.per_epoch)
    return _run(key, job, steps, last_step=int(epochs) * job.batches.per_epoch)


@Compiled
def _run(
    key: jax.Array, job: Job, steps: jax.Array, *, last_step: int
) -> tuple[Variables, History]:
    state = job.start(key)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(job.observe, steps[0], state, {}))

    def record(step: Any, state: State, rows: Measurement) -> Measurement:
        row = jnp.searchsorted(steps, step)
        due = steps.at[row].get(mode="clip") == step
        found = jax.lax.cond(due, lambda: job.observe(step, state, {}), lambda: blank)
        # A step that is not due writes a blank into the next row, ahead of its true value.
        return jax.tree.map(lambda old, new: old.at[row].set(new, mode="drop"), rows, found)

    def advance(step: jax.Array, batch: Any, carry: tuple[State, Measurement]) -> Any:
        return job.trainer.update(step, batch, carry[0]), record(step, *carry)

    # Loops of fixed length, unlike a loop for each gap between measurements, can be differentiated.
    rows = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(steps), *leaf.shape)), blank)
    (state, rows), _ = job.batches.fold(advance, (state, rows), state.keys.of_epoch, last_step)
    rows = record(last_step, state, rows)
    return state.evaluated, History(
        **vars(dataclasses.replace(rows, diverged=rows.diverged.any())),
        step=steps,
        epoch=steps / job.batches.per_epoch,
        splits=job.split_names,
    )
