"""Fitting a Laplace posterior and predicting with it: of a tanh network, LeNet or a transformer."""

import functools
import importlib
import itertools
from typing import Any

import jax
import numpy as np
import optax

import models
import with_laplace
from jaxgibbs import networks, posterior
from row import Job, Options, Row, Way, answering, jitted

# For one image: a forward pass, and a backward pass for each class but one.
LENET_OPERATIONS = 2 * 416_520 * models.CLASSES
PEERS = {
    "dense": ["laplace-torch", "laplax"],
    "kronecker": ["laplace-torch"],
    "diagonal": ["laplace-torch"],
    "kernel": [],
}


def of_mlp(structure: str, options: Options) -> Row:
    # The kernel form is for networks whose dense matrix would not fit, and the peers lack alpha.
    large = structure == "kernel"
    sizes = ((784, 512, 512, 10), 1000, 1000) if large else ((64, 48, 10), 1200, 597)
    widths, examples, new = options.choose(cpu=sizes, accelerator=sizes, tiny=((4, 3, 2), 20, 5))
    rng = np.random.default_rng(0)
    layers = [
        (np.float32(2 * rng.normal(size=(m, n)) / np.sqrt(m)), np.float32(rng.normal(size=n) / 10))
        for m, n in itertools.pairwise(widths)
    ]
    x = rng.random((examples + new, widths[0]), np.float32)
    problem = layers, x[:examples], rng.integers(widths[-1], size=examples), x[examples:]

    def job(library: str, **choices: str) -> Job:
        prepare = getattr(with_laplace, library.replace("-", "_"))
        return answering(prepare(*problem, structure, 0.5 * large, **choices))

    weights = sum(kernel.size + bias.size for kernel, bias in layers)
    rows, new_rows = examples * widths[-1], new * widths[-1]
    # The matrix, its factorisation and the predictions; or else one Jacobian row for each output.
    operations = {
        "dense": (2 * examples + weights / 3 + new_rows) * weights**2,
        "kernel": (sum(widths[1:]) + rows / 3 + new_rows) * rows**2,
    }.get(structure, 2 * (rows + new_rows) * weights)
    others = {name: Way(functools.partial(job, name)) for name in PEERS[structure]}
    if not large:
        integral = functools.partial(job, "jaxgibbs", link="integral")
        others["jaxgibbs with the integral"] = Way(integral, peer=False)
    work = f"{weights:,} weights, {examples:,} examples, {new:,} predictions"
    return Row(work, operations, x.nbytes, job("jaxgibbs"), others)


def _lenet(options: Options) -> tuple[networks.Network, Any, np.ndarray, np.ndarray]:
    """Untrained weights and random pixels cost the same arithmetic as real ones."""
    net, count = (
        networks.from_linen(models.LeNet()),
        options.choose(cpu=10_000, accelerator=10_000, tiny=4),
    )
    x = np.random.default_rng(0).random((count, *models.IMAGE), np.float32)
    return net, jax.jit(net.init)(jax.random.key(0), x[:1]), x, np.arange(count) % models.CLASSES


def lenet_fit(options: Options) -> Row:
    net, variables, x, y = _lenet(options)
    theirs = functools.partial(with_laplace.fitted_lenet, variables["params"], x, y)
    ours = functools.partial(posterior.gauss_newton, net, variables, (x, y), structure="kronecker")
    work = f"LeNet's Kronecker curvature, on {len(x):,} images"
    others = {"laplace-torch": Way(lambda: _if_installed(theirs))}
    return Row(work, len(x) * LENET_OPERATIONS, x.nbytes, ours, others, seconds_per_way=25)


def lenet_whole(options: Options) -> Row:
    net, variables, x, y = _lenet(options)

    def ours() -> jax.Array:
        curvature = posterior.gauss_newton(net, variables, (x, y), structure="kronecker")
        return posterior.predict(posterior.tune(curvature).posterior, x).probabilities

    def theirs() -> None:
        with_laplace.tune(fitted := with_laplace.fitted_lenet(variables["params"], x, y))
        with_laplace.probabilities(fitted, x)

    work = f"LeNet's curvature, tuning by evidence, and {len(x):,} predictions"
    others = {"laplace-torch": Way(lambda: _if_installed(theirs))}
    return Row(work, 2 * len(x) * LENET_OPERATIONS, x.nbytes, ours, others)


def _if_installed(job: Job) -> Job:
    importlib.import_module("laplace")
    return job


def language_model(options: Options) -> Row:
    count, blocks = options.choose(cpu=(1024, 6), accelerator=(1024, 6), tiny=(2, 0))
    model = models.LanguageModel(blocks, *options.choose(cpu=(), accelerator=(), tiny=(20, 8)))
    tokens = np.random.default_rng(0).integers(model.vocabulary, size=(count, 65))
    net, x, y = networks.from_linen(model), tokens[:, :-1], tokens[:, 1:]
    variables = jax.jit(net.init)(jax.random.key(0), x[:1])

    def loss(variables: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(variables, x), y).sum()

    def gradient(variables: Any, *batches: jax.Array) -> Any:
        def add(total: Any, batch: Any) -> Any:
            return optax.tree.add(total, jax.grad(loss)(variables, *batch)), None

        return jax.lax.scan(add, optax.tree.zeros_like(variables), batches)[0]

    batches = (each.reshape(-1, min(count, 16), 64) for each in (x, y))
    others = {"one gradient pass": Way(lambda: jitted(gradient, variables, *batches), peer=False)}
    ours = functools.partial(posterior.gauss_newton, net, variables, (x, y), structure="kronecker")
    weights = optax.tree.size(variables)
    work = f"a transformer's Kronecker curvature: {weights:,} weights, {count:,} x 64 tokens"
    return Row(work, 6 * weights * x.size, x.nbytes, ours, others, seconds_per_way=45)


ROWS = {f"laplace-{structure}": functools.partial(of_mlp, structure) for structure in PEERS} | {
    "laplace-lenet-fit": lenet_fit,
    "laplace-lenet": lenet_whole,
    "laplace-transformer": language_model,
}
