"""PyTorch in float32, on the GPU if there is one, with the data already there."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from row import Job
from workload import BATCH_SIZE, LEARNING_RATE, SHAPES, WIDTHS, Workload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Rows at a time: what stays in a CPU's cache, or what keeps a GPU busy.
CHUNK_ROWS = 8192 if DEVICE == "cuda" else 512


def on_device(x: np.ndarray, y: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.tensor(x, device=DEVICE), torch.tensor(y, device=DEVICE).long()


def gibbs_sums(layer: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Of activations over (..., examples, units): the measures by class, and their entropies."""
    log_probs = layer.log_softmax(-1)
    probs, one_hot = log_probs.exp(), functional.one_hot(y, WIDTHS[-1]).to(layer.dtype)
    return one_hot.T @ probs, -(probs * log_probs).sum((-2, -1))


def gibbs_bits(by_class: torch.Tensor, entropy: torch.Tensor) -> np.ndarray:
    """I(X;F) and I(Y;F), along a last axis."""
    sizes = by_class.sum(-1)
    total = sizes.sum(-1)
    h_f = torch.special.entr(by_class.sum(-2) / total[..., None]).sum(-1)
    h_classes = (sizes * torch.special.entr(by_class / sizes[..., None]).sum(-1)).sum(-1)
    nats = torch.stack([h_f - entropy / total, h_f - h_classes / total], -1)
    return nats.cpu().numpy() / math.log(2)


@torch.no_grad()
def measure(
    layers: Callable[[torch.Tensor], list[torch.Tensor]],
    x: torch.Tensor,
    y: torch.Tensor,
    rows: int,
) -> list[np.ndarray]:
    chunks = zip(x.split(rows), y.split(rows), strict=True)
    sums = [[gibbs_sums(layer, y) for layer in layers(x)] for x, y in chunks]
    return [gibbs_bits(*map(sum, zip(*each, strict=True))) for each in zip(*sums, strict=True)]


def seed_loop(work: Workload, *, fused: bool) -> Job:
    x, y = on_device(work.x, work.y)

    def one_seed() -> None:
        linears = torch.nn.ModuleList(torch.nn.Linear(*shape) for shape in SHAPES).to(DEVICE)
        optimizer = torch.optim.Adam(linears.parameters(), LEARNING_RATE, fused=fused or None)

        def layers(x: torch.Tensor) -> list[torch.Tensor]:
            hidden = [x := linear(x).relu() for linear in linears[:-1]]
            return [*hidden, linears[-1](x)]

        for epoch in range(1 + work.epochs):
            for rows in torch.randperm(len(x), device=DEVICE).split(BATCH_SIZE) if epoch else ():
                optimizer.zero_grad()
                functional.cross_entropy(layers(x[rows])[-1], y[rows]).backward()
                optimizer.step()
            if work.measured:
                measure(layers, x, y, 8 * CHUNK_ROWS)

    return finishing(lambda: [one_seed() for _ in range(work.seeds)])


def batched(work: Workload) -> Job:
    """Batched weights and fused Adam, with each seed's own batch order. Set-up is not timed."""
    x, y = on_device(work.x, work.y)
    weights = [torch.randn(work.seeds, *s, device=DEVICE) / s[0] ** 0.5 for s in SHAPES]
    biases = [torch.zeros(work.seeds, 1, shape[1], device=DEVICE) for shape in SHAPES]
    params = [param.requires_grad_() for param in weights + biases]
    optimizer = torch.optim.Adam(params, LEARNING_RATE, fused=True, capturable=DEVICE == "cuda")

    def layers(x: torch.Tensor) -> list[torch.Tensor]:
        x = x.expand(work.seeds, -1, -1)
        pairs = list(zip(biases, weights, strict=True))
        hidden = [x := torch.baddbmm(bias, x, weight).relu_() for bias, weight in pairs[:-1]]
        return [*hidden, torch.baddbmm(biases[-1], x, weights[-1])]

    def step(rows: torch.Tensor) -> None:
        optimizer.zero_grad()
        logits = layers(functional.embedding(rows, x))[-1].flatten(0, 1)
        (work.seeds * functional.cross_entropy(logits, y[rows].flatten())).backward()
        optimizer.step()

    sizes = {BATCH_SIZE, len(x) % BATCH_SIZE or BATCH_SIZE}
    steps = {n: graphed(step, (work.seeds, n)) if DEVICE == "cuda" else step for n in sizes}

    def job() -> None:
        for epoch in range(1 + work.epochs):
            if epoch:
                orders = torch.rand(work.seeds, len(x), device=DEVICE).argsort(1)
                for rows in orders.split(BATCH_SIZE, 1):
                    steps[rows.shape[1]](rows)
            if work.measured:
                measure(layers, x, y, CHUNK_ROWS)

    return finishing(job)


def gibbs(layers: np.ndarray, labels: np.ndarray) -> Job:
    x, y = on_device(layers, labels)
    if DEVICE == "cuda":
        return lambda: gibbs_bits(*gibbs_sums(x, y))
    rows = 8 * CHUNK_ROWS
    return lambda: np.stack([measure(lambda chunk: [chunk], layer, y, rows)[0] for layer in x])


def kde(layer: np.ndarray, labels: np.ndarray, variance: float, dtype: str) -> Job:
    """By products, over half the pairs, in place, tile by tile."""
    x, y = on_device(layer, labels)

    def job() -> np.ndarray:
        rows = x.to(getattr(torch, dtype))
        rows = (rows - rows.mean(0)) / variance**0.5
        halves, one_hot = rows.square().sum(1) / 2, functional.one_hot(y).to(rows.dtype)
        sums = torch.zeros_like(one_hot)
        tiles = [slice(start, start + CHUNK_ROWS) for start in range(0, len(rows), CHUNK_ROWS)]
        for index, first in enumerate(tiles):
            for second in tiles[index:]:
                kernel = torch.addmm(-halves[second], rows[first], rows[second].T)
                # Terms that would underflow are slow, and count for nothing.
                kernel.sub_(halves[first, None]).clamp_(min=-60).exp_()
                sums[first] += kernel @ one_hot[second]
                if second != first:
                    sums[second] += kernel.T @ one_hot[first]
        sums = sums.double()
        i_x = -(sums.sum(1) / len(y)).log2().mean()
        own = sums.gather(1, y[:, None])[:, 0] / y.bincount()[y]
        return torch.stack([i_x, i_x + own.log2().mean()]).cpu().numpy()

    return job


def cholesky(matrix: np.ndarray) -> Job:
    return finishing(functools.partial(torch.linalg.cholesky, torch.tensor(matrix, device=DEVICE)))


def graphed(step: Callable[[torch.Tensor], None], shape: tuple[int, int]) -> Callable[..., None]:
    """`step` as one CUDA graph, which launches all of its kernels at once."""
    fixed_rows = torch.zeros(shape, dtype=torch.long, device=DEVICE)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(fixed_rows)
    with torch.cuda.graph(graph, stream=stream):
        step(fixed_rows)

    def replay(rows: torch.Tensor) -> None:
        fixed_rows.copy_(rows)
        graph.replay()

    return replay


def finishing(job: Job) -> Job:
    def finished() -> None:
        job()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return finished
