"""A network at given weights, with its likelihood: what curvatures and posteriors start from."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _checks, _examples, _reals, _sums
from jaxgibbs._core._examples import Examples
from jaxgibbs._core._guard import Require, nan_where
from jaxgibbs._training._likelihood import Bernoulli, Categorical, Normal
from jaxgibbs.networks import Variables
from jaxgibbs.networks._lookups import require_inside_tables
from jaxgibbs.networks._network import checked_network, require_params
from jaxgibbs.networks._trial import passes_trial
from jaxgibbs.posterior import _layout, _operations
from jaxgibbs.posterior._layout import Layout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    layout: Layout
    variables: Variables
    likelihood: Categorical | Bernoulli | Normal

    @property
    def weights(self) -> jax.Array:
        return self.layout.flatten(jax.tree.leaves(self.variables))

    def at(self, weights: jax.Array) -> "Model":
        return dataclasses.replace(self, variables=self.layout.unflatten(weights, self.variables))

    def outputs(self, x: jax.Array) -> jax.Array:
        """One example at a time, as in the Jacobian, so that none can affect another."""
        of_example = functools.partial(_operations.outputs, self.layout.net, self.variables)
        return _sums.map_over_chunks(jax.vmap(of_example), x).astype(float)

    def require_known_tokens(self, require: Require, x: jax.Array) -> None:
        require_inside_tables(require, self.layout.net, self.variables, x, "The inputs")

    def checked_inputs(self, x: Any, name: str) -> jax.Array:
        return self._as_in_training(_examples.checked_rows(x, name), name)

    def _as_in_training(self, x: jax.Array, name: str) -> jax.Array:
        if x.shape[1:] != self.layout.example_shape:
            raise ValueError(
                f"{name} have shape {x.shape}, but each training example had shape "
                f"{self.layout.example_shape}. Give a batch of such examples."
            )
        return _layout.widened(x)

    def checked_examples(self, data: Any, split: str) -> Examples:
        x = self._as_in_training(_examples.checked_inputs(data, split), f"The {split} inputs")
        return self.with_targets(x, data[1], split)

    def with_targets(self, x: jax.Array, targets: Any, split: str) -> Examples:
        y = jnp.asarray(self.likelihood.targets(targets, (self.layout.outputs,), split))
        _checks.same_length(x, y, f"The {split} inputs")
        return Examples(x, y)


def make_model(
    net: Any, variables: Any, train: Any, *, likelihood: Any, noise_variance: Any, groups: Any
) -> tuple[Model, Examples]:
    net = checked_network(net)
    require_params(variables)
    chosen = _likelihood(likelihood, noise_variance)
    variables, x = _layout.widened((variables, _examples.checked_inputs(train, "train")))
    model = Model(_layout.make_layout(net, variables, x, groups), variables, chosen)
    passed = passes_trial(
        variables,
        {"train": x},
        net=net,
        classifies=not isinstance(chosen, Normal),
        separate_layers=("logits",),
        smallest_batch=1,
    )
    if _checks.is_traced(passed):
        model = model.at(model.weights * nan_where(~passed, float))
    return model, model.with_targets(x, train[1], "train")


def _likelihood(name: Any, noise_variance: Any) -> Categorical | Bernoulli | Normal:
    if name == "gaussian":
        variance = 1.0 if noise_variance is None else noise_variance
        return Normal(_reals.cast(_reals.positive(variance, "noise_variance"), float))
    if name not in ("categorical", "bernoulli"):
        raise ValueError(
            f'likelihood must be "categorical", "bernoulli" or "gaussian", but is {name!r}.'
        )
    if noise_variance is not None:
        raise ValueError('noise_variance needs likelihood="gaussian".')
    return Categorical() if name == "categorical" else Bernoulli()
