"""Finds the rows of a gradient that are not zero, as those of an embedding's tokens."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import torch

HEADROOM = 1.25  # Room is kept for this many times the most rows that were seen.
INDEX_BYTES = 8
SMALLEST_BYTES = 64 << 10  # No smaller table is worth a message of its own.


def is_table(tensor: torch.Tensor) -> bool:
    return tensor.ndim > 1 and tensor.numel() > 0 and tensor.is_floating_point()


def touched(table: torch.Tensor) -> torch.Tensor:
    """A flag for each row. A NaN counts."""
    return _peaks(table) != 0


def _peaks(table: torch.Tensor) -> torch.Tensor:
    within = tuple(range(1, table.ndim))
    return torch.maximum(table.amax(within), -table.amin(within))


class Touches:
    """The most rows that some tables' gradients have had. Counting never waits for a GPU."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """`tensors` have the gradients' forms. Those that are no tables are left out."""
        self._tables = {
            name: t for name, t in tensors.items() if is_table(t) and t.nbytes >= SMALLEST_BYTES
        }
        self.names = list(self._tables)
        self._counts: dict[str, list[torch.Tensor]] = {name: [] for name in self._tables}

    @torch.no_grad()
    def count(self, name: str, grad: torch.Tensor | None) -> None:
        """A gradient that overflowed says nothing of the usual step, and counts as -1."""
        if name in self._tables and grad is not None and is_table(grad):
            peaks = _peaks(grad.to_dense())
            self._counts[name].append(peaks.count_nonzero().where(peaks.isfinite().all(), -1))

    def sent_bytes(self, most: Callable[[torch.Tensor], object] = lambda _: None) -> dict[str, int]:
        """What a rank would send of each table that rows make smaller, with the headroom.

        `most` may raise the counts in place, to those of other ranks.
        """
        counts = [max(map(int, found), default=0) for found in self._counts.values()]
        most(rows := torch.tensor([*counts, 0], device="cpu"))
        sizes = {
            name: math.ceil(HEADROOM * count) * (INDEX_BYTES + table.nbytes // len(table))
            for (name, table), count in zip(self._tables.items(), rows.tolist(), strict=False)
            if count >= 0
        }
        return {name: size for name, size in sizes.items() if size < self._tables[name].nbytes}
