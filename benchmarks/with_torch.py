"""PyTorch on the CPU, with the data already in tensors."""

from collections.abc import Callable

import torch
from torch.nn import functional

from workload import BATCH_SIZE, LEARNING_RATE, SHAPES, Workload


def seed_loop(work: Workload, *, fused: bool) -> Callable[[], object]:
    x, y = torch.from_numpy(work.x), torch.from_numpy(work.y)

    def epoch() -> None:
        for seed in range(work.seeds):
            torch.manual_seed(seed)
            modules = [m for shape in SHAPES for m in (torch.nn.Linear(*shape), torch.nn.ReLU())]
            model = torch.nn.Sequential(*modules[:-1])
            optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=fused)
            for rows in torch.randperm(len(x)).split(BATCH_SIZE):
                optimizer.zero_grad()
                functional.cross_entropy(model(x[rows]), y[rows]).backward()
                optimizer.step()

    return epoch


def batched(work: Workload) -> Callable[[], object]:
    """Batched weights and fused Adam. All seeds share one batch order."""
    x, y = torch.from_numpy(work.x), torch.from_numpy(work.y)

    def epoch() -> None:
        weights = [torch.randn(work.seeds, *shape) / shape[0] ** 0.5 for shape in SHAPES]
        biases = [torch.zeros(work.seeds, 1, shape[1]) for shape in SHAPES]
        params = [param.requires_grad_() for param in weights + biases]
        optimizer = torch.optim.Adam(params, LEARNING_RATE, fused=True)
        for rows in torch.randperm(len(x)).split(BATCH_SIZE):
            layer = x[rows].expand(work.seeds, -1, -1)
            for depth, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
                layer = torch.baddbmm(bias, layer.relu() if depth else layer, weight)
            loss = functional.cross_entropy(layer.flatten(0, 1), y[rows].repeat(work.seeds))
            optimizer.zero_grad()
            (work.seeds * loss).backward()
            optimizer.step()

    return epoch
