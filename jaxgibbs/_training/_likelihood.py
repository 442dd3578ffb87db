"""What targets a task takes, their loss and scores, and the loss's expansion in the outputs."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.special import entr

from jaxgibbs._core import _checks, _examples, _labels
from jaxgibbs._core._guard import nan_where
from jaxgibbs._core._reals import TwoParts
from jaxgibbs.networks._probabilities import ADVICE_FOR_ONE_OUTPUT

Shape = tuple[int, ...]
"""That of one example's outputs."""
Sums = dict[str, jax.Array]


class Local(NamedTuple):
    """The loss falls by `residual'(root t) - |root t|^2 / 2`, to second order in a change t."""

    root: jax.Array
    residual: jax.Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Likelihood:
    """How to read targets. This base is `likelihood=None`, which leaves them to the user's loss."""

    ignore_label: int | None = dataclasses.field(default=None, metadata={"static": True})

    def targets(self, y: Any, shape: Shape, split: str) -> Any:
        """Checked, and in the form that `loss` takes. They stay on the host, if they are there."""
        # A list holds the targets one by one, and a tuple holds several arrays.
        examples = len(y) if isinstance(y, list) else None
        y = _examples.checked_tree(y, examples, f"The {split} targets", finite=False)
        return jax.tree.map(_checks.on_host, y)

    def augmented(self, y: Any, shape: Shape) -> Any:
        """The same for the traced targets that an augmentation returns."""
        return self.targets(y, shape, "augmented")

    def loss(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        """The negative log-likelihood of each example or position; 0 for one that is ignored."""
        raise NotImplementedError

    def losses(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        """The same for a batch, whatever axes its outputs have."""
        return self.loss(outputs, y)

    def misfit(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        """The summed loss less any constant, beside which float32 would lose its changes."""
        return self.loss(outputs, y).sum()

    def kept(self, y: Any) -> Any:
        """Which labels are not ignored, or None for all."""
        return (
            y != self.ignore_label
            if self.ignore_label is not None and hasattr(y, "dtype")
            else None
        )

    def is_wrong(self, y: Any) -> Any:
        """Whether `targets` has marked a traced target that it could not refuse."""
        return False

    def positions(self, shape: Shape) -> int:
        """How many of the outputs' axes run over positions, which each have a label."""
        return 0

    def num_classes(self, shape: Shape) -> int:
        """0 unless each example or position has one class as its target."""
        return 0

    def classes(self, y: Any) -> Any:
        return y

    def sums(self, outputs: jax.Array, y: Any, like: Any, positions: int) -> Sums:
        """What `scores` needs of a batch. `like` holds targets of the same split."""
        return {}

    def tallies(self, y: Any, shape: Shape) -> dict[str, TwoParts]:
        """Further sums, which need only the targets so are quicker outside the network's chunks."""
        return {}

    def scores(self, sums: Sums) -> tuple[Sums, Sums]:
        """Those of the network, and those of the best prediction that ignores the input."""
        return {}, {}

    def expand(self, outputs: jax.Array, y: jax.Array) -> Local:
        """For one example. Each row of the root has the outputs' shape."""
        by_position = outputs.reshape(-1, outputs.shape[-1])
        y = y.reshape(len(by_position), *y.shape[outputs.ndim - 1 :])
        root, residual = jax.vmap(self._expand_position)(by_position, y)
        if (kept := self.kept(y)) is not None:
            kept = kept.reshape(len(y), -1)
            root, residual = jnp.where(kept[..., None], root, 0), jnp.where(kept, residual, 0)
        apart = jnp.eye(len(y), dtype=root.dtype)[:, None, :, None] * root[:, :, None]
        return Local(apart.reshape(-1, *outputs.shape), residual.ravel())

    def _expand_position(self, outputs: jax.Array, y: jax.Array) -> Local:
        raise NotImplementedError

    def root_times(self, outputs: jax.Array, y: jax.Array, values: jax.Array) -> jax.Array:
        """`L values`, for a square L with `L L'` the loss's Hessian in the outputs."""
        raise NotImplementedError


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Categorical(Likelihood):
    """A softmax over the last axis of the outputs."""

    def rank(self, outputs: int) -> int:
        return outputs - 1

    def targets(self, y: Any, shape: Shape, split: str) -> Any:
        name, (*positions, width) = f"The {split} labels", shape or (1,)
        if width < 2:
            raise ValueError(
                "The categorical likelihood needs one logit for each class, but the network has "
                'one output. For regression, pass likelihood="gaussian". For two classes, '
                f'pass likelihood="bernoulli". Or give it two logits: {ADVICE_FOR_ONE_OUTPUT}'
            )
        if positions:
            y = _checks.on_host(_checks.as_array(y))
            if y.shape[1:] not in [(*positions,), (*positions, 1), shape]:
                raise ValueError(
                    f"{name} have shape {y.shape}, but each example's logits have shape {shape}. "
                    f"Give one label for each position, in shape {('examples', *positions)}, or "
                    "pool the logits over the positions in the model. The classes must be the "
                    "logits' last axis: move them there with the adapter's logits=."
                )
            y = y.reshape(-1, *y.shape[len(shape) :])
        limit = f"the output layer of width {width}"
        indices = _labels.class_indices(y, width, name, limit, self.ignore_label, tuple(positions))
        return indices.reshape(-1, *positions)

    def augmented(self, y: Any, shape: Shape) -> Any:
        if not hasattr(y, "dtype"):
            raise TypeError(
                f"augment must return its labels as one array, not as a {type(y).__name__}. "
                "To mix labels, return the mixture of their one-hot rows."
            )
        if not _are_probabilities(y):
            return self.targets(y, shape, "augmented")
        if y.shape[1:] != shape:
            raise ValueError(
                f"augment returned fractional labels of shape {y.shape}. To mix labels, return "
                f"probabilities in the logits' shape, from jax.nn.one_hot(y, {shape[-1]})."
            )
        # A padding token may be one of the classes, and then has a one-hot row like any other.
        return y if self.ignore_label is None else jnp.where(_is_class(y, self.ignore_label), 0, y)

    def loss(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        if _are_probabilities(y):
            return optax.safe_softmax_cross_entropy(outputs, y.astype(outputs.dtype))
        kept = self.kept(y)
        labels = y if kept is None else jnp.where(kept, y, 0)
        losses = optax.softmax_cross_entropy_with_integer_labels(outputs, labels)
        losses *= nan_where(labels < 0, losses.dtype)
        return losses if kept is None else jnp.where(kept, losses, 0)

    def kept(self, y: Any) -> Any:
        if self.ignore_label is None:
            return None
        # The row of an ignored label holds only zeros.
        return (y != 0).any(axis=-1) if _are_probabilities(y) else y != self.ignore_label

    def is_wrong(self, y: Any) -> Any:
        return not _are_probabilities(y) and (y == _labels.invalid_beside(self.ignore_label)).any()

    def positions(self, shape: Shape) -> int:
        return len(shape[:-1])

    def num_classes(self, shape: Shape) -> int:
        return shape[-1] if shape else 1

    def sums(self, outputs: jax.Array, y: Any, like: Any, positions: int) -> Sums:
        right, kept = outputs.argmax(axis=-1) == y, self.kept(y)
        return {"right": (right if kept is None else right & kept).sum(dtype=float)}

    def tallies(self, y: Any, shape: Shape) -> dict[str, TwoParts]:
        return {"counts": _labels.counts(y, shape[-1], self.kept(y))}

    def scores(self, sums: Sums) -> tuple[Sums, Sums]:
        labels = sums["counts"].sum()
        chance = {
            "loss": entr(sums["counts"] / labels).sum(),
            "accuracy": sums["counts"].max() / labels,
        }
        return {"accuracy": sums["right"] / labels}, chance

    def root_times(self, outputs: jax.Array, y: jax.Array, values: jax.Array) -> jax.Array:
        roots, kept = jnp.exp(jax.nn.log_softmax(outputs) / 2), self.kept(y)
        found = roots * (values - roots * (roots * values).sum(axis=-1, keepdims=True))
        return found if kept is None else jnp.where(kept[..., None], found, 0)

    def _expand_position(self, logits: jax.Array, label: jax.Array) -> Local:
        """As a chain of questions: is it class k, given that it is none before k?

        That gives a root with one row fewer than there are classes, and never takes 1 - p.
        """
        classes = jnp.arange(len(logits))
        asked = classes[:-1]
        log_p = jax.nn.log_softmax(logits)
        later = jnp.where(classes[None, :] > asked[:, None], log_p[None, :], -jnp.inf)
        log_later = jax.nn.logsumexp(later, axis=1)
        log_reached = jnp.logaddexp(log_p[:-1], log_later)
        log_yes, log_no = log_p[:-1] - log_reached, log_later - log_reached
        log_weight = _floored(log_yes + log_later)
        contrasts = jnp.eye(len(logits), dtype=later.dtype)[:-1] - jax.nn.softmax(later, axis=1)
        surprise = jnp.where(asked == label, jnp.exp(log_no), -jnp.exp(log_yes))
        return Local(
            jnp.exp(log_weight / 2)[:, None] * contrasts,
            jnp.where(asked <= label, surprise, 0) * jnp.exp(-log_weight / 2),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Elementwise(Likelihood):
    """One target for each output. An example's loss is the sum over them."""

    def rank(self, outputs: int) -> int:
        return outputs

    def targets(self, y: Any, shape: Shape, split: str) -> Any:
        y = _checks.on_host(_examples.host_rows(y, f"The {split} targets"))
        ours, theirs = ([size for size in each if size > 1] for each in (shape, y.shape[1:]))
        # A flat output may stand for an image, as in an autoencoder.
        if ours != theirs and (len(shape) != 1 or shape[0] != math.prod(theirs)):
            raise ValueError(
                f"The {split} targets have shape {y.shape}, but the network has {math.prod(shape)} "
                f"outputs, so they need shape ({', '.join(map(str, ('examples', *shape)))})."
            )
        return y.reshape(len(y), *shape).astype(jnp.result_type(float))

    def terms(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        raise NotImplementedError

    def loss(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        terms, kept = self.terms(outputs, y), self.kept(y)
        return (terms if kept is None else jnp.where(kept, terms, 0)).sum(axis=-1)

    def losses(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        rows = y.shape[: 1 + self.positions(y.shape[1:])]
        return self.loss(outputs.reshape(*rows, -1), y.reshape(*rows, -1))

    def root_times(self, outputs: jax.Array, y: jax.Array, values: jax.Array) -> jax.Array:
        return _weights(self.kept(y), y) * self._root(outputs) * values

    def _root(self, outputs: jax.Array) -> jax.Array:
        """Of each term's second derivative."""
        raise NotImplementedError


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Bernoulli(_Elementwise):
    """Each output is the logit of a label of its own, which is 0, 1 or a probability between."""

    def targets(self, y: Any, shape: Shape, split: str) -> Any:
        y = super().targets(y, shape, split)
        wrong = ((y < 0) | (y > 1)) & (True if self.ignore_label is None else self.kept(y))
        if _checks.is_traced(y):
            return jnp.where(wrong, jnp.nan, y)
        if wrong.any():
            where = tuple(np.argwhere(wrong)[0])
            raise ValueError(
                f"The Bernoulli likelihood needs targets from 0 to 1, but {split} example "
                f"{where[0]} has {y[where]:g}. Recode labels of -1 and 1 as y > 0. For more than "
                'two classes, use likelihood="categorical".'
            )
        return y

    def terms(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(outputs, y)

    def _root(self, outputs: jax.Array) -> jax.Array:
        return jnp.exp(_floored(jax.nn.log_sigmoid(outputs) + jax.nn.log_sigmoid(-outputs)) / 2)

    def _expand_position(self, logits: jax.Array, target: jax.Array) -> Local:
        surprise = target * jax.nn.sigmoid(-logits) - (1 - target) * jax.nn.sigmoid(logits)
        return Local(jnp.diag(self._root(logits)), surprise / self._root(logits))

    def positions(self, shape: Shape) -> int:
        return int(shape[1:] == (1,))

    def num_classes(self, shape: Shape) -> int:
        return 2 * (math.prod(shape[self.positions(shape) :]) == 1)

    def classes(self, y: Any) -> Any:
        return (y > 0.5).astype(np.int32).reshape(y.shape[: 1 + self.positions(y.shape[1:])])

    def sums(self, outputs: jax.Array, y: Any, like: Any, positions: int) -> Sums:
        kept = _weights(self.kept(y), y)
        right = ((outputs > 0) == (y > 0.5)).astype(float)
        terms = {"labels": 1, "ones": y, "likelier": (y > 0.5).astype(float), "right": right}
        sums = {name: (kept * each).sum(range(1 + positions)) for name, each in terms.items()}
        rows = kept.reshape(*y.shape[: 1 + self.positions(y.shape[1:])], -1).max(axis=-1)
        return sums | {"rows": rows.sum()}

    def scores(self, sums: Sums) -> tuple[Sums, Sums]:
        labels, likelier = sums["labels"], sums["likelier"]
        share = jnp.clip(sums["ones"] / jnp.maximum(labels, 1), 0, 1)
        chance = {
            "loss": (labels * (entr(share) + entr(1 - share))).sum() / sums["rows"],
            "accuracy": jnp.maximum(likelier, labels - likelier).sum() / labels.sum(),
        }
        return {"accuracy": sums["right"].sum() / labels.sum()}, chance


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Normal(_Elementwise):
    """Independent Gaussian noise around each output, of one variance or one for each."""

    noise_variance: Any = 1.0

    def terms(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        spread = jnp.broadcast_to(jnp.sqrt(self.noise_variance), outputs.shape)
        return -jax.scipy.stats.norm.logpdf(y, outputs, spread)

    def misfit(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        return (_weights(self.kept(y), y) * (self._root(outputs) * (outputs - y)) ** 2).sum() / 2

    def sums(self, outputs: jax.Array, y: Any, like: Any, positions: int) -> Sums:
        kept, axes = _weights(self.kept(y), y), range(1 + positions)
        # Without a rough mean taken out first, an offset would cost the variance its digits.
        rough = jnp.nan_to_num(jnp.mean(like, axes, where=self.kept(like), keepdims=True))
        terms = {"count": 1, "errors": (outputs - y) ** 2, "first": y - rough}
        terms["second"] = (y - rough) ** 2
        return {name: (kept * each).sum(axes) for name, each in terms.items()}

    def scores(self, sums: Sums) -> tuple[Sums, Sums]:
        count = sums["count"].sum()
        scatter = (sums["second"] - sums["first"] ** 2 / jnp.maximum(sums["count"], 1)).sum()
        chance = {"rmse": jnp.sqrt(jnp.maximum(scatter, 0) / count)}
        return {"rmse": jnp.sqrt(sums["errors"].sum() / count)}, chance

    def _root(self, outputs: jax.Array) -> jax.Array:
        return jnp.broadcast_to(jax.lax.rsqrt(self.noise_variance), outputs.shape)

    def _expand_position(self, outputs: jax.Array, target: jax.Array) -> Local:
        return Local(jnp.diag(self._root(outputs)), self._root(outputs) * (target - outputs))


NAMED: dict[str | None, type[Likelihood]] = {
    "categorical": Categorical,
    "bernoulli": Bernoulli,
    "gaussian": Normal,
    None: Likelihood,
}


def _floored(log_weight: jax.Array) -> jax.Array:
    """A floor far below rounding keeps a residual finite. The gradient is exact despite it."""
    return jnp.maximum(log_weight, 3 * jnp.log(jnp.finfo(log_weight.dtype).eps))


def _are_probabilities(y: Any) -> bool:
    return jnp.issubdtype(y.dtype, jnp.floating)


def _is_class(probabilities: jax.Array, label: int) -> jax.Array:
    return jax.lax.broadcasted_iota(int, probabilities.shape, probabilities.ndim - 1) == label


def _weights(kept: Any, y: jax.Array) -> jax.Array:
    return jnp.ones(y.shape) if kept is None else kept.astype(float)
