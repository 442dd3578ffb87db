"""The summed loss to second order in the weights, visited one batch of examples at a time."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _rows
from jaxgibbs._core._examples import Examples
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs._training._likelihood import Normal
from jaxgibbs.posterior import _sizing, _totals
from jaxgibbs.posterior._data import Streamed
from jaxgibbs.posterior._linearize._forms import Applied, Form
from jaxgibbs.posterior._linearize._layout import Layout
from jaxgibbs.posterior._model import Likelihood, Model


class Fit(NamedTuple):
    """How well the given weights fit, in a form that serves any noise variance.

    Attributes:
        errors: the summed loss or, in a regression, each output's summed squared errors.
        targets: in a regression, how many each output has.
    """

    errors: jax.Array
    targets: jax.Array

    def constant(self, likelihood: Likelihood) -> Any:
        """The part of the loss that no weights can change."""
        if not isinstance(likelihood, Normal):
            return 0
        return (self.targets * jnp.log(2 * jnp.pi * likelihood.noise_variance)).sum() / 2

    def misfit(self, likelihood: Likelihood) -> jax.Array:
        """The rest of the loss."""
        if not isinstance(likelihood, Normal):
            return self.errors
        return (self.errors / likelihood.noise_variance).sum() / 2

    def loss(self, likelihood: Likelihood) -> jax.Array:
        return self.misfit(likelihood) + self.constant(likelihood)

    def magnitude(self, likelihood: Likelihood) -> jax.Array:
        """Of the terms of that loss, by which its rounding is judged."""
        return self.misfit(likelihood) + abs(self.constant(likelihood))


class Linearized(NamedTuple):
    """A batch's loss falls by `residuals'(J d) - |J d|^2 / 2` over a step d."""

    forms: list[Form]
    residuals: Any
    outputs: jax.Array


class Batch(NamedTuple):
    """`fresh` is False for an example that an earlier batch held. `numbers` count them all."""

    model: Model
    x: Any
    y: jax.Array
    fresh: jax.Array
    numbers: jax.Array

    @classmethod
    def of(cls, model: Model, x: Any, y: jax.Array) -> "Batch":
        return cls(model, x, y, jnp.ones(len(y), bool), jnp.arange(len(y)))

    @property
    def counted(self) -> jax.Array:
        """Which targets count: those that are fresh and not ignored."""
        fresh, kept = (
            self.only_fresh(jnp.ones_like(self.y, bool)),
            self.model.likelihood.kept(self.y),
        )
        return fresh if kept is None else fresh & kept

    def only_fresh(self, values: jax.Array) -> jax.Array:
        return jax.vmap(jnp.where)(self.fresh, values, jnp.zeros_like(values))

    def loss(self, outputs: jax.Array) -> jax.Array:
        return self.only_fresh(self.model.likelihood.loss(outputs, self.y)).sum()

    def expanded(self, outputs: jax.Array, change: jax.Array) -> tuple[jax.Array, ...]:
        """The loss, its gradient in the outputs, and its Hessian there times a change in them."""
        root = functools.partial(self.model.likelihood.root_times, outputs, self.y)
        bend = root(*jax.linear_transpose(root, outputs)(change))
        return *jax.value_and_grad(self.loss)(outputs), self.only_fresh(bend)

    def by_output(self, values: jax.Array) -> jax.Array:
        """Sums over the targets that count, for each place on their last axis."""
        return jnp.where(self.counted, values, 0).reshape(-1, values.shape[-1]).sum(axis=0)

    def fit(self, outputs: jax.Array) -> Fit:
        if not isinstance(self.model.likelihood, Normal):
            return Fit(self.loss(outputs), jnp.zeros(()))
        sums = [self.by_output(each) for each in ((outputs - self.y) ** 2, jnp.ones_like(outputs))]
        if outputs.shape[-1] != (width := self.model.layout.output_shape[-1]):
            # The last axis runs along sequences of several lengths, so only its total counts.
            sums = [jnp.full(width, each.sum() / width) for each in sums]
        return Fit(*sums)

    def linearized(self, samples: int | None = None, stream: int = 0) -> Linearized:
        """With `samples`, that many random rows whose J'J is right on average, and no residuals."""
        likelihood, key = self.model.likelihood, jax.random.key(stream, impl="threefry2x32")

        def rows_of(outputs: jax.Array, y: jax.Array, fresh: jax.Array, index: jax.Array) -> Any:
            if samples is None:
                rows, residuals = likelihood.expand(outputs, y)
                return jnp.where(fresh, rows, 0), (outputs, jnp.where(fresh, residuals, 0))
            shape = (samples, *outputs.shape)
            signs = jax.random.rademacher(jax.random.fold_in(key, index), shape, jnp.int8)
            rows = jax.vmap(lambda each: likelihood.root_times(outputs, y, each))(
                signs / samples**0.5
            )
            return jnp.where(fresh, rows, 0), (outputs, None)

        forms, (outputs, residuals) = self.model.linearize(rows_of, *self[1:])
        for block, form in zip(self.model.layout.blocks, forms, strict=True):
            if block.is_applied_once and (not isinstance(form, Applied) or form.is_shared):
                raise ValueError(
                    f"{self.model.layout.name(block.leaf)} is applied once to each example of the "
                    "first batch, but several times in a later one. Start with a longer batch."
                )
        return Linearized(forms, residuals, outputs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Expansion:
    """A model and its examples.

    Attributes:
        count: of the examples, or an estimate for a long stream.
        batch_size: for examples of the model's own shape.
        samples: the random rows that stand in for each example's, or None for the exact ones.
    """

    model: Model
    data: Examples | Streamed
    count: int = dataclasses.field(metadata={"static": True})
    batch_size: int = dataclasses.field(metadata={"static": True})
    samples: int | None = dataclasses.field(metadata={"static": True})

    def pieces(self) -> Iterator[tuple[Examples, int]]:
        """The examples in arrays, each with the size of its batches."""
        if not isinstance(self.data, Streamed):
            yield self.data, self.batch_size
            return

        def most(layout: Layout) -> int:
            return max(self.batch_size * self.model.layout.activations // layout.activations, 1)

        for layout, examples in self.data.pieces(self.model, most):
            _require_known_tokens(self.model, examples.x)
            yield examples, _sizing.automatic_batch(len(examples.y), 1, most(layout))

    def total(
        self, summarize: Callable[..., Any], *shared: Any, every: int = 1, **static: Any
    ) -> Any:
        """The sum over batches of `summarize(batch, *shared, **static)`. See `_totals`.

        It takes one example from `every` so many.
        """
        totals, first = None, 0
        for examples, rows in self.pieces() if every == 1 else _thinned(self.pieces(), every):
            found = _total(
                self.model,
                examples,
                first,
                shared,
                summarize=summarize,
                static=tuple(static.items()),
                rows=rows,
                whole=not isinstance(self.data, Streamed),
            )
            totals = found if totals is None else _totals.merged(totals, found)
            first += len(examples.y)
        return _totals.values(totals) if isinstance(self.data, Streamed) else totals


def _thinned(pieces: Iterator[tuple[Examples, int]], every: int) -> Iterator[tuple[Examples, int]]:
    first = 0
    for examples, rows in pieces:
        run, place = np.divmod(first + np.arange(len(examples.y)), every)
        # The place moves by the golden ratio, so that it falls in with no period of the data.
        kept = np.flatnonzero(place == (run * (5**0.5 - 1) / 2 % 1 * every).astype(int))
        first += len(examples.y)
        if len(kept):
            yield _take(examples, kept), _sizing.automatic_batch(len(kept), 1, rows)


_take = jax.jit(_rows.take)


@guarded
def _total(
    require: Require,
    model: Model,
    examples: Examples,
    first: int,
    shared: tuple[Any, ...],
    *,
    summarize: Callable[..., Any],
    static: tuple[tuple[str, Any], ...],
    rows: int,
    whole: bool,
) -> Any:
    length = len(examples.y)

    @jax.jit  # so that it is traced only once
    def of_batch(number: jax.Array) -> Any:
        # The last batch overlaps the one before, so that all have one shape.
        start = jnp.minimum(number * rows, length - rows)
        cut = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=rows)
        (x, y), index = jax.tree.map(cut, examples), start + jnp.arange(rows)
        batch = Batch(model, x, y, index >= number * rows, first + index)
        return summarize(batch, *shared, **dict(static))

    totals = _totals.over(of_batch, -(-length // rows))
    require_finite(require, *jax.tree.leaves(_totals.values(totals)))
    return _totals.values(totals) if whole else totals


@guarded
def _require_known_tokens(require: Require, model: Model, x: Any) -> None:
    model.require_known_tokens(require, x)


def require_finite(require: Require, *arrays: jax.Array) -> None:
    require(
        jnp.array([jnp.isfinite(array).all() for array in arrays]),
        "The network's loss or its gradients hold NaN or infinity on these examples. "
        "Check that the variables are finite, and that training did not diverge.",
    )
