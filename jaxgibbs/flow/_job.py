"""One seed's work, which `run` and `sweep` both drive: what it trains on and what it measures."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _checks, _memory
from jaxgibbs._core._examples import Examples, checked_inputs
from jaxgibbs._training import _step
from jaxgibbs._training._batches import Batches
from jaxgibbs._training._likelihood import Categorical, checked_examples, mean_loss
from jaxgibbs._training._step import State, Trainer
from jaxgibbs.flow._functions import describe, state_names
from jaxgibbs.flow._measure import STATIC, Measurement, after_trial, measure_examples
from jaxgibbs.flow._plan import Call, Function, Measuring, Plan, make_plan
from jaxgibbs.networks import Variables
from jaxgibbs.networks._network import FlaxNetwork, checked_network


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Job:
    """What all seeds share. The data are leaves; the rest decides what is compiled."""

    batches: Batches
    splits: tuple[Examples, ...]
    split_names: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    plan: Plan = dataclasses.field(metadata=STATIC)
    penalty: Function | None = dataclasses.field(metadata=STATIC)
    optimizer: Any = dataclasses.field(metadata=STATIC)
    precision: str = dataclasses.field(metadata=STATIC)

    @property
    def trainer(self) -> Trainer:
        return Trainer(self.objective, self.optimizer, self.precision)

    def start(self, key: jax.Array) -> State:
        return self.trainer.start(key, lambda k: self.plan.net.init(k, self.batches.examples.x[:1]))

    def observe(self, step: jax.Array, state: State) -> Measurement:
        """The measurements of all splits, stacked along a first axis."""
        key = jax.random.fold_in(state.keys.measure, step)
        found = [
            measure_examples(jax.random.fold_in(key, index), state.variables, examples, self.plan)
            for index, examples in enumerate(self.splits)
        ]
        return jax.tree.map(lambda *values: jnp.stack(values), *found)

    def settings(self, key: jax.Array) -> dict[str, Any]:
        """What a result records of the training."""
        return {
            "batch_size": self.batches.size,
            "steps_per_epoch": self.batches.per_epoch,
            "train_shape": self.batches.examples.x.shape,
            "split_examples": {
                name: len(split.x)
                for name, split in zip(self.split_names, self.splits, strict=True)
            },
            "penalty": self.penalty and describe(self.penalty),
            "optimizer_states": state_names(jax.eval_shape(self.start, key).optimizer),
            "matmul_precision": self.precision,
            "x64": bool(jax.config.jax_enable_x64),  # type: ignore[attr-defined]
        }

    def objective(
        self, key: jax.Array, variables: Variables, examples: Examples
    ) -> tuple[jax.Array, Variables]:
        """The loss with its penalty, and the variables with their statistics updated."""
        net, updated = self.plan.net, variables
        layers = functools.cache(lambda: net.apply(variables, examples.x))
        if net.train is None:
            logits = layers()["logits"]
        else:
            logits, updated = net.train(key, variables, examples.x)
            if not isinstance(logits, jax.Array):
                raise TypeError("net.train must return (logits, variables), not all layers.")
        value = mean_loss(self.plan.loss or Categorical().loss, logits, examples.y)
        if self.penalty is None:
            return value, updated
        return value + _one_number(self.penalty(variables, layers(), examples.y)), updated

    def calls(self, key: jax.Array, variables: Variables, *, of_net: bool = True) -> Iterator[Call]:
        """Each of the user's functions. Gradients count too, since a function can set its own."""
        net, loss, penalty, size = self.plan.net, self.plan.loss, self.penalty, self.batches.size
        x, y = (jax.ShapeDtypeStruct((size, *a.shape[1:]), a.dtype) for a in self.batches.examples)
        logits = jax.eval_shape(net.apply, variables, x)["logits"]

        def in_training(variables: Variables, key: jax.Array, x: jax.Array) -> Any:
            train = net.train or (lambda _, *rest: (net.apply(*rest)["logits"], ()))
            return train(key, variables, x)

        def penalized(variables: Variables, x: jax.Array, y: jax.Array) -> Any:
            assert penalty is not None
            return _one_number(penalty(variables, net.apply(variables, x), y)), ()

        if of_net:
            yield "the network's initialiser", net.init, key, x.update(shape=(1, *x.shape[1:]))
            yield "the network", net.apply, variables, x
            yield "the network in training", _with_gradient(in_training), variables, logits, key, x
        yield (
            "the optimizer or its learning rate",
            *_step.call_of(self.optimizer, variables["params"]),
        )
        if loss is not None:
            wide = logits.update(dtype=jnp.result_type(float))
            yield "the loss", jax.value_and_grad(lambda *each: loss(*each).mean()), wide, y
        if penalty is not None:
            yield "the penalty", _with_gradient(penalized), variables, 1.0, x, y
        yield from self.plan.calls(key, variables, self.splits)


def _one_number(penalty: Any) -> jax.Array:
    if not jnp.isscalar(penalty):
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
    optimizer: Any,
    batch_size: int | None,
    measuring: Measuring,
    splits: Any = None,
    penalty: Any = None,
) -> Job:
    """Checks the arguments of `run` and `sweep`, and puts the data on the device."""
    net = checked_network(net)
    if "rbg" in str(jax.random.key_impl(key)):
        raise ValueError(
            "Under vmap, an rbg key's numbers depend on the other seeds in the batch. "
            'Use jax.random.key(seed, impl="threefry2x32").'
        )
    _checks.require_function_or_none(penalty, "penalty", "penalty(variables, layers, labels)")
    splits = {"train": train} if splits is None else splits
    _checks.require_names(splits, "splits", '{"train": train, "test": test}')

    x = checked_inputs(train, "train")
    variables = jax.eval_shape(lambda key, x: net.init(key, x[:1]), key, x)
    plan = make_plan(net, variables, x, measuring)

    def checked_split(name: str, data: Any) -> Examples:
        # The training inputs are usually measured too, and need no second copy.
        shared = isinstance(data, tuple | list) and len(data) == 2 and data[0] is train[0]
        inputs = x if shared else checked_inputs(data, name, like=train[0])
        if inputs.shape[1:] != x.shape[1:]:
            raise ValueError(
                f"Each {name} input has shape {inputs.shape[1:]}, but each training input has "
                f"shape {x.shape[1:]}. They must agree."
            )
        return checked_examples(Categorical(), inputs, data[1], plan.num_classes, name)

    training = checked_split("train", train)
    measured = {name: checked_split(name, data) for name, data in splits.items()}
    needed = _memory.size_in_bytes(variables)
    _memory.require_on_device(needed, "One seed's weights", "Use a smaller network.")
    job = Job(
        batches=Batches.of(training, batch_size),
        splits=tuple(after_trial(plan, None, measured, training)),
        split_names=tuple(splits),
        plan=plan,
        penalty=penalty,
        optimizer=_step.checked_optimizer(optimizer),
        # Left to itself, JAX multiplies float32 with 10 bits on a GPU and 7 on a TPU.
        precision=jax.config.jax_default_matmul_precision or "highest",  # type: ignore[attr-defined]
    )
    calls = job.calls(key, dict(variables), of_net=not isinstance(net, FlaxNetwork))
    return dataclasses.replace(job, plan=plan.as_of_now(calls))
