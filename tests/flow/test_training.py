"""Augmentation, optimisers with weights of their own, probes of gradients, and loops of sweeps."""

import functools
import gc
import weakref
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special

from jaxgibbs import flow, networks, plot, posterior
from jaxgibbs._core._compiled import Compiled
from jaxgibbs.flow._sweep import _programs
from support import KEY, NET, ONE_STEP, TRAIN, small_sweep

X, Y = TRAIN
LINEAR = networks.Network(
    init=lambda key, x: {"params": {"w": jnp.zeros((4, 3))}},
    apply=lambda variables, x: OrderedDict(logits=x @ variables["params"]["w"]),
)


def test_mixup_trains_on_mixed_labels_and_is_not_measured():
    def mixup(key, x, y):
        y = jax.nn.one_hot(y, 3)
        return 0.7 * x + 0.3 * x[::-1], 0.7 * y + 0.3 * y[::-1]

    variables, history = flow.run(KEY, LINEAR, TRAIN, augment=mixup, **ONE_STEP)
    x, y = (0.7 * each + 0.3 * each[::-1] for each in (X, np.eye(3)[Y]))
    weights = x.T @ (y - 1 / 3) / 50
    assert_allclose(variables["params"]["w"], weights, atol=1e-6)
    log_p = special.log_softmax(X @ weights, axis=1)
    assert_allclose(history.loss[-1, 0], -log_p[range(50), Y].mean(), rtol=1e-5)


def test_each_seed_and_step_augments_with_a_key_of_its_own_and_changes_no_other(result):
    seen = []

    def note(key, x, y):
        jax.debug.callback(lambda bits: seen.append(tuple(bits.tolist())), jax.random.key_data(key))
        return x, y

    xr.testing.assert_allclose(small_sweep(augment=note, seeds=4), result.isel(seed=range(4)))
    jax.effects_barrier()
    assert len(set(seen)) == 4 * 12


@pytest.mark.parametrize(
    ("augment", "error", "message"),
    [
        (lambda key, x, y: x, TypeError, "must return a pair"),
        (lambda key, x, y: (x, y / 2), ValueError, r"jax.nn.one_hot\(y, 3\)"),
        (lambda key, x, y: (x[1:], y), ValueError, "49 rows and 50 labels"),
        ("flip", TypeError, "augment must be a function"),
    ],
)
def test_a_wrong_augmentation_is_named(augment, error, message):
    with pytest.raises(error, match=message):
        flow.run(KEY, LINEAR, TRAIN, augment=augment, **ONE_STEP)


def mean_loss(params):
    return optax.softmax_cross_entropy_with_integer_labels(X @ params["w"], Y).mean()


SCHEDULE_FREE = optax.contrib.schedule_free_adamw(0.1)
average = optax.contrib.schedule_free_eval_params


@pytest.mark.parametrize(
    ("optimizer", "evaluated"),
    [
        (optax.lookahead(optax.adam(0.1), 3, 0.5), None),
        (SCHEDULE_FREE, average),
        (optax.chain(optax.clip(0.2), SCHEDULE_FREE), lambda state, p: average(state[1], p)),
        (
            optax.partition({"a": SCHEDULE_FREE, "b": optax.sgd(1.0)}, {"w": "a"}),
            lambda state, p: average(state.inner_states["a"].inner_state, p),
        ),
    ],
)
@pytest.mark.usefixtures("full_precision")
def test_an_optimiser_is_measured_at_its_evaluation_weights(optimizer, evaluated, tmp_path):
    params = LINEAR.init(KEY, X)["params"]
    params = params if evaluated else optax.LookaheadParams.init_synced(params)
    state = optimizer.init(params)
    for _ in range(8):
        gradient = jax.grad(mean_loss)(params if evaluated else params.fast)
        updates, state = optimizer.update(gradient, state, params)
        params = optax.apply_updates(params, updates)
    expected = evaluated(state, params) if evaluated else params.slow

    options = {"optimizer": optimizer, "batch_size": None, "seeds": 1, "checkpoint": tmp_path}
    flow.sweep(KEY, LINEAR, TRAIN, epochs=4, **options)
    result, variables = flow.sweep(KEY, LINEAR, TRAIN, epochs=8, **options, return_variables=True)
    assert_allclose(variables["params"]["w"][0], expected["w"], atol=1e-4)
    assert_allclose(result.loss[0, -1, 0], mean_loss(expected), atol=1e-5)


def test_complex_weights_descend():
    net = networks.Network(
        lambda key, x: {"params": jnp.zeros((4, 3), "complex64")},
        lambda variables, x: OrderedDict(logits=(x @ variables["params"]).imag),
    )
    variables, _ = flow.run(KEY, net, TRAIN, **ONE_STEP)
    assert_allclose(variables["params"], 1j * X.T @ (np.eye(3)[Y] - 1 / 3) / 50, atol=1e-6)


@pytest.mark.parametrize(
    "optimizer", [optax.polyak_sgd(), optax.lookahead(optax.adam(0.02), 2, 0.5)]
)
def test_a_variational_posterior_takes_what_a_run_takes(optimizer):
    options = {"optimizer": optimizer, "epochs": 30, "batch_size": 16, "groups": ["w"]}
    post = posterior.variational(KEY, LINEAR, LINEAR.init(KEY, X), TRAIN, **options)
    assert mean_loss(post.mean["params"]) < 0.7 * np.log(3)


def test_a_probe_reads_inputs_and_gradients_and_returns_arrays():
    def probe(variables, layers, labels, *, inputs, gradients):
        return {"centre": inputs.mean(axis=0), "slope": gradients["w"]}

    def first_units(activations, labels, *, num_classes):
        return activations[0, :2]

    weights = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    options = {"probes": {"p": probe}, "diagnostics": {"d": first_units}, "batch_size": 16}
    found = flow.collect({0: flow.measure(LINEAR, {"params": {"w": weights}}, TRAIN, **options)})
    assert found.p_slope.dims[3:] == ("p_slope_axis_0", "p_slope_axis_1")
    assert found.d.dims[3:] == ("layer", "d_axis_0")
    assert_allclose(found.p_centre[0, 0, 0], X.mean(axis=0), atol=1e-6)
    errors = special.softmax(X @ weights, axis=1) - np.eye(3)[Y]
    assert_allclose(found.p_slope[0, 0, 0], X.T @ errors / 50, atol=1e-5)
    assert len(plot.diagnostic_curves(found, "p_centre").axes[0].lines) == 4


@pytest.mark.usefixtures("full_precision")
@pytest.mark.slow
def test_the_spread_of_batch_gradients_is_that_of_sampling_without_replacement(tmp_path):
    variables = NET.init(KEY, X)

    def of_example(x, y):
        def loss(params):
            logits = NET.apply({"params": params}, x[None])["logits"][0]
            return -jax.nn.log_softmax(logits)[y]

        layer = jax.grad(loss)(variables["params"])["Dense_1"]
        return jnp.append(layer["kernel"], layer["bias"])

    each = np.float64(jax.vmap(of_example)(X, Y))
    # Sorted by class, so that batches in the data's own order would vary far more.
    data, probes = (X[Y.argsort()], np.sort(Y)), {"g": flow.gradient_statistics}
    measure = functools.partial(flow.measure, NET, variables, data, probes=probes)
    single = flow.collect({0: measure(batch_size=1)}).sel(g_part="Dense_1").squeeze()
    assert_allclose(single.g_mean, np.linalg.norm(each.mean(axis=0)), rtol=1e-5)
    assert_allclose(single.g_spread**2, each.var(axis=0).sum(), rtol=1e-5)
    assert_allclose(single.g_weight_norm, optax.tree.norm(variables["params"]["Dense_1"]), 1e-6)
    found = jax.vmap(lambda key: measure(batch_size=10, key=key))(jax.random.split(KEY, 400))
    expected = each.var(axis=0).sum() / 10 * (50 - 10) / 49
    assert_allclose((found.diagnostics["g_spread"][:, 1] ** 2).mean(), expected, rtol=0.06)

    result = small_sweep(probes=probes)
    flow.save(result, tmp_path / "result.nc")
    xr.testing.assert_identical(flow.load(tmp_path / "result.nc"), result)


@pytest.mark.newest
@pytest.mark.slow
def test_old_programs_are_let_go(monkeypatch):
    for program in vars(_programs).values():
        if isinstance(program, Compiled):
            monkeypatch.setattr(program, "_kept", 1)
            monkeypatch.setattr(program, "_recent", OrderedDict())
    updates = []
    for rate in (0.1, 0.2):
        optimizer = optax.sgd(rate)
        flow.sweep(KEY, LINEAR, TRAIN, **ONE_STEP | {"optimizer": optimizer}, seeds=2)
        updates.append(weakref.ref(optimizer.update))
    del optimizer
    gc.collect()
    assert [each() is None for each in updates] == [True, False]


@pytest.mark.newest
def test_a_run_under_vmap_keeps_no_tracer():
    updates = []

    def final_loss(rate):
        optimizer = optax.sgd(rate)
        updates.append(weakref.ref(optimizer.update))
        return flow.run(KEY, LINEAR, TRAIN, **ONE_STEP | {"optimizer": optimizer})[1].loss

    assert jax.eval_shape(jax.vmap(final_loss), jnp.array([0.1, 0.2])).shape == (2, 2, 1)
    gc.collect()
    assert updates[0]() is None
