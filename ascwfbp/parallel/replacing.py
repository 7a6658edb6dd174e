"""Puts a new parameter in an old one's place, for all that still hold the old one."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.node import map_aggregate

from ascwfbp.parallel import optimizers, torch_private
from ascwfbp.profiler.graph.slots import Slot
from ascwfbp.spread.marks import real, stand_in


class _Replaced(torch.nn.Parameter):
    """It has no memory, and every use of it is one of its successor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_aggregate(
            (args, kwargs or {}), lambda v: real(v) if type(v) is cls else v
        )
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(real(self), name)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(real(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return real(self).__reduce_ex__(protocol)


def adopt(
    slot: Slot, value: torch.Tensor, cut: Callable[[torch.Tensor], torch.Tensor] = lambda x: x
) -> None:
    """A tensor that already has this memory stays. `cut` lays a whole tensor out as `value`."""
    old = slot.get()
    if type(value) is torch.Tensor and not old.is_meta and old.data_ptr() == value.data_ptr():
        return
    slot.put(value, old.requires_grad)
    if slot.is_parameter:
        succeed(old, slot.get(), cut)


def succeed(
    old: torch.Tensor, new: torch.Tensor, cut: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    vars(new).update(vars(old))
    torch_private.share_hooks(new, old)
    old.grad, old.data = None, old.new_empty(0)
    stand_in(old, new)
    optimizers.move_on_step(old, cut)
    old.__class__ = _Replaced
