"""Networks and inputs whose numbers would look plausible and be wrong."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import special

from jaxgibbs import flow, information, networks, posterior
from support import KEY, TRAIN, blobs, compact

X, Y = TRAIN
KERNEL = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
VARIABLES = {"params": {"kernel": KERNEL, "shares": np.full(2, 0.5, np.float32)}}
TRAINING = {"optimizer": optax.sgd(0.1), "epochs": 1, "batch_size": None}


def ending_in(head):
    def apply(variables, x):
        return networks.Layers(logits=head(x @ variables["params"]["kernel"], variables["params"]))

    return networks.Network(lambda key, x: VARIABLES, apply)


def normalized(weights):
    return weights / weights.sum(axis=1, keepdims=True)


PROBABILITIES = {
    "softmax": lambda z, _: nn.softmax(z.astype("bfloat16")),
    "sigmoid": lambda z, _: nn.sigmoid(z),
    "clipped": lambda z, _: jnp.clip(nn.softmax(z), 1e-7, 1),
    "averaged": lambda z, _: (nn.softmax(z) + nn.softmax(-2 * z)) / 2,
    "by hand": lambda z, _: normalized(jnp.exp(30 * z)),
    "by tanh": lambda z, _: (1 + jnp.tanh(z)) / 2,
    "free mixture": lambda z, p: p["shares"][0] * nn.softmax(z) + p["shares"][1] * nn.softmax(-z),
    "beside zeros": lambda z, _: nn.sigmoid(z) * jnp.arange(3.0)[None] / 2,
}


@pytest.mark.parametrize("head", PROBABILITIES.values(), ids=PROBABILITIES)
def test_probabilities_are_not_taken_for_logits(head):
    with pytest.raises(ValueError, match=r"are probabilities.* need logits"):
        flow.measure(ending_in(head), VARIABLES, TRAIN)


def test_a_learned_mixture_of_probabilities_is_found_before_training_too():
    def call(self, x):
        transitions = self.param("transitions", lambda key: 0.85 * jnp.eye(3) + 0.05)
        return nn.softmax(nn.Dense(3)(x)) @ transitions

    net = networks.from_linen(compact(call))
    with pytest.raises(ValueError, match="are probabilities"):
        flow.measure(net, net.init(KEY, X), TRAIN)
    with pytest.raises(ValueError, match="are probabilities"):
        flow.sweep(KEY, net, TRAIN, **TRAINING)


def test_no_other_door_lets_probabilities_in_but_a_regression_may_end_in_them():
    net, groups = ending_in(PROBABILITIES["sigmoid"]), ["kernel"]
    with pytest.raises(ValueError, match="are probabilities"):
        flow.sweep(KEY, net, TRAIN, **TRAINING)
    with pytest.raises(ValueError, match="are probabilities"):
        posterior.gauss_newton(net, VARIABLES, TRAIN, groups=groups)
    assert np.isnan(jax.jit(lambda v: flow.measure(net, v, TRAIN).loss)(VARIABLES))
    traced = jax.jit(lambda v: posterior.gauss_newton(net, v, TRAIN, groups=groups))(VARIABLES)
    with pytest.raises(ValueError, match="no valid posterior"):
        posterior.predict(posterior.plain(traced), X)

    model = compact(lambda self, x: nn.softmax(nn.Dense(3)(x)))
    variables = model.init(KEY, X)
    curvature = posterior.gauss_newton(
        networks.from_linen(model), variables, (X, np.eye(3)[Y]), likelihood="gaussian"
    )
    found = posterior.predict(posterior.laplace(curvature), X).mean
    assert_allclose(found, model.apply(variables, X), atol=1e-3)


@pytest.mark.parametrize(
    "head", [lambda z: nn.relu(z) / 20, nn.log_softmax, jnp.tanh, lambda z: 0 * z]
)
def test_logits_that_are_small_or_bounded_pass(head):
    found = flow.measure(ending_in(lambda z, _: head(z)), VARIABLES, TRAIN)
    log_probs = special.log_softmax(np.asarray(head(X @ KERNEL), float), axis=1)
    assert_allclose(found.loss, -log_probs[np.arange(50), Y].mean(), rtol=1e-3)


@pytest.mark.parametrize(("head", "argument"), [(nn.sigmoid, "p"), (jnp.ravel, "z")])
@pytest.mark.newest
def test_the_advice_for_one_output_gives_the_true_loss(head, argument):
    model, y = compact(lambda self, x: head(nn.Dense(1, use_bias=False)(x))), Y % 2
    variables = {"params": {"Dense_0": {"kernel": KERNEL[:, :1]}}}
    for call in (flow.measure, posterior.gauss_newton):
        with pytest.raises(ValueError, match="one output") as refusal:
            call(networks.from_linen(model), variables, (X, y))
        advice = re.search(rf"logits=(lambda {argument}: .*?\))\.( |$)", str(refusal.value))[1]
    found = flow.measure(networks.from_linen(model, logits=eval(advice)), variables, (X, y))
    expected = -special.log_expit((2 * y - 1) * (X @ KERNEL[:, 0])).mean()
    assert_allclose(found.loss, expected, rtol=2e-3)


def mixing(mix):
    def apply(variables, x):
        hidden = jax.vmap(mix, 1, 1)(x)
        return networks.Layers(hidden=hidden, logits=hidden @ variables["params"])

    # The logits alone would hide it.
    return networks.Network(lambda key, x: {"params": jnp.zeros((4, 3))}, apply)


MIXES = {
    "norm": lambda h: (h - h.mean()) / h.std(),
    "faint": lambda h: h - 0.004 * h.mean(),
    "offset": lambda h: h - 0.04 * h.mean() + 1e4,
    "half precision": lambda h: (h + 0.04 * jnp.roll(h, 2)).astype("bfloat16"),
    "position": lambda h: h + 0.01 * jnp.arange(len(h), dtype=h.dtype),
}


@pytest.mark.parametrize("mix", MIXES.values(), ids=MIXES)
def test_a_network_that_mixes_examples_is_refused_where_chunks_would_change_it(mix):
    net = mixing(mix)
    with pytest.raises(ValueError, match="depends on the others in its batch"):
        flow.measure(net, net.init(KEY, X), blobs(600))


def test_mixing_is_found_where_one_rare_example_decides_it():
    net, (x, y) = mixing(lambda h: h / h.max()), blobs(600)
    x = x.clip(max=0.1)
    x[7] = 4
    with pytest.raises(ValueError, match="depends on the others in its batch"):
        flow.measure(net, net.init(KEY, X), (x, y))


@pytest.mark.newest
def test_mixing_is_refused_in_any_split_and_under_a_trace_and_is_measured_in_a_small_split():
    net, (x, y) = mixing(MIXES["norm"]), blobs(600)
    variables = net.init(KEY, X)
    with pytest.raises(ValueError, match="depends on the others in its batch"):
        flow.sweep(KEY, net, TRAIN, **TRAINING, splits={"test": (x, y)})
    assert np.isnan(jax.jit(lambda x: flow.measure(net, variables, (x, y)))(x).i_x).all()
    whole = information.gibbs(net.apply(variables, x[:512])["hidden"], y[:512]).i_x
    assert_allclose(flow.measure(net, variables, (x[:512], y[:512])).i_x[0, 0], whole, atol=1e-5)


@pytest.mark.parametrize("start", [0.0, 1e-6])
def test_mixing_is_found_behind_weights_that_start_near_zero(start):
    def apply(variables, x):
        return networks.Layers(logits=x + variables["params"] * (x - x.mean(0, keepdims=True)))

    net = networks.Network(lambda key, x: {"params": jnp.full((), start)}, apply)
    with pytest.raises(ValueError, match="depends on the others in its batch"):
        flow.run(KEY, net, blobs(600), **TRAINING)


def test_rounding_is_not_taken_for_mixing():
    def call(self, x):
        steadied = normalized(jnp.exp(x - x.max()))
        self.sow("intermediates", "steadied", steadied)
        return nn.Dense(3)(nn.gelu(nn.Dense(40, dtype="bfloat16")(x)) + steadied[:, :1])

    net = networks.from_linen(compact(call))
    assert not flow.measure(net, net.init(KEY, X), blobs(600)).diverged


class Cell(nn.Module):
    @nn.compact
    def __call__(self, state, token):
        return jnp.tanh(state + nn.Embed(10, 3)(token)), None


def table(module):
    return module.param("table", nn.initializers.normal(1.0), (10, 3))


def recurrent(self, x):
    cell = nn.scan(Cell, variable_broadcast="params", split_rngs={"params": False}, in_axes=1)
    return cell()(jnp.zeros((len(x), 3)), x)[0]


LOOKUPS = {
    "embed": lambda self, x: nn.Embed(10, 3)(x).sum(1),
    "index": lambda self, x: table(self)[x].sum(1),
    "float column": lambda self, x: nn.Embed(10, 3)(x.astype(float)[:, 1].astype(int)),
    "scan": recurrent,
}
TOKENS, LABELS = np.array([[1, 2], [0, 9]]), np.arange(2)


@pytest.mark.parametrize("call", LOOKUPS.values(), ids=LOOKUPS)
@pytest.mark.newest
def test_a_token_outside_its_table_is_named(call):
    net = networks.from_linen(compact(call))
    variables = net.init(KEY, TOKENS)
    assert not flow.measure(net, variables, (TOKENS, LABELS)).diverged
    for stray in (10, -1):
        with pytest.raises(ValueError, match=f"token outside.* row {stray} .* 0 to 9"):
            flow.measure(net, variables, (np.where(TOKENS == 9, stray, TOKENS), LABELS))


def test_a_sequence_longer_than_its_table_of_positions_is_named():
    def call(self, x):
        positions = table(self)
        return (
            x[:, :3] + (positions[jnp.arange(x.shape[1])] + positions[np.array([-1])]).sum(0)[None]
        )

    net = networks.from_linen(compact(call))
    variables = net.init(KEY, X)
    assert not flow.measure(net, variables, TRAIN).diverged
    with pytest.raises(ValueError, match=r"row 11 .* 0 to 9.* too long"):
        flow.measure(net, variables, (np.tile(X, 3), Y))


def test_a_stray_token_is_found_in_every_split_and_by_posteriors():
    net = networks.from_linen(compact(LOOKUPS["index"]))
    variables, good, bad = net.init(KEY, TOKENS), (TOKENS, LABELS), (TOKENS + 1, LABELS)
    post = posterior.laplace(posterior.gauss_newton(net, variables, good))
    sweep = functools.partial(flow.sweep, KEY, net, **TRAINING)
    for whose, call in [
        ("The test", lambda: sweep(good, splits={"train": good, "test": bad})),
        ("The training", lambda: sweep(bad, splits={"test": good})),
        ("The train", lambda: posterior.gauss_newton(net, variables, bad)),
        ("The", lambda: posterior.predict(post, bad[0])),
        ("The", lambda: posterior.predict_by_sampling(KEY, post, bad[0])),
        ("The", lambda: posterior.certify(KEY, post, bad, draws=2)),
    ]:
        with pytest.raises(ValueError, match=f"{whose} inputs hold a token outside"):
            call()
    assert np.isnan(jax.jit(lambda x: flow.measure(net, variables, (x, LABELS)).loss)(bad[0]))


def test_a_model_that_handles_stray_tokens_itself_passes():
    def call(self, x):
        rows = table(self)
        handled = jnp.take(rows, x, 0, mode="clip") + jnp.take(rows, x, 0, fill_value=0)
        return (handled + rows[jnp.where((x < 0) | (x > 9), 0, x)]).sum(1)

    net, tokens = networks.from_linen(compact(call)), np.array([[-1, 2], [0, 99]])
    assert not flow.measure(net, net.init(KEY, tokens), (tokens, LABELS)).diverged
