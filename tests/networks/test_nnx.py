import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

from jaxgibbs import flow, networks, posterior
from support import IMAGES, KEY, TRAIN, reference_bits

X, Y = TRAIN


class MLP(nnx.Module):
    def __init__(self, depth, *, rngs):
        self.head = nnx.Linear(4, 3, rngs=rngs)
        self.stack = nnx.List([nnx.Linear(4, 4, rngs=rngs) for _ in range(depth)])

    def __call__(self, x):
        for linear in self.stack:
            x = jnp.tanh(linear(x))
        return self.head(x)


class CNN(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(1, 2, (2, 2), rngs=rngs)
        self.norm = nnx.BatchNorm(2, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.relu(self.norm(self.conv(x)))).reshape(len(x), -1))


class Block(nnx.Module):
    def __init__(self, sows, rngs):
        self.sows, self.linear = sows, nnx.Linear(4, 4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        update = jnp.tanh(self.linear(x))
        x = x + self.dropout(update)
        if self.sows:
            self.sow(nnx.Intermediate, "update", update)
            self.sow(nnx.Intermediate, "sum", x)
        return x


class Residual(nnx.Module):
    def __init__(self, wrap, sows, rngs):
        self.wrap, self.head = wrap, nnx.Linear(4, 3, rngs=rngs)
        if wrap == "scan":
            self.block = nnx.vmap(lambda rngs: Block(sows, rngs))(rngs.split(2))
        else:
            self.block = Block(sows, rngs)

    def __call__(self, x):
        if self.wrap == "scan":
            step = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            return self.head(step(x, self.block))
        step = nnx.remat(Block.__call__) if self.wrap == "remat" else Block.__call__
        return self.head(step(self.block, step(self.block, x)))


@pytest.mark.parametrize("depth", [2, 12])
@pytest.mark.usefixtures("full_precision")
def test_an_mlp_gives_its_post_activations_in_call_order(depth):
    model = MLP(depth, rngs=nnx.Rngs(0))
    net = networks.from_nnx(model)
    layers, hidden = net.apply(net.init(KEY, X), X), X
    assert list(layers) == [f"stack/{k}:in" for k in range(1, depth)] + ["head:in", "logits"]
    for found, linear in zip(layers.values(), model.stack, strict=False):
        hidden = np.tanh(hidden @ np.array(linear.kernel[...]))
        assert_allclose(found, hidden, atol=1e-5)
    assert_allclose(layers["logits"], model(X), atol=1e-5)


def test_a_function_gives_fresh_weights_and_an_instance_keeps_its_own():
    def kernels(model):
        init = networks.from_nnx(model).init
        return [init(jax.random.key(seed), X)["params"]["head"]["kernel"] for seed in (0, 1)]

    model = MLP(2, rngs=nnx.Rngs(0))
    assert not np.allclose(*kernels(lambda rngs: MLP(2, rngs=rngs)))
    assert_array_equal(kernels(model), [model.head.kernel[...]] * 2)


@pytest.mark.newest
def test_training_drops_out_and_updates_statistics_and_measuring_does_neither():
    model = CNN(nnx.Rngs(0))
    net = networks.from_nnx(model)
    start = net.init(KEY, IMAGES)
    logits, variables = net.train(KEY, start, IMAGES)
    assert not np.allclose(logits, net.train(jax.random.key(1), start, IMAGES)[0], atol=0.01)
    mean = variables["batch_stats"]["norm"]["mean"]
    assert_allclose(mean, 0.5 * model.conv(IMAGES).mean(axis=(0, 1, 2)), atol=1e-6)
    layers = net.apply(variables, IMAGES)
    assert list(layers) == ["head:in", "logits"]

    assert not model.norm.mean[...].any()
    assert not model.dropout.deterministic
    assert type(model.head) is nnx.Linear
    nnx.update(model, *variables.values())
    jax.tree.map(assert_array_equal, networks.nnx_variables(model), variables)
    jax.tree.map(assert_array_equal, net.init(KEY, IMAGES), start)
    model.eval()
    assert_allclose(layers["logits"], model(IMAGES), atol=1e-6)


@pytest.mark.slow
def test_a_cnn_in_a_sweep_is_measured_in_evaluation_mode():
    net, model = networks.from_nnx(CNN), CNN(nnx.Rngs(0))
    options = {"optimizer": optax.sgd(0.3), "epochs": 4, "batch_size": None}
    result = flow.sweep(KEY, net, (IMAGES, Y), seeds=2, group_size=2, **options)
    variables, _ = flow.run(jax.random.fold_in(KEY, 1), net, (IMAGES, Y), **options)
    nnx.update(model, *variables.values())
    model.eval()
    assert abs(model.norm.mean[...]).min() > 0
    expected = reference_bits(model(IMAGES), Y)[1]
    assert_allclose(result.i_y.sel(seed=1, step=4, layer="logits"), expected, atol=1e-4)


@pytest.mark.parametrize("wrap", ["loop", "remat", "scan"])
@pytest.mark.usefixtures("full_precision")
@pytest.mark.newest
def test_sown_layers_come_in_call_order(wrap):
    net = networks.from_nnx(lambda rngs: Residual(wrap, True, rngs))
    variables = net.init(KEY, X)
    layers = net.apply(variables, X)
    names = ["block/update[0]", "block/sum[0]", "block/update[1]", "block/sum[1]", "logits"]
    assert list(layers) == names
    kernels, hidden = (
        np.broadcast_to(variables["params"]["block"]["linear"]["kernel"], (2, 4, 4)),
        X,
    )
    for turn, kernel in enumerate(kernels):
        hidden = hidden + np.tanh(hidden @ kernel)
        assert_allclose(layers[f"block/sum[{turn}]"], hidden, atol=1e-5)
    logits, updated = net.train(KEY, variables, X)
    assert not np.allclose(logits, layers["logits"], atol=0.01)
    assert jax.tree.structure(updated) == jax.tree.structure(variables)


class Called(nnx.Module):
    """Takes its switch and its random numbers as arguments."""

    def __init__(self, rngs):
        self.linear, self.dropout = nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5)
        self.norm = nnx.BatchNorm(4, rngs=rngs)

    def __call__(self, x, train, rngs, noisy=False, adapts=False):
        x = self.norm(self.linear(x), use_running_average=not adapts)
        return self.dropout(x, deterministic=not (train or noisy), rngs=rngs)


def test_a_switch_and_random_numbers_can_be_arguments():
    net = networks.from_nnx(Called)
    variables = net.init(KEY, X)
    assert 0.3 < np.mean(net.train(KEY, variables, X)[0] == 0) < 0.7
    assert np.all(net.apply(variables, X)["logits"])


class Odd(nnx.Module):
    """Holds a Dict and a bare array, and has a switch of its own."""

    def __init__(self, rngs):
        self.heads = nnx.Dict({name: nnx.Linear(4, 3, rngs=rngs) for name in "ab"})
        self.shift, self.is_training = jnp.ones((1, 4)), False
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        x = self.dropout(x + self.shift, deterministic=not self.is_training)
        self.sow(nnx.Intermediate, "dropped", x)
        return sum(head(x) for head in self.heads.values()) / len(self.heads)


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_a_model_with_odd_parts_computes_the_same_even_after_it_has_sown():
    model, net = Odd(nnx.Rngs(0)), networks.from_nnx(Odd)
    expected = model(X)
    for each in (net, networks.from_nnx(model)):
        layers = each.apply(networks.nnx_variables(model), X)
        assert_allclose(layers["logits"], expected, atol=1e-6)
        assert list(layers) == ["dropped", "logits"]
    assert not np.allclose(net.train(KEY, networks.nnx_variables(model), X)[0], expected, atol=0.1)


@pytest.mark.parametrize(
    ("wrap", "names"), [("scan", ["head:in"]), ("remat", ["block/linear:in", "head:in"])]
)
def test_layers_are_found_without_sow_after_a_scan_and_inside_remat(wrap, names):
    model = Residual(wrap, False, nnx.Rngs(0))
    layers = networks.from_nnx(model).apply(networks.nnx_variables(model), X)
    assert list(layers) == [*names, "logits"]
    model.eval()
    assert_allclose(model.head(layers["head:in"]), model(X), atol=1e-5)


class InOrder(nnx.Module):
    """Its layers' names do not sort in the order of their use."""

    def __init__(self, hold, rngs):
        layers = {name: nnx.Linear(4, 4, rngs=rngs) for name in ("input", "hidden", "output")}
        for name, value in ({"layers": hold(layers)} if hold else layers).items():
            setattr(self, name, value)

    def __call__(self, x):
        for layer in getattr(self, "layers", vars(self)).values():
            x = layer(jnp.tanh(x)) if isinstance(layer, nnx.Linear) else x
        return x


@pytest.mark.parametrize("hold", [nnx.Dict, nnx.data, None])
@pytest.mark.newest
def test_layers_run_in_the_models_own_order(hold):
    model = InOrder(hold, nnx.Rngs(0))
    variables = networks.nnx_variables(model)
    for net in (networks.from_nnx(model), networks.from_nnx(lambda rngs: InOrder(hold, rngs))):
        assert_allclose(net.apply(variables, X)["logits"], model(X), atol=1e-6)
        assert_allclose(net.train(KEY, variables, X)[0], model(X), atol=1e-6)


class Indirect(nnx.Module):
    def __init__(self, wrap, rngs):
        self.linear = nnx.Linear(4, 3, rngs=rngs)
        self.forward = wrap(self)

    def __call__(self, x):
        return self.forward(x)


@pytest.mark.parametrize(
    "wrap", [lambda model: lambda x: model.linear(x), lambda model: model.linear.__call__]
)
@pytest.mark.newest
def test_a_model_whose_copy_computes_something_else_is_refused_and_left_as_it_was(wrap):
    model = Indirect(wrap, nnx.Rngs(0))
    before = model(X)
    for given in (model, lambda rngs: Indirect(wrap, rngs)):
        net = networks.from_nnx(given)
        for _ in range(2):
            with pytest.raises(ValueError, match="other logits than the model itself"):
                flow.measure(net, networks.nnx_variables(model), TRAIN)
    assert_array_equal(model(X), before)


@pytest.mark.newest
def test_a_frozen_layer_stays_frozen_and_a_wholly_frozen_model_is_asked_about():
    def trained(model, **options):
        net = networks.from_nnx(model, **options)
        variables = net.init(KEY, IMAGES)
        logits, updated = net.train(KEY, variables, IMAGES)
        moved = bool(updated["batch_stats"]["norm"]["mean"].any())
        return moved, not np.allclose(logits, net.train(jax.random.key(1), variables, IMAGES)[0])

    model = CNN(nnx.Rngs(0))
    model.norm.use_running_average = True
    assert trained(model) == (False, True)
    model.train()
    model.dropout.deterministic = True
    assert trained(model) == (True, False)
    model.eval()
    with pytest.raises(ValueError, match=r"wholly in evaluation mode.*model\.train\(\)"):
        trained(model)
    assert trained(model, train_kwargs={}) == (False, False)
    found = networks.from_nnx(model).apply(networks.nnx_variables(model), IMAGES)
    assert_allclose(found["logits"], model(IMAGES), atol=1e-6)


@pytest.mark.slow
def test_weights_that_name_their_axes_need_no_mesh():
    def make(rngs):
        boxed = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
        return nnx.Sequential(nnx.Linear(4, 4, kernel_init=boxed, rngs=rngs), MLP(0, rngs=rngs))

    with jax.set_mesh(jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))):
        sharded = make(nnx.Rngs(0))
    for net in (networks.from_nnx(make), networks.from_nnx(sharded)):
        result = flow.sweep(KEY, net, TRAIN, optimizer=optax.sgd(0.1), epochs=1, batch_size=None)
        assert (result.loss.diff("step") < 0).all()
        assert posterior.gauss_newton(net, net.init(KEY, X), TRAIN).sizes == (20, 15)


class Overriding(nnx.Module):
    def __init__(self, layer):
        self.linear, self.layer = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), layer

    def __call__(self, x, testing=True):
        return self.layer(self.linear(x), **{self.switch: testing})

    @property
    def switch(self):
        return "deterministic" if isinstance(self.layer, nnx.Dropout) else "use_running_average"


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (nn.Dense(3), {}, TypeError, "use from_linen"),
        (lambda rngs: Overriding(nnx.Dropout(0.5, rngs=rngs)), {}, ValueError, "no known switch"),
        (lambda rngs: Overriding(nnx.BatchNorm(4, rngs=rngs)), {}, ValueError, "no known switch"),
        (MLP, {}, TypeError, "depth"),
        (lambda rngs: None, {}, TypeError, "made a NoneType"),
        (CNN, {"train_kwargs": {"train": True}}, TypeError, "unexpected keyword argument 'train'"),
        (Called, {"eval_kwargs": {"noisy": True}}, ValueError, "draws random numbers"),
        (Called, {"eval_kwargs": {"adapts": True}}, ValueError, "updates its variables"),
    ],
)
def test_a_model_that_cannot_be_adapted_is_refused_before_training(model, options, error, message):
    training = {"optimizer": optax.sgd(1), "epochs": 1, "batch_size": 8}
    with pytest.raises(error, match=message):
        flow.sweep(KEY, networks.from_nnx(model, **options), TRAIN, **training)


class Switched(nnx.Module):
    def __init__(self, training, *parts):
        self.training, self.parts = training, nnx.List(parts)
        self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return sum((part(x) for part in self.parts), self.norm(x, not self.training))


def test_a_switch_of_the_models_own_is_left_where_it_was_set_on_purpose():
    def moved(model, **options):
        net, variables = networks.from_nnx(model, **options), networks.nnx_variables(model)
        statistics = net.train(KEY, variables, TRAIN[0])[1]["batch_stats"]
        norms = [statistics, *statistics.get("parts", {}).values()]
        return [bool(each["norm"]["mean"].any()) for each in norms]

    assert moved(Switched(False, Switched(False))) == [True, True]
    assert moved(Switched(False, Switched(False)), train_kwargs={}) == [False, False]
    assert moved(Switched(False, Switched(False), Switched(True))) == [False, False, True]


@pytest.mark.newest
def test_a_list_of_layers_may_lie_inside_a_transform():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.block = nnx.Sequential(nnx.Linear(4, 3, rngs=rngs), nnx.tanh)

        def __call__(self, x):
            return nnx.remat(lambda block, x: block(x))(self.block, x)

    model = Model(nnx.Rngs(0))
    found = networks.from_nnx(model).apply(networks.nnx_variables(model), TRAIN[0])
    assert_allclose(found["logits"], model(TRAIN[0]), atol=1e-6)
