import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, PartitionSpec
from numpy.testing import assert_allclose

from jaxgibbs import information
from support import blobs, reference_bits

pytestmark = [pytest.mark.rounding, pytest.mark.usefixtures("strict_dtypes")]

LAYER, LABELS = blobs(24)
state_of = functools.partial(information.gibbs_state, num_classes=3)


@given(st.lists(st.integers(0, 3), min_size=24, max_size=24))
def test_any_partition_merges_to_the_whole(parts):
    states = [state_of(LAYER, LABELS, where=np.equal(parts, part)) for part in range(4)]
    merged = functools.reduce(information.GibbsState.merge, states)
    assert_allclose(merged.information(), reference_bits(LAYER, LABELS), atol=1e-5)


@pytest.mark.parametrize("one_hot", [False, True])
def test_padding_may_hold_anything(one_hot):
    layer, labels = LAYER.copy(), np.eye(3)[LABELS] if one_hot else LABELS.copy()
    layer[20:], labels[20:] = np.nan, -7
    for summarize in (state_of, jax.jit(state_of)):
        found = summarize(layer, labels, where=np.arange(24) < 20).information()
        assert_allclose(found, reference_bits(LAYER[:20], LABELS[:20]), atol=1e-5)


def test_states_merge_across_devices():
    layer, labels = blobs(5000)
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=PartitionSpec("data"), out_specs=PartitionSpec())
    def estimate(layer, labels):
        return jax.lax.psum(state_of(layer, labels), "data").information()

    assert_allclose(estimate(layer, labels), reference_bits(layer, labels), atol=1e-5)


def test_six_million_rows_stay_accurate_in_float32():
    layer, labels = blobs(6000)
    found = information.gibbs(np.tile(layer, (1000, 1)), np.tile(labels, 1000), num_classes=3)
    assert_allclose(found, reference_bits(layer, labels), atol=2e-6, rtol=0)


def test_a_million_merges_past_the_range_of_int32_stay_accurate():
    layer, labels = blobs(3001)
    batch = state_of(layer, labels)
    total = jax.lax.fori_loop(1, 10**6, lambda _, state: state.merge(batch), batch)
    assert float(total.examples.rounded) + float(total.examples.lost) == 3001 * 10**6
    assert_allclose(total.information(), reference_bits(layer, labels), atol=2e-6, rtol=0)


def test_misuse_is_named():
    with pytest.raises(ValueError, match=r"\(3, 4\) and \(3, 1\)"):
        state_of(LAYER, LABELS).merge(state_of(LAYER[:, :1], LABELS))
    with pytest.raises(ValueError, match="one boolean per label"):
        state_of(LAYER, LABELS, where=np.ones(24))
    with pytest.raises(ValueError, match="no examples"):
        state_of(LAYER, LABELS, where=np.zeros(24, bool)).information()
    with pytest.raises(ValueError, match="batch of states"):
        jax.vmap(state_of)(LAYER.reshape(2, 12, 4), LABELS.reshape(2, 12)).information()
