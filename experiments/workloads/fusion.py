"""Models small enough to compile in seconds. Each takes a batch and returns its loss."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from experiments.workloads.networks import CLASSES, Classifier

VOCABULARY, WIDTH, LENGTH = 512, 256, 64
ABOVE, BELOW = (0.01, 0.02, 0.1, 0.4, 0.5, 0.01), (0.01, 0.02, 0.2, 0.1)  # Highest power first.


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
            for _ in range(4)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(text[:, :-1]) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, text.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return cross_entropy(self.head(hidden).flatten(0, 1), text[:, 1:].flatten())


def cnn() -> nn.Module:
    """Eight convolutions in the manner of VGG, for images of 32 x 32."""
    layers, before = nn.Sequential(), 3
    for width in (32, 64, 128, 256):
        for _ in range(2):
            convolution = nn.Conv2d(before, width, 3, padding=1, bias=False)
            layers.extend([convolution, nn.BatchNorm2d(width), nn.ReLU()])
            before = width
        layers.append(nn.MaxPool2d(2))
    head = [nn.Flatten(), nn.Linear(before * 4, 512), nn.ReLU(), nn.Linear(512, CLASSES)]
    return Classifier(layers.extend(head))


class GatedBlock(nn.Module):
    """A gated feed-forward block whose activation is a learned ratio of polynomials."""

    def __init__(self) -> None:
        super().__init__()
        self.gain, self.scale = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.ones(WIDTH) / 4)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.above = nn.ParameterList(torch.full((2 * WIDTH,), c) for c in ABOVE)
        self.below = nn.ParameterList(torch.full((2 * WIDTH,), c) for c in BELOW)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.gain
        value, gate = self.up(normed).chunk(2, -1)
        below = 1 + (value * _polynomial(self.below, value)).abs()
        hidden = _polynomial(self.above, value) / below * gate * gate.sigmoid()
        result: torch.Tensor = x + self.scale * self.down(hidden)
        return result


def _polynomial(coefficients: nn.ParameterList, x: torch.Tensor) -> torch.Tensor:
    total: torch.Tensor = coefficients[0]
    for index in range(1, len(coefficients)):
        total = total * x + coefficients[index]
    return total


class Pointwise(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(GatedBlock() for _ in range(4)))

    def forward(self, x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return mse_loss(self.blocks(x), target)


@dataclass(frozen=True)
class Model:
    title: str
    build: Callable[[], nn.Module]
    batch: Callable[[], tuple[torch.Tensor, ...]]


MODELS = {
    "transformer": Model(
        "Transformer", Transformer, lambda: (torch.randint(VOCABULARY, (8, LENGTH + 1)),)
    ),
    "cnn": Model("CNN", cnn, lambda: (torch.randn(24, 3, 32, 32), torch.randint(CLASSES, (24,)))),
    "pointwise": Model("Pointwise", Pointwise, lambda: tuple(torch.randn(2, 512, WIDTH))),
}
