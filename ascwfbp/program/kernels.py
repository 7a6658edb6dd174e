"""A fused stage for one shape of tile. It runs operator by operator until it is compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ascwfbp.program import torch_private


class Kernel:
    def __init__(
        self,
        code: fx.Graph,
        signature: Sequence[tuple[tuple[int, ...], torch.dtype]],
        device: torch.device,
    ) -> None:
        self._module = fx.GraphModule(torch.nn.Module(), code)
        self._signature, self._device = signature, device
        self._function: Callable[..., Any] = self._module.forward

    def run(self, *tensors: torch.Tensor) -> Any:
        return self._function(*map(torch.Tensor.contiguous, tensors))

    def compile(self) -> None:
        if all(all(shape) for shape, _ in self._signature):  # An empty tile is worth no kernel.
            examples = [torch.empty(s, dtype=d, device=self._device) for s, d in self._signature]
            self._function = torch_private.inductor(self._module, examples)

    def uncompile(self) -> None:
        self._function = self._module.forward
