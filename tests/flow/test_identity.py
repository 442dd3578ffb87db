"""A checkpoint answers only for the sweep that made it."""

import functools
import json
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

from jaxgibbs import flow, information, networks
from jaxgibbs.flow import _job
from jaxgibbs.flow._checkpoint import _identity, _store
from jaxgibbs.flow._grid import Grid
from jaxgibbs.flow._plan import Measuring
from support import EVERYTHING, KEY, NET, SMALL, TEST, TRAIN, Noisy, contents, small_sweep

X, Y = TRAIN
FIXTURES = Path(__file__).parents[1] / "fixtures"
SOFT_SIGN = networks.mlp((7, 5, 3), activation=jax.nn.soft_sign)


def sweep(checkpoint, key=KEY, net=NET, train=TRAIN, **changes):
    options = SMALL | {"seeds": 5, "group_size": 2, "progress": False} | changes
    return flow.sweep(key, net, train, checkpoint=checkpoint, **options)


def assert_refused(folder, cause, **changes):
    before = contents(folder)
    with pytest.raises(ValueError, match="belongs to another sweep") as refusal:
        sweep(folder, **changes, trust_checkpoint=True)
    [difference] = re.findall("^- (.*)", str(refusal.value), re.MULTILINE)
    assert difference.startswith(cause)
    assert contents(folder) == before


@pytest.fixture
def saved(tmp_path):
    small_sweep(checkpoint=tmp_path)
    return tmp_path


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
    ],
)
def test_another_sweep_is_refused_with_what_differs_even_on_trust(saved, cause, changes):
    assert_refused(saved, cause, **changes)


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


def identity(
    net=NET, optimizer=SMALL["optimizer"], batch_size=16, splits=None, penalty=None, **rest
):
    """Without compiling a sweep."""
    training = _job.Training(optimizer, penalty, rest.pop("augment", None))
    job, data = _job.make_job(
        KEY, net, TRAIN, batch_size, splits, training, Measuring(**rest), Grid()
    )
    return _identity.of(job, KEY, _identity.facts(job, data, KEY, 5, "a test"))


@pytest.mark.parametrize(
    ("cause", "changes"),
    [
        ("batch_size: 16 then, 25 now", {"batch_size": 25}),
        ("the optimizer's state", {"optimizer": optax.sgd(0.02)}),
        ("the network:", {"net": SOFT_SIGN}),
        ("loss: the cross-entropy then, given now", {"loss": optax.losses.multiclass_hinge_loss}),
        ("ignore_label: None then, 0 now", {"ignore_label": 0}),
        ("augment: none then", {"augment": lambda key, x, y: (x, y)}),
        ("the 'train' split's labels", {"splits": {"train": (X, Y, Y > 0)}}),
        ("layers", {"layers": ["logits"]}),
        ("splits", {"splits": {"only": TRAIN}}),
        ("baseline", {"baseline": True}),
    ],
)
def test_other_settings_are_named(cause, changes):
    [difference], _ = _identity.compare(identity(), identity(**changes))
    assert difference.startswith(cause)


def test_lower_precision_is_another_sweep_and_another_device_is_not(as_if_on):
    before = identity()
    with jax.default_matmul_precision("bfloat16"):
        differences, _ = _identity.compare(before, identity())
    assert differences == ["the matmul precision: highest then, bfloat16 now"]
    as_if_on("gpu")
    assert _identity.compare(before, identity()) == ([], [])


def unreached(power):
    """Zero for any weights that a short sweep meets."""
    return lambda v, layers, y: jax.nn.relu(optax.tree.norm(v["params"]) - 1e3) ** power


def with_slope(slope):
    @jax.custom_vjp
    def activation(x):
        return x

    activation.defvjp(lambda x: (x, None), lambda _, gradient: (slope * gradient,))
    return networks.mlp((7, 3), activation=activation)


def one_weight_in_a_table(value, inside=jax.jit):
    table = np.array([1] * 5000 + [value], np.float32)
    weigh = inside(lambda losses, y: losses * jnp.asarray(table)[y])
    return lambda z, y: weigh(optax.softmax_cross_entropy_with_integer_labels(z, y), y)


def in_a_loop(function):
    return lambda *rows: jax.lax.map(lambda row: jax.jit(function)(*row), rows)


def in_a_branch(function):
    return lambda losses, y: jax.lax.cond(y[0] > 9, function, lambda losses, _: losses, losses, y)


def drawn_with(scale):
    return networks.mlp((3,), initializer=jax.nn.initializers.normal(scale))


def drop_at(step):
    return optax.adam(optax.piecewise_constant_schedule(1e-3, {10**8 + step: 0.5}))


def plateau(patience):
    return optax.chain(optax.adam(0.02), optax.contrib.reduce_on_plateau(patience=patience))


def along(axis):
    return {"mine": lambda a, y, num_classes: a[:3, :3].max(axis - 2).mean()}


def in_bins(width):
    return {"mine": lambda a, y, num_classes: information.binned(a, y, num_classes=3, width=width)}


def with_key(seed):
    return {"noisy": functools.partial(information.noisy_channel, key=jax.random.key(seed))}


@pytest.mark.parametrize(
    ("cause", "option", "make"),
    [
        ("the penalty", "penalty", unreached),
        ("the augmentation", "augment", lambda v: lambda key, x, y: (v * x, y)),
        ("the probe 'mine'", "probes", lambda v: {"mine": unreached(v)}),
        *[
            ("the loss", "loss", functools.partial(one_weight_in_a_table, inside=inside))
            for inside in (lambda function: function, jax.jit, in_a_loop, in_a_branch)
        ],
        ("the network's initialiser", "net", drawn_with),
        ("the network in training", "net", with_slope),
        ("the network in training", "net", lambda v: networks.from_linen(Noisy(rate=1 / v))),
        ("the network in training", "net", lambda v: networks.from_linen(Noisy(momentum=1 / v))),
        ("the optimizer", "optimizer", drop_at),
        ("the optimizer", "optimizer", plateau),
        ("the optimizer", "optimizer", lambda v: optax.sgd(0.1 + 1e-8 * v)),
        ("the optimizer", "optimizer", optax.inject_hyperparams(optax.sgd)),
        ("the optimizer", "optimizer", lambda v: optax.noisy_sgd(0.1, key=jax.random.key(v))),
        ("the optimizer", "optimizer", lambda v: optax.polyak_sgd(scaling=v)),
        ("the diagnostic 'mine'", "diagnostics", along),
        ("the estimator 'mine'", "estimators", in_bins),
        ("estimators", "estimators", with_key),
    ],
)
@pytest.mark.newest
def test_any_change_to_a_function_is_noticed_and_a_new_copy_is_not(cause, option, make):
    first, again, other = (identity(**{option: make(value)}) for value in (2, 2, 3))
    assert _identity.compare(first, again) == ([], [])
    [difference], _ = _identity.compare(first, other)
    assert difference.startswith(cause)


@pytest.mark.newest
def test_the_names_of_helpers_and_debug_prints_do_not_matter():
    def penalty(helper):
        def noisy(variables, layers, y):
            jax.debug.print("{}", y)
            return jax.jit(helper)(layers["logits"])

        return noisy

    def renamed(logits):
        return logits.mean()

    pair = (identity(penalty=penalty(each)) for each in (renamed, lambda z: z.mean()))
    assert _identity.compare(*pair) == ([], [])


def upgrade(monkeypatch, library):
    versions = _identity.versions()
    monkeypatch.setattr(_identity, "versions", lambda: versions | {library: "99"})


def test_after_an_upgrade_it_goes_on_only_on_trust_and_only_if_it_measures_the_same(
    saved, monkeypatch
):
    upgrade(monkeypatch, "optax")
    with pytest.raises(ValueError, match=r"optax: .* then, 99 now\n.*trust_checkpoint=True"):
        sweep(saved)
    assert_refused(saved, "loss at step 0: measuring it again", net=SOFT_SIGN)
    longer = small_sweep(epochs=4)
    xr.testing.assert_equal(sweep(saved, epochs=4, trust_checkpoint=True), longer)
    xr.testing.assert_equal(sweep(saved, epochs=4), longer)


def test_the_last_weights_are_measured_again_too(tmp_path, monkeypatch):
    sweep(tmp_path, measure_at=[12])
    upgrade(monkeypatch, "jax")
    assert_refused(tmp_path, "loss at step 12", measure_at=[12], net=SOFT_SIGN)
    sweep(tmp_path, measure_at=[12], trust_checkpoint=True)


def test_an_upgrade_of_jaxgibbs_alone_needs_no_trust(saved, result, monkeypatch):
    upgrade(monkeypatch, "jaxgibbs")
    xr.testing.assert_equal(sweep(saved), result)
    with pytest.raises(ValueError, match=r"optimizer.* has another program.*\n.*trust_checkpoint"):
        sweep(saved, optimizer=optax.adam(0.0201))


def test_a_python_callback_needs_trust(tmp_path):
    def probe(variables, layers, y):
        shape = jax.ShapeDtypeStruct((), "float32")
        mean = layers["logits"].mean()
        return jax.pure_callback(lambda m: m + shift, shape, mean, vmap_method="expand_dims")

    options, shift = {"probes": {"mine": probe}, "splits": None}, np.float32(0)
    first = sweep(tmp_path, **options)
    with pytest.raises(ValueError, match="the probe 'mine' calls Python"):
        sweep(tmp_path, **options)
    xr.testing.assert_equal(sweep(tmp_path, **options, trust_checkpoint=True), first)
    shift += 1
    assert_refused(tmp_path, "mine at step 0", **options)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
@pytest.mark.newest
def test_a_checkpoint_of_each_format_opens_whole_and_goes_on(version, tmp_path):
    """Saved by `small_sweep(**EVERYTHING, epochs=2)`, beside its result. Never remake one."""
    folder = shutil.copytree(FIXTURES / f"checkpoint-{version}", tmp_path / "widths=[7,5]")
    resume = functools.partial(small_sweep, **EVERYTHING, checkpoint=folder, trust_checkpoint=True)
    if version == 1:
        with pytest.raises(ValueError, match=r"in format 1.*\n.*trust_checkpoint=True"):
            resume(trust_checkpoint=False)
    stored, again = flow.load(folder / "result.nc"), resume(epochs=2)
    xr.testing.assert_equal(again.drop_vars(again.variables.keys() - stored.variables), stored)
    found, fresh = resume(), small_sweep(**EVERYTHING)
    if version < 4:
        fresh["spread"] = fresh.spread.where(fresh.step > stored.step[-1])
    xr.testing.assert_allclose(*(each.sel(estimator="gibbs") for each in (found, fresh)), atol=1e-4)
    xr.testing.assert_equal(resume(trust_checkpoint=False), found)


def test_an_older_checkpoint_of_a_users_loss_is_judged_seed_by_seed(tmp_path):
    options = {"loss": optax.softmax_cross_entropy_with_integer_labels, "epochs": 1}
    fresh = small_sweep(**options, checkpoint=tmp_path / "new")
    [entry] = _store.newest(tmp_path / "new")
    arrays = _store.read(tmp_path / "new", entry)
    (tmp_path / "old").mkdir()
    kept = {name: arrays[name] for name in arrays if not re.search("chance|log_loss", name)}
    _store.write(tmp_path / "old", entry, kept)
    assert 0 < fresh.never_learned.sum() < 5
    xr.testing.assert_identical(small_sweep(**options, checkpoint=tmp_path / "old"), fresh)


def test_a_checkpoint_from_before_grids_answers_for_no_grid(tmp_path):
    folder = shutil.copytree(FIXTURES / "checkpoint-2", tmp_path / "saved")
    grid = {"optimizer": optax.adam, "grid": {"learning_rate": [0.02]}}
    assert_refused(folder, "the grid: {} then", **EVERYTHING, **grid)


def test_format_1_opens_without_the_index_that_a_bracket_in_its_path_cost_it(tmp_path):
    whole = FIXTURES / "checkpoint-1"
    [entry] = _store.newest(whole)
    saved = shutil.copytree(whole / entry.name, tmp_path / entry.name)
    manifest = json.loads((saved / "jaxgibbs.json").read_text())
    for lost in [saved / "manifest.ocdbt", *saved.glob("d/*")]:
        lost.unlink()
        del manifest["sha256"][lost.relative_to(saved).as_posix()]
    (saved / "jaxgibbs.json").write_text(json.dumps(manifest))
    np.testing.assert_equal(_store.read(tmp_path, entry), _store.read(whole, entry))


@pytest.mark.newest
def test_reading_another_array_of_the_same_shape_is_noticed():
    def reading(name):
        net = networks.Network(
            lambda key, x: {"params": {"a": jnp.ones((4, 3)), "b": jnp.ones((4, 3))}},
            lambda variables, x: networks.Layers(logits=x @ sum(variables["params"].values())),
        )
        return identity(net, probes={"mine": lambda v, *_: v["params"][name].sum()})

    assert _identity.compare(reading("a"), reading("a")) == ([], [])
    [difference], _ = _identity.compare(reading("a"), reading("b"))
    assert difference.startswith("the probe 'mine'")


def test_ignoring_other_examples_is_noticed():
    def ignoring(count):
        classes = np.where((Y == 0) & (np.arange(50) < count), -1, Y)
        return identity(splits={"own": (X, Y, classes)}, ignore_label=-1)

    [difference], _ = _identity.compare(ignoring(10), ignoring(40))
    assert difference.startswith("the 'own' split's labels")
