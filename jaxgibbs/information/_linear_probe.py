"""A lower bound on I(Y;T), from a cross-validated logistic regression."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgibbs._core import _checks, _labels, _memory
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.information import _arguments, _columns, _folds, _logistic, _offsets, _repeats
from jaxgibbs.information._ceilings import from_counts
from jaxgibbs.information._equal_rows import first_equal_row, ordered_integers
from jaxgibbs.information._folds import FOLDS

_LEAST_EXAMPLES = 2 * FOLDS
# Fitting holds about this many arrays the size of the activations, and of all folds' logits.
_ACTIVATION_COPIES, _LOGIT_COPIES = 3, 6


class ProbeScores(NamedTuple):
    """What a linear classifier achieves on examples that it was not fitted to.

    Attributes:
        i_y: a lower bound on I(Y;T), in bits, from 0 to H(Y).
        accuracy: the share of the labels that it predicts.
    """

    i_y: jax.Array
    accuracy: jax.Array


def linear_probe(
    activations: ArrayLike,
    labels: ArrayLike,
    *,
    key: jax.Array | None = None,
    num_classes: int | None = None,
    groups: ArrayLike | None = None,
) -> ProbeScores:
    """How much of the label a linear classifier can read from a layer T, in bits.

        I(Y;T) >= H(Y) - E[-log q(y | t)]

    This holds for any classifier q that has not seen the examples. Here q is a logistic regression
    on the standardised units, in five-fold cross-validation. Each fold takes the ridge penalty
    that did best on the other four, so there is nothing to tune. Unlike the estimators' I(Y;F),
    the value is about the activation vector itself, and ignores the units' scales and offsets.
    A unit's few most extreme values are clipped if they lie far from all its others.

    It is a bound on new examples, up to sampling error. What only a non-linear classifier could
    read is missed. For a sweep, pass it as `diagnostics={"probe": information.linear_probe}`.

    Args:
        activations: (examples, ...), finite. All axes but the first are flattened into units.
        labels: as in `gibbs`.
        key: deals the examples into folds. Without one, the folds are always the same.
        num_classes: needed only when the labels are traced.
        groups: (examples,), an identifier for each. Examples of one group, such as the tokens of a
            text, share a fold, or they would give each other's labels away. By default, equal
            examples do if there are many that appear up to 12 times, as after resampling.

    Returns:
        `ProbeScores`, with `i_y` and `accuracy`. It works under `jit` and `vmap`.

    Raises:
        ValueError: for fewer than 10 examples, or an activation that is not finite. Under a trace,
            the last gives NaN instead.

    Examples:
        One faint unit among twenty holds the label:

        >>> import numpy as np
        >>> labels = np.arange(1000) % 2
        >>> activations = np.random.default_rng(0).normal(size=(1000, 20))
        >>> activations[:, 0] = 0.001 * labels
        >>> [round(float(each), 1) for each in linear_probe(activations, labels)]
        [1.0, 1.0]
    """
    matrix, indices, num_classes = _arguments.checked(activations, labels, num_classes)
    count, units = matrix.shape
    if count < _LEAST_EXAMPLES:
        raise ValueError(
            f"linear_probe needs at least {_LEAST_EXAMPLES} examples, but there are {count}."
        )
    logits = FOLDS * num_classes * (count + units)
    _memory.require_on_device(
        (_ACTIVATION_COPIES * matrix.size + _LOGIT_COPIES * logits)
        * jnp.result_type(float).itemsize,
        f"A linear probe of {count:,} examples, {units:,} units and {num_classes:,} classes",
        'Use fewer examples. In a sweep, positions="mean" leaves fewer units.',
    )
    key = jax.random.key(0) if key is None else _checks.single_key(key)
    matrix = _arguments.on_device(_offsets.in_own_units(matrix))
    if groups is not None:
        traced = _checks.is_traced(groups)
        groups = _labels.label_vector(groups) if traced else _labels.renumber(groups, "groups")[1]
        _checks.same_length(groups, indices, "groups")
    return _linear_probe(key, matrix, indices, groups, num_classes=num_classes)


@guarded
def _linear_probe(
    require: Require,
    key: jax.Array,
    matrix: jax.Array,
    indices: Any,
    groups: Any,
    *,
    num_classes: int,
) -> ProbeScores:
    _arguments.require_finite(require, matrix)
    _arguments.require_labels(require, indices)
    count, matrix = len(matrix), jax.lax.stop_gradient(matrix)
    own = jnp.arange(count, dtype=jnp.int32)
    if groups is None:
        first = first_equal_row(
            jnp.column_stack([first_equal_row(ordered_integers(matrix)), indices])
        )
        original = jnp.where(_repeats.is_copied(first), first, own)
    else:
        original = first_equal_row(groups.astype(jnp.int32)[:, None])
    distinct = (original == own).sum()
    require(distinct >= FOLDS, f"{FOLDS} folds need as many groups, but there are {{}}.", distinct)
    order = _folds.shuffled(key, original)
    # Dealing each class in turn gives all folds the same classes. Groups stay together.
    order = order[jnp.argsort(indices[original[order]], stable=True)]
    turns = jnp.cumsum(original[order] != jnp.roll(original[order], 1)) % FOLDS
    folds = jnp.zeros_like(turns).at[order].set(turns)
    # Outliers are clipped too, since one in the fitted folds would pull its unit's weight to 0.
    features = _columns.standardized(_columns.fenced(matrix))
    losses, hits = _logistic.held_out_path(features, indices, folds, num_classes)
    chosen = jnp.arange(FOLDS), _folds.of_the_others(losses).argmin(axis=1)
    h_y = from_counts(_labels.counts(indices, num_classes).value, 1, jnp.inf).h_y
    bits = h_y.astype(matrix.dtype) - losses[chosen].sum() / (count * math.log(2))
    return ProbeScores(jnp.maximum(bits, 0), hits[chosen].sum() / count)
