import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxgibbs import flow


@given(st.integers(0, 10**9) | st.integers(0, 300), st.integers(2, 200))
def test_log_steps_are_distinct_and_span_the_run(last_step, count):
    steps = flow.log_steps(last_step, count)
    assert len(steps) == min(count, last_step + 1)
    assert (steps[0], steps[-1]) == (0, last_step)
    assert (np.diff(steps) > 0).all()


def test_log_steps_are_geometric_where_there_is_room():
    assert flow.log_steps(2**20, 22).tolist() == [0] + [2**power for power in range(21)]


@given(st.integers(1, 1000), st.integers(1, 2000))
def test_steps_per_epoch_counts_the_batches(examples, batch_size):
    assert flow.steps_per_epoch(examples, batch_size) == len(range(0, examples, batch_size))
