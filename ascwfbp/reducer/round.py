"""One round's transfers, from their issue until their sums have been taken."""

from __future__ import annotations

import torch

from ascwfbp.lanes import Lanes, Work
from ascwfbp.reducer.entries import Entry
from ascwfbp.reducer.packer import Packer
from ascwfbp.reducer.scratch import Scratch
from ascwfbp.reducer.snapshot import grads_of


class Round:
    """If a schedule overlaps or is sharded, a round may close with its sums still travelling."""

    def __init__(self, lanes: Lanes, packer: Packer, scratch: Scratch) -> None:
        self.lanes, self.packer, self.buffers, self.scratch = lanes, packer, packer.buffers, scratch
        self.what = ""  # Names the step in errors.
        self.used: list[bool] = []  # Whether any rank had each gradient of the buffers.
        self.sparse: dict[Entry, torch.Tensor] = {}  # The sums that are outside the buffers.
        self.is_whole = not self.buffers.sharded  # Whether this rank has more than its part.
        self.delivered = False  # Whether `.grad` is final on every rank.
        self.issued = 0
        self._in_flight: list[list[tuple[torch.Tensor, Work]]] = []

    def issue(self) -> None:
        """Start the next group, now or as soon as its scratch is free. Never blocks."""
        self.issued += 1
        self._start_issued()
        if len(self._in_flight) < self.issued:
            self.collect_arrived()

    def has_arrived(self, number: int) -> bool:
        return all(work.is_done() for _, work in self._in_flight[number])

    def collect(self, number: int) -> None:
        """Wait for a group's sums: in a sharded schedule, for this rank's part of them."""
        if not (waiting := self._in_flight[number]):
            return
        self.buffers.streams.use()
        while waiting:
            result, work = waiting[0]
            self.lanes.wait(work, self.describe(number))
            self.packer.scale_sum(result)
            del waiting[0]
        self._start_issued()

    def collect_all(self) -> None:
        for number in range(self.issued):
            self.collect(number)

    def collect_arrived(self) -> str:
        """Returns the first group that is still on its way, in words."""
        for number in range(self.issued):
            if not self.has_arrived(number):
                return self.describe(number)
            self.collect(number)
        return ""

    def deliver(self, may_lend: bool) -> None:
        """Put the whole sums in this rank's `.grad`."""
        self.collect_all()
        grads = grads_of(entry.parameter for entry in self.buffers.entries)
        self.packer.deliver(grads, self.used, may_lend)
        self.deliver_sparse()

    def was_edited(self) -> bool:
        """After a delivery that lent nothing: whether a `.grad` is neither its sum nor empty."""
        totals = {entry: self.packer.total(i) for i, entry in enumerate(self.buffers.entries)}
        for entry, total in (totals | self.sparse).items():
            if (grad := entry.parameter.grad) is not None and grad.to_dense().any():
                same = torch.allclose(grad.to_dense(), total.to_dense(), 0, 0, equal_nan=True)
                if not same:
                    return True
        return False

    def deliver_sparse(self) -> None:
        for entry, total in self.sparse.items():
            entry.parameter.grad = total.clone()

    def gather_sums(self) -> None:
        """A collective. Turn each rank's parts into whole sums."""
        if self.is_whole:
            return
        self.collect_all()
        self.is_whole = True
        works = [
            (number, self.lanes.all_gather(group.lane, message))
            for number, group in enumerate(self.buffers.groups)
            for message in group.messages
        ]
        for number, work in works:
            self.lanes.wait(work, self.describe(number))

    def describe(self, number: int) -> str:
        return f"{self.what}, {self.buffers.groups[number].label},"

    def _start_issued(self) -> None:
        lanes, buffers, scratch = self.lanes, self.buffers, self.scratch
        for number in range(len(self._in_flight), self.issued):
            if any(self._in_flight[: scratch.after[number]]):
                return
            group = buffers.groups[number]
            awaited = buffers.splits_update or number == len(buffers.groups) - 1
            self._in_flight.append([])
            buffers.streams.use()
            for message, place in zip(group.messages, scratch.places[number], strict=True):
                if buffers.sharded:
                    work = lanes.reduce_scatter(group.lane, message, place)
                    sums = lanes.own_part(message)
                else:
                    work, sums = lanes.all_reduce(group.lane, message, awaited), message
                lanes.note(("transfer", number), work)
                self._in_flight[number].append((sums, work))
