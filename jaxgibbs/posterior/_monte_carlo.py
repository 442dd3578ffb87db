"""A posterior's error on given examples, from draws.

Each way here gives a mean of at least `draws` independent numbers in [0, 1], whose expectation is
that error. Chernoff's bound needs no more: the numbers need not have the same distribution.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _rewrite, _rows, _sums
from jaxgibbs._core._examples import Examples
from jaxgibbs._core._guard import Require, guarded
from jaxgibbs._core._reals import TwoParts
from jaxgibbs.posterior import _draws, _posterior, _sizing
from jaxgibbs.posterior._error import are_wrong
from jaxgibbs.posterior._noise import Noisy
from jaxgibbs.posterior._posterior import Posterior
from jaxgibbs.posterior._structures._explicit import Explicit

# Keeps the draws apart from anything else that was made from the same key, such as the posterior.
_OWN_STREAM = 0x63657274
# By default the draws together take about this many examples, and at most this many random numbers.
_TESTS, _NORMALS, _LEAST_DRAWS = 10**6, 2**30, 1000
# With this many, the estimate adds under a tenth to the gap between the error and the bound.
_DRAWS_PER_EXAMPLE = 100
# How many examples go through the network side by side, and how many draws for one example.
_TESTS_AT_ONCE, _PASSES_AT_ONCE = 512, 32


def error(
    key: jax.Array, post: Posterior, examples: Examples, draws: int | None, each: int | None
) -> tuple[jax.Array, int]:
    """The estimate, for `each` examples per draw, and the number of draws."""
    count = len(examples.y)
    if draws is None:
        draws = max(_cheap_draws(_noisy(post, examples), count, each or 1), _LEAST_DRAWS)
    each = each or min(math.ceil(_TESTS / draws), count)
    return _error(key, post, examples, draws=draws, each=each), draws


def _cheap_draws(noisy: Noisy | None, count: int, each: int) -> int:
    if noisy is None:
        return 0
    most = min(_NORMALS // noisy.normals(each), _TESTS // each)
    return most if noisy.is_all_local else min(most, _DRAWS_PER_EXAMPLE * count)


def _noisy(post: Posterior, examples: Examples) -> Noisy | None:
    if not isinstance(post.covariance, Explicit) or post.covariance.root.ndim != 1:
        return None
    return Noisy.of(post.model.at(post.weights), post.covariance, examples.x)


@guarded
def _error(
    require: Require, key: jax.Array, post: Posterior, examples: Examples, *, draws: int, each: int
) -> jax.Array:
    _posterior.require_valid(require, post)
    post.model.require_known_tokens(require, examples.x)
    require(
        ~post.model.likelihood.is_wrong(examples.y), "The train labels do not fit the output layer."
    )
    key, noisy = jax.random.fold_in(key, _OWN_STREAM), _noisy(post, examples)
    if noisy and noisy.is_all_local and draws * each >= len(examples.y):
        found = _in_passes(key, noisy, examples, math.ceil(draws * each / len(examples.y)))
    elif noisy and each <= _TESTS_AT_ONCE and noisy.normals(each) <= post.weights.size:
        found = _side_by_side(key, noisy, examples, draws, each)
    else:
        found = _by_weights(key, post, examples, draws, each)
    return jnp.minimum(found, 1)


def _in_passes(key: jax.Array, noisy: Noisy, examples: Examples, passes: int) -> jax.Array:
    """Each example gets a draw of its own in each pass. What precedes the noise is shared."""
    count, at_once = len(examples.y), _sizing.automatic_batch(passes, 1, _PASSES_AT_ONCE)
    groups = math.ceil(passes / at_once)
    rows = _sums.chunk_rows(at_once * noisy.model.layout.activations)

    def of_chunk(numbers: jax.Array, batch: Examples) -> jax.Array:
        def add(group: jax.Array, wrong: jax.Array) -> jax.Array:
            own = jax.random.fold_in(jax.random.fold_in(key, numbers[0]), group)
            normals = jax.random.normal(own, (at_once, noisy.normals(len(numbers))))
            of_pass = jax.vmap(lambda each: are_wrong(noisy.run(each, batch.x).outputs, batch.y))
            return wrong + _rewrite.program(of_pass)(normals).sum(axis=0, dtype=wrong.dtype)

        return jax.lax.fori_loop(0, groups, add, jnp.zeros(len(numbers), int))

    wrong = _sums.map_over_chunks(of_chunk, jnp.arange(count), examples, rows=rows)
    return _sums.mean(wrong / float(groups * at_once))


def _side_by_side(
    key: jax.Array, noisy: Noisy, examples: Examples, draws: int, each: int
) -> jax.Array:
    """For a network that has shared weights too, such as a convolution's."""
    held = each * noisy.model.layout.activations + 2 * noisy.normals(each)
    at_once = _sizing.automatic_batch(draws, 16 * held, _TESTS_AT_ONCE // each)

    def of_draw(normals: jax.Array, batch: Examples) -> jax.Array:
        return are_wrong(noisy.run(normals, batch.x).outputs, batch.y).mean(dtype=float)

    def add(group: jax.Array, total: TwoParts) -> TwoParts:
        rows_key, noise_key = jax.random.split(jax.random.fold_in(key, group))
        normals = jax.random.normal(noise_key, (at_once, noisy.normals(each)))
        batches = _tested(rows_key, examples, at_once, each)
        errors = _rewrite.program(jax.vmap(of_draw))(normals, batches)
        return _sums.add_totals(total, TwoParts.of(errors.sum()))

    groups = math.ceil(draws / at_once)
    total = jax.lax.fori_loop(0, groups, add, TwoParts.of(jnp.zeros(())))
    return total.value / (groups * at_once)


def _by_weights(
    key: jax.Array, post: Posterior, examples: Examples, draws: int, each: int
) -> jax.Array:
    def add(total: TwoParts, _: Any, key: jax.Array, weights: jax.Array) -> TwoParts:
        x, y = examples if each == len(examples.y) else _tested(key, examples, each)
        error = are_wrong(post.model.at(weights).outputs(x), y).mean(dtype=float)
        return _sums.add_totals(total, TwoParts.of(error))

    return _draws.fold(key, post, draws, add, TwoParts.of(jnp.zeros(()))).value / draws


def _tested(key: jax.Array, examples: Examples, *shape: int) -> Examples:
    return _rows.take(examples, jax.random.randint(key, shape, 0, len(examples.y)))
