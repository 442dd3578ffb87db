"""A checkpoint answers only for the sweep that made it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

from jaxgibbs import flow, information, networks
from jaxgibbs.flow import _traces
from jaxgibbs.flow._optimizer_probe import OptimizerProbe
from support import KEY, NET, SMALL, TEST, TRAIN, Noisy, contents, small_sweep

X, Y = TRAIN
WEIGHTS = {"kernel": jax.ShapeDtypeStruct((5, 3), "float32"), "bias": jnp.zeros(3)}


def sweep(checkpoint, key=KEY, net=NET, train=TRAIN, **changes):
    options = SMALL | {"seeds": 5, "group_size": 2, "progress": False} | changes
    return flow.sweep(key, net, train, checkpoint=checkpoint, **options)


def assert_refused(folder, cause, **changes):
    before = contents(folder)
    with pytest.raises(ValueError, match="belongs to another sweep") as refusal:
        sweep(folder, **changes)
    [difference] = re.findall("^- (.*)", str(refusal.value), re.MULTILINE)
    assert difference.startswith(cause)
    assert contents(folder) == before


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    small_sweep(checkpoint=folder)
    return folder


def one_pixel_changed(x):
    changed = x.copy()
    changed[-1, -1] = np.nextafter(x[-1, -1], np.inf)
    return changed


@pytest.mark.parametrize(
    ("cause", "changes"),
    [
        ("key: [0, 0] then, [0, 1] now", {"key": jax.random.key(1)}),
        ("seeds: 5 then, 6 now", {"seeds": 6}),
        ("the training inputs", {"train": (one_pixel_changed(X), Y)}),
        ("the training labels", {"train": (X, Y[::-1])}),
        ("the 'test' split's labels", {"splits": {"train": TRAIN, "test": (TEST[0], 0 * TEST[1])}}),
        ("the optimizer or its learning rate", {"optimizer": optax.adam(0.0201)}),
        slow("batch_size: 16 then, 25 now", {"batch_size": 25}),
        slow("the optimizer's state", {"optimizer": optax.sgd(0.02)}),
        slow(
            "the network's outputs", {"net": networks.mlp((7, 5, 3), activation=jax.nn.soft_sign)}
        ),
        slow(
            "the network's initial weights",
            {
                "net": networks.mlp(
                    (7, 5, 3), activation=jnp.tanh, initializer=jax.nn.initializers.he_normal()
                )
            },
        ),
        slow(
            "loss: the cross-entropy then, given now",
            {"loss": lambda logits, y: optax.losses.multiclass_hinge_loss(logits, y)},
        ),
        slow("layers", {"layers": ["logits"]}),
        slow("splits", {"splits": {"train": TRAIN}}),
        slow("baseline", {"baseline": True}),
    ],
)
def test_another_sweep_is_refused_with_what_differs(saved, cause, changes):
    assert_refused(saved, cause, **changes)


@pytest.mark.slow
def test_lower_precision_is_another_sweep(saved):
    with jax.default_matmul_precision("bfloat16"):
        assert_refused(saved, "the matmul precision: highest then, bfloat16 now")


@pytest.mark.slow
def test_equal_settings_in_new_objects_are_the_same_sweep(saved, result):
    found = sweep(
        saved,
        key=jax.random.PRNGKey(0),
        net=networks.mlp((7, 5, 3), activation=lambda x: jax.nn.tanh(x)),
        train=(X.astype(np.float64).tolist(), np.eye(3)[Y]),
        optimizer=optax.chain(optax.scale_by_adam(), optax.scale(-0.02)),
        notes={"new": "note"},
    )
    xr.testing.assert_equal(found, result)


@pytest.mark.slow
def test_with_other_libraries_only_behaviour_counts(saved, result, monkeypatch):
    rewritten = {"net": networks.mlp((7, 5, 3), activation=lambda x: 2 * jax.nn.sigmoid(2 * x) - 1)}
    assert_refused(saved, "the network, the loss or the penalty: a constant or an", **rewritten)
    monkeypatch.setattr(_traces, "environment", lambda: "a later JAX")
    xr.testing.assert_equal(sweep(saved, **rewritten), result)


def plateau(rtol):
    return optax.chain(optax.adam(0.02), optax.contrib.reduce_on_plateau(patience=20, rtol=rtol))


def clipped_layer(limit):
    return {"mine": lambda variables, layers, labels: layers["logits"].clip(max=limit).mean()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cause", "option", "one", "other"),
    [
        ("the optimizer or its learning rate", "optimizer", plateau(1e-4), plateau(0.1)),
        ("the optimizer or its learning rate", "optimizer", optax.sgd(0.1), optax.sgd(0.1000001)),
        ("an estimator, a diagnostic or a probe", "probes", clipped_layer(1e3), clipped_layer(2e3)),
    ],
)
def test_a_change_that_no_probe_reaches_shows_in_the_trace(cause, option, one, other, tmp_path):
    sweep(tmp_path, splits=None, **{option: one})
    assert_refused(tmp_path, f"{cause}: a constant or an operation", splits=None, **{option: other})


@pytest.mark.slow
def test_a_probe_that_is_all_rounding_does_not_forbid_other_groups(tmp_path):
    def nothing(variables, layers, labels):
        return (layers["hidden_1"] - layers["hidden_1"].mean(axis=0, keepdims=True)).mean()

    same = {"probes": {"nothing": nothing}, "splits": None}
    xr.testing.assert_equal(sweep(tmp_path, **same), sweep(tmp_path, **same, group_size=1))


def smoothed(share):
    return lambda logits, y: optax.softmax_cross_entropy(
        logits, optax.smooth_labels(jax.nn.one_hot(y, 3), share)
    )


def last_class_weighted(weight):
    return lambda logits, y: jnp.where(y == 2, weight, 1) * smoothed(0)(logits, y)


def weight_penalty(weight):
    return lambda variables, layers, labels: weight * optax.tree.norm(variables["params"])


def bins(width):
    return {"mine": lambda a, y, num_classes: information.binned(a, y, num_classes=3, width=width)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cause", "option", "make"),
    [
        ("the network's outputs in training", "net", lambda v: networks.from_linen(Noisy(rate=v))),
        ("the network's running", "net", lambda v: networks.from_linen(Noisy(momentum=1 - v))),
        ("the loss", "loss", smoothed),
        ("the loss", "loss", last_class_weighted),
        ("the penalty", "penalty", lambda v: weight_penalty(1e-7 * v)),
        ("the estimators' values", "estimators", bins),
        (
            "estimators",
            "estimators",
            lambda v: {"kde": functools.partial(information.kde, variance=v)},
        ),
        ("the values of 'mine'", "probes", lambda v: {"mine": weight_penalty(v)}),
    ],
)
def test_a_number_hidden_in_a_function_is_noticed(cause, option, make, tmp_path):
    same = {option: make(0.1), "splits": None, "epochs": 1, "batch_size": 2}
    xr.testing.assert_identical(sweep(tmp_path, **same), sweep(tmp_path, **same))
    assert_refused(tmp_path, cause, **same | {option: make(0.12)})


def drop_at(step):
    return optax.adam(optax.piecewise_constant_schedule(1e-3, {step: 0.5}))


def masked(mask):
    return optax.chain(
        optax.sgd(0.1), optax.stateless(lambda u, _: u | {"kernel": u["kernel"] * mask})
    )


def by_size(step):
    return optax.partition(
        {True: drop_at(step), False: optax.adam(1e-3)},
        lambda params: jax.tree.map(lambda leaf: leaf.size > 9, params),
    )


def clipped(norm):
    return optax.chain(optax.clip_by_global_norm(norm), optax.adam(1e-3))


def first_difference(one, other, horizon=30_000):
    saved = OptimizerProbe(one, WEIGHTS)
    return OptimizerProbe(other, WEIGHTS).first_difference(saved.early, saved.late(horizon))


def test_a_schedule_that_differs_in_one_late_step_is_noticed_there():
    assert first_difference(drop_at(25_000), drop_at(25_001)) == 25_000 // 256 * 256


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "one", "other"),
    [
        (lambda b2: optax.adam(1e-3, b2=b2), 0.999, 0.9999),
        (lambda eps: optax.adam(1e-3, eps=eps), 1e-8, 1e-10),
        (lambda flag: optax.sgd(0.1, 0.9, nesterov=flag), False, True),
        (lambda decay: optax.adamw(1e-3, weight_decay=decay), 1e-6, 2e-6),
        (
            lambda size: optax.adamw(1e-3, mask=lambda p: jax.tree.map(lambda w: w.size > size, p)),
            9,
            99,
        ),
        (clipped, 1.0, 5.0),
        (by_size, 300, 301),
        (lambda steps: optax.sgd(optax.cosine_decay_schedule(0.1, steps)), 20_000, 20_100),
        (lambda step: optax.MultiSteps(drop_at(step), 50).gradient_transformation(), 400, 401),
        (lambda rate: optax.inject_hyperparams(optax.adam)(rate), 1e-3, 1.001e-3),
        (lambda eta: optax.noisy_sgd(0.1, eta, key=KEY), 0.01, 0.02),
        (lambda size: optax.lbfgs(size, linesearch=None), 0.1, 0.2),
        (lambda rate: optax.polyak_sgd(scaling=rate), 1.0, 0.9),
        (masked, np.eye(5, 3), np.eye(5, 3)[::-1]),
    ],
)
def test_optimizers_are_told_apart_and_recognised(make, one, other):
    assert first_difference(make(one), make(one)) is None
    assert first_difference(make(one), make(other)) is not None


@pytest.mark.slow
def test_a_schedule_that_differs_only_beyond_the_checkpoint_is_refused(tmp_path):
    sweep(tmp_path, optimizer=drop_at(2000))
    cause = "the optimizer or its learning rate, from about step 1792"
    assert_refused(tmp_path, cause, optimizer=drop_at(3000))
