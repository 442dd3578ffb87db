import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from jaxgibbs import datasets, networks, posterior
from support import KEY, NET, TRAIN

TRAINING = {"optimizer": optax.adam(0.02), "epochs": 30, "batch_size": 64}


def draw_examples(seed, count=600):
    """The label moves the first input to -1 or to 1, under noise of variance 1."""
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=count)
    return np.float32(rng.normal(size=(count, 2)) + np.outer(2 * y - 1, [1, 0])), y


def true_risk(variables):
    kernel, bias = (np.diff(variables["params"]["Dense_0"][name]) for name in ("kernel", "bias"))
    margins = (kernel[0] + np.outer([1, -1], bias)) / np.linalg.norm(kernel)
    return special.ndtr(-margins).mean()


@pytest.mark.slow
def test_both_bounds_hold_where_the_true_risk_is_known():
    net = networks.mlp((2,))
    for seed in range(4):
        x, y = draw_examples(seed)
        found = posterior.split_and_certify(jax.random.key(seed), net, (x, y), **TRAINING, priors=5)
        logits = net.apply(found.prior_mean, x[found.held_out])["logits"]
        errors = int((logits.argmax(axis=1) != y[found.held_out]).sum())
        assert (found.certificate.examples, found.held_out_error) == (180, errors / 180)
        assert_allclose(stats.binom.cdf(errors, 180, found.test_set_bound), 0.05 / 5, rtol=1e-6)
        assert_allclose(found.certificate.prior_cost, np.log(5))
        assert true_risk(found.prior_mean) < found.test_set_bound < found.certificate.bound < 0.4

        drawn = jax.device_get(posterior.sample(KEY, found.posterior, 200))
        risks = [true_risk(jax.tree.map(lambda a, k=k: a[k], drawn)) for k in range(200)]
        assert np.mean(risks) < min(found.certificate.bound, true_risk(found.prior_mean) + 0.01)
    printed = float(str(found).split("true error is at most ")[1].split(",")[0])
    assert found.test_set_bound <= printed < found.test_set_bound + 1e-4


class Memoriser(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        centre = self.param("centre", lambda _: x[:1])  # an initialiser that reads the data
        h = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(100)(x - centre))
        return nn.Dense(2)(nn.Dropout(0.1, deterministic=not train)(nn.relu(h)))


@pytest.mark.slow
def test_the_prior_never_sees_the_held_out_examples():
    rng, net = np.random.default_rng(0), networks.from_linen(Memoriser())
    x, y = np.float32(rng.normal(size=(400, 50))), rng.integers(2, size=400)
    options = TRAINING | {"held_out": 0.6, "augment": lambda key, x, y: (x * 1.1, y)}
    first = posterior.split_and_certify(KEY, net, (x, y), **options)
    assert 0 in first.held_out
    others = np.setdiff1d(np.arange(400), first.held_out)
    assert (net.apply(first.prior_mean, x[others])["logits"].argmax(axis=1) == y[others]).all()
    assert min(first.test_set_bound, first.certificate.bound) > 0.5  # the labels are coin flips

    x[first.held_out] *= -2
    y[first.held_out] ^= 1
    stream = datasets.batches([(x[:150], y[:150]), (x[150:], y[150:])])
    second = posterior.split_and_certify(KEY, net, stream, **options)
    jax.tree.map(assert_array_equal, first.prior_mean, second.prior_mean)
    assert first.posterior.prior_variance == second.posterior.prior_variance


def test_weights_that_come_with_the_network_need_the_declaration():
    table = np.float32([1, 2, 3, 4])
    scaled = networks.Network(NET.init, lambda v, x: NET.apply(v, x * table[None]))
    for net in [networks.from_nnx(nnx.Linear(4, 3, rngs=nnx.Rngs(0))), scaled]:
        groups = {"groups": "Dense_2"} if net is scaled else {}
        with pytest.raises(ValueError, match="independent_prior=True"):
            posterior.split_and_certify(KEY, net, TRAIN, **TRAINING, **groups)

    def mixup(key, x, y):
        return x + jax.random.choice(key, TRAIN[0], (len(y),)), y

    with pytest.raises(ValueError, match=r"augment brings an array of shape \(50, 4\)"):
        posterior.split_and_certify(KEY, NET, TRAIN, **TRAINING, augment=mixup)


class WithSpareHead(nnx.Module):
    def __init__(self, rngs):
        self.head, self.spare = (nnx.Linear(2, 2, rngs=rngs) for _ in range(2))

    def __call__(self, x):
        return self.head(x)


@pytest.mark.slow
def test_the_posterior_covers_the_head_in_use_and_knows_a_tables_columns():
    x, y = draw_examples(0)
    table, net = pd.DataFrame(x, columns=["a", "b"]), networks.from_nnx(WithSpareHead)
    post = posterior.split_and_certify(KEY, net, (table, y), **TRAINING).posterior
    assert post.groups == (("head/kernel", "head/bias"),)
    assert_array_equal(*(posterior.predict(post, each).mean for each in (x, table[["b", "a"]])))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"held_out": 1}, "examples on both sides"),
        ({"held_out": 0.001}, "examples on both sides"),
        ({"delta": 0}, "delta must lie between"),
        ({"optimizer": optax.sgd(np.inf)}, "Training diverged"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        posterior.split_and_certify(KEY, NET, TRAIN, **TRAINING | options)
