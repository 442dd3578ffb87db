"""Every structure against whole Jacobians and the literal algorithm, or against closed forms."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, special, stats

import weight_space
from jaxgibbs import networks, posterior
from jaxgibbs.posterior._structures import _data_space
from oracles import assert_gradient_matches_differences
from support import KEY, NET
from weight_space import flat

pytestmark = pytest.mark.usefixtures("float64")

STRUCTURES = ["dense", "kernel", "kronecker", "diagonal"]
DRAWS = 20_000


def waves(*shape, start):
    return np.sin((start + np.arange(np.prod(shape))) ** 2.0).reshape(shape).astype(np.float32)


def weights(start):
    layers = {
        f"Dense_{k}": {
            "kernel": waves(*shape, start=start + 1000 * (k + 1)).astype(float),
            "bias": waves(shape[1], start=start + 500 + 1000 * k).astype(float),
        }
        for k, shape in enumerate([(4, 7), (7, 5), (5, 3)])
    }
    return {"params": layers}


X = 2 * waves(71, 4, start=0).astype(float)
Y = X[:, :3].argmax(axis=1)
TRAIN, NEW, VARIABLES, PRIOR_MEAN = (X[:50], Y[:50]), X[50:], weights(0), weights(7)
SETTING = {"prior_variance": np.array([0.5, 2.0, 1.0]), "temperature": 0.7}


@functools.cache
def curvature(structure):
    return posterior.gauss_newton(NET, VARIABLES, TRAIN, structure=structure, batch_size=7)


@functools.cache
def expansion():
    groups = curvature("dense").groups
    energy = weight_space.expanded(NET, VARIABLES, TRAIN, groups)
    return energy, weight_space.linearized(NET, VARIABLES, NEW, groups)


def kronecker_product():
    """From the activations and the backward pass of a tanh network, written out."""
    params, layers = VARIABLES["params"], NET.apply(VARIABLES, TRAIN[0])
    inputs = [TRAIN[0], *map(np.asarray, list(layers.values())[:-1])]
    p = special.softmax(layers["logits"], axis=1)
    by_example, blocks = p[:, :, None] * (np.eye(3) - p[:, None, :]), []
    for k in (2, 1, 0):
        read = np.pad(inputs[k], [(0, 0), (0, 1)], constant_values=1)
        blocks.append(np.kron(read.T @ read / len(read), by_example.sum(axis=0)))
        back = (1 - inputs[k] ** 2)[:, :, None] * params[f"Dense_{k}"]["kernel"]
        by_example = back @ by_example @ back.transpose(0, 2, 1)
    return linalg.block_diag(*blocks[::-1])


def truth_of(structure, **options):
    energy, _ = expansion()
    approximate = {"kronecker": kronecker_product(), "diagonal": np.diag(np.diag(energy.hessian))}
    mean = flat(PRIOR_MEAN, curvature(structure).groups)
    return weight_space.solved(
        energy, approximate=approximate.get(structure), prior_mean=mean, **options
    )


def assert_matches(post, truth):
    energy, (outputs, jacobian) = expansion()
    close = functools.partial(assert_allclose, rtol=1e-7, atol=1e-9)
    close(flat(post.mean, post.groups), truth.mean)
    close(posterior.kl_by_scale(post), truth.kl_by_scale)
    close(posterior.log_evidence(post), truth.log_evidence)
    close(
        posterior.predict(post, NEW)[:2], weight_space.predicted(truth, energy, outputs, jacobian)
    )
    close(posterior.joint_covariance(post, NEW), np.inner(jacobian @ truth.covariance, jacobian))


@pytest.mark.parametrize("structure", STRUCTURES)
def test_gibbs_is_the_literal_algorithm(structure):
    for alpha in ([0.0, 0.0], [0.3, 0.6], [0.99999, 0.3], [0.5, 1.0], [1.0, 1.0]):
        setting = SETTING | {"alpha": np.array(alpha)}
        post = posterior.gibbs(curvature(structure), prior_mean=PRIOR_MEAN, **setting)
        assert_matches(post, truth_of(structure, move=True, **setting))


@pytest.mark.parametrize("structure", STRUCTURES)
def test_laplace_has_that_covariance_at_the_weights_and_draws_from_it(structure):
    for alpha in ([0.0, 0.0], [0.3, 0.6]):
        setting = SETTING | {"alpha": np.array(alpha)}
        post = posterior.laplace(curvature(structure), prior_mean=PRIOR_MEAN["params"], **setting)
        truth = truth_of(structure, move=False, **setting)
        assert_matches(post, truth)

        drawn = flat(posterior.sample(KEY, post, DRAWS), post.groups, (DRAWS,))
        white = np.linalg.solve(np.linalg.cholesky(truth.covariance), (drawn - truth.mean).T)
        assert abs(white.mean(axis=1)).max() < 4.5 / np.sqrt(DRAWS)
        # The eigenvalues of a sample covariance end at (1 +- sqrt(size / draws))^2.
        spectrum = np.sqrt(np.linalg.eigvalsh(white @ white.T / DRAWS))
        assert abs(spectrum - 1).max() < 1.2 * np.sqrt(len(white) / DRAWS)


@pytest.mark.parametrize(
    ("structure", "evidence", "nll", "tolerance"),
    [
        ("dense", -113.1603846, 1.1847195, 1e-6),
        ("kernel", -113.1603846, 1.1847195, 1e-6),
        ("diagonal", -143.7778483, 1.2221781, 1e-6),
        # There, a bias has a block of its own. Here it shares its kernel's.
        ("kronecker", -131.0868355, 1.1973998, 0.02),
    ],
)
def test_the_values_of_laplace_torch(structure, evidence, nll, tolerance):
    """Computed by its version 0.5.1 in float64, with the probit predictive."""
    zero = jax.tree.map(np.zeros_like, VARIABLES)
    setting = {"prior_variance": np.ones(3), "alpha": np.zeros(2)}
    post = posterior.laplace(curvature(structure), prior_mean=zero, **setting)
    found = (
        posterior.log_evidence(post),
        posterior.scores(posterior.predict(post, NEW, link="probit"), Y[50:]).nll,
    )
    assert_allclose(found, (evidence, nll), rtol=tolerance)


@pytest.mark.parametrize("structure", ["dense", "kernel", "kronecker"])
def test_a_linear_model_gives_bayesian_regression_wherever_it_is_expanded(structure):
    net, (x, _), noise, variance = networks.mlp((1,)), TRAIN, 0.3, 2.0
    y = x @ [1.0, -2.0, 0.5, 0.0] + 3 + waves(50, start=99)
    far = {"params": {"Dense_0": {"kernel": np.full((4, 1), 9.0), "bias": np.array([-5.0])}}}
    options = {"likelihood": "gaussian", "noise_variance": noise, "structure": structure}
    features, new = (np.pad(each, [(0, 0), (0, 1)], constant_values=1) for each in (x, NEW))
    covariance = np.linalg.inv(features.T @ features / noise + np.eye(5) / variance)
    mean = covariance @ features.T @ y / noise
    marginal = stats.multivariate_normal(cov=variance * features @ features.T + noise * np.eye(50))

    for targets in (y, y[:, None]):
        expanded = posterior.gauss_newton(net, far, (x, targets), **options)
        post = posterior.gibbs(expanded, prior_variance=variance)
        assert_allclose(flat(post.mean, post.groups), mean)
        assert_allclose(posterior.log_evidence(post), marginal.logpdf(y))
    prediction = posterior.predict(post, NEW)
    assert_allclose(prediction.mean[:, 0], new @ mean)
    assert_allclose(prediction.variance[:, 0], np.diag(new @ covariance @ new.T))
    assert prediction.noise_variance == noise


def test_a_confident_mistake_keeps_its_whole_gradient():
    net, x = networks.mlp((3,)), np.array([[1.0], [-1.0]])
    kernel = np.array([[900.0, 0.0, -900.0]])
    variables = {"params": {"Dense_0": {"kernel": kernel, "bias": np.zeros(3)}}}
    expanded = posterior.gauss_newton(net, variables, (x, [2, 1]), structure="kernel")
    post = posterior.gibbs(expanded, prior_mean=variables)
    # With no curvature left, the step is minus the gradient.
    step = flat(post.mean, post.groups) - flat(variables, post.groups)
    assert_allclose(step, [-1, -1, 2, -1, 1, 0], atol=1e-9)


@pytest.mark.parametrize("structure", ["dense", "kernel", "diagonal"])
@pytest.mark.slow
def test_evidence_under_jit_vmap_and_grad(structure):
    net = networks.mlp((2, 3), activation=jax.nn.tanh)
    variables = net.init(KEY, X)
    expanded = posterior.gauss_newton(net, variables, TRAIN, structure=structure)
    energy = weight_space.expanded(net, variables, TRAIN, expanded.groups)

    def evidence(settings):
        variance, temperature, alpha = settings
        post = posterior.gibbs(
            expanded, prior_variance=variance, temperature=temperature, alpha=alpha
        )
        return posterior.log_evidence(post)

    def truth(settings):
        named = zip(("prior_variance", "temperature", "alpha"), settings, strict=True)
        diagonal = np.diag(np.diag(energy.hessian)) if structure == "diagonal" else None
        return weight_space.solved(
            energy, move=True, approximate=diagonal, **dict(named)
        ).log_evidence

    most = 0.99 if structure == "diagonal" else 1.0  # conjugate gradients have no slope at 1
    settings = np.array([[0.5, 0.7, 0.4], [2.0, 1.5, most], [-1.0, 1.0, 0.5]])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(evidence)))(settings)
    assert np.isnan(values[2])
    for setting, value, slope in zip(settings[:2], values, slopes, strict=False):
        assert_allclose(value, truth(setting))
        assert_gradient_matches_differences(truth, setting, gradient=lambda _, s=slope: [s])


@pytest.mark.slow
def test_drawn_outputs_are_the_linearised_network_at_the_drawn_weights():
    post = posterior.gibbs(curvature("kronecker"), prior_mean=PRIOR_MEAN, **SETTING)
    drawn = np.asarray(posterior.sample_outputs(KEY, post, NEW[:4], 4001)).reshape(4001, -1)
    covariance = np.reshape(posterior.joint_covariance(post, NEW[:4]), (12, 12))
    white = np.linalg.solve(
        np.linalg.cholesky(covariance), (drawn - np.ravel(posterior.predict(post, NEW).mean[:4])).T
    )
    assert abs(white.mean(axis=1)).max() < 4 / np.sqrt(4001)
    assert abs(np.cov(white) - np.eye(12)).max() < 5 / np.sqrt(4001)
    # The same key gives the same functions, at other inputs and in their moments.
    assert_allclose(posterior.sample_outputs(KEY, post, NEW[2:3], 4001)[:, 0], drawn[:, 6:9])
    found = posterior.predict_by_sampling(KEY, post, NEW[:4], draws=4001, linearized=True)
    assert_allclose(found.variance.ravel(), drawn.var(axis=0, ddof=1))


@pytest.mark.slow
def test_the_mean_by_conjugate_gradients_has_the_exact_derivative():
    def slope(structure):
        def mean(variance):
            post = posterior.gibbs(
                curvature(structure), prior_mean=PRIOR_MEAN, prior_variance=variance
            )
            return post.mean["params"]["Dense_1"]["bias"].sum()

        return jax.grad(mean)(0.3)

    assert_allclose(slope("diagonal"), slope("dense"), rtol=1e-6)


def test_the_plain_network_is_a_point():
    post = posterior.plain(curvature("dense"))
    prediction = posterior.predict(post, NEW)
    assert_allclose(prediction.probabilities, special.softmax(expansion()[1][0], axis=1))
    assert not prediction.variance.any()
    assert (posterior.kl_by_scale(post) == np.inf).all()


def test_the_inverse_by_halves(monkeypatch):
    monkeypatch.setattr(_data_space, "_SMALLEST_SPLIT", 2)
    root = np.tril(waves(7, 7, start=0)) + 3 * np.eye(7)
    assert_allclose(jax.jit(_data_space._inverse)(root), np.linalg.inv(root.T @ root))
