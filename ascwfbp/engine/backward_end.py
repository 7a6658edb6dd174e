"""Finds the end of a backward pass, which the end of a pass nested inside it is not."""

from __future__ import annotations

from collections.abc import Callable

from torch.utils.hooks import RemovableHandle

from ascwfbp.compat import torch_private


class BackwardEnd:
    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._watched: set[int] = set()
        self._hooks: list[RemovableHandle] = []

    def watch(self, *_: object) -> None:
        """From inside backward: call back once, when the outermost pass ends."""
        identity = torch_private.backward_id()
        if identity not in self._watched:
            self._watched.add(identity)
            torch_private.after_backward(self._ended)

    def _ended(self) -> None:
        node = torch_private.enclosing_node()
        if node is not None:
            # Reentrant checkpointing: go on watching when that node returns. Older torch skips
            # a hook that is added to a running node, so its successors get one too.
            successors = [after for after, _ in node.next_functions if after is not None]
            self._hooks += [after.register_prehook(self.watch) for after in successors]
            self._hooks.append(node.register_hook(self.watch))
            return
        while self._hooks:
            self._hooks.pop().remove()
        self._watched.clear()
        self._callback()
