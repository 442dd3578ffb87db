"""Users' own models: what the Jacobian is, which weights form a scale, and what stays frozen."""

import functools
from collections import OrderedDict

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import weight_space
from jaxgibbs import networks, posterior
from support import KEY, NET, TRAIN

X, Y = TRAIN
RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(50, 5, 4, 2)).astype(np.float32)
TOKENS = RNG.integers(6, size=(50, 3))


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(3, (3, 2), strides=(2, 1), name="z_first")(x)
        x = nn.tanh(nn.BatchNorm(use_running_average=not train)(x))
        x = nn.Dropout(0.5, deterministic=not train)(x)
        x = nn.Conv(2, (2, 2), padding="VALID", kernel_dilation=(1, 2), use_bias=False)(x)
        return nn.Dense(3, name="a_last")(x.reshape(len(x), -1))


class Sequence(nn.Module):
    """An embedding, a layer at every position, one used twice, and one in a scan."""

    @nn.compact
    def __call__(self, tokens):
        x = nn.DenseGeneral((2, 2))(nn.Embed(6, 2)(tokens)).reshape(*tokens.shape, 4)
        twice = nn.Dense(4, name="twice")
        x = twice(nn.tanh(twice(nn.LayerNorm()(x))))
        x = nn.RNN(nn.SimpleCell(2))(x)[:, -1]
        return nn.Dense(3)(x)


class Modern(nnx.Module):
    def __init__(self, rngs):
        self.up, self.norm = nnx.Linear(4, 5, rngs=rngs), nnx.BatchNorm(5, rngs=rngs)
        self.drop, self.down = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(5, 3, rngs=rngs)

    def __call__(self, x):
        return self.down(self.drop(nnx.relu(self.norm(self.up(x)))))


def apply_by_hand(variables, x):
    """Matrices stored as PyTorch stores them, on either side of the product."""
    p = variables["params"]
    hidden = jnp.tanh(x @ p["w0"].T + p["b0"][None])
    return OrderedDict(logits=(p["w1"] @ hidden.T).T * p["gain"])


BY_HAND = networks.Network(
    lambda key, x: {
        "params": {"w0": np.ones((5, 4)), "b0": np.ones(5), "w1": np.ones((3, 5)), "gain": 1.0}
    },
    apply_by_hand,
)
MODELS = {
    "conv": (networks.from_linen(ConvNet()), IMAGES, None),
    "sequence": (networks.from_linen(Sequence()), TOKENS, None),
    "nnx": (networks.from_nnx(Modern), X, None),
    "by hand": (BY_HAND, X, [("w0", "b0"), ("w1", "gain")]),
}


@functools.cache
def trained(name):
    """Random values in every leaf, so that no bias or statistic is a harmless 0 or 1."""
    net, x, _ = MODELS[name]
    rng = np.random.default_rng(1)
    shapes = jax.eval_shape(net.init, KEY, x)
    variables = jax.tree.map(lambda leaf: np.float32(rng.normal(size=leaf.shape) / 2), shapes)
    if "batch_stats" in variables:
        variables["batch_stats"] = jax.tree.map(np.exp, variables["batch_stats"])
    return variables


def traced_groups(net, variables, x, **options):
    return jax.eval_shape(lambda: posterior.gauss_newton(net, variables, (x, Y), **options)).groups


@pytest.mark.parametrize(
    ("name", "structure"),
    [("conv", "dense"), ("sequence", "dense"), ("nnx", "diagonal"), ("by hand", "kernel")],
)
def test_the_posterior_is_that_of_the_whole_jacobian(name, structure):
    (net, x, groups), variables = MODELS[name], trained(name)
    curvature = posterior.gauss_newton(net, variables, (x, Y), structure=structure, groups=groups)
    outputs, jacobian = weight_space.linearized(net, variables, x, curvature.groups)
    energy = weight_space.expanded(net, variables, (x, Y), curvature.groups)
    diagonal = np.diag(np.diag(energy.hessian)) if structure == "diagonal" else None
    setting = {"alpha": 0.4, "prior_variance": 0.03 if structure == "diagonal" else 1.0}
    truth = weight_space.solved(
        energy, move=True, approximate=diagonal, prior_mean=energy.weights, **setting
    )
    post = posterior.gibbs(curvature, prior_mean=variables, **setting)
    assert_allclose(weight_space.flat(post.mean, post.groups), truth.mean, atol=2e-4)
    expected = weight_space.predicted(truth, energy, outputs, jacobian)
    assert_allclose(posterior.predict(post, x)[:2], expected, rtol=1e-3, atol=2e-4)


@pytest.mark.newest
def test_kronecker_is_exact_for_a_convolution_whose_positions_are_the_outputs():
    def apply(variables, x):
        p = variables["params"]
        y = jax.lax.conv(x.transpose(0, 3, 1, 2), p["kernel"], (2, 1), "SAME")
        return OrderedDict(logits=(y + p["bias"].reshape(1, -1, 1, 1)).reshape(len(x), -1))

    net, y = networks.Network(None, apply), np.ones((50, 24))
    variables = {"params": {"kernel": RNG.normal(size=(2, 2, 3, 2)), "bias": np.ones(2)}}
    options = {"likelihood": "gaussian", "structure": "kronecker", "groups": [("kernel", "bias")]}
    post = posterior.gibbs(posterior.gauss_newton(net, variables, (IMAGES, y), **options))
    energy = weight_space.expanded(net, variables, (IMAGES, y), post.groups, noise_variance=1.0)
    truth = weight_space.solved(energy, move=True)
    assert_allclose(weight_space.flat(post.mean, post.groups), truth.mean, atol=1e-5)
    assert_allclose(posterior.log_evidence(post), truth.log_evidence, rtol=1e-4)


def test_frozen_leaves_and_statistics_stay_and_cost_nothing():
    (net, x, _), variables = MODELS["conv"], trained("conv")
    options = {"groups": "BatchNorm_0/scale", "structure": "kronecker"}
    post = posterior.laplace(posterior.gauss_newton(net, variables, (x, Y), **options))
    # A vector's Kronecker block is exact.
    truth = weight_space.solved(
        weight_space.expanded(net, variables, (x, Y), post.groups), move=False
    )
    assert_allclose(posterior.kl_by_scale(post), truth.kl_by_scale, rtol=1e-4)
    drawn = posterior.sample(KEY, post, 2)
    moved = jax.tree.map(lambda many, one: bool((np.asarray(many) != one).any()), drawn, variables)
    assert sum(jax.tree.leaves(moved)) == moved["params"]["BatchNorm_0"]["scale"] == 1
    assert jax.eval_shape(jax.vmap(net.apply, (0, None)), drawn, x)["logits"].shape == (2, 50, 3)


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("conv", [{"z_first", "BatchNorm_0"}, {"Conv_0"}, {"a_last"}]),
        ("nnx", [{"up", "norm"}, {"down"}]),
        (
            "sequence",
            [
                *[{"Embed_0"}, {"DenseGeneral_0", "LayerNorm_0"}, {"twice"}],
                *[{"SimpleCell_0/i"}, {"SimpleCell_0/h"}, {"Dense_0"}],
            ],
        ),
    ],
)
@pytest.mark.newest
def test_scales_follow_the_calls_and_a_norm_joins_the_layer_before(name, modules):
    net, x, _ = MODELS[name]
    groups = traced_groups(net, trained(name), x)
    assert [{path.rpartition("/")[0] for path in group} for group in groups] == modules


def test_dense_10_is_neither_before_dense_2_nor_under_dense_1():
    net = networks.mlp((2,) * 11 + (3,))
    variables = jax.tree.map(lambda leaf: np.ones(leaf.shape), jax.eval_shape(net.init, KEY, X))
    assert_array_equal(
        traced_groups(net, variables, X),
        [(f"Dense_{k}/kernel", f"Dense_{k}/bias") for k in range(12)],
    )
    assert traced_groups(net, variables, X, groups="Dense_1") == (
        ("Dense_1/kernel", "Dense_1/bias"),
    )


@pytest.mark.parametrize(
    ("groups", "error", "message"),
    [
        (
            ["Dense_7"],
            ValueError,
            r"'Dense_7' matches no weights.*\['Dense_0', 'Dense_1', 'Dense_2'\]",
        ),
        (["Dense"], ValueError, "matches no weights"),
        (["Dense_0", ("Dense_1", "Dense_0/bias")], ValueError, "overlap: both hold 'Dense_0/bias'"),
        ([], ValueError, "groups is empty"),
        (["Dense_0", ()], ValueError, r"groups\[1\] is empty"),
        ({"Dense_0", "Dense_1"}, TypeError, "their order matters"),
        ([0, 1], TypeError, "must hold paths"),
    ],
)
def test_wrong_groups(groups, error, message):
    with pytest.raises(error, match=message):
        posterior.gauss_newton(NET, NET.init(KEY, X), TRAIN, groups=groups)


def test_a_model_that_mixes_examples_is_refused():
    net = networks.from_linen(nn.Sequential([lambda x: x - x.mean(0, keepdims=True), nn.Dense(3)]))
    with pytest.raises(ValueError, match="depends on the others in its batch"):
        posterior.gauss_newton(net, net.init(KEY, X), TRAIN)


def test_kernels_that_only_look_linear():
    def apply(variables, x):
        p = variables["params"]
        crossed = jnp.einsum("bij,ij->b", x.reshape(-1, 2, 2), p["crossed"].T)
        return OrderedDict(logits=crossed + x @ p["rounded"].astype(jnp.int8).astype(float))

    net, variables = (
        networks.Network(None, apply),
        {"params": {"crossed": np.eye(2), "rounded": np.ones(4)}},
    )
    options = {"likelihood": "gaussian", "structure": "diagonal", "groups": ["crossed", "rounded"]}
    post = posterior.gibbs(posterior.gauss_newton(net, variables, TRAIN, **options))
    energy = weight_space.expanded(net, variables, TRAIN, post.groups, noise_variance=1.0)
    truth = weight_space.solved(energy, move=True, approximate=np.diag(np.diag(energy.hessian)))
    assert_allclose(posterior.log_evidence(post), truth.log_evidence, rtol=1e-4)
    assert_allclose(weight_space.flat(post.mean, post.groups), truth.mean, atol=1e-5)


def test_plain_jax_must_name_its_groups():
    with pytest.raises(ValueError, match=r"must name its groups.*'w0'"):
        posterior.gauss_newton(BY_HAND, trained("by hand"), TRAIN)
