"""Keeps `op=Sum` from counting a gradient once for each rank when it is reduced a second time.

That happens when more backward passes follow `synchronize()`. Averages need no such care, as
the average of equal values is that value.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch

from ascwfbp.compat.torch_private import grad_of, version
from ascwfbp.engine.arrivals import add_hook

MARK = "_ascwfbp_summed"


class Sums:
    def __init__(self, parameters: Iterable[torch.Tensor], ranks: int) -> None:
        self._parameters, self._ranks = list(parameters), ranks
        self.in_use = False  # While it is set, a sum that the script has changed is still a sum.
        self._hooks = [
            add_hook(parameter.register_hook, parameter, functools.partial(self._share, parameter))
            for parameter in self._parameters
        ]

    def mark(self) -> None:
        """Each gradient now holds the sum over the ranks."""
        self.in_use = True
        for parameter in self._parameters:
            if parameter.grad is not None:
                setattr(parameter.grad, MARK, version(parameter.grad))

    def share(self) -> None:
        """Turn each untouched sum into this rank's share of it."""
        for parameter in self._parameters:
            self._share(parameter)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _share(self, parameter: torch.Tensor, *_: object) -> None:
        grad = grad_of(parameter)
        mark = None if grad is None else vars(grad).pop(MARK, None)
        if grad is not None and mark is not None and (self.in_use or mark == version(grad)):
            with torch.no_grad():
                grad.div_(self._ranks)
