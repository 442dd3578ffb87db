"""Grids, the weights that a sweep returns, and seeds that never learned."""

import functools
import json
import signal
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

from jaxgibbs import _core, flow, networks, plot
from jaxgibbs.flow._sweep import _groups, _sizing, _wave
from support import KEY, NET, SMALL, TRAIN, reference_layers, small_sweep

X, Y = TRAIN
GRID = {"learning_rate": [0.02, 0.001, 0.1], "decay": [0, 1]}


def penalty(variables, layers, labels, decay):
    return 0.1 * decay * optax.tree.norm(variables["params"], squared=True)


STUDY = {"optimizer": optax.adam, "penalty": penalty, "grid": GRID, "seeds": 3}


@pytest.fixture(scope="module")
def study():
    return small_sweep(**STUDY, return_variables=True)


def assert_trees_close(found, expected, atol):
    jax.tree.map(functools.partial(assert_allclose, atol=atol), found, expected)


def test_each_cell_is_the_run_with_its_values_and_the_same_seed(study):
    result, variables = study
    assert result.i_x.dims[:3] == ("learning_rate", "decay", "seed")
    assert {name: result[name].values.tolist() for name in GRID} == GRID
    assert json.loads(result.attrs["settings"])["grid"] == GRID

    @jax.jit
    def run(rate, decay, seed):
        options = {
            "optimizer": optax.adam(rate),
            "penalty": functools.partial(penalty, decay=decay),
        }
        return flow.run(jax.random.fold_in(KEY, seed), NET, TRAIN, **SMALL | options)

    for i, j, seed in np.ndindex(3, 2, 3):
        expected, history = run(GRID["learning_rate"][i], GRID["decay"][j], seed)
        assert_allclose(result.i_x[i, j, seed], history.i_x, atol=1e-4)
        assert_trees_close(
            jax.tree.map(lambda a, at=(i, j, seed): a[at], variables), expected, 1e-4
        )


def test_the_loss_and_the_augmentation_take_their_values_too():
    def loss(logits, labels, *, scale):
        return scale * optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    def augment(key, x, y, visible):
        return visible * x, y

    grid = {"scale": np.float32([1, 0.01]), "visible": [1.0, 0.0]}
    result, variables = small_sweep(loss=loss, augment=augment, grid=grid, return_variables=True)
    untrained = result.loss.isel(step=0)
    assert_allclose(untrained.sel(scale=0.01), 0.01 * untrained.sel(scale=1), rtol=1e-5)
    # Inputs of zero leave the first kernel as it was drawn.
    _, drawn = small_sweep(epochs=0, return_variables=True)
    kernels, first = (each["params"]["Dense_0"]["kernel"] for each in (variables, drawn))
    assert (kernels[0, 1] == first).all()
    assert (kernels[0, 0] != first).all()


def test_other_values_and_more_seeds_compile_nothing(study, caplog):
    with jax.log_compiles():
        small_sweep(**STUDY | {"grid": {"learning_rate": [1.0, 2, 3], "decay": [5, 6]}, "seeds": 4})
    assert "XLA compilation" not in caplog.text


def test_a_grid_is_saved_resumed_and_split_into_waves(study, tmp_path, monkeypatch):
    monkeypatch.setattr(_sizing, "_WAITING_HEADROOM", _core._memory.usable_bytes())
    small_sweep(**STUDY, epochs=1, checkpoint=tmp_path)
    result, variables = small_sweep(**STUDY, checkpoint=tmp_path, return_variables=True)
    xr.testing.assert_identical(result, study[0])
    assert_trees_close(variables, study[1], 0)
    with pytest.raises(ValueError, match=r"the grid: .* then"):
        small_sweep(**STUDY | {"grid": GRID | {"decay": [0, 2]}}, checkpoint=tmp_path)
    flow.save(result, tmp_path / "study.nc")
    xr.testing.assert_identical(flow.load(tmp_path / "study.nc"), result)


def test_a_stop_between_waves_keeps_the_cells_that_were_measured(study, monkeypatch):
    monkeypatch.setattr(_sizing, "_WAITING_HEADROOM", _core._memory.usable_bytes())
    monkeypatch.setattr(_wave.Saver, "save", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(flow.Interrupted) as stopped:
        small_sweep(**STUDY)
    found = stopped.value.result
    assert 0 < found.loss.count() < study[0].loss.size
    expected = study[0].loss.isel(seed=found.seed).where(found.loss.notnull())
    xr.testing.assert_equal(found.loss, expected)
    assert not found.diverged.any()
    assert not (found.never_learned & found.loss.isnull()).any()


def test_a_finished_checkpoint_gives_its_weights_without_training(result, tmp_path, monkeypatch):
    small_sweep(checkpoint=tmp_path)
    monkeypatch.delattr(_groups.Groups, "advance")
    _, variables = small_sweep(checkpoint=tmp_path, return_variables=True)
    for seed in range(5):
        logits = reference_layers(jax.tree.map(lambda a, i=seed: a[i], variables), X)[-1]
        expected = -np.log(jax.nn.softmax(logits)[np.arange(50), Y]).mean()
        assert_allclose(result.loss[seed, -1, 0], expected, rtol=1e-5)
    with pytest.raises(ValueError, match="weights of step 12, and no longer those of step 4"):
        small_sweep(checkpoint=tmp_path, epochs=1, return_variables=True)


def test_the_weights_are_those_of_the_last_epoch_wherever_measuring_ends():
    result, early = small_sweep(measure_at=[0, 3], return_variables=True)
    assert result.step.values.tolist() == [0, 3]
    assert_trees_close(early, small_sweep(return_variables=True)[1], 0)


def branching(learning_rate):
    return optax.sgd(learning_rate if learning_rate > 0 else 1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"grid": {"lr": [1]}}, ValueError, "'lr', but no function.*learning_rate"),
        ({"optimizer": optax.adam(1.0)}, ValueError, r"pass optax.adam, not optax.adam\("),
        ({"grid": {"labels": [1], "learning_rate": [1]}}, ValueError, "'labels', but no function"),
        ({"grid": {"seed": [1]}}, ValueError, "'seed' cannot name an axis"),
        ({"grid": {"width": [1]}}, ValueError, "'width' cannot name an axis"),
        ({"probes": {"decay": lambda *_: 0}}, ValueError, "'decay' cannot name an axis"),
        ({"grid": {"decay": [1]}}, TypeError, "cannot be made.*learning_rate"),
        ({"grid": GRID | {"decay": 1}}, TypeError, "one or more numbers"),
        ({"grid": GRID | {"decay": []}}, TypeError, "one or more numbers"),
        ({"grid": GRID | {"decay": ["a"]}}, TypeError, "flow.combine"),
        ({"grid": GRID | {"decay": [np.nan]}}, ValueError, "must be finite"),
        ({"grid": GRID | {"decay": [1e-60]}}, ValueError, "fit float32"),
        ({"grid": GRID | {"decay": [1, 1.0]}}, ValueError, "a value twice"),
        ({"grid": [1]}, TypeError, "grid must be a dict"),
        (
            {"augment": lambda key, x, y, eps: (x, y), "grid": GRID | {"eps": [0.1]}},
            ValueError,
            "would also replace the optimiser's own eps",
        ),
        ({"optimizer": branching}, TypeError, "needs a plain Python number"),
        ({"grid": dict.fromkeys(GRID, range(1, 10**5))}, MemoryError, "smaller grid"),
        (
            {"grid": dict.fromkeys(GRID, range(1, 10**4)), "epochs": 999},
            MemoryError,
            "grid's 99,980",
        ),
        ({"return_variables": "yes"}, TypeError, "must be True or False"),
    ],
)
def test_a_wrong_grid_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        small_sweep(**STUDY | changes)


def some_dead(key, x):
    """About half of the seeds see nothing of the input, and can learn only the classes' shares."""
    params = {"kernel": jnp.zeros((4, 3)), "bias": jnp.zeros(3)}
    return {"params": params, "alive": jax.random.bernoulli(key).astype(float)}


def gated(variables, x):
    logits = variables["alive"] * x @ variables["params"]["kernel"]
    return OrderedDict(logits=logits + variables["params"]["bias"][None])


@pytest.mark.parametrize(
    ("likelihood", "y"),
    [("categorical", Y), ("bernoulli", np.eye(3)[Y]), ("gaussian", X[:, :3] + 3)],
)
def test_seeds_that_never_learned_are_flagged(likelihood, y):
    options = {"optimizer": optax.adam(0.3), "epochs": 60, "batch_size": None, "seeds": 8}
    options |= {"likelihood": likelihood, "measure_at": [60], "return_variables": True}
    with pytest.warns(RuntimeWarning, match="of 8 seeds never learned"):
        result, variables = flow.sweep(KEY, networks.Network(some_dead, gated), (X, y), **options)
    assert result.never_learned.values.tolist() == (variables["alive"] == 0).tolist()


def test_chance_is_the_best_constant_prediction_and_no_training_flags_nothing(result):
    shares = np.bincount(Y) / 50
    assert_allclose(result.chance_loss[0], stats.entropy(shares), rtol=1e-6)
    assert_allclose(result.chance_accuracy[0], shares.max(), rtol=1e-6)
    assert not result.never_learned.any()
    assert not small_sweep(epochs=0).never_learned.any()
    assert not small_sweep(splits={"one class": (X, 0 * Y)}).never_learned.any()


def test_a_rare_class_is_learned_whatever_the_loss_is_called():
    # Knowing the input, the rare class is still the less likely one, so the accuracy cannot rise.
    x, y = np.repeat([[0.0], [1.0]], 20, axis=0), np.arange(40) >= 34
    options = {"optimizer": optax.adam(0.1), "epochs": 60, "batch_size": None, "seeds": 2}
    loss = optax.softmax_cross_entropy_with_integer_labels
    result = flow.sweep(KEY, networks.mlp((2,)), (x, y), loss=loss, **options)
    assert_allclose(result.accuracy[:, -1], 0.85, rtol=1e-6)
    assert not result.never_learned.any()


def test_a_loss_that_is_huge_but_finite_is_flagged():
    options = {"optimizer": optax.sgd, "grid": {"learning_rate": [0.1, 3.0]}, "epochs": 4}
    options |= {"batch_size": None, "seeds": 2, "progress": False}
    for task in ({"likelihood": "gaussian"}, {"likelihood": None, "loss": optax.l2_loss}):
        result = flow.sweep(KEY, networks.mlp((4,)), (X, 5 * X), **options, **task)
        assert not result.diverged.any()
        assert result.never_learned.values.tolist() == [[False] * 2, [True] * 2]
        if task["likelihood"]:
            assert plot.loss_curves(result, hue="learning_rate").axes[0].get_yscale() == "log"
