"""Whether chains agree, and how many independent draws they are worth (Gelman et al. 2013)."""

import jax
import jax.numpy as jnp


def r_hat(values: jax.Array) -> jax.Array:
    """Over (chains, draws). The greater of split R-hat for the values and for their deviations."""

    def of(values: jax.Array) -> jax.Array:
        within, pooled = _variances(_halves(values))
        return jnp.where(pooled == 0, 1, jnp.sqrt(pooled / within))

    return jnp.maximum(of(values), of(abs(values - values.mean())))


def effective_size(values: jax.Array) -> jax.Array:
    """Of the mean, from the autocorrelations for as long as their sums in pairs are positive."""
    halves = _halves(values)
    (within, pooled), length = _variances(halves), halves.shape[1]
    spectrum = jnp.fft.rfft(halves - halves.mean(axis=1, keepdims=True), 2 * length)
    covariances = jnp.fft.irfft(jnp.square(abs(spectrum)).mean(axis=0))[:length] / length
    correlations = (1 - (within - covariances) / pooled).at[0].set(1)
    pairs = correlations[: length // 2 * 2].reshape(-1, 2).sum(axis=1)
    time = 2 * jnp.maximum(jax.lax.cummin(pairs), 0).sum() - 1
    # Momentum can make draws better than independent ones for the mean, but not for all else.
    return halves.size / jnp.where(pooled == 0, 1, jnp.maximum(time, 1))


def _halves(values: jax.Array) -> jax.Array:
    values = values[:, values.shape[1] % 2 :] - values[0, 0]
    return values.reshape(2 * len(values), -1)


def _variances(chains: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Within a chain, and of all, as if the chains were long enough to agree."""
    within = chains.var(axis=1, ddof=1).mean()
    return within, within * (1 - 1 / chains.shape[1]) + chains.mean(axis=1).var(ddof=1)
