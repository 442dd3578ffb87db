import functools
import math
from collections import OrderedDict

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from jaxgibbs import bounds, flow, networks, posterior
from support import IMAGES, KEY

# The sign of w'x, for labels -1 and 1 with x ~ N(label * SIGNAL, I).
NET = networks.Network(
    None, lambda v, x: OrderedDict(logits=jnp.outer(x @ v["params"]["w"], jnp.arange(2.0)))
)
DECAYING = optax.adam(optax.cosine_decay_schedule(0.05, 1000))
SIGNAL, EXAMPLES = np.array([1.0, 0.0]), 200


def draw_examples(rng, *shape):
    y = rng.integers(2, size=shape)
    return np.float32(rng.normal(size=(*shape, 2)) + (2 * y[..., None] - 1) * SIGNAL), y


DATA = draw_examples(np.random.default_rng(0), EXAMPLES)


def fit(data, **settings):
    start = {"params": {"w": np.zeros(2, np.float32)}}
    return posterior.gibbs(
        posterior.gauss_newton(NET, start, data, groups="w", structure="diagonal"), **settings
    )


def on_bound(data):
    start = {"params": {"w": np.zeros(2, np.float32)}}
    training = {"optimizer": DECAYING, "epochs": 1000, "batch_size": None}
    return posterior.variational(KEY, NET, start, data, **training, objective="bound", groups="w")


def moments(post):
    """Of the two weights, which are independent."""
    prediction = posterior.predict(post, np.eye(2, dtype=np.float32))
    return prediction.mean[:, 1], prediction.variance[:, 1]


def true_risk(post):
    nodes, weights = np.polynomial.hermite_e.hermegauss(15)
    mean, variance = map(np.asarray, moments(post))
    first, second = (mean[k] + np.sqrt(variance[k]) * nodes for k in (0, 1))
    by_weights = special.ndtr(-first[:, None] / np.hypot.outer(first, second))
    return by_weights @ weights @ weights / weights.sum() ** 2


def test_the_error_is_the_mean_over_draws_and_the_bound_pays_for_everything():
    post, (x, y) = fit(DATA, temperature=20.0), DATA
    mean, variance = map(np.asarray, moments(post))
    right = special.ndtr((2 * y - 1) * (x @ mean) / np.sqrt(x**2 @ variance))
    for per_draw in (None, 1):
        found = posterior.certify(KEY, post, DATA, draws=10_001, examples_per_draw=per_draw)
        assert_allclose(found.error, 1 - right.mean(), atol=4 * math.sqrt(0.25 / 10_001))
    assert_allclose(found.kl, (variance + mean**2 - 1 - np.log(variance)).sum() / 2, rtol=1e-5)
    bare = bounds.pac_bayes_kl(found.error, found.kl + math.log(2), EXAMPLES, draws=10_001)
    assert bare < found.bound < bare + 1e-4
    printed = float(str(found).split("at most ")[1].split(",")[0])
    assert found.bound <= printed < found.bound + 1e-4
    assert "at least 1 - 0.05," in str(found)

    sampled = posterior.predict_by_sampling(KEY, post, x, draws=10_001).probabilities[0, 1]
    logit = stats.norm(x[0] @ mean, np.sqrt(x[0] ** 2 @ variance))
    assert_allclose(sampled, logit.expect(special.expit), atol=4 * math.sqrt(0.25 / 10_001))


@pytest.mark.parametrize("fitted", [fit, pytest.param(on_bound, marks=pytest.mark.slow)])
def test_it_holds_where_the_true_risk_is_known(fitted):
    def certified(seed):
        data = draw_examples(np.random.default_rng(seed), EXAMPLES)
        post, options = fitted(data), {"draws": 10_001, "examples_per_draw": 1, "delta": 0.2}
        found = posterior.certify(jax.random.key(seed), post, data, **options)
        return found.bound, found.error, true_risk(post)

    bound, error, risk = map(np.array, zip(*map(certified, range(60)), strict=True))
    assert (risk > error).mean() > 0.4  # so the training error alone is no bound
    assert (risk > bound).mean() <= 0.2
    assert np.median(bound - risk) < 0.25


def test_training_on_the_bound_comes_near_the_least_bound():
    x, y = np.float64(DATA[0]), DATA[1]

    def bound(mean, variance):
        error = special.ndtr((1 - 2 * y) * (x @ mean) / np.sqrt(x**2 @ variance)).mean()
        kl = (variance + mean**2 - 1 - np.log(variance)).sum() / 2
        budget = (kl + math.log(2 * math.sqrt(EXAMPLES) / 0.05)) / EXAMPLES
        pair = [error, 1 - error]
        return optimize.brentq(lambda p: stats.entropy(pair, [p, 1 - p]) - budget, error, 1 - 1e-12)

    least = optimize.minimize(lambda p: bound(p[:2], np.exp(p[2:])), [1.0, 0, 0, 0]).fun
    assert least <= bound(*map(np.float64, moments(on_bound(DATA)))) < least + 0.003
    assert bound(*map(np.float64, moments(fit(DATA)))) > least + 0.01


class Mixed(nn.Module):
    @nn.compact
    def __call__(self, x):
        h = nn.LayerNorm()(nn.Conv(3, (2, 2))(x)).reshape(len(x), -1)
        tied = nn.Dense(12)
        return nn.Dense(3, use_bias=False)(tied(nn.tanh(tied(h))) + nn.Dense(12)(h))


@pytest.mark.parametrize(
    ("shared", "structure"),
    [
        (False, "kronecker"),
        pytest.param(True, "kronecker", marks=[pytest.mark.slow, pytest.mark.newest]),
        pytest.param(False, "diagonal", marks=pytest.mark.slow),
    ],
)
def test_noise_at_the_units_gives_the_error_of_drawn_weights(shared, structure):
    net, draws = networks.from_linen(Mixed()) if shared else networks.mlp((6, 3)), 20_000
    variables = net.init(KEY, IMAGES)
    # The labels are the mean network's own, so that every error comes from the noise.
    y = net.apply(variables, IMAGES)["logits"].argmax(axis=1)
    curvature = posterior.gauss_newton(net, variables, (IMAGES, y), structure=structure)
    post = posterior.laplace(curvature, prior_variance=0.3)
    drawn = jax.vmap(net.apply, in_axes=(0, None))(posterior.sample(KEY, post, draws), IMAGES)
    errors = (drawn["logits"].argmax(axis=2) != y[None]).mean(axis=1)
    assert 0.1 < errors.mean() < 0.6
    for options in [{}, {"draws": 30_000, "examples_per_draw": 2}]:
        found = posterior.certify(KEY, post, (IMAGES, y), **options)
        spread = math.sqrt(errors.var() / draws + 0.25 / found.draws)
        assert_allclose(found.error, errors.mean(), atol=4 * spread)


@pytest.mark.parametrize(
    "logit",
    [lambda w, x: (1j * x @ w["a"]).imag, lambda w, x: x[:, 0] * (w["a"] @ w["b"] + 0.2)],
    ids=["complex inputs", "a product of weights"],
)
def test_weights_are_drawn_where_the_units_noise_is_not_gaussian(logit):
    net = networks.Network(
        None, lambda v, x: OrderedDict(logits=jnp.outer(logit(v["params"], x), jnp.arange(2.0)))
    )
    start = {"params": dict.fromkeys("ab", np.float32([0.2, 0]))}
    options = {"optimizer": DECAYING, "epochs": 0, "batch_size": None, "initial_variance": 1.0}
    post = posterior.variational(KEY, net, start, DATA, **options, groups=[("a", "b")])
    drawn = jax.vmap(net.apply, in_axes=(0, None))(posterior.sample(KEY, post, 20_000), DATA[0])
    error = (drawn["logits"].argmax(axis=2) != DATA[1][None]).mean()
    found = posterior.certify(KEY, post, DATA, draws=20_000, examples_per_draw=1)
    assert_allclose(found.error, error, atol=4 * math.sqrt(2 * 0.25 / 20_000))


def test_the_estimates_of_all_candidate_priors_hold_at_once():
    found = posterior.certify(KEY, fit(DATA), DATA, draws=10_001, priors=1000)
    kl = found.kl + math.log(2)
    bare = bounds.pac_bayes_kl(found.error, kl, EXAMPLES, delta=0.05 / 1000, draws=10_001)
    assert bare < found.bound < bare + 1e-4


def test_training_on_the_bound_needs_batches():
    options = {"optimizer": DECAYING, "epochs": 1, "objective": "bound", "groups": "w"}
    with pytest.raises(ValueError, match="batches of 2 examples"):
        posterior.variational(
            KEY, NET, {"params": {"w": np.ones(2)}}, DATA, **options, batch_size=1
        )


@pytest.mark.slow
def test_coin_flips_cannot_be_certified_through_frozen_layers():
    rng, net = np.random.default_rng(0), networks.mlp((100, 2))
    data = np.float32(rng.normal(size=(1000, 100))), rng.integers(2, size=1000)
    options = {"optimizer": optax.adam(0.01), "epochs": 100, "batch_size": None}
    variables, _ = flow.run(KEY, net, data, layers=["logits"], measure_at=[0], **options)
    expand = functools.partial(posterior.gauss_newton, net, variables, data, structure="diagonal")
    last_layer = posterior.laplace(expand(groups="Dense_1"), prior_variance=0.03)
    with pytest.raises(ValueError, match=r"params/Dense_0/kernel.*independent_prior=True"):
        posterior.certify(KEY, last_layer, data)
    # The true error is 0.5. Only a false declaration gets below it, and new examples do not.
    certify = functools.partial(posterior.certify, KEY, draws=100, independent_prior=True)
    assert certify(last_layer, data).bound < 0.4
    assert certify(last_layer, (np.float32(rng.normal(size=(1000, 100))), data[1])).bound > 0.5
    whole = posterior.laplace(expand(), prior_variance=0.03, temperature=0.01)
    honest = posterior.certify(KEY, whole, data, draws=100)
    assert honest.error < 0.2
    assert honest.bound > 0.5


@pytest.mark.newest
def test_a_prior_mean_statistics_and_captured_weights_need_the_declaration():
    weights = {"w": np.ones(2, np.float32)}
    with pytest.raises(ValueError, match="the given prior_mean"):
        posterior.certify(KEY, fit(DATA, prior_mean=weights), DATA)

    def certify(apply, **others):
        net, variables = networks.Network(None, apply), {"params": weights, **others}
        curvature = posterior.gauss_newton(net, variables, DATA, groups="w")
        return posterior.certify(KEY, posterior.plain(curvature), DATA)

    pair = np.float32([[2, 3]])
    with pytest.raises(ValueError, match="includes stats"):
        jax.eval_shape(lambda: certify(lambda v, x: NET.apply(v, x - v["stats"]), stats=pair))
    for features in [
        lambda x: x * pair,
        lambda x: x * pair.astype(np.int8),
        lambda x: jax.lax.map(jax.jit(lambda row: row * pair[0]), x),
    ]:
        with pytest.raises(ValueError, match="inside the network"):
            jax.eval_shape(lambda f=features: certify(lambda v, x: NET.apply(v, f(x))))


def test_any_prior_variance_is_paid_for():
    def cost(variance, **options):
        post = fit(DATA, prior_variance=variance)
        return posterior.certify(KEY, post, DATA, draws=10_001, **options).prior_cost

    assert cost(1.0) < cost(0.03) == cost(200.0) < cost(0.031) < cost(10**-1.5)
    assert_allclose(cost(0.03, priors=40), cost(0.03) + math.log(40))
    # A union bound needs the weights of all choices to add up to 1 at most. Float32 has 77 decades.
    examples = [0.3, 0.31, 0.312, 0.3123, 0.31234, 0.312345]
    shared = sum(77 * 9 * 10**k * math.exp(-cost(v)) for k, v in enumerate(examples))
    assert math.exp(-cost(1.0)) + 2 * shared <= 1
