"""Fitting a Laplace posterior to a tanh network, and predicting with it."""

import functools
import itertools

import numpy as np

import with_laplace
from row import Job, Options, Row, Way, answering

PEERS = {
    "dense": ["laplace-torch", "laplax"],
    "kronecker": ["laplace-torch"],
    "diagonal": ["laplace-torch"],
    "kernel": [],
}


def posterior(structure: str, options: Options) -> Row:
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


ROWS = {f"laplace-{structure}": functools.partial(posterior, structure) for structure in PEERS}
