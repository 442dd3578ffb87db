"""The Gibbs measure of a layer and its information (Lan & Barner, sections 3.2 and 5)."""

import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgibbs._core import _checks, _labels
from jaxgibbs._core._guard import nan_where
from jaxgibbs._core._reals import TwoParts
from jaxgibbs._core._sums import CHUNK_ROWS, add_totals, nonnegative_sum, sum_over_chunks
from jaxgibbs.information import _class_order
from jaxgibbs.information._arguments import activation_matrix, checked, on_device, padded
from jaxgibbs.information._ceilings import at_most
from jaxgibbs.information._estimator import Information
from jaxgibbs.information._measures import entropy_of_shares, softmax_terms
from jaxgibbs.information._temperature import checked_temperature, explain_nan, tempered

Temperature = ArrayLike | Literal["spread"]


class Entropies(NamedTuple):
    """Entropies of a layer's Gibbs measure F, in nats.

    Attributes:
        h_f: H(F), of the measure averaged over all examples.
        h_f_given_x: H(F|X), the mean of each example's own entropy.
        h_f_given_y: H(F|Y), of the measure averaged within a class, weighted by class frequency.
    """

    h_f: jax.Array
    h_f_given_x: jax.Array
    h_f_given_y: jax.Array


class GibbsState(NamedTuple):
    """The sums over examples from which all Gibbs quantities follow. See `gibbs_state`.

    Every leaf is additive, so `jax.lax.psum(state, axis_name)` merges states across devices.

    Attributes:
        examples: how many examples were seen.
        probabilities: (classes, units), their Gibbs measures summed by class.
        entropy: the sum of their entropies, in nats.
    """

    examples: TwoParts
    probabilities: TwoParts
    entropy: TwoParts

    def merge(self, other: "GibbsState") -> "GibbsState":
        """The state of both sets of examples together. Rounding does not build up."""
        mine, theirs = self.probabilities.rounded.shape, other.probabilities.rounded.shape
        if mine != theirs:
            raise ValueError(
                f"Cannot merge states of (classes, units) {mine} and {theirs}. "
                "They must come from the same layer, with the same num_classes."
            )
        return _merge(self, other)

    def entropies(self) -> Entropies:
        """H(F), H(F|X) and H(F|Y) of the examples seen, in nats."""
        shape = self.probabilities.rounded.shape
        if len(shape) != 2:
            raise ValueError(
                f"This is a batch of states, of shape {shape[:-2]}. Map over it with jax.vmap, "
                "or merge it with jax.tree.map(lambda leaf: leaf.sum(0), states)."
            )
        if not _checks.is_traced(self.examples.rounded) and not np.any(self.examples.rounded):
            raise ValueError("The state holds no examples. Merge in a batch that has some.")
        return _entropies(self)

    def information(self) -> Information:
        """I(X;F), I(Y;F) and I(Xbar;F) of the examples seen, in bits."""
        return _information(self.entropies())


def gibbs_log_probs(activations: ArrayLike, *, temperature: Temperature = 1.0) -> jax.Array:
    """The Gibbs measure of a layer: `log P(F = n | x) = log softmax(a(x) / T)_n`, in nats.

    Args:
        activations: (examples, ...). All axes but the first are flattened into units.
        temperature: T, as in `gibbs`.

    Returns:
        Log-probabilities of shape (examples, units).

    Examples:
        >>> np.exp(gibbs_log_probs([[0.0, 0.0], [50.0, 0.0]])).round(3).tolist()
        [[0.5, 0.5], [1.0, 0.0]]
    """
    matrix = activation_matrix(activations)
    log_probs = jax.nn.log_softmax(on_device(tempered(matrix, temperature)))
    explain_nan(log_probs.max(), matrix)
    return log_probs


@at_most(lambda examples, units, options: math.log2(units))
def gibbs(
    activations: ArrayLike,
    labels: ArrayLike,
    *,
    num_classes: int | None = None,
    temperature: Temperature = 1.0,
) -> Information:
    """The information in a layer's Gibbs measure `P = softmax(activations / T)`, in bits.

        I(X;F) = H(mean_x P) - mean_x H(P)
        I(Y;F) = H(mean_x P) - sum_y p(y) H(mean_{x with label y} P)

    `p(y)` is the class frequency. These are exact for the channel that draws one unit from `P`,
    so `0 <= I(Y;F) <= I(X;F) <= log2(units)`. Reference: Lan & Barner (2020), section 5.

    Args:
        activations: (examples, ...). Post-activations of a hidden layer, or the output's logits.
            All axes but the first are flattened into units. A unit at -inf has probability 0.
        labels: (examples,), (examples, 1) or one-hot. Any class values, unless `num_classes` is
            given: then they lie in `range(num_classes)`.
        num_classes: needed only when the labels are traced.
        temperature: T, a positive number. At a fixed one, the values rise as the layer grows.
            `"spread"` takes the layer's own `spread`, so that its overall scale has no effect.

    Returns:
        An `Information` of I(X;F), I(Y;F) and their difference.

    Raises:
        ValueError: for a label out of range or an activation that is NaN or +inf. Under a trace
            the result is NaN instead.

    Examples:
        Four examples each pick a unit of their own, in two classes:

        >>> [round(float(bits), 3) for bits in gibbs(50 * np.eye(4), [0, 1, 0, 1])]
        [2.0, 1.0, 1.0]

        With the spread as temperature, the factor 50 makes no difference:

        >>> for factor in (1, 50):
        ...     found = gibbs(factor * np.eye(4), [0, 1, 0, 1], temperature="spread")
        ...     print(round(float(found.i_x), 3))
        0.859
        0.859
    """
    options: dict[str, Any] = {"num_classes": num_classes, "temperature": temperature}
    return _information(gibbs_entropies(activations, labels, **options))


def gibbs_entropies(
    activations: ArrayLike,
    labels: ArrayLike,
    *,
    num_classes: int | None = None,
    temperature: Temperature = 1.0,
) -> Entropies:
    """The entropies of a layer's Gibbs measure, whose differences are the values of `gibbs`.

    Args:
        activations: as in `gibbs`.
        labels: as in `gibbs`.
        num_classes: needed only when the labels are traced.
        temperature: as in `gibbs`.

    Returns:
        The `Entropies` H(F), H(F|X) and H(F|Y), in nats.

    Examples:
        >>> [round(float(nats), 3) for nats in gibbs_entropies(50 * np.eye(4), [0, 1, 0, 1])]
        [1.386, 0.0, 0.693]
    """
    matrix, indices, num_classes = checked(activations, labels, num_classes)
    if not _class_order.saves_memory(len(matrix), num_classes, matrix.shape[1]):
        return _entropies(_checked_state(matrix, indices, None, num_classes, temperature))
    found = Entropies(*_class_order.entropies(on_device(tempered(matrix, temperature)), indices))
    explain_nan(found.h_f_given_x, matrix)
    return found


def gibbs_state(
    activations: ArrayLike,
    labels: ArrayLike,
    *,
    num_classes: int,
    where: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
) -> GibbsState:
    """Summarises one batch, for data that comes in pieces or lies on several devices.

    Args:
        activations: as in `gibbs`.
        labels: as in `gibbs`, in `range(num_classes)`.
        num_classes: required, since one batch may lack some classes.
        where: (examples,) booleans. Rows marked False, such as padding, are ignored.
        temperature: a positive number, the same for all batches. To use the layer's `spread`, find
            that in a first pass.

    Returns:
        A `GibbsState`, to `merge` with those of the other batches.

    Examples:
        >>> first = gibbs_state([[50.0, 0.0]], [0], num_classes=2)
        >>> second = gibbs_state([[0.0, 50.0]], [1], num_classes=2)
        >>> round(float(first.merge(second).information().i_y), 3)
        1.0
    """
    num_classes = _checks.whole_number(num_classes, "num_classes")
    if isinstance(checked_temperature(temperature), str):
        raise ValueError(
            "One batch cannot know the spread of all the data. In a first pass, average "
            "information.spread(batch) ** 2, weighted by the batches' sizes, and give the root of "
            "that as the temperature. flow.measure and flow.sweep make both passes for you."
        )
    if where is not None:
        where, labels = _checked_mask(where, labels)
    matrix, indices, num_classes = checked(activations, labels, num_classes)
    return _checked_state(matrix, indices, where, num_classes, temperature)


def _checked_mask(where: Any, labels: Any) -> tuple[Any, Any]:
    """Padding may carry any label, so it becomes class 0 before the labels are checked."""
    where, labels = _checks.as_array(where), _checks.as_array(labels)
    if where.dtype != bool or where.shape != labels.shape[:1]:
        raise ValueError(
            f"where must hold one boolean per label, in shape {labels.shape[:1]}, "
            f"but has shape {where.shape} and dtype {where.dtype}."
        )
    class_zero = np.zeros(labels.shape[1:], labels.dtype)
    if class_zero.size > 1:  # one-hot
        class_zero[0] = 1
    choose = jnp.where if _checks.holds_traced((where, labels)) else np.where
    return where, choose(where.reshape(-1, *[1] * (labels.ndim - 1)), labels, class_zero)


def _checked_state(
    matrix: Any, indices: Any, where: Any, num_classes: int, temperature: Any
) -> GibbsState:
    rows, indices, counted = padded(tempered(matrix, temperature), indices, where)
    state = _state(on_device(rows), indices, counted, num_classes)
    explain_nan(state.entropy.rounded, matrix, where)
    return state


@functools.partial(jax.jit, static_argnames="num_classes")
def _state(
    matrix: jax.Array, indices: jax.Array, where: jax.Array | None, num_classes: int
) -> GibbsState:
    counts = jnp.ones(len(matrix), matrix.dtype) if where is None else where.astype(matrix.dtype)

    def summarize(rows: jax.Array, indices: jax.Array, counts: jax.Array) -> GibbsState:
        rows = rows if where is None else jnp.where(counts[:, None] > 0, rows, 0)
        weights, partition, entropies = softmax_terms(rows)
        entropy, scale = nonnegative_sum(counts * entropies), (counts / partition)[:, None]
        if num_classes > CHUNK_ROWS:
            table = jax.ops.segment_sum(scale * weights, indices, num_classes)
        else:
            # For few classes, a product with one-hot rows is faster than a scatter.
            shares = jax.nn.one_hot(indices, num_classes, dtype=rows.dtype)
            table = jnp.matmul((shares * scale).T, weights, precision="highest")
        return GibbsState(TwoParts.of(counts.sum()), TwoParts.of(table), entropy)

    state = sum_over_chunks(summarize, matrix, indices, counts)
    # Applied last, since XLA turns a product with one-hot rows into a select, which drops NaN.
    factor = nan_where((indices == _labels.INVALID).any())
    return jax.tree.map(lambda leaf: leaf * factor, state)


_merge = jax.jit(add_totals)


@jax.jit
def _entropies(state: GibbsState) -> Entropies:
    by_class = state.probabilities.value
    # The last row pools all classes, so that one pass serves H(F) too.
    table = jnp.vstack([by_class, by_class.sum(axis=0)])
    masses, entropies = entropy_of_shares(table)
    h_f = entropies[-1]
    # Averaging the gaps to H(F) keeps rounding in the frequencies from scaling the whole.
    gap = (masses[:-1] / masses[-1] * (h_f - entropies[:-1])).sum()
    return Entropies(
        h_f=h_f,
        h_f_given_x=state.entropy.value / state.examples.value,
        h_f_given_y=jnp.maximum(h_f - gap, 0),
    )


@jax.jit
def _information(entropies: Entropies) -> Information:
    # Neither difference can be negative but for rounding. NaN passes through the maximum.
    i_y = jnp.maximum(entropies.h_f - entropies.h_f_given_y, 0) / math.log(2)
    i_xbar = jnp.maximum(entropies.h_f_given_y - entropies.h_f_given_x, 0) / math.log(2)
    return Information(i_x=i_y + i_xbar, i_y=i_y, i_xbar=i_xbar)
