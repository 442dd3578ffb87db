"""The main functions lower for accelerators, whether or not one is here to run them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgibbs import discrete, flow, gaussian, information, multiscale, posterior
from jaxgibbs.flow import _programs
from jaxgibbs.flow._devices import SEED_AXIS
from jaxgibbs.flow._job import make_job
from support import ADAM, KEY, NET, SMALL, TRAIN

X, Y = TRAIN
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


def sweep_programs(x):
    unset = [
        "splits",
        "penalty",
        "loss",
        "layers",
        "estimators",
        "baseline",
        "diagnostics",
        "probes",
    ]
    job = make_job(KEY, NET, (x, Y), optimizer=ADAM, batch_size=16, **dict.fromkeys(unset))
    mesh, first, last = jax.sharding.Mesh(jax.devices(), SEED_AXIS), np.int32(0), np.int32(9)
    states = _programs.start(job, KEY, first, mesh=mesh, size=2)
    states = _programs.advance(job, states, first, last, np.False_, mesh=mesh)
    return _programs.observe(job, states, last, mesh=mesh)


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
    name, platform, backend, monkeypatch
):
    def arrays(x):
        return jax.tree.leaves(FUNCTIONS[name](x))

    # So that the code takes the branches that it would take there.
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    jax.clear_caches()
    try:
        exported = jax.export.export(jax.jit(arrays), platforms=[platform])(X)
    finally:
        jax.clear_caches()
    text = exported.mlir_module()
    assert exported.platforms == (platform,)
    assert not re.search(r"custom_call @(lapack|\w*callback)", text)
    products = re.findall(r"stablehlo\.dot_general.*f32", text)
    assert [line for line in products if "HIGHEST" not in line] == []
