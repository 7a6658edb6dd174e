"""Models that DDP can train too, each with its inputs and the way to its loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Job = tuple[nn.Module, dict[str, torch.Tensor], Callable[[Any], torch.Tensor]]


def mlp() -> Job:
    layers = [layer for _ in range(8) for layer in (nn.Linear(256, 256), nn.ReLU())]
    return nn.Sequential(*layers), {"input": torch.randn(1024, 256)}, lambda y: y.square().mean()


def cnn(norm: bool = False) -> Job:
    layers: list[nn.Module] = []
    for before, after in ((3, 32), (32, 64), (64, 128), (128, 128)):
        layers += [nn.Conv2d(before, after, 3, padding=1), *[nn.BatchNorm2d(after)] * norm]
        layers += [nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))
    return model, {"input": torch.randn(32, 3, 32, 32)}, lambda y: y.square().mean()


def gpt2() -> Job:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 1024, "n_embd": 128, "n_layer": 3, "n_head": 4, "n_positions": 64}
    config = GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **sizes)
    ids = torch.randint(1024, (8, 64))
    return GPT2LMHeadModel(config), {"input_ids": ids, "labels": ids}, lambda y: y.loss


JOBS = {"mlp": mlp, "cnn": cnn, "cnn-batchnorm": lambda: cnn(norm=True), "gpt2": gpt2}
