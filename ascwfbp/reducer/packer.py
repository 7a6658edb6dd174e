"""Moves gradients into the buffers, and the sums back into `.grad`."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ascwfbp.compat import torch_private
from ascwfbp.reducer.buffers import Batch, Buffers
from ascwfbp.reducer.entries import Entry, Summing
from ascwfbp.reducer.snapshot import Grads
from ascwfbp.solver import Schedule

# These have the range to be divided after the sum, which spares backward a pass over them.
WIDE_TYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


class Packer:
    """Copying the sums back would sit on the critical path, so on the CPU it is avoided.

    Once the script is seen to drop its gradients between steps, as `zero_grad()` does by default,
    `.grad` is lent the buffer's memory instead. If the script still holds any of it when the
    next round begins, the script keeps that memory, and we take new buffers and copy from then on.

    A round is plain while every gradient is dense and no parameter has moved in memory, as it
    would on a change of type, device or shape. Plain rounds skip the checks on each gradient.
    """

    def __init__(self, entries: list[Entry], schedule: Schedule, summing: Summing) -> None:
        self.summing = summing
        self.entries = sorted(
            entries, key=lambda entry: entry.gathered
        )  # As the buffers have them.
        self.parameters = [entry.parameter for entry in self.entries]
        self._allocate = functools.partial(Buffers, self.entries, schedule)
        self.buffers = self._allocate()
        self.shares: dict[int, torch.Tensor] = {}  # They are packed in place of tied tables.
        self._contexts: list[Any] = [None] * len(entries)
        self._has_complex = any(entry.template.is_complex() for entry in entries)
        self._addresses: list[int] = []
        self._may_be_plain = self._plain = self._lending = False
        self._may_lend = not schedule.sharded and all(e.device.type == "cpu" for e in entries)
        self._delivered: list[StorageWeakRef] = []

    @property
    def is_verbatim(self) -> bool:
        """Whether the messages hold the gradients' own real numbers."""
        return self.summing.compression is None and not self._has_complex

    def begin(self) -> bool:
        """Start a round, in buffers that the script cannot reach. True if they are new ones."""
        if renewed := self._lending and self.buffers.is_shared():
            old, self.buffers, self._lending = self.buffers, self._allocate(), False
            for before, group in zip(old.groups, self.buffers.groups, strict=True):
                group.capacity = before.capacity  # Other ranks may have kept their buffers.
        if self._delivered:
            self._lending = all(storage.expired() for storage in self._delivered)
            self._may_lend, self._delivered = False, []
        addresses = list(map(torch.Tensor.data_ptr, self.parameters))
        if addresses != self._addresses:
            self._addresses = addresses
            self._may_be_plain = self.summing.compression is None and all(
                entry.accepts(entry.parameter) and entry.parameter.stride() == view.stride()
                for entry, view in zip(self.buffers.entries, self.buffers.views, strict=True)
            )
        self._plain = self._may_be_plain
        return renewed

    @torch.no_grad()
    def pack(self, batch: Batch, grads: Grads) -> bool:
        """Write zeros for a missing gradient. False if one does not fit its entry."""
        fits = (self._plain and self._pack_plain(batch, grads)) or self._pack_each(batch, grads)
        torch_private.zero_all(batch.gaps)
        for region in batch.regions:
            self.scale_part(region)
        return fits

    def scale_part(self, region: torch.Tensor) -> None:
        """Ready this rank's part of a sum for its journey."""
        summing = self.summing
        if summing.compression is None and summing.before != 1 and region.dtype not in WIDE_TYPES:
            region.mul_(summing.before)

    def scale_sum(self, message: torch.Tensor) -> None:
        """Finish a message that has arrived. This overlaps the wait for the later ones."""
        summing = self.summing
        factor = summing.after * (summing.before if message.dtype in WIDE_TYPES else 1)
        if summing.compression is None and factor != 1:
            message.mul_(factor)

    @torch.no_grad()
    def deliver(self, indices: range, grads: Grads, used: list[bool], may_lend: bool) -> None:
        """Set `.grad` to the sum for each gradient that any rank had. The rest stay None."""
        targets, totals = _present(grads), self.buffers.views[indices.start : indices.stop]
        if len(targets) < len(grads) or self._has_complex or not self._plain:
            targets, totals = [], []
            for index, grad in zip(indices, grads, strict=True):
                total = self.buffers.views[index]
                if grad is not None and self._plain and not grad.is_conj():
                    targets.append(grad)
                    totals.append(total)
                elif used[index]:
                    _deliver_one(self.entries[index], grad, self._decompressed(index, total))
        if self._lending and may_lend:
            for grad, total in zip(targets, totals, strict=True):
                grad.data = total
            return
        torch_private.copy_all(targets, totals)
        if self._may_lend and may_lend:
            self._delivered += [StorageWeakRef(grad.untyped_storage()) for grad in targets]

    def total(self, index: int) -> torch.Tensor:
        """A gradient's sum, in the form that `.grad` would have, without delivering it."""
        total, entry = self.buffers.views[index], self.entries[index]
        if self._plain:
            return total
        total = self._decompressed(index, total)
        if entry.sparse_dim:
            return total.to_sparse(entry.sparse_dim)
        return torch.empty_like(entry.parameter, dtype=entry.form[0]).copy_(total)

    def _decompressed(self, index: int, total: torch.Tensor) -> torch.Tensor:
        if (compression := self.summing.compression) is not None:
            total = compression.decompress(total, self._contexts[index]) * self.summing.after
        return total

    def _pack_plain(self, batch: Batch, grads: Grads) -> bool:
        views = self.buffers.views[batch.indices.start : batch.indices.stop]
        present = _present(grads)
        if self._has_complex:
            present = [grad.resolve_conj() for grad in present]
        if len(present) < len(grads):
            for view in [view for view, grad in zip(views, grads, strict=True) if grad is None]:
                view.zero_()
            views = [view for view, grad in zip(views, grads, strict=True) if grad is not None]
        with contextlib.suppress(RuntimeError):  # Raised for a sparse gradient.
            torch_private.copy_all(views, present)
            return True
        self._plain = False
        return False

    def _pack_each(self, batch: Batch, grads: Grads) -> bool:
        compression, fits = self.summing.compression, True
        for index, grad in zip(batch.indices, grads, strict=True):
            entry, view = self.entries[index], self.buffers.views[index]
            if grad is not None and not entry.accepts(grad):
                grad, fits = None, False
            if grad is None:
                dtype, device, shape = entry.form
                grad = torch.zeros((), dtype=dtype, device=device).expand(shape)
            grad = grad.to_dense()
            if compression is not None:
                grad, self._contexts[index] = compression.compress(grad * self.summing.before)
            view.copy_(grad)
        return fits


def _present(grads: Grads) -> list[torch.Tensor]:
    return [grad for grad in grads if grad is not None]


def _deliver_one(entry: Entry, grad: torch.Tensor | None, total: torch.Tensor) -> None:
    if entry.sparse_dim:
        entry.parameter.grad = total.to_sparse(entry.sparse_dim)
    elif grad is None or grad.is_sparse or grad.is_conj():
        entry.parameter.grad = torch.empty_like(entry.parameter, dtype=entry.form[0]).copy_(total)
    else:
        grad.copy_(total)
