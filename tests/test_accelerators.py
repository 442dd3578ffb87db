"""What needs no accelerator to check: that the code lowers for one, and its branches are right."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgibbs import discrete, flow, gaussian, information, multiscale, posterior
from jaxgibbs.flow._grid import Grid
from jaxgibbs.flow._job import Training, make_job
from jaxgibbs.flow._plan import Measuring
from jaxgibbs.flow._sweep import _programs
from jaxgibbs.flow._sweep._devices import RUN_AXIS
from support import ADAM, KEY, NET, SMALL, blobs, reference_bits, reference_layers

# More than one chunk of rows.
X, Y = blobs(600)
ESTIMATORS = {
    "gibbs": {},
    "binned": {"width": 0.5},
    "adaptive_binned": {},
    "kde": {},
    "noisy_channel": {"key": KEY},
    "matrix_renyi": {},
    "correlations": {},
}


def estimate(name, x):
    function = functools.partial(getattr(information, name), num_classes=3, **ESTIMATORS[name])
    return jax.vmap(function, (0, None))(jnp.stack([x, 2 * x]), Y)


def runs(x):
    return jax.vmap(lambda key: flow.run(key, NET, (x, Y), **SMALL))(jax.random.split(KEY))


def job_of(x):
    return make_job(KEY, NET, (x, Y), 16, None, Training(ADAM), Measuring(), Grid())[0]


def sweep_programs(x):
    job = job_of(x)
    mesh, first, last = jax.sharding.Mesh(jax.devices(), RUN_AXIS), np.int32(0), np.int32(9)
    states = _programs.start(job, KEY, first, mesh=mesh, size=2)
    states = _programs.advance(job, states, first, last, np.False_, mesh=mesh)
    return _programs.observe(job, states, {}, last, mesh=mesh)


def discrete_solution(x):
    scales = discrete.decimation(x.shape)
    return multiscale.min_relative_entropy(x, jnp.zeros_like(x), [1.0, 2.0], scales)


def gaussian_solution(x):
    prior, scales = gaussian.from_covariance(jnp.zeros(4), 1.0), gaussian.decimation((2, 2))
    energies = gaussian.Quadratic(jnp.matmul(x.T, x, precision="highest")), gaussian.LeastSquares(x)
    return [multiscale.min_relative_entropy(each, prior, [1.0, 2.0], scales) for each in energies]


def predictions(structure, x):
    curvature = posterior.gauss_newton(NET, NET.init(KEY, x), (x, Y), structure=structure)
    return posterior.predict(posterior.laplace(curvature, alpha=0.5), x)


FUNCTIONS = {
    **{name: functools.partial(estimate, name) for name in ESTIMATORS},
    **{
        each.__name__: each for each in (runs, sweep_programs, discrete_solution, gaussian_solution)
    },
    **{
        structure: functools.partial(predictions, structure)
        for structure in ("dense", "kernel", "kronecker", "diagonal")
    },
}


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "backend"), [("cuda", "gpu"), ("tpu", "tpu")])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_lowers_at_full_precision_and_needs_nothing_of_the_host(
    name, platform, backend, as_if_on
):
    def arrays(x):
        return jax.tree.leaves(FUNCTIONS[name](x))

    as_if_on(backend)
    exported = jax.export.export(jax.jit(arrays), platforms=[platform])(X)
    text = exported.mlir_module()
    assert exported.platforms == (platform,)
    assert not re.search(r"custom_call @(lapack|\w*callback)", text)
    products = re.findall(r"stablehlo\.dot_general.*f32", text)
    assert [line for line in products if "HIGHEST" not in line] == []


@pytest.mark.slow
@pytest.mark.parametrize("examples", [513, 1024, 5003, 140_001])
def test_chunks_side_by_side_count_each_example_once(examples, as_if_on):
    x, y = blobs(examples)
    variables = NET.init(KEY, x)
    as_if_on("gpu")
    found = flow.measure(NET, variables, (x, y))
    layers = reference_layers(variables, x)
    expected = np.array([reference_bits(layer, y) for layer in layers])
    assert_allclose(np.hstack([found.i_x, found.i_y, found.i_xbar]), expected, atol=2e-6)
    assert_allclose(found.accuracy, np.mean(layers[-1].argmax(axis=1) == y), rtol=1e-6)


@pytest.mark.slow
def test_large_tiles_give_what_small_ones_do(as_if_on):
    x, y = blobs(4500)
    as_if_on("cpu")
    expected = information.kde(x, y)
    as_if_on("gpu")
    assert_allclose(information.kde(x, y), expected, atol=1e-5)


@pytest.mark.slow
def test_training_in_blocks_of_steps_is_training_step_by_step():
    job = job_of(X)
    start = job.start(KEY)._replace(order=job.batches.blank_order())
    in_blocks, one_by_one = (
        jax.jit(functools.partial(_programs.advance_one, n, job)) for n in (16, 1)
    )
    state = expected = start
    # An epoch has 37 full batches and a smaller one.
    for first, last in itertools.pairwise(np.int32([0, 5, 37, 38, 95])):
        state = in_blocks(state, first, last, False)
        for step in np.arange(first, last, dtype=np.int32):
            expected = one_by_one(expected, step, step + 1, True)
        jax.tree.map(
            functools.partial(assert_allclose, atol=1e-4), state.variables, expected.variables
        )
