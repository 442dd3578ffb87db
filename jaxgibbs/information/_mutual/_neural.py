"""Any other dependence: two small networks, which learn to correct the canonical variates.

They start as the Gaussian critic, so that linear dependence costs them no examples.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgibbs.information._folds import FOLDS, of_the_others
from jaxgibbs.information._mutual._critic import Critic
from jaxgibbs.information._mutual._linear import Variates

HIDDEN = 64
_FREE_PAIRS, _VARIATES_AS_INPUTS = 8, 4
_BATCH, _LEARNING_RATE, _WEIGHT_DECAY, _AVERAGED_STEPS = 128, 7e-3, 0.1, 50
# Of a group lasso, which lets the networks ignore columns. It is divided by the examples' root.
_SPARSITY = 0.4
# Training stops after so many rounds without this gain in nats, on up to so many examples a fold.
_STEPS_PER_ROUND, _MOST_ROUNDS, _PATIENCE, _GAIN, _MOST_JUDGED = 50, 60, 8, 1e-3, 1024


class _State(NamedTuple):
    rounds: jax.Array
    last_gain: jax.Array
    params: Any
    optimizer: Any
    averaged: Any
    best: Any
    best_score: jax.Array


def critics(key: jax.Array, a: jax.Array, b: jax.Array, linear: Variates) -> Critic:
    """One for each fold. Each is kept as it was when those of the other folds did best."""
    count, size, widths = len(a), len(a) // FOLDS, (a.shape[1], b.shape[1])
    sides = jnp.stack([jnp.pad(x, [(0, 0), (0, max(widths) - x.shape[1])]) for x in (a, b)])
    free = [(0, 0), (0, 0), (0, _FREE_PAIRS)]
    variates = jnp.stack([jnp.pad(each, free) for each in linear[:2]], axis=1)
    initial, sampling = jax.random.split(key)
    params = _initial(initial, widths, jnp.pad(linear.correlations, free[1:]))
    decays = {name: name != "angles" for name in params}
    optimizer = optax.adamw(_LEARNING_RATE, b2=0.99, weight_decay=_WEIGHT_DECAY, mask=decays)
    starts = jnp.arange(FOLDS)[:, None] * size

    @jax.vmap
    def contrast(params: Any, variates: jax.Array, rows: jax.Array) -> jax.Array:
        """The bound among these rows, less the logarithm of their number."""
        critic = _critic(params, sides[:, rows], variates[:, rows])
        own = critic.offset - critic.own_b / 2
        scores = critic.features_a @ critic.features_b.T + own[None]
        matched = (critic.features_a * critic.features_b).sum(axis=1) + own
        return (matched - jax.nn.logsumexp(scores, axis=1)).mean()

    def loss(params: Any, rows: jax.Array) -> jax.Array:
        lasso = jnp.sqrt(jnp.square(params["first"]).sum(axis=-1) + 1e-8).sum()
        fit = contrast(params, variates, (starts + size + rows[None]) % count).sum()
        return _SPARSITY / count**0.5 * lasso - fit

    def step(state: _State, rows: jax.Array) -> tuple[_State, None]:
        gradients = jax.grad(loss)(state.params, rows)
        updates, moments = optimizer.update(gradients, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        averaged = optax.incremental_update(params, state.averaged, 1 / _AVERAGED_STEPS)
        return state._replace(params=params, optimizer=moments, averaged=averaged), None

    def one_round(state: _State) -> _State:
        shape = _STEPS_PER_ROUND, min(_BATCH, count - size)
        bits = jax.random.bits(jax.random.fold_in(sampling, state.rounds), shape, jnp.uint32)
        state = jax.lax.scan(step, state, (bits % (count - size)).astype(int))[0]
        judged = starts + jnp.arange(min(size, _MOST_JUDGED))[None]
        score = of_the_others(contrast(state.averaged, variates, judged))
        better, gained = score > state.best_score, (score - state.best_score).mean() > _GAIN
        return state._replace(
            rounds=state.rounds + 1,
            last_gain=jnp.where(gained, state.rounds + 1, state.last_gain),
            best=jax.vmap(optax.tree.where)(better, state.averaged, state.best),
            best_score=jnp.where(better, score, state.best_score),
        )

    def goes_on(state: _State) -> jax.Array:
        return (state.rounds < _MOST_ROUNDS) & (state.rounds < state.last_gain + _PATIENCE)

    zero, worst = jnp.int32(0), jnp.full(FOLDS, -jnp.inf, a.dtype)
    state = _State(zero, zero, params, optimizer.init(params), params, params, worst)
    best = jax.lax.while_loop(goes_on, one_round, state).best
    return jax.vmap(_critic, (0, None, 0))(best, sides, variates)


def _initial(key: jax.Array, widths: tuple[int, int], correlations: jax.Array) -> Any:
    """Over (folds, sides, ...). A pair that the linear fit left out starts at correlation 0.5."""
    dtype, inputs = correlations.dtype, max(widths) + _VARIATES_AS_INPUTS
    sizes = [inputs, HIDDEN, 1 + correlations.shape[1], 2]
    noise = jax.random.normal(key, (FOLDS, 2, sum(sizes), HIDDEN), dtype)
    first, second, last, biases = jax.lax.split(noise, sizes, axis=2)
    return {
        "first": first * jax.lax.rsqrt(jnp.array(widths, dtype))[None, :, None, None],
        "second": second / HIDDEN**0.5,
        "last": 0.1 * last.swapaxes(2, 3) / HIDDEN**0.5,
        "biases": 0.5 * biases,
        "angles": jnp.arctanh(jnp.where(correlations > 0, correlations, 0.5)),
    }


def _critic(params: Any, sides: jax.Array, variates: jax.Array) -> Critic:
    """Of one fold. Both sides lie along the first axis."""
    hidden = jnp.concatenate([sides, variates[..., :_VARIATES_AS_INPUTS]], axis=-1)
    for depth, name in enumerate(("first", "second")):
        # Smooth and roughly centred, like GELU, and far cheaper.
        hidden = hidden @ params[name] + params["biases"][:, depth, None]
        hidden = jax.nn.squareplus(hidden, 0.3) - 0.45
    outputs = hidden @ params["last"]
    u, v = variates + outputs[..., 1:]
    critic = Critic.of_variates(u, v, jnp.tanh(jnp.clip(params["angles"], -6, 6)))
    return critic._replace(offset=critic.offset + outputs[1, :, 0])
