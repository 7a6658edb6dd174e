"""The parameters and buffers of a wrapped module, by name."""

from __future__ import annotations

import operator
from collections.abc import Collection

import torch
from torch import nn


class Tensors:
    """Calling it gives the same dictionary of parameters until `refresh` finds other ones."""

    def __init__(self, module: nn.Module, ignored: Collection[str]) -> None:
        self.module, self._ignored = module, ignored
        self._parameters: dict[str, torch.Tensor] = {}
        self.refresh()

    def __call__(self) -> dict[str, torch.Tensor]:
        return self._parameters

    def refresh(self) -> None:
        pairs, known = self.module.named_parameters(), self._parameters
        found: dict[str, torch.Tensor] = {n: p for n, p in pairs if n not in self._ignored}
        if len(found) != len(known) or not all(map(operator.is_, found.values(), known.values())):
            self._parameters = found

    def trained(self) -> dict[str, torch.Tensor]:
        return {name: p for name, p in self._parameters.items() if p.requires_grad}

    def buffers(self) -> list[torch.Tensor]:
        return [b for name, b in self.module.named_buffers() if name not in self._ignored]
