"""Models that a CPU core trains in a fraction of a second. Each returns its loss."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from examples.layout_models import Transformer
from experiments.workloads.networks import Classifier

Built = tuple[nn.Module, tuple[Tensor, Tensor]]


def wide() -> Built:
    """25 MB of dense layers, and 1 MB of activations for each."""
    layers = [nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU()]
    batch = torch.randn(128, 1024), torch.randint(16, (128,))
    return Classifier(nn.Sequential(*layers, nn.Linear(2048, 16))), batch


def convolutions() -> Built:
    """Few weights and large activations, where data parallelism should win."""
    layers: list[nn.Module] = []
    for before, after in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    batch = torch.randn(64, 3, 32, 32), torch.randint(16, (64,))
    return Classifier(nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 16))), batch


def transformer() -> Built:
    model = Transformer(words=1024, length=32, width=384, heads=4, layers=2)
    return model, (torch.randint(1024, (8, 32)), torch.randint(1024, (8, 32)))


def matmul() -> tuple[nn.Module, Tensor]:
    """For planning only: a square product, with the gradients of both sides."""
    side = 2**16
    return nn.Linear(side, side, bias=False), torch.empty(side, side, requires_grad=True)


MODELS: dict[str, Callable[[], Built]] = {
    "wide": wide,
    "convolutions": convolutions,
    "transformer": transformer,
}
