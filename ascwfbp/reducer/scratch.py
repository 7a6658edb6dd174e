"""The memory in which Gloo's reduce-scatters receive the other ranks' parts."""

from __future__ import annotations

import mmap

import torch

from ascwfbp.lanes import Lanes
from ascwfbp.reducer.buffers import Buffers

SHARE = 0.1  # Of the gradients' size. The ring has room for this, and for one group more.
LEAST_BYTES = 6 << 20  # A few of a small model's groups, which keep the link busy.
ALIGNMENT = 64


class Scratch:
    """One ring, which the groups take in turn.

    Memory that was taken for each message would lie among the gradients, and leave holes that
    glibc keeps. On a GPU the messages do take their own, and the ring only limits how many.
    """

    def __init__(self, lanes: Lanes, buffers: Buffers) -> None:
        needs = [
            [_aligned(lanes.scratch_bytes(g.lane, m)) if g.is_scattered else 0 for m in g.messages]
            for g in buffers.groups
        ]
        totals = list(map(sum, needs))
        room = max(int(sum(totals) * SHARE), LEAST_BYTES) + max(totals, default=0)
        size = min(room, sum(totals))
        self._pages = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
        ring = torch.frombuffer(self._pages, dtype=torch.uint8)[:size]
        self.places: list[tuple[torch.Tensor, ...]] = []  # For each message of each group.
        self.after: list[int] = []  # How many groups must be collected before each may start.
        spans: list[tuple[int, int]] = []
        stop = 0
        for lengths, total in zip(needs, totals, strict=True):
            start = stop if stop + total <= len(ring) else 0
            stop = start + total
            taken = (n for n, (low, high) in enumerate(spans, 1) if low < stop and start < high)
            self.after.append(max(taken, default=0) if total else 0)
            self.places.append(ring[start:stop].split(lengths) if lengths else ())
            spans.append((start, stop))

    def renew(self) -> None:
        """While no group is on its way: give the pages back until they are next touched."""
        self._pages.madvise(mmap.MADV_DONTNEED)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
