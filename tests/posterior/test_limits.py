"""What is refused: wrong arguments, jobs too large for memory, and what float32 cannot do."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import weight_space
from jaxgibbs import networks, posterior
from jaxgibbs._core import _memory
from jaxgibbs.posterior import _conjugate_gradients
from oracles import relative_error
from support import KEY, NET, TEST, TRAIN

X, Y = TRAIN
LINEAR = networks.from_linen(nn.Dense(1, use_bias=False))


@functools.cache
def variables():
    return NET.init(KEY, X)


@functools.cache
def curvature(structure="diagonal"):
    return posterior.gauss_newton(NET, variables(), TRAIN, structure=structure)


def blank(net, x):
    return jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), jax.eval_shape(net.init, KEY, x))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (TRAIN, {"structure": "full"}, "structure must be one of"),
        (TRAIN, {"likelihood": "regression"}, "likelihood must be"),
        (TRAIN, {"noise_variance": 0.1}, 'needs likelihood="gaussian"'),
        (TRAIN, {"samples": 1}, "dense structure is exact"),
        (TRAIN, {"batch_size": 0}, "batch_size must be at least 1"),
        ((X, Y[:-1]), {}, "50 rows and 49 labels"),
        ((X, Y + 1), {}, "has label 3"),
        ((X, X[:, 0]), {}, "must name classes"),
        ((np.where(X > 2, np.nan, X), Y), {}, "inputs hold NaN"),
        (TRAIN, {"likelihood": "gaussian"}, r"shape \(50,\), but the network has 3 outputs"),
        ((X, X), {"likelihood": "gaussian"}, r"need shape \(examples, 3\)"),
        ((X, X[:, :3]), {"likelihood": "gaussian", "noise_variance": 0}, "must be positive"),
    ],
)
def test_wrong_arguments_of_the_curvature(data, options, message):
    with pytest.raises(ValueError, match=message):
        posterior.gauss_newton(NET, variables(), data, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior_variance": 0.0}, "prior_variance must be positive"),
        ({"prior_variance": [1.0, 2.0]}, "each of the 3 scales"),
        ({"temperature": -1.0}, "temperature.*must be positive"),
        ({"alpha": 1.5}, r"alpha must lie in \[0, 1\]"),
        ({"prior_mean": {"params": {}}}, "'params/Dense_0/bias' is missing"),
    ],
)
def test_wrong_settings(options, message):
    with pytest.raises(ValueError, match=message):
        posterior.gibbs(curvature(), **options)


def kronecker_evidence(variables):
    expanded = posterior.gauss_newton(NET, variables, TRAIN, structure="kronecker")
    return posterior.log_evidence(posterior.laplace(expanded))


def test_other_mistakes():
    post = posterior.laplace(curvature())
    with pytest.raises(
        ValueError, match=r"shape \(4,\), but each training example had shape \(4,\)"
    ):
        posterior.predict(post, X[0])
    with pytest.raises(TypeError, match="must be a Posterior"):
        posterior.predict(curvature(), X)
    with pytest.raises(TypeError, match=r"must come from posterior.gauss_newton"):
        posterior.laplace(post)
    with pytest.raises(ValueError, match="one logit for each class"):
        posterior.gauss_newton(LINEAR, blank(LINEAR, X), (X, Y % 2))
    with pytest.raises(TypeError, match="Kronecker curvature has no derivative"):
        jax.eval_shape(jax.grad(kronecker_evidence), variables())
    diverged = jax.tree.map(lambda leaf: np.nan * leaf, variables())
    with pytest.raises(ValueError, match="training did not diverge"):
        posterior.gauss_newton(NET, diverged, TRAIN, structure="diagonal")


def test_labels_in_any_form_and_half_precision_give_the_same():
    expected = posterior.log_evidence(posterior.gibbs(curvature()))
    for labels in (Y[:, None], np.eye(3)[Y], Y.astype(float).tolist()):
        again = posterior.gauss_newton(NET, variables(), (X.tolist(), labels), structure="diagonal")
        assert posterior.log_evidence(posterior.gibbs(again)) == expected
    half = jax.tree.map(lambda leaf: np.asarray(leaf, np.float16), variables())
    found = posterior.gibbs(posterior.gauss_newton(NET, half, TRAIN, structure="diagonal"))
    assert_allclose(posterior.log_evidence(found), expected, rtol=1e-3)


def test_what_cannot_fit_is_refused_with_its_size_and_a_way_out(monkeypatch):
    monkeypatch.setattr(_memory, "usable_bytes", lambda device=None: 8e9)
    net, x = networks.mlp((512, 512, 10)), np.zeros((5000, 784), np.float32)
    expand = functools.partial(posterior.gauss_newton, net, blank(net, x))
    few, many = (x[:1000], np.zeros(1000)), (x, np.zeros(5000))
    with pytest.raises(
        MemoryError, match=r'669,706 weights.*8,970.\d\d GB.*Use structure="kernel"'
    ):
        expand(few)
    with pytest.raises(MemoryError, match=r'kernel.*5,000 examples.*Use structure="kronecker"'):
        expand(many, structure="kernel")
    with pytest.raises(MemoryError, match="Draw fewer"):
        posterior.sample(KEY, posterior.laplace(curvature()), 10**9)


@pytest.mark.rounding
@pytest.mark.parametrize("structure", ["kronecker", "diagonal"])
@pytest.mark.slow
def test_conjugate_gradients_take_inputs_in_unlike_units(structure):
    x, net = X * np.float32([1e-2, 1, 10, 100]) + np.float32([0, 5, 0, 200]), networks.mlp((1,))
    options = {"likelihood": "gaussian", "structure": structure}
    post = posterior.gibbs(posterior.gauss_newton(net, blank(net, x), (x, X.sum(1)), **options))
    a = np.pad(x.astype(float), [(0, 0), (0, 1)], constant_values=1)
    expected = np.linalg.solve(a.T @ a + np.eye(5), a.T @ X.sum(1))
    assert_allclose(posterior.predict(post, x).mean[:, 0], a @ expected, atol=1e-2)


def test_a_joint_covariance_too_large_is_refused():
    post, many = posterior.laplace(curvature()), np.zeros((10**6, 4), np.float32)
    with pytest.raises(MemoryError, match=r"joint covariance.*1,000,000 examples.*sample_outputs"):
        posterior.joint_covariance(post, many)


def test_conjugate_gradients_that_do_not_converge_are_refused(monkeypatch):
    monkeypatch.setattr(_conjugate_gradients, "MOST_STEPS", 3)
    with pytest.raises(ValueError, match=r"did not converge.*posterior.laplace"):
        posterior.gibbs(curvature())


def test_a_wide_layer_never_has_a_jacobian_of_its_weights():
    net, x = networks.mlp((5000, 10)), np.zeros((64, 100), np.float32)

    def expand(variables):
        return posterior.gauss_newton(net, variables, (x, np.zeros(64)), structure="diagonal")

    held = jax.jit(expand).lower(blank(net, x)).compile().memory_analysis().temp_size_in_bytes
    assert held < 4 * (64 * 10 * 500_000) / 20


def collinear(structure, scale):
    """Ridge regression on 100 inputs (scale, scale), and its answer."""
    x, y = np.full((100, 2), scale, np.float32), np.linspace(0, 3, 100, dtype=np.float32)
    start = {"params": {"kernel": np.array([[0.3], [-0.1]], np.float32)}}
    options = {"likelihood": "gaussian", "structure": structure}
    stiffness = 1 + 200 * float(x[0, 0]) ** 2
    covariance = np.array([[1, -1], [-1, 1]]) / 2 + 1 / (2 * stiffness)
    mean = np.full(2, float(x[0, 0]) * y.sum() / stiffness)
    return posterior.gauss_newton(LINEAR, start, (x, y), **options), mean, covariance


@pytest.mark.rounding
def test_collinear_inputs_keep_their_covariance_in_float32():
    expanded, _, covariance = collinear("dense", 1000)
    directions = np.array([[1, 0], [0, 1], [1, -1], [1, 1]], np.float32)

    def variances(expanded):
        return posterior.predict(posterior.laplace(expanded), directions).variance[:, 0]

    expected = np.diag(directions @ covariance @ directions.T)
    assert_allclose(variances(expanded), expected, rtol=1e-2)
    assert_allclose(jax.jit(variances)(expanded), expected, rtol=1e-2)


@pytest.mark.rounding
@pytest.mark.parametrize("structure", ["dense", "kernel", "kronecker"])
def test_in_float32_a_result_is_accurate_or_refused(structure):
    accepted = []
    for scale in 1.37 * np.logspace(-1, 6, 15):
        expanded, mean, covariance = collinear(structure, scale)
        try:
            post = posterior.gibbs(expanded)
            variance = posterior.predict(post, np.eye(2, dtype=np.float32)).variance
        except ValueError as error:
            assert "jax_enable_x64" in str(error)  # noqa: PT017
            continue
        accepted.append(scale)
        assert relative_error(post.mean["params"]["kernel"][:, 0], mean) < 1e-2
        assert_allclose(variance[:, 0], np.diag(covariance), rtol=1e-2)
    assert 1 < max(accepted) < 1e6


@pytest.mark.rounding
def test_a_cold_classifier_is_solved_where_cholesky_fails():
    post = posterior.laplace(curvature("dense"), temperature=1e-6, alpha=0.5)
    with jax.enable_x64():
        wide = jax.tree.map(lambda leaf: np.asarray(leaf, float), variables())
        energy = weight_space.expanded(NET, wide, TRAIN, post.groups)
        linearized = weight_space.linearized(NET, wide, TEST[0], post.groups)
    truth = weight_space.solved(energy, move=False, temperature=1e-6, alpha=0.5)
    _, variance = weight_space.predicted(truth, energy, *linearized)
    assert_allclose(posterior.predict(post, TEST[0]).variance, variance, rtol=1e-2)
    assert_allclose(posterior.log_evidence(post), truth.log_evidence, rtol=1e-2)


@pytest.mark.rounding
def test_near_alpha_1_the_kernel_form_still_agrees_with_the_dense_one():
    def summary(structure):
        post = posterior.laplace(curvature(structure), alpha=0.997)
        variances = posterior.predict(post, TEST[0]).variance
        return np.hstack([posterior.kl_by_scale(post), variances.ravel()])

    assert_allclose(summary("kernel"), summary("dense"), rtol=1e-4)


@pytest.mark.rounding
@pytest.mark.parametrize("alpha", [0.0, 0.999])
@pytest.mark.slow
def test_the_kernel_form_of_a_wide_layer(alpha):
    """Only at such sizes does XLA fuse a product with the sum after it."""
    net, x = networks.mlp((512, 10)), np.random.default_rng(0).random((70, 600), np.float32) / 20
    start, y = net.init(KEY, x), np.zeros((60, 10))
    options = {"likelihood": "gaussian", "structure": "kernel"}
    post = posterior.laplace(
        posterior.gauss_newton(net, start, (x[:60], y), **options), alpha=alpha
    )
    found = posterior.predict(post, x[60:]).variance, posterior.joint_covariance(post, x[60:])
    with jax.enable_x64():
        wide = posterior.laplace(
            posterior.gauss_newton(net, start, (x[:60], y), **options), alpha=alpha
        )
        expected = np.asarray(posterior.joint_covariance(wide, x[60:]))
    assert_allclose(found[0], np.einsum("icic->ic", expected), rtol=1e-3)
    assert_allclose(found[1], expected, atol=1e-3 * expected.max())
