"""Training users' own Flax models by whole calls to `flow.sweep`, on random inputs."""

import functools

import jax
import numpy as np

import models
from jaxgibbs import flow, networks
from row import Options, Row, Way, in_torch
from rows_sweep import ADAM
from workload import BATCH_SIZE

# The multiplications for one example, and the seeds and steps on a CPU.
SIZES = {
    "wide": (1_861_632, 4, 40),
    "lenet": (416_520, 8, 20),
    "resnet": (2_060_672, 4, 10),
    "transformer": (3_408_512, 4, 10),
}


def training(name: str, options: Options) -> Row:
    products, *size = SIZES[name]
    seeds, steps = options.choose(cpu=size, accelerator=(50, 100), tiny=(2, 1))
    rng, examples = np.random.default_rng(0), steps * BATCH_SIZE
    x, y = (
        rng.random((examples, *models.IMAGE), np.float32),
        rng.integers(models.CLASSES, size=examples),
    )
    if name == "transformer":
        x = rng.integers(models.VOCABULARY, size=(examples, models.TOKENS))
    net = networks.from_linen(models.MODELS[name])

    def ours() -> None:
        # A sweep always measures, but one example costs next to nothing.
        unmeasured = {
            "splits": {"one": (x[:1], y[:1])},
            "measure_at": [steps],
            "layers": ["logits"],
        }
        how = {"optimizer": ADAM, "epochs": 1, "batch_size": BATCH_SIZE, "seeds": seeds}
        flow.sweep(jax.random.key(0), net, (x, y), **how, **unmeasured, progress=False)

    looped = options.choose(cpu=seeds, accelerator=1, tiny=1)
    graph = ", CUDA graph" if jax.default_backend() == "gpu" else ""
    torch = functools.partial(in_torch, module="with_torch_models")
    others = {
        "PyTorch seed loop, fused Adam": Way(
            torch("seed_loop", name, x, y, looped), share=looped / seeds
        ),
        f"PyTorch batched weights{graph}": Way(torch("batched", name, x, y, seeds)),
    }
    work = f"{seeds} seeds: training for {steps} step(s) of {BATCH_SIZE}"
    return Row(work, 6 * products * seeds * examples, seeds * x.nbytes, ours, others)


ROWS = {name: functools.partial(training, name) for name in SIZES}
