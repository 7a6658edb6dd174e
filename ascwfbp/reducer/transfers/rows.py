"""Every rank gets the rows of a table that any has touched, and adds them in the ranks' order."""

from __future__ import annotations

from collections.abc import Container

import torch

from ascwfbp.compat.devices import Fetch
from ascwfbp.profiler.rows import HEADROOM, touched
from ascwfbp.reducer.entries import Entry
from ascwfbp.reducer.snapshot import Grads
from ascwfbp.reducer.transfers.all_reduce import AllReduce
from ascwfbp.reducer.transfers.parcels import Parcels

DECAY = 0.97


class Rows(AllReduce):
    """All ranks send parcels of one size, so that rows can leave with no talk of their number.

    Each parcel says how many rows its rank had, so all see alike when one lacked room. The capacity
    follows the most that any rank has had lately. While that would cost more than an all-reduce,
    the table goes whole and the parcels only count.
    """

    _parcels: Parcels
    _counts: Fetch
    _most = 0
    _whole = False

    @property
    def index(self) -> int:
        return self.group.batch.indices.start

    @property
    def entry(self) -> Entry:
        return self.packer.entries[self.index]

    @property
    def capacity(self) -> int:
        return max(self.group.capacity, self._most)

    @torch.no_grad()
    def pack(self, grads: Grads) -> bool:
        fits, table = super().pack(grads), self.packer.buffers.views[self.index]
        self._whole = self.capacity * self.entry.row_bytes * self.lanes.size >= 2 * table.nbytes
        self._parcels = Parcels(self.entry, self.lanes.size, 0 if self._whole else self.capacity)
        self._pick(table)
        return fits

    def start(self, scratch: tuple[torch.Tensor, ...] = ()) -> None:
        work = self.lanes.all_gather(self.group.lane, self._parcels.data.view(-1))
        self.lanes.note(("transfer", self.group.number), work)
        self._running.append((None, work))
        if self._whole:
            super().start(scratch)

    def wait(self, what: str) -> None:
        if self._running:
            self.packer.buffers.streams.use([self._parcels.data])
            super().wait(what)
            self._arrived()
            self._counts = Fetch(self._parcels.counts())

    def lacked_room(self) -> bool:
        self._most = int(self._counts.result().max())
        return self._most > self._parcels.capacity and not self._whole

    def resend(self, grads: Grads, stale: Container[int], what: str) -> None:
        if self.index in stale:
            self.packer.buffers.streams.use(grads)
            self.pack(grads)
            self.start()

    def commit(self) -> None:
        wanted = max(HEADROOM * self._most, DECAY * self.group.capacity)
        self.group.capacity = min(int(wanted), self.entry.row_count)
        del self._parcels, self._counts

    def _pick(self, table: torch.Tensor) -> None:
        """Rows of zeros fill the room that is left, so the host need not know the count."""
        flags, (rows, (indices,), values) = touched(table), self._parcels[self.lanes.rank]
        rows.copy_(flags.sum())
        indices.copy_(flags.byte().argsort(descending=True, stable=True)[: len(indices)])
        torch.index_select(table, 0, indices, out=values)

    def _arrived(self) -> None:
        own = self._parcels[self.lanes.rank].indices[0]
        self.packer.buffers.views[self.index].index_fill_(0, own, 0)
        self._add_parcels()

    def _add_parcels(self) -> None:
        for _, (indices,), values in map(self._parcels.__getitem__, range(self.lanes.size)):
            self.packer.scale_sum(values)
            self.packer.buffers.views[self.index].index_add_(0, indices, values)
