"""A model whose layers sleep in place of a GPU's work, and give autograd real gradients."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from experiments.workloads.catalog import Layer

# Shorter sleeps are saved up: each costs a context switch on cores that the ranks share.
MIN_SLEEP_SECONDS = 0.5e-3


class Pacer:
    """Makes the time spent inside layers add up to their compute time.

    A sleep's overshoot is taken off the next layers. Time between layers is not, so whatever a
    peer does in its hooks delays the rest of the pass in full.
    """

    def __init__(self) -> None:
        self.owed_seconds = 0.0

    def spend(self, seconds: float, entered: float, settle: bool) -> None:
        """Hold a layer that began at `entered`. With `settle`, save nothing up for later."""
        due = entered + self.owed_seconds + seconds
        remaining = due - time.perf_counter()
        if remaining > (0 if settle else MIN_SLEEP_SECONDS):
            time.sleep(remaining)
        self.owed_seconds = due - time.perf_counter()


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: _Layer, signal: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        ctx.layer = layer
        return signal.clone()

    @staticmethod
    def backward(ctx: Any, signal: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        entered = time.perf_counter()
        layer = ctx.layer
        gradients = [torch.full((size,), layer.gradient) for size in layer.sizes]
        layer.pacer.spend(layer.seconds * 2 / 3, entered, settle=layer.first)
        return None, signal, *gradients


class _Layer(nn.Module):
    def __init__(
        self, sizes: list[int], seconds: float, gradient: float, pacer: Pacer, first: bool
    ) -> None:
        super().__init__()
        self.sizes = sizes
        self.seconds = seconds
        self.gradient = gradient
        self.pacer = pacer
        self.first = first
        self.names = [f"weight{index}" for index in range(len(sizes))]
        for name, size in zip(self.names, sizes, strict=True):
            self.register_parameter(name, nn.Parameter(torch.zeros(size)))

    def forward(self, signal: torch.Tensor) -> torch.Tensor:
        entered = time.perf_counter()
        weights = [getattr(self, name) for name in self.names]  # FSDP2 replaces them.
        output: torch.Tensor = _Pass.apply(self, signal, *weights)
        self.pacer.spend(self.seconds / 3, entered, settle=False)
        return output


class Replay(nn.Module):
    """`layers` at `scale` of their size. Every element of every gradient is `gradient`."""

    def __init__(
        self, layers: Sequence[Layer], compute_seconds: float, scale: float, gradient: float
    ) -> None:
        super().__init__()
        self.pacer = Pacer()
        seconds_per_flop = compute_seconds / sum(layer.forward_flops for layer in layers)
        self.layers = nn.Sequential()
        for index, layer in enumerate(layers):
            sizes = [math.ceil(elements * scale) for elements in layer.elements]
            seconds = layer.forward_flops * seconds_per_flop
            self.layers.append(_Layer(sizes, seconds, gradient, self.pacer, first=index == 0))

    def forward(self, signal: torch.Tensor) -> torch.Tensor:
        self.pacer.owed_seconds = 0.0  # A slow step must not shorten the next.
        loss: torch.Tensor = self.layers(signal)
        return loss
