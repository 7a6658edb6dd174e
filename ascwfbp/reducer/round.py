"""One round's transfers, from their issue until their sums have been taken."""

from __future__ import annotations

import torch

from ascwfbp.lanes import Lanes, Work
from ascwfbp.reducer.layout import Entry
from ascwfbp.reducer.packer import Packer


class Round:
    """If a schedule overlaps or is sharded, a round may close with its sums still travelling."""

    def __init__(self, lanes: Lanes, packer: Packer) -> None:
        self.lanes, self.packer, self.buffers = lanes, packer, packer.buffers
        self.what = ""  # Names the step in errors.
        self.used: list[bool] = []  # Whether any rank had each gradient of the buffers.
        self.sparse: list[Entry] = []  # Gradients outside the buffers. Their `.grad` is final.
        self.was_empty = False  # Whether this rank had no gradient at all.
        self.delivered = False  # Whether every `.grad` is final.
        self._in_flight: list[list[tuple[torch.Tensor, Work]]] = []

    def issue(self, awaited: bool) -> None:
        """Start the next group."""
        lanes, number = self.lanes, len(self._in_flight)
        group = self.buffers.groups[number]
        self._in_flight.append([])
        self.buffers.streams.use()
        for message in group.messages:
            if self.buffers.sharded:
                work, result = lanes.reduce_scatter(group.lane, message), lanes.own_part(message)
            else:
                work, result = lanes.all_reduce(group.lane, message, awaited), message
            lanes.note(("transfer", number), work)
            self._in_flight[number].append((result, work))

    def has_arrived(self, number: int) -> bool:
        return all(work.is_done() for _, work in self._in_flight[number])

    def collect(self, number: int) -> None:
        """Wait for a group's sums: in a sharded schedule, for this rank's part of them."""
        waiting = self._in_flight[number]
        self.buffers.streams.use()
        while waiting:
            result, work = waiting[0]
            self.lanes.wait(work, self.describe(number))
            self.packer.scale_sum(result)
            del waiting[0]

    def collect_all(self) -> None:
        for number in range(len(self._in_flight)):
            self.collect(number)

    def gather_sums(self) -> None:
        """Turn the parts that `collect_all` left into whole sums."""
        works = [
            (number, self.lanes.all_gather(group.lane, message))
            for number, group in enumerate(self.buffers.groups)
            for message in group.messages
        ]
        for number, work in works:
            self.lanes.wait(work, self.describe(number))

    def describe(self, number: int) -> str:
        return f"{self.what}, {self.buffers.groups[number].label},"
