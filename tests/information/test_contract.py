"""What every estimator promises."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose
from scipy import stats

import references
from jaxgibbs import flow, information, networks
from support import ADAM, KEY, reference_bits

pytestmark = pytest.mark.rounding

# Each estimator under its defaults, with its slow reference and the tolerance in bits.
CASES = {
    "gibbs": (reference_bits, 1e-5),
    "binned": (references.binned, 1e-5),
    "adaptive_binned": (references.adaptive_binned, 1e-5),
    "kde": (functools.partial(references.kde, variance=0.1), 1e-5),
    "matrix_renyi": (references.matrix_renyi, 1e-4),
    "noisy_channel": (functools.partial(references.noisy_channel, variance=0.1), 0.03),
}
ESTIMATORS = {name: getattr(information, name) for name in CASES}
ESTIMATORS["noisy_channel"] = functools.partial(information.noisy_channel, key=KEY)
TRACED = {name: jax.jit(functools.partial(f, num_classes=3)) for name, f in ESTIMATORS.items()}

LABELS = np.array([0] * 20 + [1] * 13 + [2] * 7)
# Multiples of 1/64, so that 1000 can be added to them exactly in float32.
LAYER = np.float32(np.round(32 * np.random.default_rng(0).normal(size=(40, 2))) / 64)
LAYER[:, 0] += LABELS / 2
LAYER[1::5] = LAYER[::5]


@pytest.fixture(params=CASES)
def name(request, strict_dtypes):
    return request.param


@pytest.fixture
def estimate(name):
    return functools.partial(ESTIMATORS[name], num_classes=3)


def test_no_estimator_is_left_out():
    functions = inspect.getmembers(information, inspect.isfunction)
    returns = {name: function.__annotations__["return"] for name, function in functions}
    assert {name for name, kind in returns.items() if kind is information.Information} == set(CASES)


def test_matches_its_reference_eagerly_and_under_a_trace(name, estimate):
    reference, tolerance = CASES[name]
    found = estimate(LAYER, LABELS)
    assert [(bits.shape, bits.dtype) for bits in found] == [((), np.float32)] * 3
    assert_allclose(found, reference(LAYER, LABELS), atol=tolerance)
    assert_allclose(TRACED[name](LAYER, LABELS), found, atol=1e-5)


@pytest.mark.slow
def test_every_estimator_runs_in_one_vmapped_sweep():
    net = networks.Network(
        lambda key, x: {"params": jax.random.normal(key, (2, 3))},
        lambda variables, x: networks.Layers(
            layer=x * variables["params"][0, 0], logits=x @ variables["params"]
        ),
    )
    options = {"optimizer": ADAM, "epochs": 0, "batch_size": None}
    data, named = (LAYER, LABELS), {name: getattr(information, name) for name in CASES}
    result = flow.sweep(
        KEY, net, data, seeds=2, group_size=2, layers="layer", estimators=named, **options
    )
    for seed in range(2):
        variables, _ = flow.run(jax.random.fold_in(KEY, seed), net, data, **options)
        for name, (reference, tolerance) in CASES.items():
            found = result.sel(seed=seed, estimator=name).squeeze()
            expected = reference(net.apply(variables, LAYER)["layer"], LABELS)
            assert_allclose([found.i_x, found.i_y, found.i_xbar], expected, atol=tolerance)
            assert found.i_y_shuffled < found.i_y + 1e-5


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=15)
@given(
    arrays(np.float32, (40, 2), elements=st.integers(-200, 200).map(lambda k: k / 16)),
    arrays(np.int64, 40, elements=st.integers(0, 2)),
    st.permutations(range(40)),
)
def test_keeps_to_its_ceilings_and_ignores_order(name, layer, labels, rows):
    found = TRACED[name](layer, labels)
    ceilings = information.ceilings(layer, labels, estimator=ESTIMATORS[name], num_classes=3)
    assert_allclose(ceilings.h_y, stats.entropy(np.bincount(labels), base=2), atol=1e-6)
    assert found.i_x <= ceilings.i_x_ceiling + 1e-4
    assert found.i_y <= ceilings.i_y_ceiling + 1e-4
    assert_allclose(found.i_x, found.i_y + found.i_xbar, atol=1e-6)
    shuffled = TRACED[name](layer[rows][:, ::-1], (labels[rows] + 1) % 3)
    assert_allclose(shuffled, found, atol=2 * CASES[name][1])


@pytest.mark.parametrize("value", [0, 0.1, 1e4])
def test_a_constant_layer_knows_nothing(estimate, value):
    found = np.array(estimate(np.full_like(LAYER, value), LABELS))
    assert ((found >= 0) & (found < 1e-5)).all(), found


def test_one_class_and_a_class_without_examples(name, estimate):
    assert 0 <= estimate(LAYER, 0 * LABELS).i_y < 1e-5
    two = LABELS.clip(0, 1)
    assert_allclose(estimate(LAYER, 2 * two), estimate(LAYER, two), atol=1e-5)


def test_one_example_knows_nothing(estimate):
    assert_allclose(estimate(LAYER[:1], [2]), 0, atol=1e-5)


def test_other_forms_of_the_same_input_give_the_same(name, estimate):
    expected = estimate(LAYER, LABELS)
    for labels in (
        LABELS[:, None],
        np.eye(3)[LABELS],
        LABELS * 1.0,
        LABELS + 5,
        ["abc"[y] for y in LABELS],
    ):
        assert_allclose(ESTIMATORS[name](LAYER, labels), expected, atol=1e-5)
    for layer in (LAYER.tolist(), LAYER.reshape(40, 1, 2, 1), LAYER.astype(np.float16)):
        assert_allclose(estimate(layer, LABELS), expected, atol=1e-5)
    whole = np.round(2 * LAYER)
    assert_allclose(estimate(whole.astype(np.int8), LABELS), estimate(whole, LABELS), atol=1e-5)


def test_an_offset_changes_nothing(estimate):
    for shifted in (LAYER + np.float32(1000), LAYER.astype(float) + 1e9):
        assert_allclose(estimate(shifted, LABELS), estimate(LAYER, LABELS), atol=1e-4)


def test_pytorch_tensors_go_straight_in(estimate):
    torch = pytest.importorskip("torch")
    tensor, labels = torch.tensor(LAYER, requires_grad=True), torch.tensor(LABELS)
    for layer in (tensor, (tensor * 1).T.contiguous().T, tensor.bfloat16()):
        assert_allclose(estimate(layer, labels), estimate(LAYER, LABELS), atol=1e-5)


@pytest.mark.parametrize("name", ["kde", "noisy_channel", "matrix_renyi"])
def test_gradients_match_differences_and_stay_finite(name, float64):
    layer, direction = np.random.default_rng(1).normal(size=(2, 40, 2))
    gradient = jax.jit(jax.grad(lambda layer: TRACED[name](layer, LABELS).i_xbar))
    ahead, behind = (TRACED[name](layer + h * direction, LABELS).i_xbar for h in (1e-5, -1e-5))
    assert_allclose((gradient(layer) * direction).sum(), (ahead - behind) / 2e-5, rtol=1e-5)
    for hard in (np.float64(LAYER), 1e4 * layer, 0 * layer):
        assert np.isfinite(gradient(hard)).all()


def test_wrong_values_raise_or_give_nan_under_a_trace(name, estimate):
    row = np.arange(40) == 7
    for layer, labels, message in [
        (np.where(row[:, None], np.float32("nan"), LAYER), LABELS, "example 7 hold NaN"),
        (np.where(row[:, None], np.float32("inf"), LAYER), LABELS, "example 7 hold .*inf"),
        (LAYER, np.where(row, 3, LABELS), "example 7 has label 3"),
        (LAYER, np.where(row, -1, LABELS), "example 7 has label -1"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimate(layer, labels)
        assert np.isnan(TRACED[name](layer, labels)).all()
    with pytest.raises(ValueError, match="40 rows and 39 labels"):
        TRACED[name](LAYER, LABELS[1:])


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("binned", {"width": -1}, ValueError, "width must be positive"),
        ("binned", {"width": 1e-60}, ValueError, "finite in float32"),
        ("binned", {"width": 1, "bins": 3}, ValueError, "either width"),
        ("binned", {"bins": 0}, ValueError, "at least 1"),
        ("binned", {"range": (1, 1)}, ValueError, "the lower first"),
        ("adaptive_binned", {"bins": 2.5}, TypeError, "integer"),
        ("kde", {"variance": np.inf}, ValueError, "variance must be positive"),
        ("kde", {"variance": [1, 2]}, ValueError, "scalar"),
        ("kde", {"bound": "both"}, ValueError, '"upper" or "lower"'),
        ("noisy_channel", {"draws": 0}, ValueError, "at least 1"),
        ("noisy_channel", {"key": 0}, TypeError, "one JAX key"),
        ("matrix_renyi", {"order": 0}, ValueError, "order must be positive"),
        ("matrix_renyi", {"width": 0}, ValueError, "width must be positive"),
    ],
)
def test_wrong_options_raise_even_under_a_trace(name, options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda a: ESTIMATORS[name](a, LABELS, **options), jnp.asarray(LAYER))


@pytest.mark.parametrize(
    ("estimator", "bits"),
    [
        (information.gibbs, 1),
        (functools.partial(information.binned, bins=4), 4),
        (functools.partial(information.binned, width=0.1), np.log2(40)),
        (functools.partial(information.adaptive_binned, bins=2), 2),
        (functools.partial(information.matrix_renyi, block_size=39), np.log2(39)),
        (information.kde, np.log2(40)),
    ],
)
def test_the_ceiling_follows_the_options(estimator, bits):
    found = information.ceilings(LAYER, LABELS, estimator=estimator)
    assert_allclose(found[3:], [bits, min(bits, stats.entropy([20, 13, 7], base=2))], rtol=1e-6)
