"""A function that reads a Python value is run as it is now, not as it was first compiled."""

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxgibbs import flow, information, networks, posterior
from support import KEY, NET, TRAIN, small_sweep

PLAIN = networks.Network(NET.init, lambda variables, x: NET.apply(variables, value * x))
value = 1.0


def loss(logits, labels):
    return np.full(len(labels), value, np.float32) + 0 * logits.sum()


def estimator(activations, labels, num_classes):
    return information.Information(*[value + 0 * activations.sum()] * 3)


@pytest.mark.newest
@pytest.mark.parametrize(
    ("options", "read"),
    [
        ({"loss": loss}, lambda found: found.loss),
        ({"estimators": {"mine": estimator}}, lambda found: found.i_x),
        ({"probes": {"mine": lambda *_: value}}, lambda found: found.diagnostics["mine"]),
    ],
)
def test_measuring(options, read, monkeypatch):
    variables = NET.init(KEY, TRAIN[0])
    for now in (2.0, 3.0):
        monkeypatch.setitem(globals(), "value", now)
        assert_allclose(read(flow.measure(NET, variables, TRAIN, **options)), now, rtol=1e-6)


def test_a_plain_network(monkeypatch):
    variables = NET.init(KEY, TRAIN[0])
    for now in (2.0, 3.0):
        monkeypatch.setitem(globals(), "value", now)
        expected = flow.measure(NET, variables, (now * TRAIN[0], TRAIN[1])).loss
        assert_allclose(flow.measure(PLAIN, variables, TRAIN).loss, expected, rtol=1e-5)
        curvature = posterior.gauss_newton(PLAIN, variables, TRAIN, groups=["Dense_2"])
        found = posterior.predict(posterior.plain(curvature), TRAIN[0]).mean
        assert_allclose(found, NET.apply(variables, now * TRAIN[0])["logits"], atol=2e-3)


def test_the_schedule_of_a_variational_posterior(monkeypatch):
    variables, optimizer = NET.init(KEY, TRAIN[0]), optax.sgd(lambda step: value / 100)
    steps = []
    for now in (2.0, 4.0):
        monkeypatch.setitem(globals(), "value", now)
        options = {"optimizer": optimizer, "epochs": 1, "batch_size": None}
        post = posterior.variational(KEY, NET, variables, TRAIN, **options)
        steps.append(post.mean["params"]["Dense_2"]["bias"])  # it starts at 0
    assert steps[0].all()
    assert_allclose(steps[1], 2 * steps[0], rtol=1e-3)


def test_a_penalty(monkeypatch):
    def penalty(variables, layers, labels):
        return value * variables["params"]["Dense_2"]["bias"].sum()

    options = {"optimizer": optax.sgd(1.0), "epochs": 1, "batch_size": None, "penalty": penalty}
    for now in (2.0, 3.0):
        monkeypatch.setitem(globals(), "value", now)
        variables, _ = flow.run(KEY, NET, TRAIN, **options)
        # The cross-entropy's gradient sums to 0 over the biases.
        assert_allclose(variables["params"]["Dense_2"]["bias"].mean(), -now, rtol=1e-5)


def test_a_checkpoint_does_not_answer_for_a_schedule_that_has_changed(tmp_path, monkeypatch):
    options = {"optimizer": optax.sgd(lambda step: value / 10), "checkpoint": tmp_path}
    small_sweep(**options)
    monkeypatch.setitem(globals(), "value", 2.0)
    with pytest.raises(ValueError, match=r"optimizer.* computes something else"):
        small_sweep(**options)
