"""One run's work, which `run` and `sweep` both drive: what it trains on and what it measures."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _checks, _rows
from jaxgibbs._core._examples import Examples
from jaxgibbs._training import _forward, _optimizers, _settings
from jaxgibbs._training._batches import Batches
from jaxgibbs._training._settings import Settings
from jaxgibbs._training._step import State, Trainer
from jaxgibbs.flow import _data, _observe
from jaxgibbs.flow._data import Data
from jaxgibbs.flow._grid import POSITIONAL, Grid
from jaxgibbs.flow._measurement import Measurement
from jaxgibbs.flow._observe import Subject, Totals
from jaxgibbs.flow._plan import Call, Function, Measuring, Plan
from jaxgibbs.flow._split import STATIC, Split
from jaxgibbs.networks import Variables
from jaxgibbs.networks._network import ModuleNetwork


class Training(NamedTuple):
    """The functions that shape training, as the user gave them."""

    optimizer: Any
    penalty: Function | None = None
    augment: Function | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Job:
    """What all runs share. The data are leaves; the rest decides what is compiled.

    Of a stream it holds only the first batch.
    """

    batches: Batches
    splits: tuple[Split, ...]
    sound: jax.Array | None
    grid: Grid
    split_names: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    plan: Plan = dataclasses.field(metadata=STATIC)
    training: Training = dataclasses.field(metadata=STATIC)
    precision: str = dataclasses.field(metadata=STATIC)

    @property
    def trainer(self) -> Trainer:
        return Trainer(self.objective, self.training.optimizer, self.precision)

    def start(self, key: jax.Array, cell: Any = 0) -> State:
        x = _rows.first(self.batches.examples.x)
        return self.trainer.start(key, lambda k: self.plan.net.init(k, x), self.grid.settings(cell))

    def summarize(self, index: int, state: State, batch: Split, so_far: Totals | None) -> Totals:
        """Of one batch of the split with that index, which is a stream."""
        subject = Subject(state.keys.measure, state.evaluated, state.settings)
        return _observe.summarize(self.plan, subject, batch, self.splits[index].y, so_far)

    def observe(self, step: jax.Array, state: State, totals: Mapping[int, Totals]) -> Measurement:
        """The measurements of all splits, along a first axis. `totals` are those of the streams."""
        key, variables, found = jax.random.fold_in(state.keys.measure, step), state.evaluated, []
        for index, split in enumerate(self.splits):
            subject = Subject(jax.random.fold_in(key, index), variables, state.settings)
            found.append(
                _observe.observe(subject, split, totals.get(index), self.sound, plan=self.plan)
            )
        for name, values in found[0].diagnostics.items():
            if any(each.diagnostics[name].shape != values.shape for each in found):
                raise TypeError(f"{name!r} must have the same shape for each split.")
        return jax.tree.map(lambda *values: jnp.stack(values), *found)

    def objective(
        self, key: jax.Array, variables: Variables, batch: Examples, settings: Settings
    ) -> tuple[jax.Array, Variables]:
        """The loss with its penalty, and the variables with their statistics updated."""
        net = self.plan.net
        if self.training.augment is not None:
            own = jax.random.fold_in(key, _forward.AUGMENT)
            batch = self._augmented(own, variables, batch, settings)
        layers = functools.cache(lambda: net.apply(variables, batch.x))
        if net.train is None:
            outputs, updated = layers()["logits"], variables
        else:
            outputs, updated = _forward.in_training(net, key, variables, batch.x)
        value, _ = self.plan.mean_loss(outputs, batch.y, settings)
        if self.training.penalty is None:
            return value, updated
        return value + self._penalty(variables, layers(), batch.y, settings), updated

    def calls(self, key: jax.Array, variables: Variables, *, of_net: bool = True) -> Iterator[Call]:
        """Each of the user's functions. Gradients count too, since a function can set its own."""
        net, (optimizer, penalty, augment) = self.plan.net, self.training
        batch = _rows.shaped(self.batches.examples, self.batches.size)
        settings = jax.eval_shape(Grid.settings, self.grid, 0) if self.grid.names else {}

        def in_training(variables: Variables, key: jax.Array, x: Any) -> Any:
            train = net.train or (lambda _, *rest: (net.apply(*rest)["logits"], ()))
            return train(key, variables, x)

        def loss(outputs: jax.Array, y: Any, settings: Settings) -> jax.Array:
            own: Any = self.plan.own_loss(settings)
            return own(outputs, y).mean()

        def penalized(variables: Variables, x: Any, y: Any, settings: Settings) -> Any:
            return self._penalty(variables, net.apply(variables, x), y, settings), ()

        if of_net:
            yield "the network's initialiser", net.init, key, _rows.shaped(batch.x, 1)
            yield "the network", net.apply, variables, batch.x
        if augment is not None:
            yield "the augmentation", self._augmented, key, variables, batch, settings
            batch = jax.eval_shape(self._augmented, key, variables, batch, settings)
        outputs = jax.eval_shape(net.apply, variables, batch.x)["logits"]
        if of_net:
            yield (
                "the network in training",
                _with_gradient(in_training),
                variables,
                outputs,
                key,
                batch.x,
            )
        update = _optimizers.call_of(optimizer, variables["params"], settings)
        yield "the optimizer or its learning rate", *update
        if self.plan.loss is not None:
            wide = outputs.update(dtype=jnp.result_type(float))
            yield "the loss", jax.value_and_grad(loss), wide, batch.y, settings
        if penalty is not None:
            yield "the penalty", _with_gradient(penalized), variables, 1.0, *batch, settings
        yield from _observe.calls(self.plan, key, variables, self.splits)

    def _augmented(
        self, key: jax.Array, variables: Any, batch: Examples, settings: Settings
    ) -> Examples:
        augment = _settings.given(self.training.augment, settings, POSITIONAL["augment"])
        net, likelihood = self.plan.net, self.plan.likelihood
        return _forward.augmented(augment, key, batch, net, variables, likelihood)

    def _penalty(self, variables: Variables, layers: Any, y: Any, settings: Settings) -> jax.Array:
        function = _settings.given(self.training.penalty, settings, POSITIONAL["penalty"])
        if not jnp.isscalar(penalty := function(variables, layers, y)):
            raise TypeError(f"penalty must return one number, but returned {penalty!r}.")
        return jnp.asarray(penalty, float)


def _with_gradient(function: Function) -> Function:
    def both(variables: Any, direction: Any, *rest: Any) -> Any:
        value, pull_back, others = jax.vjp(
            lambda params: function(variables | {"params": params}, *rest),
            variables["params"],
            has_aux=True,
        )
        return value, others, pull_back(direction.astype(value.dtype))

    return both


def make_job(
    key: jax.Array,
    net: Any,
    train: Any,
    batch_size: Any,
    splits: Any,
    training: Training,
    measuring: Measuring,
    grid: Grid,
) -> tuple[Job, Data]:
    """Checks the arguments of `run` and `sweep`, and puts the data on the device."""
    if "rbg" in str(jax.random.key_impl(key)):
        raise ValueError(
            "Under vmap, an rbg key's numbers depend on the other seeds in the batch. "
            'Use jax.random.key(seed, impl="threefry2x32").'
        )
    _checks.require_function_or_none(training.penalty, "penalty", "penalty(variables, layers, y)")
    _checks.require_function_or_none(training.augment, "augment", "augment(key, x, y)")
    splits = {"train": train} if splits is None else splits
    _checks.require_names(splits, "splits", '{"train": train, "test": test}')
    data = _data.read(key, net, None, train, splits, measuring)
    assert data.train is not None
    examples = Examples(data.train.x, data.train.y)
    batches = Batches.of(examples, _checked_batch_size(batch_size, data))
    job = Job(
        batches=batches,
        splits=tuple(data.splits.values()),
        sound=data.sound,
        grid=grid,
        split_names=tuple(splits),
        plan=data.plan._replace(batch_size=batches.size),
        training=training,
        # Left to itself, JAX multiplies float32 with 10 bits on a GPU and 7 on a TPU.
        precision=jax.config.jax_default_matmul_precision or "highest",  # type: ignore[attr-defined]
    )
    if measuring.loss is not None:
        job.plan.require_ignoring(data.variables, data.train, grid.settings(0))
    calls = job.calls(key, dict(data.variables), of_net=not isinstance(net, ModuleNetwork))
    return dataclasses.replace(job, plan=job.plan.as_of_now(calls)), data


def _checked_batch_size(batch_size: Any, data: Data) -> int | None:
    if data.train_feed is None:
        if batch_size is ...:
            raise TypeError("Training on arrays needs batch_size: a number, or None for all.")
        return batch_size
    own = _rows.count(data.train_feed.first.x)
    if batch_size not in (..., None, own):
        raise ValueError(
            f"batch_size is {batch_size!r}, but the stream's batches have {own} examples. "
            "A stream sets its own size, so leave batch_size out."
        )
    return None
