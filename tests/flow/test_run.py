from collections import OrderedDict

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from jaxgibbs import flow, information, networks
from support import KEY, SMALL, TRAIN, reference_bits

X, Y = TRAIN
LINEAR = networks.Network(
    init=lambda key, x: {"params": jnp.zeros((x.shape[1], 3))},
    apply=lambda variables, x: OrderedDict(logits=x @ variables["params"]),
)


def descend(batches, rate):
    """Softmax regression by hand, in float64: the weights before and after each step."""
    weights = [np.zeros((4, 3))]
    for rows in batches:
        errors = special.softmax(X[rows] @ weights[-1], axis=1) - np.eye(3)[Y[rows]]
        weights.append(weights[-1] - rate * X[rows].T @ errors / len(rows))
    return weights


def loss_of(weights):
    return -special.log_softmax(X @ weights, axis=1)[np.arange(len(Y)), Y].mean()


def logging_network(steps, batch_size):
    """A linear model that notes its batches and keys. An input's last column is its index."""

    def init(key, x):
        log = {"step": 0, "rows": jnp.full((steps, batch_size), -1), "noise": jnp.zeros(steps)}
        return LINEAR.init(key, x[:, :-1]) | {"log": log}

    def apply(variables, x):
        return LINEAR.apply(variables, x[:, :-1])

    def train(key, variables, x):
        step, rows, noise = (variables["log"][name] for name in ("step", "rows", "noise"))
        log = {
            "step": step + 1,
            "rows": rows.at[step, : len(x)].set(x[:, -1].astype(int)),
            "noise": noise.at[step].set(jax.random.uniform(key)),
        }
        return apply(variables, x)["logits"], variables | {"log": log}

    return networks.Network(init, apply, train)


@pytest.mark.parametrize(
    ("batch_size", "sizes"),
    [(16, [16, 16, 16, 2]), (25, [25, 25]), (49, [49, 1]), (1, [1] * 50), (999, [50])],
)
def test_each_epoch_descends_once_on_every_example(batch_size, sizes):
    steps, indexed = 2 * len(sizes), np.column_stack([X, np.arange(50)])
    measure_at = sorted({1, steps - 1, steps})
    variables, history = flow.run(
        KEY,
        logging_network(steps, sizes[0]),
        (indexed, Y),
        optimizer=optax.sgd(0.1),
        epochs=2,
        batch_size=batch_size,
        measure_at=[*measure_at[::-1], 1],
    )
    batches = [rows[rows >= 0] for rows in np.asarray(variables["log"]["rows"])]
    assert [len(rows) for rows in batches] == 2 * sizes
    first, second = np.concatenate(batches).reshape(2, 50)
    assert sorted(first) == sorted(second) == list(range(50))
    assert len(sizes) == 1 or not np.array_equal(first, second)
    assert len(np.unique(variables["log"]["noise"])) == steps

    weights = descend(batches, 0.1)
    assert_allclose(variables["params"], weights[-1], atol=1e-5)
    assert_array_equal(history.step, measure_at)
    assert_allclose(history.epoch, np.divide(measure_at, len(sizes)), rtol=1e-6)
    assert_allclose(history.loss[:, 0], [loss_of(weights[step]) for step in measure_at], atol=1e-5)
    expected = [reference_bits(X @ weights[step], Y)[1] for step in measure_at]
    assert_allclose(history.i_y[:, 0, 0, 0], expected, atol=1e-5)


def test_vmap_and_grad_over_the_learning_rate():
    def final_loss(rate):
        optimizer = optax.sgd(rate)
        _, history = flow.run(KEY, LINEAR, TRAIN, optimizer=optimizer, epochs=4, batch_size=None)
        return history.loss[-1, 0]

    def by_hand(rate):
        return loss_of(descend([np.arange(50)] * 4, rate)[-1])

    rates = np.array([0.05, 0.4])
    losses, slopes = jax.jit(jax.vmap(jax.value_and_grad(final_loss)))(rates)
    assert_allclose(losses, [by_hand(rate) for rate in rates], rtol=1e-5)
    assert_allclose(
        slopes, [(by_hand(r + 1e-6) - by_hand(r - 1e-6)) / 2e-6 for r in rates], rtol=1e-3
    )


@pytest.mark.slow
def test_measuring_never_changes_training_and_has_its_own_keys():
    def noise(activations, labels, *, num_classes, key):
        return information.Information(*jax.random.uniform(key, (3,)))

    def run(**options):
        keys = jax.random.split(KEY)
        return jax.vmap(lambda key: flow.run(key, LINEAR, TRAIN, **SMALL | options))(keys)

    variables, history = run(estimators={"noise": noise})
    assert len(np.unique(history.i_x)) == history.i_x.size == 2 * 4 * 2
    assert_allclose(run(measure_at=[2])[0]["params"], variables["params"], atol=1e-6)
    # Both seeds start from zero weights, so only their batch orders tell them apart.
    assert not np.allclose(*variables["params"], atol=1e-3)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.polyak_sgd(),
        optax.MultiSteps(optax.adamw(optax.cosine_decay_schedule(0.2, 20)), 2),
        optax.chain(optax.sgd(0.3), optax.contrib.reduce_on_plateau()),
        optax.contrib.sam(optax.sgd(0.5), optax.sgd(0.01)),
    ],
    ids=["line search", "needs the loss", "accumulates", "chained", "takes no extras"],
)
def test_optimisers_with_special_needs_train(optimizer):
    _, history = flow.run(KEY, LINEAR, TRAIN, optimizer=optimizer, epochs=6, batch_size=30)
    assert history.loss[-1, 0] < 0.6 * np.log(3)


def test_each_seed_has_its_own_optimiser_noise():
    optimizer = optax.noisy_sgd(0.1, eta=1.0, key=0)
    result = flow.sweep(KEY, LINEAR, TRAIN, optimizer=optimizer, epochs=2, batch_size=None, seeds=4)
    # Weights and batches are the same for all, so only the noise tells the seeds apart.
    assert len(np.unique(result.loss.isel(step=-1))) == 4


def test_flax_batch_statistics_follow_training_alone_even_on_wider_inputs():
    class Normed(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            return OrderedDict(logits=nn.Dense(3)(nn.BatchNorm(not train, momentum=0.5)(x)))

    def train(key, variables, x):
        layers, updated = Normed().apply(variables, x, train=True, mutable="batch_stats")
        return layers["logits"], variables | updated

    net = networks.Network(Normed().init, Normed().apply, train)
    with jax.enable_x64():
        variables, _ = flow.run(
            KEY, net, (X.astype(float), Y), optimizer=optax.sgd(0.1), epochs=3, batch_size=None
        )
    mean = variables["batch_stats"]["BatchNorm_0"]["mean"]
    assert_allclose(mean, (1 - 0.5**3) * X.mean(axis=0), rtol=1e-5)


def test_a_matrix_that_is_transposed_in_strips_takes_the_same_step():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(6, 512)).astype(np.float32), np.arange(6) % 3
    net, options = networks.mlp((1030,)), {"optimizer": optax.sgd(1.0), "batch_size": None}
    before, after = (flow.run(KEY, net, (x, y), epochs=n, **options)[0] for n in (0, 1))
    before, after = (each["params"]["Dense_0"]["kernel"] for each in (before, after))
    errors = special.softmax(x @ np.asarray(before, np.float64), axis=1) - np.eye(1030)[y]
    np.testing.assert_allclose(before - after, x.T @ errors / 6, atol=1e-6)
