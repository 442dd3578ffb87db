"""Regression on three UCI sets, with the prior and the noise chosen by evidence alone.

`--uci` names a .npz archive with `NAME_x`, `NAME_y` and `NAME_test_rows` for concrete, energy and
yacht. The last holds the test rows of Hernández-Lobato & Adams's 20 splits, one split in each row.

The splits are one vmapped batch, in float32. Training and tuning take turns (MacKay, 1992): each
round trains under the last round's prior and noise, and then climbs the evidence.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxgibbs import flow, networks, posterior

# The test NLL of Gal & Ghahramani's dropout networks, with 50 hidden units, on the same splits.
DROPOUT = {"concrete": 2.93, "energy": 1.21, "yacht": 1.25}
NET = networks.mlp((50, 1), activation=jax.nn.relu)
ROUNDS, FIRST_NOISE = 4, 0.1


@functools.partial(jax.jit, static_argnames="epochs")
def one_round(variables: Any, variances: Any, noise: Any, train: Any, epochs: int) -> Any:
    def penalty(variables: networks.Variables, layers: Any, y: Any) -> jax.Array:
        scales = [jax.tree.leaves(variables["params"][f"Dense_{k}"]) for k in range(2)]
        squares = jnp.stack([sum((leaf**2).sum() for leaf in scale) for scale in scales])
        return noise * (squares / variances).sum() / (2 * len(train[1]))

    variables, _ = flow.run(
        jax.random.key(0),
        NET._replace(init=lambda key, x: variables),
        train,
        likelihood="gaussian",
        penalty=penalty,
        optimizer=optax.adam(optax.cosine_decay_schedule(0.01, epochs)),
        epochs=epochs,
        batch_size=None,
        measure_at=[0],
    )
    curvature = posterior.gauss_newton(NET, variables, train, likelihood="gaussian")
    return posterior.tune(curvature).posterior


def fitted(key: jax.Array, train: Any, epochs: int) -> posterior.Posterior:
    variables, variances, noise = NET.init(key, train[0]), jnp.ones(2), jnp.float32(FIRST_NOISE)
    for _ in range(ROUNDS):
        post = one_round(variables, variances, noise, train, epochs)
        variables, variances, noise = post.mean, post.prior_variance, post.noise_variance
    return post


def predicted(key: jax.Array, train: Any, x: jax.Array, epochs: int) -> Any:
    return posterior.predict(fitted(key, train, epochs), x)
