"""What lookups add to a tied table, whose dense share from the head has left in earlier groups."""

from __future__ import annotations

from collections.abc import Container

import torch

from ascwfbp.reducer.snapshot import Grads
from ascwfbp.reducer.transfers.parcels import Parcels
from ascwfbp.reducer.transfers.rows import Rows


class TiedRows(Rows):
    """It sends the difference between `.grad` and the share that was packed, whatever made it.

    If that lacks room or is not finite, the earlier groups send `.grad` again, and it adds nothing.
    """

    _replaced = False

    @property
    def capacity(self) -> int:
        """Never all, so a share that `.grad` has nothing to do with is replaced, not cancelled."""
        return min(self.group.capacity, self.entry.row_count // 2)

    @torch.no_grad()
    def pack(self, grads: Grads) -> bool:
        (grad,), share = grads, self.packer.shares.pop(self.index, None)
        self._parcels = Parcels(self.entry, self.lanes.size, self.capacity)
        rows, _, values = self._parcels[self.lanes.rank]
        if share is None:  # Then they have packed `.grad` itself.
            return True
        fits, too_many = grad is None or self.entry.accepts(grad), self.entry.row_count + 1
        if grad is None or not fits:
            rows.fill_(too_many)
            return fits
        self.packer.buffers.streams.use([share])
        self._pick(torch.sub(grad.to_dense(), share, out=share))
        self.packer.scale_part(values)
        rows.masked_fill_(~values.isfinite().all(), too_many)
        return True

    def lacked_room(self) -> bool:
        return super().lacked_room() and not self._replaced

    def resend(self, grads: Grads, stale: Container[int], what: str) -> None:
        self._replaced |= self.index in stale

    def commit(self) -> None:
        if not self._replaced:
            self.packer.buffers.streams.use()
            self._add_parcels()
        self._most = 0 if 2 * self._most > self.entry.row_count else self._most
        super().commit()

    def deliver(self, grads: Grads, used: list[bool], may_lend: bool) -> None:
        """The group that packs the table does."""

    def _arrived(self) -> None:
        """The earlier groups may not have."""
