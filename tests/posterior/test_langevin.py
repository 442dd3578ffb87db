"""The sampled posterior against closed forms and NUTS."""

from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxgibbs import networks, posterior
from support import KEY, NET, TRAIN, reference_layers

pytestmark = pytest.mark.filterwarnings("ignore:The chains have not mixed")
RNG = np.random.default_rng(0)
X = RNG.uniform(-2, 2, size=(42, 1)).astype(np.float32)
Y = np.sin(2 * X) + 0.3 * RNG.normal(size=X.shape)
NEW = np.linspace(-2.5, 2.5, 6)[:, None]
REGRESSION = {"likelihood": "gaussian", "noise_variance": 0.09}
# Linear in its two scales, so that its Gaussian posterior is exact.
LINE = networks.Network(
    lambda key, x: {"params": {"a": jnp.zeros(1), "b": jnp.zeros(1)}},
    lambda v, x: OrderedDict(logits=v["params"]["a"][None] * (x + 1) + v["params"]["b"][None]),
)


def test_the_log_density_is_the_tempered_likelihood_times_the_prior():
    variables = NET.init(KEY, TRAIN[0])
    density = posterior.log_density(NET, variables, TRAIN, prior_variance=0.5, temperature=2.0)

    def truth(vector):
        logits = reference_layers(density.variables(vector), TRAIN[0])[-1]
        losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(50), TRAIN[1]]
        return stats.norm.logpdf(vector, scale=0.5**0.5).sum() - losses.sum() / 2

    start, other = density.start, density.start + 0.3
    np.testing.assert_allclose(
        density(other) - density(start), truth(other) - truth(start), rtol=1e-5
    )
    jax.tree.map(np.testing.assert_array_equal, density.variables(start), variables)
    with pytest.raises(ValueError, match="a vector of 93 weights"):
        density(variables)


@pytest.mark.slow
def test_minibatches_give_the_exact_posterior_of_a_linear_model_and_the_rest_is_refused(tmp_path):
    variables, model = LINE.init(KEY, X), {**REGRESSION, "groups": ("a", "b")}
    curvature = posterior.gauss_newton(LINE, variables, (X, Y), **model)
    # The last batch of each epoch has two examples.
    run = {"epochs": 3000, "batch_size": 10, "chains": 64}
    for alpha in (0.0, 0.7):
        prior = {"prior_variance": 0.01, "temperature": 2.0, "alpha": alpha}
        prior["prior_mean"] = {"a": np.ones(1), "b": np.zeros(1)}
        post = posterior.langevin(KEY, LINE, variables, (X, Y), **model, **prior, **run)
        found = posterior.predict_by_sampling(KEY, post, NEW, draws=4000)
        exact = posterior.predict(posterior.gibbs(curvature, **prior), NEW)
        assert (abs(found.mean - exact.mean) < 0.15 * exact.variance**0.5).all()
        np.testing.assert_allclose(found.variance, exact.variance, rtol=0.15)
    a, b = np.asarray(post.chains.draws[0, 0])
    squares = np.square(a * (X + 1) + b - Y).sum()
    np.testing.assert_allclose(post.chains.energies[0, 0], squares / 0.18, rtol=1e-5)
    assert abs(post.chains.temperature_errors).max() < 0.1
    assert posterior.sample(KEY, post, 3)["params"]["a"].shape == (3, 1)
    assert np.isfinite(posterior.scores(found, np.sin(2 * NEW)).nll)
    for refused in [
        lambda: posterior.certify(KEY, post, (X, Y), draws=10),
        lambda: posterior.predict(post, NEW),
        lambda: posterior.predict_by_sampling(KEY, post, NEW, linearized=True),
        lambda: posterior.log_evidence(post),
        lambda: posterior.save(post, tmp_path / "post.npz"),
    ]:
        with pytest.raises(TypeError, match="from langevin"):
            refused()


@pytest.mark.slow
def test_a_small_network_agrees_with_nuts():
    blackjax = pytest.importorskip("blackjax")
    net = networks.mlp((4, 1), activation=jnp.tanh)
    problem = net, net.init(KEY, X), (X, Y)
    density = posterior.log_density(*problem, **REGRESSION)

    @jax.jit
    def nuts(key):
        kernel = blackjax.nuts(density, 0.015, jnp.ones(13), max_num_doublings=8)

        def step(state, key):
            state, _ = kernel.step(key, state)
            return state, net.apply(density.variables(state.position), NEW)["logits"]

        return jax.lax.scan(step, kernel.init(density.start), jax.random.split(key, 1700))[1][200:]

    outputs = nuts(KEY)
    post = posterior.langevin(
        KEY, *problem, **REGRESSION, epochs=10_000, batch_size=None, chains=32
    )
    found = posterior.predict_by_sampling(KEY, post, NEW, draws=4000)
    assert (abs(found.mean - outputs.mean(axis=0)) < 0.25 * outputs.std(axis=0)).all()
    np.testing.assert_allclose(found.variance**0.5, outputs.std(axis=0), rtol=0.15)
