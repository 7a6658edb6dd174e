"""Small models of many families, whose graphs supply the regions. Each returns its loss."""

from __future__ import annotations

import random
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ascwfbp.profiler.operators.training import blocks

Case = tuple[nn.Module, Tensor]


class _WithLoss(nn.Module):
    def __init__(self, *layers: nn.Module, classify: bool = False) -> None:
        super().__init__()
        self.layers, self.classify = nn.Sequential(*layers), classify

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.layers(x)
        if not self.classify:
            return y.square().mean()
        y = y.flatten(0, -2)
        return F.cross_entropy(y, torch.arange(len(y), device=y.device) % y.shape[1])


def _sequences(block: Callable[[int], nn.Module], depth: int) -> Callable[[random.Random], Case]:
    def build(rng: random.Random) -> Case:
        width, batch = rng.choice(
            [(64, 4), (64, 32), (128, 8), (128, 24), (192, 8), (256, 16), (384, 4)]
        )
        shape = (batch, rng.choice([32, 50, 64]))
        layers = [block(width) for _ in range(depth)]
        if rng.random() < 0.5:
            return _WithLoss(nn.Linear(width, width), *layers), torch.randn(*shape, width)
        ends = nn.Embedding(500, width), nn.Linear(width, 500)
        return _WithLoss(ends[0], *layers, ends[1], classify=True), torch.randint(500, shape)

    return build


def _rows(block: Callable[[int], nn.Module], depth: int) -> Callable[[random.Random], Case]:
    def build(rng: random.Random) -> Case:
        width, rows = rng.choice(
            [(32, 512), (64, 8192), (96, 4096), (128, 1024), (128, 12288), (256, 3072), (768, 128)]
        )
        layers = [block(width) for _ in range(depth)]
        return _WithLoss(nn.Linear(width, width), *layers), torch.randn(rows, width)

    return build


def _images(block: Callable[[int], nn.Module], depth: int) -> Callable[[random.Random], Case]:
    def build(rng: random.Random) -> Case:
        width, batch, side = rng.choice(
            [
                (16, 8, 16),
                (16, 16, 48),
                (32, 16, 32),
                (32, 8, 28),
                (48, 24, 32),
                (64, 16, 16),
                (128, 8, 12),
            ]
        )
        model = _WithLoss(
            nn.Conv2d(3, width, 3, padding=1),
            *(block(width) for _ in range(depth)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)),
            classify=True,
        )
        images = torch.randn(batch, 3, side, side)
        if rng.random() < 0.6:  # The layout in which Inductor's forward leaves what it saves.
            images = images.contiguous(memory_format=torch.channels_last)
        return model, images

    return build


def _encoder(width: int) -> nn.Module:
    return nn.TransformerEncoderLayer(width, 4, 2 * width, activation="gelu", batch_first=True)


def _vgg(width: int) -> nn.Module:
    convolutions = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
    return nn.Sequential(*(m for c in convolutions for m in (c, nn.ReLU())), nn.MaxPool2d(2))


def _perceptron(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.ELU(), nn.Dropout(0.2))


MODELS: dict[str, Callable[[random.Random], Case]] = {
    "encoder": _sequences(_encoder, 2),
    "gpt": _sequences(blocks.Gpt, 2),
    "llama": _sequences(blocks.Llama, 2),
    "resnet": _images(blocks.Residual, 2),
    "vgg": _images(_vgg, 3),
    "mobilenet": _images(blocks.Mobile, 2),
    "convnext": _images(blocks.ConvNext, 2),
    "diffusion": _images(blocks.Diffusion, 2),
    "densenet": _images(blocks.Dense, 2),
    "perceptron": _rows(_perceptron, 3),
    "lstm": _rows(blocks.Lstm, 1),
    "highway": _rows(blocks.Highway, 3),
    "flow": _rows(blocks.Coupling, 3),
    "ode": _rows(blocks.Oscillator, 3),
    "vae": _rows(blocks.Variational, 2),
}
