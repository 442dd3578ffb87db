"""One seed's work as three pure functions, which `run` and `sweep` both drive."""

import dataclasses
import functools
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgibbs import _checks, _memory
from jaxgibbs._examples import Examples, checked_examples, checked_inputs
from jaxgibbs.flow import _arguments, _retrace, _steps, _strips
from jaxgibbs.flow._describe import describe, state_names
from jaxgibbs.flow._loss import mean_loss
from jaxgibbs.flow._measure import STATIC, Measurement, after_trial, measure_examples
from jaxgibbs.flow._plan import Plan, Probe, make_plan
from jaxgibbs.networks import Variables
from jaxgibbs.networks._network import FlaxNetwork, checked_network


class Keys(NamedTuple):
    """Separate streams, so that what is measured, and when, never changes the training."""

    init: jax.Array
    order: jax.Array
    train: jax.Array
    measure: jax.Array
    optimizer: jax.Array


class State(NamedTuple):
    """One seed between two steps.

    The step number travels apart from it: shared by all seeds, it lets a vmapped `cond` run only
    one branch.
    """

    keys: Keys
    variables: Variables
    optimizer: optax.OptState
    order: jax.Array | None  # this epoch's permutation of the examples; None for a full batch


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Job:
    """What all seeds share. The data are leaves; the rest decides what is compiled."""

    train: Examples
    splits: tuple[Examples, ...]
    split_names: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    plan: Plan = dataclasses.field(metadata=STATIC)
    penalty: Probe | None = dataclasses.field(metadata=STATIC)
    optimizer: optax.GradientTransformation = dataclasses.field(metadata=STATIC)
    batch_size: int = dataclasses.field(metadata=STATIC)
    precision: str = dataclasses.field(metadata=STATIC)

    @property
    def steps_per_epoch(self) -> int:
        return _steps.steps_per_epoch(len(self.train.x), self.batch_size)

    def start(self, key: jax.Array) -> State:
        keys = Keys(*jax.random.split(key, len(Keys._fields)))
        variables = dict(self.plan.net.init(keys.init, self.train.x[:1]))
        shuffled = self.steps_per_epoch > 1
        order = jnp.zeros(len(self.train.x), jnp.int32) if shuffled else None
        # A noisy optimiser brings one key, which would give every seed the same noise.
        salt = jax.random.bits(keys.optimizer, dtype=jnp.uint32)
        optimizer_state = jax.tree.map(
            lambda leaf: jax.random.fold_in(leaf, salt) if _checks.is_key(leaf) else leaf,
            self.optimizer.init(variables["params"]),
        )
        return State(keys, variables, optimizer_state, order)

    def train_step(self, step: jax.Array, state: State) -> State:
        """The state after `step + 1` updates, from the state after `step`."""
        batch = step % self.steps_per_epoch
        state = jax.lax.cond(batch == 0, lambda: self.shuffle(step, state), lambda: state)
        full_batches, rest = divmod(len(self.train.x), self.batch_size)
        if rest == 0:
            return self.update(self.batch_size, step, state)
        # The last batch keeps its true size, since padding would leak into batch statistics.
        full, last = (functools.partial(self.update, size) for size in (self.batch_size, rest))
        return jax.lax.cond(batch < full_batches, full, last, step, state)

    def shuffle(self, step: jax.Array, state: State) -> State:
        """The state with the order of the epoch in which `step` lies."""
        if state.order is None:
            return state
        key = jax.random.fold_in(state.keys.order, step // self.steps_per_epoch)
        rows = jnp.arange(len(self.train.x), dtype=jnp.int32)
        return state._replace(order=jax.random.permutation(key, rows))

    def update(self, size: int, step: jax.Array, state: State) -> State:
        """`train_step` without its branches, for a state that is shuffled and a batch of `size`."""
        # With no gather, all seeds share the inputs, and vmap makes one wide product of them.
        batch = self.train
        if state.order is not None:
            first = step % self.steps_per_epoch * self.batch_size
            rows = jax.lax.dynamic_slice_in_dim(state.order, first, size)
            batch = Examples(self.train.x[rows], self.train.y[rows])

        def loss(params: Any) -> tuple[jax.Array, dict[str, Any]]:
            key = jax.random.fold_in(state.keys.train, step)
            value, variables = self.objective(key, {**state.variables, "params": params}, batch)
            return value, {name: variables[name] for name in state.variables if name != "params"}

        params = state.variables["params"]
        with jax.default_matmul_precision(self.precision):
            (value, others), grads = jax.value_and_grad(loss, has_aux=True)(params)
            grads = jax.tree.map(_strips.in_row_order, grads)
            updates, optimizer_state = optimizer_update(
                self.optimizer,
                grads,
                state.optimizer,
                params,
                value=value,
                grad=grads,
                value_fn=lambda params: loss(params)[0],
            )
        # Wider inputs would widen running statistics, but a loop's state must keep its dtype.
        variables = jax.tree.map(
            lambda old, new: new.astype(old.dtype),
            state.variables,
            others | {"params": optax.apply_updates(params, updates)},
        )
        return State(state.keys, variables, optimizer_state, state.order)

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
            "batch_size": self.batch_size,
            "steps_per_epoch": self.steps_per_epoch,
            "train_shape": self.train.x.shape,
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
        value = mean_loss(self.plan.loss, logits, examples.y)
        if self.penalty is None:
            return value, updated
        penalty = self.penalty(variables, layers(), examples.y)
        if not jnp.isscalar(penalty):
            raise TypeError(f"penalty must return one number, but returned {penalty!r}.")
        return value + penalty, updated


def optimizer_update(
    optimizer: optax.GradientTransformation, *arguments: Any, **extras: Any
) -> tuple[optax.Updates, optax.OptState]:
    """Line searches and Polyak steps need the extras, and some other optimisers refuse them."""
    accepted = inspect.signature(optimizer.update).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in accepted.values()):
        extras = {name: extra for name, extra in extras.items() if name in accepted}
    return optimizer.update(*arguments, **extras)


def update_alone(
    optimizer: optax.GradientTransformation, params: Any, grads: Any, state: Any, value: jax.Array
) -> Any:
    """All that an optimiser computes, with a stand-in for the loss. It is only ever traced."""
    extras = {"value": value, "grad": grads, "value_fn": optax.tree.norm}
    return optimizer.init(params), optimizer_update(optimizer, grads, state, params, **extras)


def make_job(
    key: jax.Array,
    net: Any,
    train: Any,
    *,
    optimizer: Any,
    batch_size: int | None,
    splits: Any,
    penalty: Any,
    **measuring: Any,
) -> Job:
    """Checks the arguments of `run` and `sweep`, and puts the data on the device."""
    net = checked_network(net)
    if "rbg" in str(jax.random.key_impl(key)):
        raise ValueError(
            "Under vmap, an rbg key's numbers depend on the other seeds in the batch. "
            'Use jax.random.key(seed, impl="threefry2x32").'
        )
    _checks.require_optimizer(optimizer)
    _arguments.require_function_or_none(penalty, "penalty", "penalty(variables, layers, labels)")
    splits = {"train": train} if splits is None else splits
    _arguments.require_names(splits, "splits", '{"train": train, "test": test}')

    x = checked_inputs(train, "train")
    batch_size = len(x) if batch_size is None else _checks.whole_number(batch_size, "batch_size")
    variables = jax.eval_shape(lambda key, x: net.init(key, x[:1]), key, x)
    plan = make_plan(net, variables, x, **measuring)

    def checked_split(name: str, data: Any) -> Examples:
        # The training inputs are usually measured too, and need no second copy.
        shared = isinstance(data, tuple | list) and len(data) == 2 and data[0] is train[0]
        inputs = x if shared else checked_inputs(data, name, like=train[0])
        if inputs.shape[1:] != x.shape[1:]:
            raise ValueError(
                f"Each {name} input has shape {inputs.shape[1:]}, but each training input has "
                f"shape {x.shape[1:]}. They must agree."
            )
        return checked_examples(inputs, data[1], plan.num_classes, name)

    training = checked_split("train", train)
    measured = {name: checked_split(name, data) for name, data in splits.items()}
    needed = _memory.size_in_bytes(variables)
    _memory.require_on_device(needed, "One seed's weights", "Use a smaller network.")
    job = Job(
        train=training,
        splits=tuple(after_trial(plan, None, measured, training)),
        split_names=tuple(splits),
        plan=plan,
        penalty=penalty,
        optimizer=optimizer,
        batch_size=min(batch_size, len(x)),
        # Left to itself, JAX multiplies float32 with 10 bits on a GPU and 7 on a TPU.
        precision=jax.config.jax_default_matmul_precision or "highest",  # type: ignore[attr-defined]
    )
    plan = _retrace.as_of_now(plan, key, variables, job.splits[0])
    plan = _retrace.with_trace(plan, _call_training_functions, job, key, variables)
    return dataclasses.replace(job, plan=plan)


def _call_training_functions(job: Job, key: jax.Array, variables: Variables) -> Any:
    net, params, (x, y) = job.plan.net, variables["params"], job.train
    x, y, plain = x[: job.batch_size], y[: job.batch_size], not isinstance(net, FlaxNetwork)
    return (
        plain and (net.init(key, x[:1]), net.train and net.train(key, variables, x)),
        update_alone(job.optimizer, params, params, job.optimizer.init(params), jnp.ones(())),
        job.penalty and job.penalty(variables, net.apply(variables, x), y),
    )
