"""Keeps `op=Sum` from counting a gradient once for each rank when it is reduced a second time.

That happens when more backward passes follow `synchronize()`. Averages need no such care, as
the average of equal values is that value.
"""

from __future__ import annotations

import functools

import torch
from torch.utils.hooks import RemovableHandle

from ascwfbp.compat.torch_private import grad_of, version
from ascwfbp.engine import Extension
from ascwfbp.engine.arrivals import add_hook
from ascwfbp.lanes import Lanes
from ascwfbp.reducer import Entry

MARK = "_ascwfbp_summed"


class RepeatedSum(Extension):
    def __init__(self) -> None:
        self._parameters: list[torch.Tensor] = []
        self._hooks: list[RemovableHandle] = []
        self._ranks = 1
        self._in_use = False  # While it is set, a sum that the script has changed is still a sum.

    def laid_out(self, lanes: Lanes, layout: dict[str, Entry]) -> None:
        self._parameters, self._ranks = [entry.parameter for entry in layout.values()], lanes.size
        self._hooks = [
            add_hook(parameter.register_hook, parameter, functools.partial(self._share, parameter))
            for parameter in self._parameters
        ]

    def before_packing(self, replaced: bool) -> bool:
        """Turn each untouched sum into this rank's share of it."""
        self._in_use &= not replaced
        for parameter in self._parameters:
            self._share(parameter)
        return True

    def delivered(self) -> None:
        self._in_use = True
        for parameter in self._parameters:
            if parameter.grad is not None:
                setattr(parameter.grad, MARK, version(parameter.grad))

    def step_ended(self, *_: object) -> None:
        self._in_use = False

    def plan_dropped(self) -> None:
        self._parameters, self._in_use = [], False
        while self._hooks:
            self._hooks.pop().remove()

    def _share(self, parameter: torch.Tensor, *_: object) -> None:
        grad = grad_of(parameter)
        mark = None if grad is None else vars(grad).pop(MARK, None)
        if grad is not None and mark is not None and (self._in_use or mark == version(grad)):
            with torch.no_grad():
                grad.div_(self._ranks)
