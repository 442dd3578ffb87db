"""`mutual`: it fits each model, chooses among them on four folds, and estimates on the fifth."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import digamma, ndtri
from jax.typing import ArrayLike

from jaxgibbs._core import _checks, _memory
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs.information import _arguments, _columns, _folds, _ksg, _offsets, _repeats
from jaxgibbs.information._folds import FOLDS
from jaxgibbs.information._mutual import _critic, _linear, _neural, _student
from jaxgibbs.information._mutual._critic import Critic
from jaxgibbs.information._principal import principal_axes

METHODS = ("gaussian", "student", "neural", "neighbours")
_LEAST_EXAMPLES = 20
_WIDEST = 512
# In more columns than this, neighbours take long to find, and are far away.
_NEIGHBOURS, _WIDEST_FOR_NEIGHBOURS = 4, 24
# Within this many nats of its ceiling, a bound is typically over 0.1 nats too low.
_NEAR_CEILING = 3.0
# A later method must gain so many standard errors, and so many nats besides.
_MARGIN, _ROUNDING = 2, 1e-4
# The neighbours give no bound, and can be too high by about this share, which they must gain too.
_NEIGHBOURS_BIAS = 0.02
_WORKING_COPIES = 12


class MutualInformation(NamedTuple):
    """What `mutual` finds.

    Attributes:
        bits: the estimate of I(A;B), never below 0.
        standard_error: its sampling error, in bits. It does not cover a dependence that all
            models miss.
        ceiling: the most bits that the method can show with this many examples.
        near_ceiling: whether the ceiling holds the estimate down. If so, read it as "at least".
        method_index: the place of `method` among the four, for use under `jit` and in a sweep.
    """

    bits: jax.Array
    standard_error: jax.Array
    ceiling: jax.Array
    near_ceiling: jax.Array
    method_index: jax.Array

    @property
    def method(self) -> str | np.ndarray:
        """`"gaussian"`, `"student"`, `"neural"` or `"neighbours"`. After `vmap`, an array."""
        names = np.array([*METHODS, "none"])[np.asarray(self.method_index)]
        return names if names.ndim else str(names)


def mutual(key: jax.Array, a: ArrayLike, b: ArrayLike) -> MutualInformation:
    """The mutual information between two continuous variables, in bits, with nothing to tune.

    Each column is replaced by its normal scores, so units, skew and outliers do not matter. Three
    models then learn a critic f(a, b) that tells true pairs from mismatched ones: a Gaussian, a
    Student t for heavy tails, and a neural network. On held-out examples, each gives the bound

        I(A;B) >= mean_i [f(a_i, b_i) - log mean_j exp f(a_i, b_j)]

    of van den Oord et al. (2018). For up to 24 columns in all, `ksg` is a fourth candidate. Each of
    five folds is scored by the method that did best on the other four, and a simpler method is kept
    unless the next one beats it by two standard errors.

    The error is thus mostly on the low side: a dependence that no model learns is missed. A side
    with over 512 columns is reduced to that many principal components first.

    Args:
        key: for the folds and the neural network.
        a: (examples, ...), finite. All axes but the first are flattened. Values may tie, and copies
            of an example share a fold.
        b: likewise, with the same examples.

    Returns:
        A `MutualInformation`, with `bits`, `standard_error`, `method` and `near_ceiling`. It works
        under `jit` and `vmap`.

    Raises:
        ValueError: if the lengths differ, there are fewer than 20 examples, or a value is not
            finite. Under a trace, the last gives NaN instead.

    Examples:
        Two normal variables with a correlation of 0.8 share 0.74 bits, whatever is done to each:

        >>> a, noise = np.random.default_rng(0).normal(size=(2, 1000))
        >>> found = mutual(jax.random.key(0), np.exp(a), 0.8 * a + 0.6 * noise)
        >>> round(float(found.bits), 1), round(float(found.standard_error), 2), found.method
        (0.7, 0.04, 'gaussian')
    """
    key = _checks.single_key(key)
    a, b = _arguments.checked_pair(a, b, _LEAST_EXAMPLES, "mutual")
    columns = a.shape[1] + b.shape[1] + FOLDS * min(a.shape[1], b.shape[1], _WIDEST)
    _memory.require_on_device(
        _WORKING_COPIES * len(a) * (columns + _neural.HIDDEN) * jnp.result_type(float).itemsize,
        f"mutual on {len(a):,} examples of {a.shape[1]:,} and {b.shape[1]:,} columns",
        "Use fewer examples.",
    )
    return _mutual(key, *(_arguments.on_device(_offsets.in_order(each)) for each in (a, b)))


@guarded
def _mutual(require: Require, key: jax.Array, a: jax.Array, b: jax.Array) -> MutualInformation:
    joint, width = _arguments.finite_pair(require, a, b), a.shape[1]
    ranks = _repeats.ranks(joint)
    repeats = _repeats.repeats(a, b, ranks.in_order)
    count, distinct = len(joint), repeats.kept.sum(dtype=joint.dtype)
    normal, (dealing, training) = _normal_scores(ranks, joint.dtype), jax.random.split(key)
    order = _folds.shuffled(dealing, repeats.original)
    a, b = _narrowed(normal[order, :width]), _narrowed(normal[order, width:])
    terms = _critic.bounds(_critics(training, a, b))
    ceilings = [jnp.log(jnp.minimum(count, _critic.MOST_COMPARED) * distinct / count)] * len(terms)
    if joint.shape[1] <= _WIDEST_FOR_NEIGHBOURS:
        own = _ksg.terms(normal, width, ranks, repeats, _NEIGHBOURS)[repeats.original[order]]
        terms = jnp.concatenate([terms, own[: terms[0].size].reshape(terms[:1].shape)])
        ceilings.append(digamma(distinct) - digamma(jnp.asarray(_NEIGHBOURS, joint.dtype)))
    chosen = _chosen(terms, distinct)
    method = jnp.bincount(chosen, length=len(terms)).argmax()
    terms = terms[chosen, jnp.arange(FOLDS)]
    nats, ceiling = jnp.maximum(terms.mean(), 0), jnp.stack(ceilings)[method]
    # Beside the terms' own scatter, this much could hide in the noise of the correlations.
    unseen = (_linear.SIGNIFICANT**2 / 2 + math.sqrt(a.shape[1] * b.shape[1] / 2)) / distinct
    error = jnp.sqrt(terms.var() / distinct + unseen**2)
    is_near = nats > jnp.maximum(ceiling - _NEAR_CEILING, ceiling / 3)
    bits, error, ceiling = (each / math.log(2) for each in (nats, error, ceiling))
    return MutualInformation(bits, error, ceiling, is_near, method)


def _normal_scores(ranks: _repeats.Ranks, dtype: np.dtype) -> jax.Array:
    scores = ndtri((ranks.first + ranks.last + 1).astype(dtype) / (2 * len(ranks.first)))
    return _columns.standardized(scores)


def _narrowed(side: jax.Array) -> jax.Array:
    """It reads one side alone, so it cannot make up a dependence."""
    if side.shape[1] <= _WIDEST:
        return side
    variances, axes = principal_axes(side, min(_WIDEST, len(side)))
    return side @ axes * jax.lax.rsqrt(jnp.maximum(variances.mean(), 1e-6))


def _critics(key: jax.Array, a: jax.Array, b: jax.Array) -> Critic:
    """Over (the first three methods, folds, ...)."""
    tails = _student.fit(a, b)
    both = (a, tails.a), (b, tails.b), (jnp.ones_like(tails.weights), tails.weights)
    variates = jax.lax.map(lambda each: _linear.variates(*each), tuple(map(jnp.stack, both)))
    gaussian, student = (jax.tree.map(lambda each, k=k: each[k], variates) for k in range(2))
    found = (
        jax.vmap(Critic.of_variates)(*gaussian),
        jax.vmap(lambda own: tails.critic(Critic.of_variates(*own)))(student),
        _neural.critics(key, a, b, gaussian),
    )
    pairs = found[-1].features_a.shape[-1]
    return jax.tree.map(lambda *each: jnp.stack(each), *(each.padded(pairs) for each in found))


def _chosen(terms: jax.Array, distinct: jax.Array) -> jax.Array:
    """For each fold, a method. The terms are over (methods, folds, examples)."""
    chosen, folds = jnp.zeros(FOLDS, int), jnp.arange(FOLDS)
    gains = terms[:, None] - terms[None]
    mean, square = (
        _folds.of_the_others(jnp.moveaxis(each.mean(axis=-1), -1, 0)) for each in (gains, gains**2)
    )
    error = jnp.sqrt(jnp.maximum(square - mean**2, 0) / (distinct * (FOLDS - 1) / FOLDS))
    surplus = mean - _MARGIN * error - _ROUNDING
    if len(terms) == len(METHODS):
        own = abs(_folds.of_the_others(terms[-1].mean(axis=-1)))
        surplus = surplus.at[:, -1].subtract(_NEIGHBOURS_BIAS * own[:, None])
    for method in range(1, len(terms)):
        chosen = jnp.where(surplus[folds, method, chosen] > 0, method, chosen)
    return chosen
