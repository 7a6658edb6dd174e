"""The places at which the gradients, end to end in ready order, may be cut into groups.

A cell is a whole tensor or a part of a large one. Point j lies after the first j cells, and a
group runs from one point to a later one.
"""

from __future__ import annotations

from itertools import groupby, pairwise

import numpy as np

from ascwfbp.solver.problem import Indices
from ascwfbp.solver.schedule import CUT_BYTES, Slice
from ascwfbp.solver.workload import Workload

_LARGE = 32  # A tensor may be cut if it holds more than 1/_LARGE of all bytes,
_CELLS = 96  # into cells of 1/_CELLS.


class Grid:
    def __init__(self, workload: Workload, max_group_bytes: int, overlap: bool) -> None:
        self.workload = workload
        self.max_group_bytes = max_group_bytes
        total = workload.bytes
        large = min(total // _LARGE, max_group_bytes)
        units = max(min(total // _CELLS, max_group_bytes // 4) // CUT_BYTES, 1)
        self._cells: list[tuple[int, int, int]] = []
        for index, gradient in enumerate(workload.gradients):
            size, starts = gradient.bytes, [0]
            if size > large:
                length = -(-size // CUT_BYTES)
                count = -(-length // units)
                starts = [length * cell // count * CUT_BYTES for cell in range(count)]
            self._cells += [(index, *span) for span in pairwise([*starts, size])]
        tensors, begins, ends = np.array(self._cells).T
        ready, needed, self.backward_end = workload.within_cycle()
        edges = np.cumsum([0, *(gradient.bytes for gradient in workload.gradients)], dtype=float)

        self.last = len(tensors)
        # For each point: the bytes before it, and when they are ready.
        self.sent = np.append(0.0, (ends - begins).cumsum())
        self.ready = np.append(0.0, ready[tensors])
        # The tensor of the cell after it, and when the next forward needs that.
        self.tensor: Indices = np.append(tensors, len(ready))
        self.needed = np.append(needed[tensors] * overlap, np.inf)
        # Whether it is inside a tensor, and the nearest edges of tensors on either side.
        self.inside = np.append(begins > 0, False)
        self.edge_before = edges[self.tensor]
        self.edge_after = edges[self.tensor + self.inside]

    def slices(self, begin: int, stop: int) -> tuple[Slice, ...]:
        runs = [list(run) for _, run in groupby(self._cells[begin:stop], key=lambda cell: cell[0])]
        gradients = self.workload.gradients
        return tuple(Slice(gradients[run[0][0]].name, run[0][1], run[-1][2]) for run in runs)

    def sample(self, count: int) -> Indices:
        """About `count` points, even in bytes and in time, and closer together near the end."""
        if self.last <= count:
            return np.arange(self.last + 1)
        shares = np.linspace(0, 1, count // 2)
        by_bytes = self.sent.searchsorted(shares * self.sent[-1])
        times = self.ready[1] + shares[::2] * (self.ready[-1] - self.ready[1])
        by_time = self.ready.searchsorted(times, side="right") - 1
        near_end = self.last - np.geomspace(1, self.last, count // 4).astype(np.intp)
        fullest = [0]  # With these, the limit on a group's size can always be met.
        while fullest[-1] < self.last:
            reach = self.sent[fullest[-1]] + self.max_group_bytes
            fullest.append(int(self.sent.searchsorted(reach, side="right")) - 1)
        return np.unique(np.concatenate([by_bytes, by_time, near_end, fullest]).clip(0, self.last))
