"""Whole calls to `flow.sweep`, with their checks, initialisation and Dataset."""

import functools
import tempfile
from typing import Any

import jax
import optax

import with_jax
import workload
from jaxgibbs import flow, networks
from row import Job, Options, Row, Way, in_torch
from workload import BATCH_SIZE, LEARNING_RATE, WIDTHS, Workload

NET, ADAM = networks.mlp(WIDTHS), optax.adam(LEARNING_RATE)


def ours(work: Workload, *, saved: bool = False, precision: str | None = None) -> Job:
    last_step = work.epochs * flow.steps_per_epoch(len(work.x), BATCH_SIZE)
    # A sweep always measures, but one example costs next to nothing.
    unmeasured = {"splits": {"one": (work.x[:1], work.y[:1])}, "measure_at": [last_step]}

    def job() -> None:
        with tempfile.TemporaryDirectory() as folder, jax.default_matmul_precision(precision):
            flow.sweep(
                jax.random.key(0),
                NET,
                (work.x, work.y),
                optimizer=ADAM,
                epochs=work.epochs,
                batch_size=BATCH_SIZE,
                seeds=work.seeds,
                checkpoint=folder if saved else None,
                progress=False,
                **{} if work.measured else unmeasured,
            )

    return job


def by_part(name: str, work: Workload, part: Workload, **options: Any) -> Way:
    return Way(in_torch(name, part, **options), share=part.operations / work.operations)


def torch_ways(work: Workload, options: Options) -> dict[str, Way]:
    """PyTorch's cost is the same for each seed of a loop and for each epoch, so it does a part."""
    seeds, epochs = options.choose(cpu=(10, 1), accelerator=(1, 3), tiny=(1, 1))
    looped = work._replace(seeds=seeds, epochs=min(epochs, work.epochs))
    together = work._replace(epochs=min(15, work.epochs))
    graph = ", CUDA graph" if jax.default_backend() == "gpu" else ""
    return {
        "PyTorch seed loop": by_part("seed_loop", work, looped, fused=False),
        "PyTorch seed loop, fused Adam": by_part("seed_loop", work, looped, fused=True),
        f"PyTorch batched weights{graph}": by_part("batched", work, together),
    }


def row(what: str, work: Workload, others: dict[str, Way], **options: Any) -> Row:
    title = f"{work.seeds} seeds, {len(work.x):,} {work.source} images: {what}"
    short = ours(work._replace(epochs=min(work.epochs, 1)), **options)
    whole = ours(work, **options)
    # One call is as long as a slow spell of the machine, so each way needs several.
    return Row(title, work.operations, work.traffic, whole, others, short, seconds_per_way=45)


def sweep(options: Options) -> Row:
    epochs = options.choose(cpu=1, accelerator=300, tiny=1)
    work = workload.make(options, epochs=epochs, measured=True)
    return row(f"{epochs} epoch(s), all measured", work, torch_ways(work, options))


def training(options: Options) -> Row:
    epochs = options.choose(cpu=1, accelerator=15, tiny=1)
    work = workload.make(options, epochs=epochs, measured=False)
    others = torch_ways(work, options) | {
        "plain JAX, vmap of scan": Way(functools.partial(with_jax.train, work)),
        "the matrix products alone": Way(functools.partial(with_jax.products, work), peer=False),
        "jaxgibbs with TF32": Way(lambda: ours(work, precision="tensorfloat32"), peer=False),
    }
    if jax.default_backend() == "cpu":
        del others["jaxgibbs with TF32"]
    return row(f"training for {epochs} epoch(s)", work, others)


def measuring(options: Options) -> Row:
    work = workload.make(options, epochs=0, measured=True)
    others = {
        "plain JAX, on whole layers": Way(functools.partial(with_jax.measure, work)),
        "PyTorch batched weights": by_part("batched", work, work),
    }
    return row("measuring once", work, others)


def checkpoint(options: Options) -> Row:
    epochs = options.choose(cpu=3, accelerator=300, tiny=1)
    work = workload.make(options, epochs=epochs, measured=True)
    others = {"the same without a checkpoint": Way(lambda: ours(work), peer=False)}
    saving = row(f"{epochs} epoch(s), all measured, with a checkpoint", work, others, saved=True)
    return saving._replace(seconds_per_way=100)


ROWS = {"sweep": sweep, "training": training, "measuring": measuring, "checkpoint": checkpoint}
