"""Whole sweeps, against an independent implementation and on real images."""

from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxgibbs import datasets, flow, networks
from support import KEY, reference_bits, reference_layers

pytestmark = pytest.mark.usefixtures("optimized")

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def synthetic_sweep(widths, activation):
    """The first layer of 50 seeds, before and after training."""
    glorot = jax.nn.initializers.glorot_uniform()
    net = networks.mlp(widths, activation=activation, initializer=glorot)
    train, _ = datasets.load("synthetic")
    result = flow.sweep(
        KEY,
        net,
        train,
        optimizer=optax.adam(0.01),
        epochs=1000,
        batch_size=None,
        measure_at=[0, 1000],
    )
    first_layer = result.sel(split="train", layer="hidden_1", estimator="gibbs")
    return first_layer.sel(step=0), first_layer.sel(step=1000)


def assert_same_mean(values, other_mean):
    """The other mean is also over 50 seeds: allow three standard errors of the difference."""
    assert abs(values.mean() - other_mean) < 3 * values.std() * np.sqrt(2 / 50)


def test_mlp1_reaches_two_bits_in_about_half_the_seeds():
    before, after = synthetic_sweep((8, 6, 2), jax.nn.relu)
    assert_same_mean(before.i_x, 0.41)
    assert_same_mean(after.i_x, 1.79)
    assert_same_mean(after.i_x > 1.99, 0.5)
    assert abs(after.i_x.median() - 1.96) < 0.1


@pytest.mark.slow
def test_mlp2_saturates_below_half_a_bit():
    _, after = synthetic_sweep((8, 6, 2), jax.nn.tanh)
    assert_same_mean(after.i_x, 0.43)
    assert_same_mean(after.i_y, 0.39)
    assert 0.03 < after.i_x.std() < 0.08


@pytest.mark.slow
def test_mlp3_classifies_through_a_layer_that_knows_nothing():
    _, after = synthetic_sweep((1, 6, 2), jax.nn.relu)
    assert after.i_x.max() < 1e-5
    assert_same_mean(after.accuracy == 1, 49 / 50)


@pytest.mark.skipif(
    not FASHION_MNIST.is_dir(),
    reason="needs Debian's dataset-fashion-mnist package for real images",
)
@pytest.mark.slow
def test_one_epoch_of_fashion_mnist():
    train, test = datasets.load("fashion_mnist", FASHION_MNIST)
    assert (train[0].shape, test[0].shape) == ((60_000, 28, 28, 1), (10_000, 28, 28, 1))
    assert np.bincount(train[1]).tolist() == [6000] * 10
    assert_allclose(train[0].mean(dtype=float), 0.2860, atol=1e-4)

    net = networks.mlp((96, 32, 10))
    options = {"optimizer": optax.adam(1e-3), "epochs": 1, "batch_size": 128}
    result = flow.sweep(KEY, net, train, **options, seeds=3, splits={"test": test})
    assert (result.accuracy.sel(step=469) > 0.78).all()

    variables, history = flow.run(KEY, net, train, **options)
    layers = reference_layers(variables, train[0], lambda linear: np.maximum(linear, 0))
    found = np.array([history.i_x, history.i_y, history.i_xbar])[:, -1, 0, :, 0]
    assert_allclose(found.T, [reference_bits(layer, train[1]) for layer in layers], atol=1e-5)
