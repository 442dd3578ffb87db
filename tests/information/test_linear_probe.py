import jax
import numpy as np
import pytest
from scipy import optimize, special

from jaxgibbs import information
from jaxgibbs.information import _logistic
from support import KEY

RNG = np.random.default_rng(0)
LABELS = RNG.choice(3, size=1500, p=[0.5, 0.3, 0.2])
NOISE = RNG.normal(size=(1500, 12))
SIGNAL = NOISE + 2 * np.eye(12)[LABELS]


def probe(activations, labels=LABELS):
    return information.linear_probe(activations, labels, key=KEY)


def test_it_comes_just_under_the_classifier_that_knows_the_model():
    shares = np.bincount(LABELS) / 1500
    log_posterior = special.log_softmax(2 * SIGNAL[:, :3] + np.log(shares), axis=1)
    truth = (log_posterior[np.arange(1500), LABELS] - np.log(shares[LABELS])).mean() / np.log(2)
    found = probe(SIGNAL)
    assert truth - 0.03 < found.i_y < truth
    assert abs(found.accuracy - (log_posterior.argmax(axis=1) == LABELS).mean()) < 0.01


def test_units_offsets_and_a_shared_nuisance_hide_nothing():
    plain = probe(SIGNAL).i_y
    np.testing.assert_allclose(probe(SIGNAL * np.logspace(-60, 60, 12)).i_y, plain, atol=1e-3)
    np.testing.assert_allclose(probe(SIGNAL + 1e9).i_y, plain, atol=1e-3)
    drowned = np.column_stack([SIGNAL[:, :11], 0 * LABELS]) + 100 * NOISE[:, 11:]
    np.testing.assert_allclose(probe(drowned).i_y, plain, atol=0.02)


@pytest.mark.parametrize("floor", [-np.inf, 3], ids=["dense", "zero for 95%"])
def test_an_outlier_does_not_hide_its_unit(floor):
    """Each example is held out in one fold, and fitted in the other four."""
    layer = np.column_stack([np.maximum(SIGNAL[:, 1], floor), NOISE[:, 2:], 0 * LABELS])
    plain = probe(layer).i_y
    assert plain > 0.05
    for label, outlier in [(0, 1e5), (1, 1e5), (1, -1e5), (2, 1e30)]:
        spoiled = layer.copy()
        spoiled[np.argmax(label == LABELS), 0] = outlier
        # The example itself may cost log2(1500) / 1500 = 0.007 bits, and as much through the fit.
        np.testing.assert_allclose(probe(spoiled).i_y, plain, atol=0.015)


def test_rare_one_hot_columns_survive_the_clipping_and_an_outlier():
    labels = np.repeat([0, 1, 2], [1484, 4, 12])
    layer = np.eye(12)[labels] * (np.arange(12) > 0)
    entropy = special.entr(np.bincount(labels) / 1500).sum() / np.log(2)
    np.testing.assert_allclose(probe(layer, labels), [entropy, 1], atol=1e-3)
    layer[[1484, -1]] *= 1e5
    np.testing.assert_allclose(probe(layer, labels), [entropy, 1], atol=1e-3)


def test_the_ends_of_its_range():
    entropy = special.entr(np.bincount(LABELS) / 1500).sum() / np.log(2)
    np.testing.assert_allclose(probe(np.eye(12)[LABELS]), [entropy, 1], atol=5e-3)
    np.testing.assert_allclose(probe(0 * NOISE + 0.1), [0, (LABELS == 0).mean()], atol=1e-4)
    assert probe(NOISE).i_y < 0.005


@pytest.mark.slow
@pytest.mark.rounding
def test_wide_noise_scores_nothing_even_with_copies_and_one_unit_is_still_found():
    wide, labels = RNG.normal(size=(300, 600)), LABELS[:300]
    assert probe(wide, labels).i_y < 0.02
    assert probe(wide[:75].repeat(4, axis=0), labels[:75].repeat(4)).i_y < 0.1
    assert probe(wide + np.eye(3)[labels] @ RNG.normal(size=(3, 600)), labels).i_y > 1.4


@pytest.mark.slow
def test_the_path_agrees_with_scipys_optimiser(monkeypatch):
    monkeypatch.setattr(_logistic, "_SETTLED", 1e-7)
    x, folds = SIGNAL[:200, :3] - SIGNAL[:200, :3].mean(axis=0), np.arange(200) % 5
    y, train, index = LABELS[:200], folds != 0, 7
    penalty = _logistic._FIRST_PENALTY * _logistic._PENALTY_RATIO**index

    def losses(flat):
        logits = x @ flat[3:].reshape(3, 3) + flat[:3]
        return -special.log_softmax(logits, axis=1)[np.arange(200), y]

    def objective(flat):
        return losses(flat)[train].mean() + penalty / 2 * flat[3:] @ flat[3:]

    best = optimize.minimize(objective, np.zeros(12)).x
    found, _ = jax.jit(_logistic.held_out_path, static_argnums=3)(x, y, folds, 3)
    mixed = (199 * np.exp(-losses(best)) + (np.bincount(y[train]) / 160)[y]) / 200
    np.testing.assert_allclose(found[0, index], -np.log(mixed[~train]).sum(), rtol=2e-3)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="at least 10 examples, but there are 9"):
        probe(NOISE[:9], LABELS[:9])
    with pytest.raises(ValueError, match="differ in length"):
        probe(NOISE[:20])
    with pytest.raises(ValueError, match="example 3 hold NaN"):
        probe(np.where(np.arange(1500)[:, None] == 3, np.nan, NOISE))
    with pytest.raises(MemoryError, match="fewer examples"):
        information.linear_probe(NOISE, LABELS, num_classes=10**9)
