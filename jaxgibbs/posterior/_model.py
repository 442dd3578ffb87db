"""A network at given weights, with its likelihood: what curvatures and posteriors start from."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs import datasets
from jaxgibbs._core import _checks, _examples, _reals, _rewrite, _sums
from jaxgibbs._core._examples import Examples
from jaxgibbs._core._guard import Require, nan_where
from jaxgibbs._training._likelihood import NAMED, Bernoulli, Categorical, Normal
from jaxgibbs.networks import Variables
from jaxgibbs.networks._lookups import require_inside_tables
from jaxgibbs.networks._network import checked_network, require_params
from jaxgibbs.networks._trial import passes_trial
from jaxgibbs.posterior._linearize import _jacobian, _layout, _operations
from jaxgibbs.posterior._linearize._forms import Form
from jaxgibbs.posterior._linearize._inputs import InputForm
from jaxgibbs.posterior._linearize._layout import Layout

Likelihood = Categorical | Bernoulli | Normal


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    layout: Layout
    variables: Variables
    likelihood: Likelihood

    @property
    def weights(self) -> jax.Array:
        return self.layout.flatten(jax.tree.leaves(self.variables))

    @property
    def rows(self) -> int:
        """Of one example's Jacobian, once it is multiplied by a root of the loss's Hessian."""
        return self.layout.positions * self.likelihood.rank(self.layout.output_shape[-1])

    @property
    def noise(self) -> Any:
        """A regression's noise variance, or None for a classifier."""
        return getattr(self.likelihood, "noise_variance", None)

    def at(self, weights: jax.Array) -> "Model":
        return dataclasses.replace(self, variables=self.layout.unflatten(weights, self.variables))

    def with_noise(self, variance: Any) -> "Model":
        if not isinstance(self.likelihood, Normal):
            raise ValueError('noise_variance needs likelihood="gaussian".')
        noise = _checked_noise(variance, self.layout.output_shape[-1])
        likelihood = dataclasses.replace(self.likelihood, noise_variance=noise)
        return dataclasses.replace(self, likelihood=likelihood)

    def outputs(self, x: Any) -> jax.Array:
        """One example at a time, as in the Jacobian, so that none can affect another."""
        of_example = functools.partial(_operations.outputs, self.layout.net, self.variables)
        rows = _sums.chunk_rows(self.layout.activations)
        return _sums.map_over_chunks(jax.vmap(of_example), x, rows=rows)

    def changes(self, x: Any, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The outputs, and what this step in the weights adds to them in the linearised network."""

        def of_step(step: jax.Array) -> Any:
            return jax.jvp(lambda weights: self.at(weights).outputs(x), (self.weights,), (step,))

        return _rewrite.program(of_step)(step)

    def linearize(
        self, rows_of: Callable[..., Any], x: Any, *others: Any
    ) -> tuple[list[Form], Any]:
        return _jacobian.linearize(self.layout, self.variables, rows_of, x, *others)

    def layout_for(self, x: Any, name: str = "The inputs") -> Layout:
        return _layout.for_inputs(self.layout, self.variables, x, name)

    def require_known_tokens(self, require: Require, x: Any) -> None:
        require_inside_tables(require, self.layout.net, self.variables, x, "The inputs")

    def checked_inputs(self, x: Any) -> tuple[Layout, Any]:
        if isinstance(x, datasets.Stream):
            raise TypeError(
                "x must be arrays. For a stream, give the inputs of one batch at a time."
            )
        x = _layout.widened(self.layout.inputs.checked(x, "The inputs"))
        return self.layout_for(x), x

    def read(self, data: Any, split: str, known: dict[Any, Layout]) -> tuple[Layout, Examples]:
        """A pair of inputs and targets, checked on the host. `known` remembers their layouts."""
        (x, y), name = _pair(data, split), f"The {split} inputs"
        x = self.layout.inputs.checked(x, name)
        if (form := InputForm.of(x)) not in known:
            known[form] = self.layout_for(x, name)
        return known[form], self._with_targets(known[form], x, y, split)

    def _with_targets(self, layout: Layout, x: Any, y: Any, split: str) -> Examples:
        y = self.likelihood.targets(y, layout.output_shape, split)
        _checks.same_length(jax.tree.leaves(x)[0], y, f"The {split} inputs")
        return Examples(x, y)


def make_model(
    net: Any,
    variables: Any,
    train: Any,
    *,
    likelihood: Any,
    noise_variance: Any,
    groups: Any,
    ignore_label: Any,
) -> tuple[Model, Examples]:
    """The examples are all of `train`, or the first batch of a stream."""
    net = checked_network(net)
    require_params(variables)
    chosen = chosen_likelihood(likelihood, ignore_label)
    given, y = _pair(train.first if isinstance(train, datasets.Stream) else train, "train")
    variables, x = _layout.widened((variables, inputs_of((given, y))))
    layout = _layout.make_layout(net, variables, x, InputForm.of(x, given), groups)
    model = Model(layout, variables, chosen)
    if isinstance(chosen, Normal) or noise_variance is not None:
        model = model.with_noise(1.0 if noise_variance is None else noise_variance)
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
    return model, _layout.widened(model._with_targets(layout, x, y, "train"))


def inputs_of(train: Any) -> Any:
    """Those of a pair, checked."""
    given, y = _pair(train, "train")
    return _examples.checked_tree(given, _length(y), "The train inputs")


def chosen_likelihood(name: Any, ignore_label: Any) -> Any:
    if name not in ("categorical", "bernoulli", "gaussian"):
        raise ValueError(
            f'likelihood must be "categorical", "bernoulli" or "gaussian", but is {name!r}.'
        )
    if ignore_label is not None:
        ignore_label = _checks.whole_number(ignore_label, "ignore_label", minimum=-(2**31))
    return NAMED[name](ignore_label=ignore_label)


def _pair(data: Any, split: str) -> tuple[Any, Any]:
    """A third array holds the classes that `flow` measures against, which are of no use here."""
    are_batches = type(data) is list and all(
        type(each) is tuple and len(each) == 2 for each in data
    )
    if not isinstance(data, tuple | list) or len(data) not in (2, 3) or are_batches:
        raise TypeError(
            f"{split} must be a pair (inputs, targets), but is a {type(data).__name__}. For a "
            "list of batches, or a loader that can be read several times, use datasets.batches."
        )
    return data[0], data[1]


def _length(targets: Any) -> int | None:
    has_rows = isinstance(targets, list | tuple) or len(getattr(targets, "shape", ()))
    return len(targets) if has_rows else None


def _checked_noise(variance: Any, outputs: int) -> jax.Array:
    noise = _reals.array(variance, "noise_variance")
    if noise.shape not in [(), (outputs,)]:
        raise ValueError(
            f"noise_variance has shape {noise.shape}, but must be a scalar, or hold one value for "
            f"each of the {outputs} outputs. Use jax.vmap for several."
        )
    if _checks.is_traced(noise):
        return jnp.where(noise > 0, noise, jnp.nan).astype(float)
    for each in _checks.on_host(noise).ravel():
        _reals.positive(each, "noise_variance")
    return _reals.cast(noise, float)
