"""Answers a use of `.grad` after a step that took its sums straight from the buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from ascwfbp.compat.grad_attribute import unwatched
from ascwfbp.compat.torch_private import grad_of, set_grad
from ascwfbp.engine.voting.peek import Peek
from ascwfbp.reducer import Round

GONE = (
    "The script uses .grad after step(), but with shard=True no rank has kept the whole mean. Use "
    "it before step(), or pass sync='backward' to keep it. For this rank's own, pass sync='step'."
)


class LastMean:
    """It asks nothing of other ranks. They keep their own gradients, so this rank's come back."""

    def __init__(self, finish_updates: Callable[[], None]) -> None:
        self._finish_updates = finish_updates
        self._sent: Round | None = None  # None if its sums have become weights.
        self._unshown: dict[int, int] = {}  # Each entry's index, by its parameter's id.
        self._peeks: list[Peek] = []

    def stepped(self, sent: Round | None) -> None:
        self.take_back()
        if sent is not None and not sent.delivered:
            entries = enumerate(sent.buffers.entries)
            self._unshown = {id(entry.parameter): i for i, entry in entries if sent.used[i]}
            self._sent = None if sent.buffers.sharded else sent

    def replaced(self, parameter: torch.Tensor) -> None:
        self._unshown.pop(id(parameter), None)

    def require(self, parameter: torch.Tensor) -> None:
        self.show(parameter)
        if id(parameter) in self._unshown:
            raise RuntimeError(GONE)

    def show(self, parameter: torch.Tensor) -> None:
        if (sent := self._sent) is not None and id(parameter) in self._unshown:
            self._finish_updates()
            deliver = functools.partial(_deliver, sent, self._unshown.pop(id(parameter)))
            self._peeks.append(Peek([parameter], deliver, self.take_back))

    def take_back(self) -> bool:
        """Before more is added. Returns whether a gradient may have changed."""
        if shown := bool(self._peeks):
            with unwatched():
                for peek in self._peeks:
                    peek.restore(keep_edits=True)
        self.forget()
        return shown

    def forget(self) -> None:
        while self._peeks:
            self._peeks.pop().close()
        self._sent, self._unshown = None, {}


@torch.no_grad()
def _deliver(sent: Round, index: int) -> None:
    sent.buffers.streams.use()
    parameter, total = sent.buffers.entries[index].parameter, sent.packer.total(index)
    if (grad := grad_of(parameter)) is None or grad.is_sparse or total.is_sparse:
        set_grad(parameter, total.clone())
    else:
        grad.copy_(total)
