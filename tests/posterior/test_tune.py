import contextlib
import functools
import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxgibbs
from jaxgibbs import posterior
from jaxgibbs.posterior import _grid_search, _solve
from jaxgibbs.posterior._overshoot import OvershootError
from support import KEY, NET, TEST, TRAIN

X, Y = TRAIN
pytestmark = pytest.mark.filterwarnings("ignore:tune stopped")


def as_classes(p):
    logs = np.log(p, dtype=np.float32)
    return posterior.ClassPrediction(logs, 0 * logs, logs)


def test_class_scores_by_hand():
    p = np.array([[0.9, 0.05, 0.05], [0.02, 0.88, 0.1], [0.2, 0.2, 0.6], [0.3, 0.65, 0.05]])
    y = [0, 2, 2, 1]
    nll, brier = -np.log([0.9, 0.1, 0.6, 0.65]).mean(), ((p - np.eye(3)[y]) ** 2).sum() / 4
    # Of four bins, the third holds 0.6 and 0.65, both right, and the last 0.9 and 0.88, one right.
    expected = nll, brier, (0.375 + 0.39) / 2, 0.75
    assert_allclose(posterior.scores(as_classes(p), y, bins=4), expected, rtol=1e-6)
    curve = [[np.nan, np.nan, 0.625, 0.89], [np.nan, np.nan, 1, 0.5], [0, 0, 0.5, 0.5]]
    assert_allclose(posterior.reliability(as_classes(p), y, bins=4), curve, rtol=1e-6)
    traced = jax.jit(functools.partial(posterior.scores, bins=4))
    assert np.isnan(traced(as_classes(p), np.array([0, 3, 2, 1]))).all()


def test_regression_scores_add_the_noise_and_see_overconfidence():
    y = 2 * stats.norm.ppf((np.arange(1000) + 0.5) / 1000)
    zeros, levels = np.zeros((1000, 1), np.float32), (np.arange(15) + 0.5) / 15
    for variance in (4.0, 1.0):
        prediction = posterior.RegressionPrediction(zeros, zeros + variance - 0.5, np.float32(0.5))
        covered = 2 * stats.norm.cdf(stats.norm.ppf((1 + levels) / 2) * variance**0.5 / 2) - 1
        nll = -stats.norm.logpdf(y, 0, variance**0.5).mean()
        expected = nll, y.std(), abs(covered - levels).mean()
        assert_allclose(posterior.scores(prediction, y), expected, atol=1e-3)
    with pytest.raises(ValueError, match="1000 rows and 999"):
        posterior.scores(prediction, y[1:])


def test_plain_probabilities_are_scored_as_a_prediction_is():
    p = np.array([[0.9, 0.1], [0.3, 0.7], [1.0, 0.0]])
    expected = -np.log([0.9, 0.3, 1]).mean()
    for given in (p, p.tolist(), p[:, 1], p[:, 1:]):
        assert_allclose(posterior.scores(given, [0, 0, 0]), [expected, 1 / 3, 0.8 / 3, 2 / 3], 1e-5)
        assert posterior.scores(given, [0, 0, 1]).nll == np.inf
    several = posterior.scores(p[:2] / 2, [[1, 0], [0, 0]], likelihood="bernoulli")
    assert_allclose(several.nll, -np.log([0.45, 0.95, 0.85, 0.65]).sum() / 2, rtol=1e-5)
    for wrong, message in [(p - 0.2, "If these are logits"), (p / 2, "one sums to 0.5")]:
        with pytest.raises(ValueError, match=message):
            posterior.scores(wrong, [0, 0, 0])


def test_a_mixture_of_classifiers_averages_their_probabilities():
    p = np.random.default_rng(0).dirichlet(np.ones(3), (4, 5))
    logits = np.float32(np.log(p / (1 - p)))
    for stacked in (as_classes(p), posterior.LabelPrediction(logits, 0 * logits + 1, logits)):
        members = [type(stacked)(*each) for each in zip(*stacked, strict=True)]
        for mixed in (posterior.mixture(members), posterior.mixture(stacked, stacked=True)):
            assert_allclose(mixed.probabilities, p.mean(axis=0), rtol=1e-5)
            assert_allclose(mixed.variance, stacked.variance.mean(0) + stacked.mean.var(0), 1e-5)
    with pytest.raises(TypeError, match="stacked=True"):
        posterior.mixture(as_classes(p))  # which could be 4 sequences
    with pytest.raises(ValueError, match="of one kind for the same inputs"):
        posterior.mixture([as_classes(p[0]), as_classes(p[1, :2])])


def test_a_mixture_of_regressions_is_scored_by_its_true_density():
    rng, zeros = np.random.default_rng(0), np.zeros((4000, 2), np.float32)
    members = [
        posterior.RegressionPrediction(zeros + m, zeros + 0.1, s) for m, s in [(-2, 0.15), (2, 0.9)]
    ]
    first = rng.random((4000, 1)) < 0.5
    y = rng.normal(np.where(first, -2, 2), np.where(first, 0.5, 1), (4000, 2))
    mixed = posterior.mixture(members)
    assert_allclose((mixed.variance + mixed.noise_variance), 4 + (0.25 + 1) / 2, rtol=1e-6)
    density = (stats.norm.pdf(y, -2, 0.5).prod(axis=1) + stats.norm.pdf(y, 2, 1).prod(axis=1)) / 2
    found = posterior.scores(mixed, y)
    assert_allclose(found.nll, -np.log(density).mean(), rtol=1e-5)
    assert found.calibration_error < 0.015


@functools.cache
def curvature(gain):
    """Untrained, so a large gain makes it confidently wrong."""
    variables = jax.tree.map(lambda leaf: gain * leaf, NET.init(KEY, X))
    return posterior.gauss_newton(NET, variables, TRAIN, structure="diagonal")


def nll(post, data=TEST):
    return posterior.scores(posterior.predict(post, data[0]), data[1]).nll


@pytest.mark.parametrize("solver", [posterior.laplace, posterior.gibbs])
def test_a_short_grid_gives_what_brute_force_does(solver):
    grids = {"prior_variances": [0.01, 0.1, 1], "temperatures": [0.1, 1, 10], "alphas": [0, 0.7]}
    losses = {}
    for v, t, a in itertools.product(*(map(float, grid) for grid in grids.values())):
        with contextlib.suppress(OvershootError):
            losses[v, t, a] = nll(solver(curvature(4), prior_variance=v, temperature=t, alpha=a))
    tuned = posterior.tune(curvature(4), TEST, solver=solver, **grids)
    post, best = tuned.posterior, min(losses, key=losses.get)
    assert_allclose((post.prior_variance[0], post.temperature, post.alpha), best, rtol=1e-6)
    assert tuned.scores.nll == nll(post) < tuned.plain_scores.nll
    for trial in tuned.trials:
        assert_allclose(trial.loss, losses.get(trial[:3], np.nan), rtol=1e-5)


def test_the_default_search_beats_the_default_settings():
    tuned = posterior.tune(curvature(4), TEST)
    assert tuned.scores.nll < min(nll(posterior.laplace(curvature(4))), tuned.plain_scores.nll)
    assert {trial.alpha for trial in tuned.trials} == {0}


def test_where_every_posterior_is_worse_the_plain_network_is_kept():
    plain = posterior.plain(curvature(1))
    always_right = TEST[0], np.asarray(posterior.predict(plain, TEST[0]).mean).argmax(axis=1)
    tuned = posterior.tune(curvature(1), always_right, prior_variances=1, temperatures=1)
    assert min(trial.loss for trial in tuned.trials) > nll(plain, always_right)
    assert tuned.posterior.temperature == 0
    assert nll(tuned.posterior, always_right) == tuned.scores.nll == nll(plain, always_right)


def test_by_evidence_on_a_grid():
    def evidence(variance):
        return posterior.log_evidence(posterior.laplace(curvature(1), prior_variance=variance))

    grid = 10 ** np.linspace(-6, 3, 19)
    best = max(grid.tolist(), key=evidence)
    tuned = posterior.tune(curvature(1), prior_variances=grid, alphas=[0, 0.5])
    assert_allclose(tuned.posterior.prior_variance, best, rtol=1e-6)
    assert (tuned.posterior.temperature, tuned.posterior.alpha, tuned.scores) == (1, 0, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperatures": [1, 2]}, "Evidence cannot choose among temperatures"),
        ({"prior_variances": [-1, 1]}, "prior_variance must be positive"),
        ({"alphas": [0, 2]}, "alpha must lie"),
        ({"alphas": 1}, "no evidence to compare"),
        ({"alphas": []}, "alphas must be a number or a list"),
    ],
)
def test_wrong_grids(options, message):
    with pytest.raises(ValueError, match=message):
        posterior.tune(curvature(1), **options)


@pytest.mark.parametrize("validation", [None, TEST])
def test_a_refusal_beside_the_best_setting_is_skipped_but_not_in_silence(validation, monkeypatch):
    def solved(curvature, tempered, **options):
        # The second is refused only at the temperature that its ratio's first trial stands in for.
        settings = float(tempered.variances[0]), float(tempered.schedule.temperature)
        if settings[0] / settings[1] > 2**-5 or settings == (2**-4, 2):
            raise jaxgibbs.IllConditionedError("refused")
        return own(curvature, tempered, **options)

    own = _solve.solved
    monkeypatch.setattr(_solve, "solved", solved)
    grids = {
        "prior_variances": 2.0 ** np.arange(-7, 0),
        "temperatures": [1, 2] if validation else 1,
    }
    with pytest.warns(RuntimeWarning, match="the next setting, of prior variance .* was refused"):
        tuned = posterior.tune(curvature(4), validation, **grids)
    assert tuned.at_edge
    assert tuned.posterior.prior_variance[0] / tuned.posterior.temperature == (
        2**-6 if validation else 2**-5
    )


def test_a_dear_search_tries_no_prior_far_beyond_the_best():
    def best_of(trials):
        return trials[0]._replace(loss=1 + np.log10(trials[0].prior_variance) ** 2)

    grids = _grid_search.Grids((10.0 ** np.arange(-8, 19)).tolist(), [1.0], [0.0])
    for dear, widest in [(False, 1e7), (True, 1e4)]:
        trials = _grid_search.search(best_of, grids, dear=dear)
        assert trials[0].prior_variance == 1
        assert max(trial.prior_variance for trial in trials) == widest
