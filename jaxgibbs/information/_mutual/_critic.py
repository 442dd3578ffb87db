"""From a critic, which scores how well an a and a b go together, to a lower bound."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs.information._folds import FOLDS

# Each a is compared with up to this many b's. Their logarithm is the most that a critic can show.
MOST_COMPARED = 2**14
_ROWS = 128
# The degrees of freedom that stand for infinitely many.
_GAUSSIAN = 1e8


class Critic(NamedTuple):
    """A log density of b given a, less that of b, up to any function of a. Over (examples, ...).

    critic(a, b) = offset(b) - (degrees + width) / 2 * log(1 + distance(a, b) / degrees)
    distance(a, b) = own_a(a) + own_b(b) - 2 features_a(a) . features_b(b)
    """

    features_a: jax.Array
    features_b: jax.Array
    own_a: jax.Array
    own_b: jax.Array
    offset: jax.Array
    degrees: jax.Array
    width: jax.Array

    @classmethod
    def of_variates(cls, u: jax.Array, v: jax.Array, correlations: jax.Array) -> "Critic":
        """For standard normal columns, each correlated only with its partner."""
        scale = jax.lax.rsqrt(1 - correlations**2)[None]
        mean, found = correlations[None] * u * scale, v * scale
        squares = (jnp.square(each).sum(axis=1) for each in (mean, found, v))
        own_a, own_b, marginal = squares
        degrees = jnp.asarray(_GAUSSIAN, u.dtype)
        return cls(mean, found, own_a, own_b, marginal / 2, degrees, jnp.zeros_like(degrees))

    def padded(self, pairs: int) -> "Critic":
        widths = [(0, 0), (0, 0), (0, pairs - self.features_a.shape[-1])]
        of_a, of_b = (jnp.pad(each, widths) for each in self[:2])
        return self._replace(features_a=of_a, features_b=of_b)


def bounds(critics: Critic) -> jax.Array:
    """Over (methods, folds, held-out examples), for critics over (methods, folds, ...)."""
    flat = jax.tree.map(lambda each: each.reshape(-1, *each.shape[2:]), critics)
    folds = jnp.arange(len(flat.degrees)) % FOLDS
    found = jax.lax.map(lambda both: _bounds(*both), (flat, folds))
    return found.reshape(len(critics.degrees), FOLDS, -1)


def _bounds(critic: Critic, fold: jax.Array) -> jax.Array:
    """For each example of the fold, in nats: how far its own b stands out among the others.

    The mean is the InfoNCE bound (van den Oord et al. 2018), which holds for any critic that has
    not seen the examples. The other b's are mostly training examples, which raises the ceiling.
    """
    count = len(critic.offset)
    size = count // FOLDS
    compared = min(count, MOST_COMPARED)
    held = min(size, compared // FOLDS)

    def of_rows(first: jax.Array) -> jax.Array:
        rows = fold * size + jnp.minimum(first + jnp.arange(min(_ROWS, held)), size - 1)
        # The columns start with held-out ones, among them the rows' own.
        start = jnp.minimum(first, size - held)
        place = jnp.arange(compared)
        columns = (fold * size + jnp.where(place < held, start, size - held) + place) % count
        products = critic.features_a[rows] @ critic.features_b[columns].T
        distances = critic.own_a[rows, None] + critic.own_b[None, columns] - 2 * products
        logs = jnp.log1p(jnp.maximum(distances, 0) / critic.degrees)
        scores = critic.offset[None, columns] - (critic.degrees + critic.width) / 2 * logs
        peaks = scores.max(axis=1, keepdims=True)
        weights = jnp.exp(scores - peaks)
        own = jnp.take_along_axis(scores - peaks, (rows - fold * size - start)[:, None], 1)[:, 0]
        total = weights.sum(axis=1)
        others_held_out = (weights[:, :held].sum(axis=1) - jnp.exp(own)) / total
        return jnp.stack([own - jnp.log(total / compared), others_held_out], axis=1)

    found = jax.lax.map(of_rows, jnp.arange(0, size, min(_ROWS, held))).reshape(-1, 2)[:size]
    # A critic could stand out by favouring any b that it was not trained on. As in the
    # Donsker-Varadhan bound, the weight that it gives to held-out mismatches takes that gain back.
    favour = jnp.log(jnp.maximum(found[:, 1].mean() * compared / (held - 1), 1))
    return found[:, 0] - favour
