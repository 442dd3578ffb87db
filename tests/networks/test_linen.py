import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxgibbs import flow, networks, posterior
from support import IMAGES, KEY, TRAIN, compact, reference_bits, reference_layers

X, Y = TRAIN


class MLP(nn.Module):
    depth: int = 2

    @nn.compact
    def __call__(self, x):
        for _ in range(self.depth):
            x = jnp.tanh(nn.Dense(4)(x))
        return nn.Dense(3)(x)


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(not train, momentum=0.5)(nn.Conv(2, (2, 2))(x))
        x = nn.Dropout(0.5, deterministic=not train)(nn.relu(x))
        return nn.Dense(3)(x.reshape(len(x), -1))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = x + nn.MultiHeadDotProductAttention(1)(x)
        self.sow("intermediates", "mixed", x)
        x = x + jnp.tanh(nn.Dense(x.shape[-1])(x))
        self.sow("intermediates", "fed", x)
        return x, None


def stacked(block, **axes):
    return nn.scan(
        block, variable_axes={"params": 0, **axes}, split_rngs={"params": True}, length=2
    )


class Attention(nn.Module):
    wrap: str = "loop"

    @nn.compact
    def __call__(self, x):
        x = x.reshape(len(x), 2, 2)
        self.sow("intermediates", "tokens", x)
        if self.wrap == "scan":
            x, _ = stacked(nn.remat(Block), intermediates=0)(name="block")(x, None)
        else:
            block = {"loop": Block, "remat": nn.remat(Block), "jit": nn.jit(Block)}[self.wrap]
            block = block(name="block")
            x, _ = block(block(x)[0])
        self.sow("losses", "auxiliary", x.sum())
        self.sow("features", "average", x := x.mean(axis=1))
        self.sow("intermediates", "logits", x := nn.Dense(3)(x))
        return x


def layers_of(module, **options):
    net = networks.from_linen(module, **options)
    return net.apply(net.init(KEY, X), X)


@pytest.mark.parametrize("depth", [2, 12])
@pytest.mark.usefixtures("full_precision")
def test_an_mlp_gives_its_post_activations_in_call_order(depth):
    variables = MLP(depth).init(KEY, X)
    net = networks.from_linen(MLP(depth))
    jax.tree.map(assert_array_equal, net.init(KEY, X), variables)
    layers = net.apply(variables, X)
    assert list(layers) == [f"Dense_{k}:in" for k in range(1, depth + 1)] + ["logits"]
    for found, expected in zip(layers.values(), reference_layers(variables, X), strict=True):
        assert_allclose(found, expected, atol=1e-5)


def test_training_drops_out_and_updates_statistics_and_measuring_does_neither():
    net = networks.from_linen(CNN())
    start = net.init(KEY, IMAGES)
    logits, variables = net.train(KEY, start, IMAGES)
    assert not np.allclose(logits, net.train(jax.random.key(1), start, IMAGES)[0], atol=0.01)
    convolved = nn.Conv(2, (2, 2)).apply({"params": start["params"]["Conv_0"]}, IMAGES)
    mean = variables["batch_stats"]["BatchNorm_0"]["mean"]
    assert_allclose(mean, 0.5 * convolved.mean(axis=(0, 1, 2)), atol=1e-6)

    layers = net.apply(variables, IMAGES)
    assert list(layers) == ["Dense_0:in", "logits"]
    assert_allclose(layers["logits"], CNN().apply(variables, IMAGES, train=False), atol=1e-6)
    with pytest.raises(ValueError, match=r"lack .*batch_stats"):
        net.apply({"params": variables["params"]}, IMAGES)


def test_a_cnn_in_a_sweep_is_measured_in_evaluation_mode():
    net = networks.from_linen(CNN(), train_kwargs={"train": True}, eval_kwargs={"train": False})
    options = {"optimizer": optax.sgd(0.3), "epochs": 4, "batch_size": None}
    result = flow.sweep(KEY, net, (IMAGES, Y), seeds=2, group_size=2, **options)
    variables, _ = flow.run(jax.random.fold_in(KEY, 1), net, (IMAGES, Y), **options)
    assert abs(variables["batch_stats"]["BatchNorm_0"]["mean"]).min() > 0
    expected = reference_bits(CNN().apply(variables, IMAGES), Y)[1]
    assert_allclose(result.i_y.sel(seed=1, step=4, layer="logits"), expected, atol=1e-4)


@pytest.mark.parametrize("wrap", ["loop", "remat", "jit", "scan"])
@pytest.mark.newest
def test_sown_layers_come_in_call_order(wrap):
    module = Attention(wrap)
    net, own_variables = networks.from_linen(module), module.init(KEY, X)
    assert list(net.init(KEY, X)) == ["params"]
    layers = net.apply(own_variables, X)
    inner = ["block/mixed[0]", "block/fed[0]", "block/mixed[1]", "block/fed[1]"]
    assert list(layers) == ["tokens", *inner, "average", "logits"]
    logits, sown = module.apply(own_variables, X, mutable="intermediates")
    fed = np.reshape(sown["intermediates"]["block"]["fed"], (2, 50, 2, 2))
    assert_allclose([layers["block/fed[0]"], layers["block/fed[1]"]], fed, atol=1e-5)
    assert_allclose(layers["logits"], logits, atol=1e-5)


def test_an_input_that_several_layers_read_is_one_layer():
    def branches(self, x):
        hidden = nn.relu(nn.Dense(4)(x)) + nn.Dense(4)(x)
        shared = nn.Dense(4, name="shared")
        return shared(shared(nn.MultiHeadDotProductAttention(1, name="mix")(hidden[:, None])[:, 0]))

    names = ["mix/query:in", "mix/out:in", "shared:in[0]", "shared:in[1]", "logits"]
    assert list(layers_of(compact(branches))) == names


def test_a_switch_is_found_by_name_or_given():
    class Field(nn.Module):
        deterministic: bool = True

        @nn.compact
        def __call__(self, x):
            return nn.Dropout(0.5, deterministic=self.deterministic)(nn.Dense(3)(x))

    @dataclasses.dataclass(frozen=True)
    class Config:
        deterministic: bool = False

    class Configured(nn.Module):
        config: Config

        @nn.compact
        def __call__(self, x):
            return nn.Dropout(0.5)(nn.Dense(3)(x), self.config.deterministic)

    def attending(self, x, testing=True):
        return nn.MultiHeadDotProductAttention(1, dropout_rate=0.5, deterministic=testing)(x)

    def unusual(self, x, mode="test"):
        return nn.Dropout(0.5, deterministic=mode == "test")(nn.Dense(3)(x))

    for net in (
        networks.from_linen(Field()),
        networks.from_linen(Configured(Config())),
        networks.from_linen(Field(deterministic=False)),
        networks.from_linen(compact(unusual), train_kwargs={"mode": "learn"}),
    ):
        variables = net.init(KEY, X)
        assert 0.3 < np.mean(net.train(KEY, variables, X)[0] == 0) < 0.7
        assert np.all(net.apply(variables, X)["logits"])
    for call in (unusual, attending):
        net = networks.from_linen(compact(call))
        with pytest.raises(ValueError, match="but no known switch"):
            net.train(KEY, net.init(KEY, X), X)


def test_state_is_told_from_sown_values_by_whether_the_model_needs_it():
    def call(self, x):
        (shift,) = self.variable("constants", "shift", lambda: (jnp.zeros(()),)).value
        self.sow("kept", "last", x + shift, reduce_fn=lambda old, new: new, init_fn=lambda: 0)
        self.sow("losses", "size", abs(x).sum(axis=1))
        return nn.Dense(3)(x)

    net = networks.from_linen(compact(call))
    variables = net.init(KEY, X)
    assert set(variables) == set(net.train(KEY, variables, X)[1]) == {"params", "constants"}
    layers = net.apply(variables | {"constants": {"shift": (2.0,)}}, X)
    assert list(layers) == ["last", "logits"]
    assert_allclose(layers["last"], X + 2)
    with pytest.raises(ValueError, match=r"lack .*constants"):
        net.apply({"params": variables["params"]}, X)


def test_logits_can_be_picked_out_of_another_output():
    expected = layers_of(compact(lambda self, x: nn.Dense(3)(x)))["logits"]
    pair = compact(lambda self, x: (nn.Dense(3)(x), x))
    assert_allclose(layers_of(pair, logits=lambda output: output[0])["logits"], expected)
    probabilities = compact(lambda self, x: nn.softmax(nn.Dense(3)(x)))
    found = layers_of(probabilities, logits=jnp.log)["logits"]
    assert_allclose(found, nn.log_softmax(expected), atol=1e-5)


class Silent(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.Dense(4)(jnp.tanh(x)), None


def state_of(cell):
    return lambda x: nn.RNN(cell(4))(x.reshape(len(x), 2, 2))[:, -1]


@pytest.mark.parametrize(
    "body",
    [
        state_of(nn.OptimizedLSTMCell),
        state_of(nn.GRUCell),
        lambda x: stacked(Silent)()(x, None)[0],
        lambda x: nn.Embed(2, 4)((x > 0).astype(int)).mean(1),
    ],
)
@pytest.mark.usefixtures("full_precision")
def test_the_input_of_the_last_dense_is_always_a_layer(body):
    model = compact(lambda self, x: nn.Dense(3, name="head")(body(x)))
    variables = model.init(KEY, X)
    layers = networks.from_linen(model).apply(variables, X)
    assert list(layers) == ["head:in", "logits"]
    from_layer = nn.Dense(3).apply({"params": variables["params"]["head"]}, layers["head:in"])
    assert_allclose(from_layer, model.apply(variables, X), atol=1e-6)


@pytest.mark.parametrize("wrap", [nn.remat, nn.jit])
@pytest.mark.usefixtures("full_precision")
@pytest.mark.newest
def test_layers_are_read_inside_remat_and_jit(wrap):
    model = wrap(MLP)()
    variables = model.init(KEY, X)
    model.apply(variables, X)  # nn.jit remembers this trace
    layers = networks.from_linen(model).apply(variables, X)
    for found, expected in zip(layers.values(), reference_layers(variables, X), strict=True):
        assert_allclose(found, expected, atol=1e-5)


def test_the_logits_need_no_sow_even_if_every_layer_is_in_a_scan():
    model = compact(lambda self, x: stacked(Silent)()(x, None)[0])
    variables = model.init(KEY, X)
    found = flow.measure(networks.from_linen(model), variables, TRAIN, layers=["logits"])
    assert_allclose(found.i_x[0, 0], reference_bits(model.apply(variables, X), Y)[0], atol=1e-3)


def test_a_collection_that_the_model_can_do_without_is_still_read():
    def call(self, x):
        return nn.Dense(3)(x) * self.get_variable("calibration", "factor", 1.0)

    model = compact(call)
    variables = model.init(KEY, X) | {"calibration": {"factor": jnp.array(3.0)}}
    found = networks.from_linen(model).apply(variables, X)["logits"]
    assert_allclose(found, model.apply(variables, X), atol=1e-5)


class Tuned(nn.Module):
    use_running_average: bool
    deterministic: bool

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(self.use_running_average)(x)
        return nn.Dropout(0.5, deterministic=self.deterministic)(nn.Dense(3)(x))


def test_a_field_that_freezes_the_statistics_stays():
    def trained(*fields, **options):
        net = networks.from_linen(Tuned(*fields), **options)
        logits, variables = net.train(KEY, net.init(KEY, X), X)
        return bool(variables["batch_stats"]["BatchNorm_0"]["mean"].any()), not logits.all()

    assert trained(False, False) == (True, True)
    assert trained(True, False) == (False, True)
    assert trained(True, True, train_kwargs={}) == (False, False)
    assert trained(False, True, train_kwargs={}) == (True, False)
    with pytest.raises(ValueError, match=r"wholly in evaluation mode.*train_kwargs=\{\}"):
        trained(True, True)


@pytest.mark.newest
@pytest.mark.slow
def test_weights_that_name_their_axes_train_and_form_the_same_scales():
    def model(initializer):
        return nn.Sequential([nn.Dense(n, kernel_init=initializer) for n in (1, 4, 3)])

    lecun, found = nn.initializers.lecun_normal(), []
    for initializer in (lecun, nn.with_partitioning(lecun, (None, "model"))):
        net = networks.from_linen(model(initializer))
        result = flow.sweep(KEY, net, TRAIN, optimizer=optax.sgd(1), epochs=1, batch_size=None)
        curvature = posterior.gauss_newton(net, net.init(KEY, X), TRAIN, structure="diagonal")
        assert curvature.sizes == (5, 8, 15)
        found.append((result.loss.values.tolist(), curvature.groups))
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("module", "error", "message"),
    [
        (MLP, TypeError, r"an instance .* from_linen\(MyModel\(\)\)"),
        (type("Empty", (nn.Module,), {})(), TypeError, "no __call__"),
        (compact(lambda self, x, mask: x), TypeError, "'mask'.* in train_kwargs"),
        (compact(lambda self, x: (nn.Dense(3)(x), x)), TypeError, "a tuple .* logits="),
        (compact(lambda self, x: nn.softmax(nn.Dense(3)(x))), ValueError, "ends in a softmax"),
        (
            compact(lambda self, x: nn.Dropout(0.5)(nn.Dense(3)(x), False)),
            ValueError,
            "eval_kwargs",
        ),
        (compact(lambda self, x: nn.BatchNorm(False)(x)), ValueError, "eval_kwargs"),
    ],
)
def test_a_model_that_cannot_be_adapted_is_refused_before_training(module, error, message):
    with pytest.raises(error, match=message):
        flow.sweep(
            KEY, networks.from_linen(module), TRAIN, optimizer=optax.sgd(1), epochs=1, batch_size=8
        )
