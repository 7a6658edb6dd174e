"""A sparse gradient: every rank gets the rows of all, and adds them up in the ranks' order."""

from __future__ import annotations

import math
from collections.abc import Container

import torch
import torch.distributed as dist

from ascwfbp.reducer.entries import Entry
from ascwfbp.reducer.snapshot import Grads
from ascwfbp.reducer.transfers.transfer import Transfer

HEADROOM, DECAY = 1.25, 0.9
ALIGNMENT = 16  # It suits every type.


class Rows(Transfer):
    """All ranks send messages of one size, so that rows can leave with no talk of their number.

    A rank with more rows than `group.capacity` has the transfer sent again. The capacity then
    follows the largest number that any rank has had lately.
    """

    total: torch.Tensor | None = None

    @property
    def entry(self) -> Entry:
        return self.packer.entries[self.group.batch.indices.start]

    def pack(self, grads: Grads) -> bool:
        (grad,) = grads
        fits = grad is None or self.entry.accepts(grad)
        self._fill(grad.coalesce() if grad is not None and fits else None, self.group.capacity)
        return fits

    def start(self, scratch: tuple[torch.Tensor, ...] = ()) -> None:
        work = self.lanes.all_gather(self.group.lane, self._message.view(-1))
        self._running.append((self._message, work))

    def wait(self, what: str) -> None:
        while self._running:
            self.lanes.wait(self._running.pop()[1], what)

    def resend(self, grads: Grads, stale: Container[int], what: str) -> None:
        if self.group.batch.indices.start in stale:
            grad = None if grads[0] is None else grads[0].coalesce()
            count = torch.tensor([0 if grad is None else len(grad.values())], device="cpu")
            self._fill(grad, int(self.lanes.combine(count, what, dist.ReduceOp.MAX)))
            self.start()

    @torch.no_grad()
    def commit(self) -> None:
        parts = [self._fields(part) for part in self._message.cpu()]
        indices = torch.cat([indices[:, : int(count)] for count, indices, _ in parts], 1)
        values = torch.cat([values[: int(count)] for count, _, values in parts])
        _, device, shape = self.entry.form
        with torch.sparse.check_sparse_tensor_invariants():  # As an argument, torch 2.11 warns.
            total = torch.sparse_coo_tensor(indices, values * self.packer.wire.after, shape)
        self.total = total.coalesce().to(device)
        wanted = max(HEADROOM * max(int(part[0]) for part in parts), DECAY * self.group.capacity)
        self.group.capacity = min(int(wanted), math.prod(shape[: self.entry.sparse_dim]))
        del self._message

    def deliver(self, grads: Grads, used: list[bool], may_lend: bool) -> None:
        if self.total is not None and used[self.group.batch.indices.start]:
            self.entry.parameter.grad = self.total.clone()

    @torch.no_grad()
    def _fill(self, grad: torch.Tensor | None, capacity: int) -> None:
        entry = self.entry
        self._capacity = capacity
        length = 2 * ALIGNMENT + -(-capacity * entry.row_bytes // ALIGNMENT) * ALIGNMENT
        self._message = torch.zeros(self.lanes.size, length, dtype=torch.uint8, device=entry.device)
        rows = 0 if grad is None else len(grad.values())
        self.overflowed = rows > capacity
        if grad is not None and not self.overflowed:
            count, indices, values = self._fields(self._message[self.lanes.rank])
            count.fill_(rows)
            indices[:, :rows] = grad.indices()
            values[:rows] = grad.values() * self.packer.wire.before

    def _fields(self, part: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """One rank's count of rows, and the room for their indices and their values."""
        (dtype, _, shape), dims, capacity = self.entry.form, self.entry.sparse_dim, self._capacity
        numbers = part.view(torch.int64)[: 1 + dims * capacity]
        start = -(-numbers.nbytes // ALIGNMENT) * ALIGNMENT
        values = part[start:].view(dtype)[: capacity * shape[dims:].numel()]
        return numbers[0], numbers[1:].view(dims, capacity), values.view(capacity, *shape[dims:])
