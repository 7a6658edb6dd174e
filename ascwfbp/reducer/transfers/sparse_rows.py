"""The rows of a sparse gradient, which has no place in the buffers and stays sparse."""

from __future__ import annotations

import torch

from ascwfbp.reducer.snapshot import Grads
from ascwfbp.reducer.transfers.parcels import Parcels
from ascwfbp.reducer.transfers.rows import Rows


class SparseRows(Rows):
    total: torch.Tensor | None = None

    @torch.no_grad()
    def pack(self, grads: Grads) -> bool:
        (grad,) = grads
        self._parcels = Parcels(self.entry, self.lanes.size, self.capacity)
        if grad is None or not self.entry.accepts(grad):
            return grad is None
        grad, (rows, indices, values) = grad.coalesce(), self._parcels[self.lanes.rank]
        rows.fill_(count := len(grad.values()))
        if count <= len(values):
            indices[:, :count] = grad.indices()
            values[:count] = grad.values() * self.packer.summing.before
        return True

    @torch.no_grad()
    def commit(self) -> None:
        device, shape = self.entry.form[1:]
        self._parcels.data = self._parcels.data.cpu()
        parcels = list(map(self._parcels.__getitem__, range(self.lanes.size)))
        indices = torch.cat([parcel.indices[:, : int(parcel.rows)] for parcel in parcels], 1)
        values = torch.cat([parcel.values[: int(parcel.rows)] for parcel in parcels])
        with torch.sparse.check_sparse_tensor_invariants():  # As an argument, torch 2.11 warns.
            total = torch.sparse_coo_tensor(indices, values * self.packer.summing.after, shape)
        self.total = total.coalesce().to(device)
        super().commit()

    def deliver(self, grads: Grads, used: list[bool], may_lend: bool) -> None:
        if self.total is not None and used[self.index]:
            self.entry.parameter.grad = self.total.clone()

    def _arrived(self) -> None:
        """Adding up takes the counts, and so is left to `commit`."""
