"""Moves gradients into the buffers, and the sums back into `.grad`."""

from __future__ import annotations

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ascwfbp import torch_private
from ascwfbp.reducer.buffers import Batch, Buffers
from ascwfbp.reducer.layout import Entry, Wire
from ascwfbp.solver import Schedule


class Packer:
    """Copying the sums back would sit on the critical path, so on the CPU it is avoided.

    Once the script is seen to drop its gradients between steps, as `zero_grad()` does by default,
    `.grad` is lent the buffer's memory instead. If the script still holds any of it when the
    next round begins, the script keeps that memory, and we take new buffers and copy from then on.
    """

    def __init__(self, entries: list[Entry], schedule: Schedule, wire: Wire, flags: int) -> None:
        self._entries, self._wire = entries, wire
        self._allocate = lambda: Buffers(entries, schedule, flags)
        self.buffers = self._allocate()
        self._strides = [view.stride() for view in self.buffers.views]
        self._contexts: list[Any] = [None] * len(entries)
        self._lending = False
        self._may_lend = wire.compression is None and all(e.device.type == "cpu" for e in entries)
        self._delivered: list[StorageWeakRef] = []

    def begin(self) -> None:
        """Make sure that nothing which the script can reach shares the buffers."""
        if self._lending and self.buffers.is_shared():
            self.buffers = self._allocate()
            self._lending = False
        if self._delivered:
            self._lending = all(storage.expired() for storage in self._delivered)
            self._may_lend, self._delivered = False, []

    @torch.no_grad()
    def pack(self, batch: Batch, grads: list[torch.Tensor | None]) -> bool:
        """Write zeros for a missing gradient. False if one does not fit its entry."""
        views, compression = self.buffers.views, self._wire.compression
        targets, sources, fits = [], [], True
        for index, grad in zip(batch.indices, grads, strict=True):
            entry = self._entries[index]
            if grad is not None and not entry.accepts(grad):
                grad, fits = None, False
            if grad is not None and grad.is_sparse:
                grad = grad.to_dense()
            if compression is not None:
                dtype, device, shape = entry.form
                grad = torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
                grad, self._contexts[index] = compression.compress(grad * self._wire.before)
                views[index].copy_(grad)
            elif grad is None:
                views[index].zero_()
            else:
                targets.append(views[index])
                sources.append(grad)
        torch_private.copy_all(targets, sources)
        if compression is None and self._wire.before != 1:
            for region in batch.regions:  # Dividing before the sum keeps fp16 from overflowing.
                region.mul_(self._wire.before)
        return fits

    @torch.no_grad()
    def deliver(self, used: list[bool]) -> None:
        """Set `.grad` to the sum for each gradient that any rank had. The rest stay None."""
        compression, after, lending = self._wire.compression, self._wire.after, self._lending
        if compression is None and after != 1:
            self.buffers.scale(after)
        targets, sources = [], []
        rows = zip(self._entries, self.buffers.views, self._strides, self._contexts, strict=True)
        for (entry, total, strides, context), is_used in zip(rows, used, strict=False):
            if not is_used:
                continue
            grad = entry.parameter.grad
            if compression is not None:
                total = compression.decompress(total, context) * after
            if entry.sparse_dim:
                entry.parameter.grad = total.to_sparse(entry.sparse_dim)
            elif grad is None or grad.is_sparse:
                empty = torch.empty_like(entry.parameter, dtype=entry.form[0])
                entry.parameter.grad = empty.copy_(total)
            elif lending and grad.stride() == strides:
                grad.data = total
            elif compression is not None:
                grad.copy_(total)
            else:
                targets.append(grad)
                sources.append(total)
        torch_private.copy_all(targets, sources)
        if self._may_lend:
            self._delivered = [StorageWeakRef(grad.untyped_storage()) for grad in targets]
