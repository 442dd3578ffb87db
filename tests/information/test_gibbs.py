import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose
from scipy import special, stats

from jaxgibbs import information
from jaxgibbs.information._arguments import padded
from references import reference_problem
from support import reference_bits

pytestmark = [pytest.mark.rounding, pytest.mark.usefixtures("strict_dtypes")]

# The first layer's linear outputs for the four images, from Lan & Barner's Table 1.
TABLE_1 = np.array(
    [
        [45.3, 215.7, 206.2, -62.7, -222.9, 137.1, -202.5, -171.6],
        [-53.5, -217.7, -208.4, 69.0, 224.8, -134.6, 204.1, 171.3],
        [219.4, 54.9, 78.9, -211.3, -37.4, 153.6, -106.6, -116.4],
        [-219.0, -55.9, -81.6, 208.0, 41.3, -159.6, 111.8, 122.1],
    ]
)
RNG = np.random.default_rng(0)
LAYER, LABELS = 2 * RNG.normal(size=(12, 5)).astype(np.float32), np.arange(12) % 3
traced_gibbs = jax.jit(functools.partial(information.gibbs, num_classes=3))

layers = arrays(np.float32, (12, 5), elements=st.floats(-60, 60, width=32))
labelings = arrays(np.int32, 12, elements=st.integers(0, 2))


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (lambda g: g, [0.00113, 2.00028, 2.0, 1.0]),
        (lambda g: np.maximum(g, 0), [0.00113, 2.00028, 2.0, 1.0]),
        # The paper prints 0.35 for this I(Y;F), which does not follow from its Table 1.
        (np.tanh, [2.52707, 3.0, 0.47293, 0.47293]),
        (special.expit, [2.83994, 3.0, 0.16006, 0.16006]),
    ],
    ids=["linear", "relu", "tanh", "sigmoid"],
)
def test_the_papers_tables(activation, expected):
    layer, labels = activation(TABLE_1), [0, 1, 0, 1]
    first_image = information.gibbs_entropies(layer[:1], [0]).h_f_given_x / np.log(2)
    h_f = information.gibbs_entropies(layer, labels).h_f / np.log(2)
    found = information.gibbs(layer, labels)
    assert_allclose([first_image, h_f, found.i_x, found.i_y], expected, atol=1e-5)


@pytest.mark.parametrize(("x64", "tolerance"), [(False, 1e-6), (True, 1e-9)])
def test_known_values_in_either_precision(x64, tolerance):
    layer, y = reference_problem()
    with jax.enable_x64(x64):
        found = information.gibbs(3 * layer, y)
    assert found.i_x.dtype == (np.float64 if x64 else np.float32)
    assert_allclose(found[:2], [0.514231244, 0.002407099], atol=tolerance, rtol=0)


def test_measure_and_entropies_match_scipy():
    probs = special.softmax(LAYER.astype(float), axis=1)
    assert_allclose(information.gibbs_log_probs(LAYER), np.log(probs), atol=1e-5)
    by_class = [stats.entropy(probs[y::3].mean(axis=0)) for y in range(3)]
    expected = stats.entropy(probs.mean(0)), stats.entropy(probs, axis=1).mean(), np.mean(by_class)
    assert_allclose(information.gibbs_entropies(LAYER, LABELS), expected, atol=1e-6)


@given(layers, labelings)
def test_agrees_with_the_joint_table_and_keeps_its_bounds(layer, labels):
    found = traced_gibbs(layer, labels)
    assert_allclose(found, reference_bits(layer, labels), atol=1e-5)
    assert 0 <= found.i_y <= found.i_x <= np.log2(5) + 1e-5
    assert found.i_y <= stats.entropy(np.bincount(labels), base=2) + 1e-5
    assert found.i_xbar >= 0


@given(layers, labelings, st.permutations(range(12)), st.permutations(range(5)))
def test_order_of_examples_units_and_classes_is_irrelevant(layer, labels, rows, units):
    shuffled = traced_gibbs(layer[rows][:, units], (labels[rows] + 1) % 3)
    assert_allclose(shuffled, traced_gibbs(layer, labels), atol=1e-5)


@pytest.mark.parametrize("shape", [(12, 1), (12, 5), (5000, 96), (1500, 4096), (600, 30_000)])
def test_a_constant_layer_knows_nothing(shape):
    labels = np.arange(shape[0]) % 3
    for row in (np.zeros(shape[1]), *np.random.default_rng(1).normal(size=(3, shape[1]))):
        found = np.array(information.gibbs(np.broadcast_to(row, shape), labels))
        assert ((found >= 0) & (found < 1e-5)).all(), found


def test_a_very_wide_layer_stays_accurate_in_float32():
    layer = np.random.default_rng(3).normal(size=(600, 30_000)).astype(np.float32)
    labels = np.arange(600) % 3
    assert_allclose(information.gibbs(layer, labels), reference_bits(layer, labels), atol=1e-5)


def test_one_class_leaves_nothing_to_know_of_the_label():
    assert 0 <= information.gibbs(LAYER, np.zeros(12)).i_y < 1e-5


def test_a_class_without_examples_changes_nothing():
    found = information.gibbs(LAYER, 2 * LABELS, num_classes=7)
    assert_allclose(found, reference_bits(LAYER, LABELS), atol=1e-5)


def test_classes_weigh_by_frequency():
    found = information.gibbs([[50, 0]] * 18 + [[0, 0]] * 2, [0] * 18 + [1] * 2)
    assert_allclose(found.i_y, 0.186397, atol=1e-6)


@pytest.mark.parametrize("extreme", [710, 1e4, 3e38, -np.inf])
def test_extreme_activations_give_right_values_and_finite_gradients(extreme):
    layer = LAYER.copy()
    layer[::2, 0] = extreme
    assert_allclose(information.gibbs(layer, LABELS), reference_bits(layer, LABELS), atol=1e-5)
    with_empty_class = jax.jacrev(lambda a: information.gibbs(a, LABELS, num_classes=4))
    assert np.isfinite(with_empty_class(layer)).all()


def test_a_shift_changes_nothing():
    found = information.gibbs(LAYER + np.float32(1000), LABELS)
    assert_allclose(found, reference_bits(LAYER, LABELS), atol=1e-3)


def test_gradient_matches_finite_differences_of_the_reference():
    # More rows than one chunk, so that the gradient passes through a merge.
    rng = np.random.default_rng(2)
    layer, direction = rng.normal(size=(2, 2100, 4))
    labels = layer[:, :3].argmax(axis=1)
    with jax.enable_x64():
        jacobian = np.array(jax.jacrev(information.gibbs)(layer, labels))
    ahead, behind = (reference_bits(layer + step * direction, labels) for step in (1e-5, -1e-5))
    assert_allclose((jacobian * direction).sum(axis=(1, 2)), (ahead - behind) / 2e-5, atol=1e-8)


def test_vmap_over_layers_and_labels():
    stack, labels = np.stack([LAYER, 3 * LAYER]), np.stack([LABELS, np.sort(LABELS)])
    expected = list(map(reference_bits, stack, labels))
    assert_allclose(np.transpose(jax.vmap(traced_gibbs)(stack, labels)), expected, atol=1e-5)


BINARY = LABELS % 2
INDEX_FORMS = {
    "list": BINARY.tolist(),
    "column": BINARY[:, None],
    "one-hot": np.eye(2)[BINARY],
    "boolean one-hot": np.eye(2, dtype=bool)[BINARY],
    "bool": BINARY.astype(bool),
    "whole floats": BINARY.astype(float),
    "uint8": BINARY.astype(np.uint8),
    "jax": jnp.asarray(BINARY),
}
VALUE_FORMS = {
    "from 1": BINARY + 1,
    "objects": np.array(["cat", "dog"], object)[BINARY],
    "signs": 2 * BINARY - 1,
    "past int32": BINARY * 2**40,
    "names": np.array(["cat", "dog"])[BINARY],
}


@pytest.mark.parametrize("form", INDEX_FORMS | VALUE_FORMS)
def test_every_form_of_label_gives_the_same(form):
    labels, expected = (INDEX_FORMS | VALUE_FORMS)[form], reference_bits(LAYER, BINARY)
    assert_allclose(information.gibbs(LAYER, labels), expected, atol=1e-5)
    if form in INDEX_FORMS:
        assert_allclose(information.gibbs(LAYER, labels, num_classes=2), expected, atol=1e-5)
        assert_allclose(traced_gibbs(LAYER, np.asarray(labels)), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.float16, jnp.bfloat16, ">f4"])
def test_every_form_of_activation_gives_the_same(dtype):
    whole = np.abs(LAYER).round()
    found = information.gibbs(whole.astype(dtype).reshape(12, 1, 5, 1), LABELS)
    assert found.i_x.dtype == np.float32
    assert_allclose(found, reference_bits(whole, LABELS), atol=1e-5)


def _with(array, index, value):
    changed = np.array(array, np.float32)
    changed[index] = value
    return changed


@pytest.mark.parametrize(
    ("layer", "labels", "message"),
    [
        (LAYER, _with(LABELS, 4, 3), "num_classes: example 4 has label 3"),
        (LAYER, _with(LABELS, 4, -1), "example 4 has label -1"),
        (LAYER, _with(LABELS, 4, 0.5), "example 4 has label 0.5"),
        (LAYER, _with(LABELS, 4, np.nan), "example 4 has label NaN"),
        (LAYER, _with(np.eye(3)[LABELS], (4, 0), 1), "one-hot, but row 4"),
        (_with(LAYER, (7, 2), np.nan), LABELS, "example 7 hold NaN"),
        (_with(LAYER, (7, 2), np.inf), LABELS, "example 7 hold inf"),
        (_with(LAYER, 7, -np.inf), LABELS, "example 7 hold -inf"),
    ],
)
def test_wrong_values_raise_or_give_nan_under_a_trace(layer, labels, message):
    with pytest.raises(ValueError, match=message):
        information.gibbs(layer, labels, num_classes=3)
    assert np.isnan(traced_gibbs(layer, labels)).all()


@pytest.mark.parametrize("missing", [None, np.nan])
def test_missing_labels_among_objects_are_named(missing):
    with pytest.raises(ValueError, match=f"{missing} for example 11"):
        information.gibbs(LAYER, np.array(["cat"] * 11 + [missing], object))


def test_log_probs_name_a_nan():
    with pytest.raises(ValueError, match="example 7 hold NaN"):
        information.gibbs_log_probs(_with(LAYER, (7, 2), np.nan))


@pytest.mark.parametrize(
    ("layer", "labels", "error", "message"),
    [
        (LAYER, LABELS[:-1], ValueError, "12 rows and 11 labels"),
        (LAYER[:0], LABELS[:0], ValueError, "no examples"),
        (LAYER[:, :0], LABELS, ValueError, "no values"),
        (LAYER, LABELS.reshape(12, 1, 1), ValueError, "labels must have shape"),
        (LAYER * 1j, LABELS, TypeError, "real numbers"),
    ],
)
def test_wrong_shapes_raise_even_under_a_trace(layer, labels, error, message):
    for estimate in (information.gibbs, traced_gibbs):
        with pytest.raises(error, match=message):
            estimate(layer, labels)


def test_traced_labels_need_num_classes():
    with pytest.raises(TypeError, match="num_classes is needed"):
        jax.jit(information.gibbs)(LAYER, LABELS)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_batches_of_nearby_lengths_share_one_program(convert, caplog):
    if convert is jnp.asarray and jax.default_backend() != "cpu":
        pytest.skip("an accelerator's arrays are not brought to the host to be padded")
    rng = np.random.default_rng(1)
    layer, labels = rng.normal(size=(256, 7)).astype(np.float32), np.arange(256) % 3
    batches = [(convert(layer[:rows]), labels[:rows]) for rows in (130, 131, 200, 256)]
    information.gibbs(*batches[0])
    for batch in batches[1:]:
        with jax.log_compiles():
            found = information.gibbs(*batch)
            information.gibbs_state(*batch, num_classes=3, where=batch[1] > 0)
        assert_allclose(found, reference_bits(np.asarray(batch[0]), batch[1]), atol=2e-6)
    assert "Compiling" not in caplog.text


def test_a_few_wide_rows_are_not_padded_to_many():
    for shape in (2, 2**21), (3, 2**20 + 1):
        assert len(padded(np.zeros(shape, np.float32), np.arange(shape[0]), None)[0]) == shape[0]


def test_a_nan_is_named_among_the_rows_that_count():
    layer = np.array([[np.nan, 0], [1, 0], [0, np.nan]])
    with pytest.raises(ValueError, match="example 2 hold NaN"):
        information.gibbs_state(layer, [0, 1, 0], num_classes=2, where=[False, True, True])
