"""The message in which rows travel."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ascwfbp.reducer.entries import Entry

ALIGNMENT = 16  # It suits every type.


class Parcel(NamedTuple):
    rows: torch.Tensor  # How many its rank had, which may be more than there is room for.
    indices: torch.Tensor  # A line for each dimension that they run over.
    values: torch.Tensor


class Parcels:
    """One for each rank, all with room for `capacity` rows."""

    def __init__(self, entry: Entry, ranks: int, capacity: int) -> None:
        self._entry, self.capacity = entry, capacity
        length = 2 * ALIGNMENT + _aligned(capacity * entry.row_bytes)
        self.data = torch.zeros(ranks, length, dtype=torch.uint8, device=entry.device)

    def counts(self) -> torch.Tensor:
        return self.data.view(torch.int64)[:, 0]

    def __getitem__(self, rank: int) -> Parcel:
        template, dims, capacity = self._entry.template, self._entry.index_dims, self.capacity
        numbers, shape = self.data[rank].view(torch.int64)[: 1 + dims * capacity], template.shape
        values = self.data[rank, _aligned(numbers.nbytes) :].view(template.dtype)
        values = values[: capacity * shape[dims:].numel()].view(capacity, *shape[dims:])
        return Parcel(numbers[0], numbers[1:].view(dims, capacity), values)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
