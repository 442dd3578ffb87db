"""Kronecker under weight sharing, against each block of the exact matrix."""

import functools
import itertools

import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, special

import weight_space
from jaxgibbs import datasets, networks, posterior
from jaxgibbs.posterior._linearize import _forms
from jaxgibbs.posterior._structures import _kronecker
from support import KEY

RNG = np.random.default_rng(0)
SEQUENCES = np.float32(RNG.normal(size=(130, 6, 3)) + 2 * RNG.normal(size=(130, 1, 3)))
IMAGES = np.float32(RNG.random((130, 4, 4, 4)))
TOKENS = RNG.integers(7, size=(130, 6))


class Shared(nn.Module):
    """The weights under "tested" are used in one of several ways."""

    kind: str
    pooled: bool

    @nn.compact
    def __call__(self, x):
        if self.kind == "tied":
            table = nn.Embed(7, 4, name="tested")
            x = table.attend(nn.tanh(nn.Dense(4)(table(x))))
            return x.mean(axis=1) if self.pooled else x
        layer = {
            "dense": lambda: nn.Dense(12, name="tested"),
            "twice": lambda: nn.Dense(3, name="tested"),
            "embedding": lambda: nn.Embed(7, 4, name="tested"),
            "long table": lambda: nn.Embed(260, 2, name="tested"),
            "recurrent": lambda: nn.RNN(nn.GRUCell(3, name="tested")),
            "grouped": lambda: nn.Conv(4, (2, 2), feature_group_count=2, name="tested"),
            "transposed": lambda: nn.ConvTranspose(2, (2, 2), (2, 1), name="tested"),
        }[self.kind]()
        x = layer(nn.tanh(layer(x))) if self.kind == "twice" else layer(x)
        x = nn.Dense(3)(nn.tanh(x).reshape(len(x), -1, x.shape[-1]))
        return x.mean(axis=1) if self.pooled else x


INPUTS = {
    **dict.fromkeys(["dense", "twice", "recurrent"], SEQUENCES),
    **dict.fromkeys(["grouped", "transposed"], IMAGES),
    **dict.fromkeys(["embedding", "tied"], TOKENS),
    "long table": RNG.integers(40, size=(130, 6)) * 6,
}


@functools.cache
def problem(kind, pooled):
    """With its exact Hessian, and the Jacobian for new inputs."""
    net, x = networks.from_linen(Shared(kind, pooled)), INPUTS[kind]
    shapes, rng = jax.eval_shape(net.init, KEY, x), np.random.default_rng(1)
    variables = jax.tree.map(lambda leaf: np.float32(rng.normal(size=leaf.shape) / 2), shapes)
    logits = jax.eval_shape(net.apply, variables, x)["logits"]
    y = rng.integers(logits.shape[-1], size=logits.shape[:-1])
    fit = functools.partial(
        posterior.gauss_newton, net, variables, (x[:120], y[:120]), groups="tested"
    )
    outputs, jacobian = weight_space.linearized(net, variables, x, jax.eval_shape(fit).groups)
    p = special.softmax(outputs.reshape(130, -1, logits.shape[-1]), axis=-1)[..., None]
    rows = jacobian.reshape(*p.shape[:3], -1)
    rows = (np.sqrt(p) * (rows - (p * rows).sum(axis=2, keepdims=True))).reshape(jacobian.shape)
    return fit, x[120:], np.einsum("icp,icq->pq", rows[:120], rows[:120], optimize=True), rows[120:]


def in_loss_metric(post, x):
    """Each example's `tr(L J C J')`, in which all that the logits share drops out."""
    p = np.asarray(jax.nn.softmax(posterior.predict(post, x, link="probit").mean))
    p = p.reshape(len(x), -1, p.shape[-1])
    joint = np.asarray(posterior.joint_covariance(post, x)).reshape(2 * p.shape)
    own = np.einsum("itaitb->itab", joint)
    return np.einsum("ita,itaa->i", p, own) - np.einsum("ita,itab,itb->i", p, own, p)


def case(kind, pooled, *marks):
    return pytest.param(kind, pooled, marks=marks)


@pytest.mark.parametrize(
    ("kind", "pooled"),
    [
        case("dense", True, pytest.mark.newest),
        case("tied", False),
        case("long table", True, pytest.mark.newest),
        *(case(kind, False, pytest.mark.slow) for kind in ("dense", "embedding", "transposed")),
        *(case(kind, True, pytest.mark.slow) for kind in ("twice", "recurrent", "grouped")),
    ],
)
def test_variances_are_within_a_factor_of_2_of_the_exact_block(kind, pooled):
    fit, new, hessian, rows = problem(kind, pooled)
    curvature = fit(structure="kronecker", batch_size=50)
    # A recurrent cell has several matrices, and so several blocks.
    ends = np.cumsum([0, *(block.size for block in curvature.expansion.model.layout.blocks)])
    hessian = linalg.block_diag(*(hessian[a:b, a:b] for a, b in itertools.pairwise(ends)))
    for variance in (0.1, 10.0):
        exact = (rows @ np.linalg.inv(hessian + np.eye(len(hessian)) / variance) * rows).sum((1, 2))
        found = in_loss_metric(posterior.laplace(curvature, prior_variance=variance), new)
        assert 0.5 < np.median(found / exact) < 2


@pytest.mark.parametrize("pooled", [True, False])
def test_a_block_that_is_a_kronecker_product_is_exact(pooled, monkeypatch):
    monkeypatch.setattr(_forms, "_LEAST_IN_TURN", 1 if pooled else 1000)
    model = nn.Sequential([nn.Dense(12), lambda x: x.mean(axis=1) if pooled else x])
    net, x = networks.from_linen(model), SEQUENCES[:, :2]
    y = np.zeros((120, 12) if pooled else (120, 2, 12))
    options = {"likelihood": "gaussian", "structure": "kronecker"}
    curvature = posterior.gauss_newton(net, net.init(KEY, x), (x[:120], y), **options)
    read = np.pad(
        x.mean(axis=1, keepdims=True) if pooled else x, [(0, 0), (0, 0), (0, 1)], constant_values=1
    )
    rows = read[:120].reshape(-1, 4)
    expected = (read[120:] @ np.linalg.inv(rows.T @ rows + np.eye(4)) * read[120:]).sum(axis=-1)
    found = posterior.predict(posterior.laplace(curvature), x[120:]).variance
    assert_allclose(found[..., 5].ravel(), expected.ravel(), rtol=1e-3)


@pytest.mark.slow
def test_a_long_table_has_the_exact_diagonal():
    fit, new, hessian, rows = problem("long table", True)
    post = posterior.laplace(fit(structure="diagonal"))
    assert_allclose(in_loss_metric(post, new), (rows**2 / (np.diag(hessian) + 1)).sum((1, 2)), 1e-3)


@pytest.mark.slow
def test_sides_that_are_too_long_keep_the_weights_own_axes(monkeypatch):
    monkeypatch.setattr(_kronecker, "_LONGEST_OTHER_SIDE", 2)
    monkeypatch.setattr(_forms, "_LEAST_IN_TURN", 1)
    fit, new, hessian, rows = problem("embedding", True)
    post = posterior.laplace(fit(structure="kronecker"))
    assert_allclose(in_loss_metric(post, new), (rows**2 / (np.diag(hessian) + 1)).sum((1, 2)), 1e-3)


@pytest.mark.slow
def test_random_directions_are_right_on_average_in_batches_of_any_size():
    fit, _, hessian, _ = problem("dense", False)
    found = [fit(structure="diagonal", samples=11, batch_size=size) for size in (7, 120)]
    assert found[0].samples == 11
    assert_allclose(*(each.structure.curvatures for each in found), rtol=1e-4)
    # Each is a sum of 1,320 squares, whose relative error is about sqrt(2 / 1320) or a little more.
    errors = found[0].structure.curvatures / np.diag(hessian) - 1
    assert 0.005 < np.sqrt(np.mean(errors**2)) < 0.08
    assert jax.eval_shape(lambda: fit(structure="diagonal", samples=12)).samples is None


def test_a_language_model_takes_few_passes_and_its_exact_variances_are_refused():
    model = nn.Sequential([nn.Embed(8000, 256), nn.Dense(8000)])
    net, x = networks.from_linen(model), np.zeros((512, 64), int)
    variables = jax.eval_shape(net.init, KEY, x)

    def fitted(variables):
        return posterior.gauss_newton(net, variables, (x, x), structure="kronecker")

    curvature = jax.eval_shape(fitted, variables)
    assert curvature.samples == 1
    assert max(leaf.size for leaf in jax.tree.leaves(curvature.structure.axes)) == 257**2
    with pytest.raises(MemoryError, match="linearized=True"):
        jax.eval_shape(lambda c: posterior.predict(posterior.laplace(c), x), curvature)


@pytest.mark.slow
def test_axes_from_some_of_the_examples_are_those_of_any_batches(monkeypatch):
    monkeypatch.setattr(_kronecker, "_EXAMPLES_FOR_AXES", 40)
    monkeypatch.setattr(_kronecker, "_EXAMPLES_PER_PLACE", 1)
    fit, new, hessian, rows = problem("dense", True)
    net, variables, (x, y) = fit.args
    stream = datasets.batches([(x[:61], y[:61]), (x[61:], y[61:])])
    options = {"groups": "tested", "structure": "kronecker", "batch_size": 70}
    found = [
        in_loss_metric(
            posterior.laplace(posterior.gauss_newton(net, variables, data, **options)), new
        )
        for data in (stream, (x, y))
    ]
    assert_allclose(*found, rtol=1e-3)
    exact = (rows @ np.linalg.inv(hessian + np.eye(len(hessian))) * rows).sum((1, 2))
    assert 0.5 < np.median(found[0] / exact) < 2
