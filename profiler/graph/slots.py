"""A model's parameters and buffers, and the places where its modules hold them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ascwfbp.profiler.graph import torch_private


@dataclass(frozen=True, eq=False)
class Slot:
    """A tied tensor is one slot with several places. It has the first of its names."""

    names: list[str]
    places: list[tuple[dict[str, Any], str]]
    is_parameter: bool
    module: torch.nn.Module

    @property
    def name(self) -> str:
        return self.names[0]

    def get(self) -> torch.Tensor:
        table, key = self.places[0]
        tensor: torch.Tensor = table[key]
        return tensor

    def put(self, tensor: torch.Tensor, requires_grad: bool = False) -> None:
        if self.is_parameter and not isinstance(tensor, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, requires_grad)
        for table, key in self.places:
            table[key] = tensor


def find_slots(model: torch.nn.Module) -> list[Slot]:
    slots: dict[int, Slot] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for table, trained in zip(torch_private.own_tensors(module), (True, False), strict=True):
            for key, tensor in table.items():
                if tensor is not None:
                    slot = slots.setdefault(id(tensor), Slot([], [], trained, module))
                    slot.names.append(f"{path}.{key}" if path else key)
                    slot.places.append((table, key))
    return list(slots.values())


@contextlib.contextmanager
def replaced(slots: Sequence[Slot], tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    originals = [slot.get() for slot in slots]
    try:
        for slot, tensor, original in zip(slots, tensors, originals, strict=True):
            slot.put(tensor, original.requires_grad)
        yield
    finally:
        for slot, original in zip(slots, originals, strict=True):
            slot.put(original)
