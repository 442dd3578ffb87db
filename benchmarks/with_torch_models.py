"""The models of `models` in PyTorch, trained seed by seed or with all seeds' weights batched."""

import itertools
import math

import numpy as np
import torch
from torch import func, nn
from torch.nn import functional

from models import BLOCKS, CHANNELS, CLASSES, HEADS, IMAGE, TOKENS, VOCABULARY, WIDE, WIDTH
from row import Job
from with_torch import DEVICE, finishing, graphed, on_device
from workload import BATCH_SIZE, LEARNING_RATE

# PyTorch would otherwise convolve with 10 bits.
torch.backends.cudnn.allow_tf32 = False


def wide(batched: bool) -> nn.Module:
    layers = [nn.Flatten()]
    for shape in itertools.pairwise((math.prod(IMAGE), *WIDE)):
        layers += [nn.Linear(*shape), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(WIDE[-1], CLASSES))


def lenet(batched: bool) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, CLASSES)),
    )


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def resnet(batched: bool) -> nn.Module:
    def normalized(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs))

    layers = []
    for inputs, own in zip((1, *CHANNELS), CHANNELS, strict=False):
        block = Residual(normalized(own, own), nn.ReLU(), normalized(own, own))
        layers += [normalized(inputs, own, 2), nn.ReLU(), block, nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(own, CLASSES))


class Attention(nn.Module):
    """The fused kernel has no rule for vmap, so batched weights spell it out."""

    def __init__(self, batched: bool) -> None:
        super().__init__()
        self.batched = batched
        self.project, self.combine = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.batched:
            x = (query / query.shape[-1] ** 0.5 @ key.mT).softmax(-1) @ value
        else:
            x = functional.scaled_dot_product_attention(query, key, value)
        return self.combine(x.transpose(1, 2).flatten(2))


class Transformer(nn.Module):
    def __init__(self, batched: bool) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.places, self.blocks = nn.Parameter(0.02 * torch.randn(TOKENS, WIDTH)), nn.Sequential()
        for _ in range(BLOCKS):
            wide = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH)
            self.blocks.append(Residual(nn.LayerNorm(WIDTH), Attention(batched)))
            self.blocks.append(Residual(nn.LayerNorm(WIDTH), *wide))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.embed(tokens) + self.places).mean(1))


MODELS = {"wide": wide, "lenet": lenet, "resnet": resnet, "transformer": Transformer}


def _on_device(x: np.ndarray, y: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    return on_device(np.moveaxis(x, -1, 1) if x.ndim == 4 else x, y)


def seed_loop(name: str, x: np.ndarray, y: np.ndarray, seeds: int) -> Job:
    x, y = _on_device(x, y)

    def one_seed() -> None:
        # A CPU convolves fastest with the channels last.
        model = MODELS[name](False).to(DEVICE, memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
        for rows in torch.randperm(len(x), device=DEVICE).split(BATCH_SIZE):
            optimizer.zero_grad()
            functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()

    return finishing(lambda: [one_seed() for _ in range(seeds)])


def batched(name: str, x: np.ndarray, y: np.ndarray, seeds: int) -> Job:
    """By `torch.func`, with fused Adam and each seed's own batch order. Set-up is not timed."""
    x, y = _on_device(x, y)
    models = [MODELS[name](True).to(DEVICE) for _ in range(seeds)]
    params, statistics = func.stack_module_state(models)
    apply = func.vmap(lambda own, x: func.functional_call(models[0], own, x))
    optimizer = torch.optim.Adam(
        params.values(), LEARNING_RATE, fused=True, capturable=DEVICE == "cuda"
    )

    def step(rows: torch.Tensor) -> None:
        optimizer.zero_grad()
        logits = apply((params, statistics), x[rows]).flatten(0, 1)
        (seeds * functional.cross_entropy(logits, y[rows].flatten())).backward()
        optimizer.step()

    take = graphed(step, (seeds, BATCH_SIZE)) if DEVICE == "cuda" else step

    def job() -> None:
        for rows in torch.rand(seeds, len(x), device=DEVICE).argsort(1).split(BATCH_SIZE, 1):
            take(rows)

    return finishing(job)
