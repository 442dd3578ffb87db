"""Streams, pytrees, outputs at several positions, and targets that do not count."""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import weight_space
from jaxgibbs import datasets, flow, networks, posterior
from support import KEY, NET, TEST, TRAIN

X, Y = TRAIN
RNG = np.random.default_rng(0)
TOKENS, TAGS = RNG.integers(5, size=(30, 4)), RNG.integers(3, size=(30, 4))
LENGTHS = np.repeat([4, 2], 15)
MASK = np.arange(4)[None] < LENGTHS[:, None]
PADDED = {"tokens": TOKENS, "mask": MASK}, np.where(MASK, TAGS, -100)


class Tagger(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        x = nn.Embed(5, 3)(inputs["tokens"]) * inputs["mask"][..., None]
        return nn.Dense(3)(nn.tanh(nn.Dense(2)(x + x.sum(axis=1, keepdims=True))))


TAGGER = networks.from_linen(Tagger())


@functools.cache
def weights(net=TAGGER):
    return net.init(KEY, PADDED[0] if net is TAGGER else X)


def cut(rows, length):
    return jax.tree.map(lambda leaf: leaf[rows, :length], PADDED)


def in_batches(size):
    return datasets.batches([(X[at : at + size], Y[at : at + size]) for at in range(0, 50, size)])


def summary(post, x):
    found = posterior.predict(post, x, link="probit")
    return np.hstack([posterior.log_evidence(post), found.mean.ravel(), found.variance.ravel()])


@functools.cache
def tagged(structure):
    return posterior.gauss_newton(TAGGER, weights(), PADDED, structure=structure, ignore_label=-100)


def test_a_tagger_is_the_exact_posterior_of_its_kept_positions_at_any_length():
    post = posterior.gibbs(tagged("dense"), prior_mean=weights(), prior_variance=0.1)
    outputs, jacobian = weight_space.linearized(TAGGER, weights(), PADDED[0], post.groups)
    p, rows = (
        special.softmax(outputs.reshape(30, 4, 3)[MASK], axis=1),
        jacobian.reshape(30, 4, 3, -1)[MASK],
    )
    hessian = np.einsum("iap,iab,ibq->pq", rows, p[:, :, None] * (np.eye(3) - p[:, None]), rows)
    covariance = np.linalg.inv(hessian + np.eye(len(hessian)) / 0.1)
    step = covariance @ np.einsum("iap,ia->p", rows, np.eye(3)[TAGS[MASK]] - p)

    longer = {"tokens": RNG.integers(5, size=(2, 7)), "mask": np.ones((2, 7), bool)}
    outputs, jacobian = weight_space.linearized(TAGGER, weights(), longer, post.groups)
    found = posterior.predict(post, longer)
    assert found.probabilities.shape == (2, 7, 3)
    assert_allclose(found.mean.reshape(2, -1), outputs + jacobian @ step, atol=1e-4)
    assert_allclose(found.variance.reshape(2, -1), (jacobian @ covariance * jacobian).sum(-1), 1e-3)


@pytest.mark.parametrize(
    "structure",
    ["kronecker", "dense", "kernel"],
)
@pytest.mark.slow
def test_a_stream_of_two_lengths_is_the_padded_array(structure):
    stream = datasets.batches([cut(slice(7), 4), cut(slice(7, 15), 4), cut(slice(15, 30), 2)])
    streamed = posterior.gauss_newton(TAGGER, weights(), stream, structure=structure)
    one_token = cut(slice(3), 1)[0]
    found = [summary(posterior.laplace(each), one_token) for each in (streamed, tagged(structure))]
    assert_allclose(*found, rtol=2e-3)


@pytest.mark.parametrize("structure", ["dense", "kronecker"])
@pytest.mark.slow
def test_gibbs_on_a_stream_is_gibbs_on_its_arrays(structure):
    fit = functools.partial(posterior.gauss_newton, NET, weights(NET), structure=structure)
    curvatures = fit(in_batches(10), batch_size=25), fit(TRAIN)
    found = [summary(posterior.gibbs(each, prior_variance=0.1), TEST[0]) for each in curvatures]
    assert_allclose(*found, rtol=2e-3, atol=1e-3)


@pytest.mark.slow
def test_an_ignored_example_is_as_if_it_were_not_there():
    fit = functools.partial(posterior.gauss_newton, NET, weights(NET), structure="kronecker")
    curvatures = fit(TRAIN, ignore_label=0), fit((X[Y > 0], Y[Y > 0]))
    assert_allclose(*(summary(posterior.laplace(each), TEST[0]) for each in curvatures), rtol=1e-3)


@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli"])
@pytest.mark.slow
def test_missing_targets_leave_each_output_its_own_examples(likelihood):
    net, y = networks.mlp((2,)), np.where(RNG.random((50, 2)) < 0.3, -9, X[:, :2] > 0)
    variables = jax.tree.map(np.zeros_like, net.init(KEY, X))
    options = {"likelihood": likelihood, "ignore_label": -9, "structure": "diagonal"}
    post = posterior.gibbs(posterior.gauss_newton(net, variables, (X, y), **options))
    bend, start = (1, 0) if likelihood == "gaussian" else (0.25, 0.5)
    for output, kept in enumerate((y != -9).T):
        a = np.pad(X[kept], [(0, 0), (0, 1)], constant_values=1)
        expected = np.linalg.solve(bend * a.T @ a + np.eye(5), a.T @ (y[kept, output] - start))
        assert_allclose(
            post.mean["params"]["Dense_0"]["kernel"][:, output], expected[:4], atol=2e-3
        )


def test_scores_of_sequences_are_those_of_their_kept_labels():
    p = special.softmax(RNG.normal(size=(30, 4, 3)), axis=-1)
    found = posterior.scores(p, PADDED[1], ignore_label=-100)
    assert_allclose(found, posterior.scores(p[MASK], TAGS[MASK]), rtol=1e-5)
    assert_allclose(found.nll, -np.log(p[MASK][np.arange(90), TAGS[MASK]]).mean(), rtol=1e-5)
    with pytest.raises(ValueError, match="pass ignore_label=-100"):
        posterior.scores(p, PADDED[1])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:tune stopped")
def test_the_other_calls_take_sequences_and_streams():
    tuned = posterior.tune(
        tagged("kronecker"), datasets.batches([cut(slice(15), 4), cut(slice(15, 30), 4)])
    )
    found = posterior.predict(tuned.posterior, PADDED[0])
    assert tuned.scores == posterior.scores(found, PADDED[1], ignore_label=-100)
    options = {"optimizer": optax.adam(0.1), "epochs": 2, "batch_size": None, "ignore_label": -100}
    posts = [
        posterior.variational(KEY, TAGGER, weights(), data, **options)
        for data in (PADDED, datasets.batches([PADDED]))
    ]
    assert_allclose(*(post.weights for post in posts))
    assert posterior.predict_by_sampling(KEY, posts[0], PADDED[0]).mean.shape == (30, 4, 3)
    with pytest.raises(ValueError, match="one label for each example"):
        posterior.certify(KEY, posts[0], PADDED)


def test_a_table_is_read_by_its_column_names():
    table = pd.DataFrame(X, columns=list("abcd"))
    post = posterior.plain(
        posterior.gauss_newton(NET, weights(NET), (table, Y), structure="diagonal")
    )
    assert_allclose(*(posterior.predict(post, x).mean for x in (table[list("dbca")], X)))


def test_what_is_wrong_with_the_data_is_named():
    fit = functools.partial(posterior.gauss_newton, NET, weights(NET), structure="diagonal")
    with pytest.raises(TypeError, match=r"read several times, use datasets.batches"):
        fit(each for each in [TRAIN])
    with pytest.raises(TypeError, match="list of batches"):
        fit([TRAIN, TRAIN])
    with pytest.raises(ValueError, match="same examples on every pass"):
        posterior.gibbs(fit(datasets.batches(lambda: [(X + RNG.normal(size=X.shape), Y)])))
    with pytest.raises(ValueError, match="can be read only once"):
        fit(datasets.batches(each for each in [TRAIN]))
    with pytest.raises(flow.BatchError, match=r"batch 1 .* has label 3"):
        fit(datasets.batches([TRAIN, (X, Y + 1)]))
    post = posterior.laplace(tagged("dense"))
    with pytest.raises(ValueError, match=r"each training example had shape \{'mask'"):
        posterior.predict(post, {"tokens": TOKENS})
    with pytest.raises(ValueError, match="need one shape"):
        posterior.tune(tagged("dense"), datasets.batches([PADDED, cut(slice(3), 2)]))
    stray = {"tokens": TOKENS + 1, "mask": MASK}, PADDED[1]
    with pytest.raises(ValueError, match="token outside its table"):
        posterior.gauss_newton(
            TAGGER, weights(), datasets.batches([PADDED, stray]), ignore_label=-100
        )


@pytest.mark.slow
def test_a_regression_whose_outputs_are_sequences_of_several_lengths():
    net = networks.from_linen(nn.Sequential([nn.Dense(1), lambda x: x[..., 0]]))
    y, variables = X[:, 0] + X[:, 1] ** 2, net.init(KEY, X)
    stream = datasets.batches(
        [
            (X[:30].reshape(10, 3, 4), y[:30].reshape(10, 3)),
            (X[30:].reshape(10, 2, 4), y[30:].reshape(10, 2)),
        ]
    )
    found = [
        posterior.tune(
            posterior.gauss_newton(net, variables, data, likelihood="gaussian")
        ).posterior
        for data in (stream, (X, y))
    ]
    assert_allclose(
        *(summary(post, X[:2, None] if post is found[0] else X[:2]) for post in found), rtol=1e-3
    )
