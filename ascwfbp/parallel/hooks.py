"""Runs a parameter's hooks as autograd would: once a backward, on its whole gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ascwfbp.parallel.torch_private import gradient_hooks


class Hooks:
    """A loss may also use a parameter directly. That term waits for the model's."""

    def __init__(self, parameters: Callable[[], Iterable[torch.Tensor]]) -> None:
        self._parameters = parameters
        self._held: dict[torch.Tensor, tuple[torch.Tensor | None, list[dict[int, Any]]]] = {}

    def hold(self) -> None:
        for parameter in self._parameters():
            if any(tables := gradient_hooks(parameter)):
                self._held[parameter] = parameter.grad, list(map(dict, tables))
                parameter.grad = None
                for table in tables:
                    table.clear()

    def release(self, restore: bool = True) -> dict[torch.Tensor, torch.Tensor | None]:
        """Returns what each has been given meanwhile."""
        direct = {}
        while self._held:
            parameter, (grad, saved) = self._held.popitem()
            direct[parameter], parameter.grad = parameter.grad, grad if restore else None
            for table, hooks in zip(gradient_hooks(parameter), saved, strict=True):
                table.update(hooks)
        return direct


def accumulate(parameter: Any, terms: list[torch.Tensor]) -> None:
    """A hook may combine a DTensor with plain tensors, such as a whole mask."""
    from torch.distributed.tensor.experimental import implicit_replication  # It loads slowly.

    before, after = gradient_hooks(parameter)
    grad: Any = sum(terms[1:], terms[0])
    with implicit_replication():
        for hook in list(before.values()):
            if (new := hook(grad)) is not None:
                grad = new
        grad = (
            torch.zeros_like(parameter) + grad
            if parameter.grad is None
            else parameter.grad.add_(grad)
        )
        if isinstance(parameter, DTensor):
            grad = grad.redistribute(placements=parameter.placements)
        parameter.grad = grad
        for hook in list(after.values()):
            hook(parameter)
