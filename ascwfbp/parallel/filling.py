"""Gives values to a model's tensors on the meta device, one module's at a time."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence

import torch
from torch import nn

from ascwfbp.compat.torch_private import version
from ascwfbp.profiler.graph.slots import Slot, replaced

Init = Callable[[nn.Module], object]
Rule = Callable[[], object]


class Filler:
    """A rule may reach any tensor of the model, so all but those to fill are hidden from it."""

    def __init__(
        self, model: nn.Module, slots: Sequence[Slot], init: Init | None, device: torch.device
    ) -> None:
        self._model, self._slots, self._init, self._device = model, slots, init, device
        self._hidden = [torch.empty_like(slot.get(), device="meta") for slot in slots]

    @torch.no_grad()
    def fill(self, own: list[Slot], values: list[torch.Tensor]) -> list[str]:
        """Replaces the values that are on meta. Returns the names of those that may be wrong."""
        if not any(value.is_meta for value in values):
            return []
        blank = {slot: _blank(value, self._device) for slot, value in zip(own, values, strict=True)}
        with replaced(self._slots, list(map(blank.get, self._slots, self._hidden))):
            for rule in self._rules(own[0]):
                rule()
            filled = [slot.get().detach() for slot in own]
        doubtful = []
        for at, (slot, tensor) in enumerate(zip(own, filled, strict=True)):
            if not values[at].is_meta:
                continue
            if tensor.is_meta or bool(tensor.isnan().any()):
                raise ValueError(
                    f"{slot.name!r} is on the meta device, and nothing gave it a value. Pass "
                    "init=, a function that fills the tensors of a module such as "
                    f"{type(slot.module).__name__}."
                )
            is_blank = tensor.data_ptr() == blank[slot].data_ptr() and not version(tensor)
            counts = slot.name.endswith("num_batches_tracked")
            if is_blank and not (tensor.is_floating_point() or tensor.any() or counts):
                doubtful.append(slot.name)
            values[at] = tensor.to(self._device)
        return doubtful

    @torch.no_grad()
    def set_by_constructors(self) -> list[str]:
        """The tensors that have been written to more often than the rules would explain."""
        if self._init is not None:
            return []
        fresh = [torch.empty_like(tensor) for tensor in self._hidden]
        with replaced(self._slots, fresh):
            for path, _ in self._model.named_modules():
                for rule in self._rules_of(self._lineage(path), 1):
                    rule()
        pairs = zip(self._slots, fresh, strict=True)
        return [s.name for s, new in pairs if s.get().is_meta and version(s.get()) > version(new)]

    def _rules(self, slot: Slot) -> list[Rule]:
        if self._init is not None:
            return [functools.partial(self._init, slot.module)]
        lineage = self._lineage(slot.name.rpartition(".")[0])
        return self._rules_of(lineage, len(lineage))

    def _lineage(self, path: str) -> list[nn.Module]:
        """From a module up to the model."""
        names = path.split(".") if path else []
        return [self._model.get_submodule(".".join(names[:n])) for n in range(len(names), -1, -1)]

    @staticmethod
    def _rules_of(lineage: list[nn.Module], count: int) -> list[Rule]:
        """For the first few: what their constructors call, then the nearest model's own rule."""
        resets, applied = [], []
        for at, module in enumerate(lineage[:count]):
            names = ("reset_parameters", "_reset_parameters", "_init_weights")
            resets += [rule for name in names if (rule := _method(module, name, 0))][:1]
            owners = (_method(owner, "_init_weights", 1) for owner in lineage[at:])
            if rule := next(filter(None, owners), None):
                applied.append(functools.partial(rule, module))
        return [*resets, *applied]


def _method(module: nn.Module, name: str, arguments: int) -> Callable[..., object] | None:
    method: Callable[..., object] | None = getattr(module, name, None)
    try:
        inspect.signature(method).bind(*[module] * arguments)  # type: ignore[arg-type]
    except TypeError:
        return None
    return method


def _blank(value: torch.Tensor, device: torch.device) -> torch.Tensor:
    fill = torch.nan if value.is_floating_point() else 0
    return torch.full_like(value, fill, device=device).data  # It counts its writes from 0.
