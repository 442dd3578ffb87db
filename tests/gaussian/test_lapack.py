import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import threadpoolctl

from jaxgibbs import gaussian, multiscale
from jaxgibbs._core import _blas
from jaxgibbs.flow._sweep import _sizing
from support import small_sweep


@pytest.mark.newest
def test_no_kernel_is_batched_on_a_cpu_even_where_the_default_is_a_gpu(as_if_on):
    """Two batched kernels at once can hang a 2-core machine. Whether they do is down to chance."""

    def free_energy(hessian):
        prior = gaussian.from_covariance(0.0, hessian)
        scales = gaussian.average_pooling((4,), depth=2)
        solution = multiscale.min_relative_entropy(
            gaussian.Quadratic(hessian), prior, [1, 1], scales
        )
        return solution.free_energy + solution.distribution.covariance.sum()

    batch = jnp.asarray(np.tile(np.eye(4), (7, 1, 1)))
    as_if_on("gpu")
    traced = jax.jit(jax.vmap(jax.grad(free_energy))).trace(batch)
    program = traced.lower(lowering_platforms=("cpu",)).as_text()
    calls = re.findall(r'custom_call @lapack_s(\w+?)_.*num_batch_dims = "(\d)"', program)
    assert {name for name, _ in calls} >= {"potrf", "trsm", "geqrf"}
    assert {batch_dims for _, batch_dims in calls} == {"0"}


def test_second_derivatives_pass_through_qr():
    jacobian, target = np.array([[1, 2], [3, -1], [0.5, 1]]), np.array([1.0, 2, 3])
    prior = gaussian.from_covariance(np.zeros(2), 1.0)

    def mean(temperature):
        energy = gaussian.LeastSquares(jacobian, target)
        return gaussian.gibbs(energy, prior, temperature=temperature).mean

    inverse = np.linalg.inv(jacobian.T @ jacobian + 0.4 * np.eye(2))
    expected = 2 * np.linalg.matrix_power(inverse, 3) @ (target @ jacobian)
    np.testing.assert_allclose(jax.jit(jax.hessian(mean))(0.4), expected, rtol=1e-4)


def test_a_batch_of_keys_draws_what_each_key_draws_alone():
    p = gaussian.from_precision(0.0, np.eye(4) + 1)
    keys = jax.random.split(jax.random.key(0), (2, 5))
    batch = jax.vmap(jax.vmap(lambda key: gaussian.sample(key, p, 3)))(keys)
    for index in np.ndindex(keys.shape):
        np.testing.assert_allclose(batch[index], gaussian.sample(keys[index], p, 3), atol=1e-6)


def threads():
    found = threadpoolctl.threadpool_info()
    return max(each["num_threads"] for each in found if each["user_api"] == "blas")


def test_groups_side_by_side_take_one_blas_thread_each_and_give_the_rest_back(monkeypatch):
    def probe(*_):
        return jax.pure_callback(lambda: np.float32(threads()), jax.ShapeDtypeStruct((), "float32"))

    monkeypatch.setattr(_sizing, "_cores", lambda: 2)
    on_cpu = {"devices": jax.devices("cpu")[:1], "epochs": 0, "probes": {"threads": probe}}
    with threadpoolctl.threadpool_limits(2):
        assert (small_sweep(**on_cpu).threads == 1).all()
        assert threads() == 2


def test_blas_gets_its_threads_back_when_the_last_of_overlapping_callers_leaves():
    first, second = _blas.one_thread(True), _blas.one_thread(True)
    with threadpoolctl.threadpool_limits(2):
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert threads() == 1
        assert threads() == 2
