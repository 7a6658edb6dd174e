"""One round's transfers, from their issue until their sums have been taken."""

from __future__ import annotations

from collections.abc import Container

import torch

from ascwfbp.lanes import Lanes
from ascwfbp.reducer.entries import Entry
from ascwfbp.reducer.packer import Packer
from ascwfbp.reducer.scratch import Scratch
from ascwfbp.reducer.snapshot import Grads, grads_of
from ascwfbp.reducer.transfers import SparseRows, Transfer, kind_of


class Round:
    """If a schedule overlaps or is sharded, a round may close with its sums still travelling."""

    def __init__(self, lanes: Lanes, packer: Packer, scratch: Scratch) -> None:
        self.lanes, self.packer, self.buffers, self.scratch = lanes, packer, packer.buffers, scratch
        self.transfers = [kind_of(g)(lanes, packer, g) for g in self.buffers.groups]
        self.what = "Backward"  # Names the step in errors.
        self.used: list[bool] = []  # Whether any rank had each of the packer's entries.
        self.sparse: dict[Entry, torch.Tensor] = {}  # The sums that are outside the buffers.
        self.is_whole = not any(g.is_scattered for g in self.buffers.groups)  # Or will be.
        self.delivered = False  # Whether `.grad` is final on every rank.
        self.issued = self._started = self._advanced = 0

    def grads(self, transfer: Transfer) -> Grads:
        indices = transfer.group.batch.indices
        return grads_of(self.packer.parameters[indices.start : indices.stop])

    def issue(self) -> None:
        """Start the next group, now or as soon as its scratch is free. Never blocks."""
        self.issued += 1
        self._advance()

    def has_arrived(self, number: int) -> bool:
        return number < self._started and self.transfers[number].has_arrived()

    def collect(self, number: int) -> None:
        """Take a group's sums, or this rank's part of them. Call `lanes.confirm` before use."""
        self.transfers[number].wait(self.describe(number))
        if self._started < self.issued:
            self._advance()

    def follow_all(self) -> None:
        for number in range(self.issued):
            self.collect(number)

    def collect_all(self) -> None:
        self.follow_all()
        self.lanes.confirm()

    def collect_arrived(self) -> str:
        """Returns the first group that is still on its way, in words."""
        for number in range(self.issued):
            if not self.has_arrived(number):
                return self.describe(number)
            self.collect(number)
        return ""

    def resend(self, stale: Container[int]) -> None:
        """A collective. Replace the sums of these entries."""
        self.collect_all()
        for transfer in self.transfers:
            transfer.resend(self.grads(transfer), stale, f"{self.what}, the correction,")
        self.collect_all()

    def commit(self, used: list[bool]) -> None:
        """A collective. Only the sums that a split update takes may go on travelling."""
        self.used = used
        splits = self.buffers.splits_update  # Then the host stops later, for the new weights.
        travel_on = splits and self.is_whole and not self.buffers.sharded
        for number in self.buffers.with_tables if travel_on else range(self.issued):
            self.collect(number)
        if self.buffers.with_tables or not splits:
            self.lanes.confirm()
        while short := {t.group.batch.indices.start for t in self.transfers if t.lacked_room()}:
            self.resend(short)
        for transfer in self.transfers:
            transfer.commit()
        self.sparse = {
            t.entry: t.total
            for t in self.transfers
            if isinstance(t, SparseRows) and t.total is not None and used[t.index]
        }

    def start_gathering(self) -> None:
        """A collective. Start making whole sums of the parts, in the order that forward needs."""
        if not self.is_whole:
            self.follow_all()
            self.is_whole = True
            self.buffers.streams.use()
            for transfer in reversed(self.transfers):
                transfer.make_whole()

    def gather_sums(self) -> None:
        """A collective."""
        if not self.is_whole:
            self.start_gathering()
            self.collect_all()

    def deliver(self, may_lend: bool, only_sparse: bool = False) -> None:
        """Put the whole sums in this rank's `.grad`."""
        if not only_sparse:
            self.collect_all()
        self.buffers.streams.use()
        for transfer in self.transfers:
            if transfer.group.is_sparse or not only_sparse:
                transfer.deliver(self.grads(transfer), self.used, may_lend)

    def was_edited(self) -> bool:
        """After a delivery that lent nothing: whether a `.grad` is neither its sum nor empty."""
        totals = {entry: self.packer.total(i) for i, entry in enumerate(self.buffers.entries)}
        for entry, total in (totals | self.sparse).items():
            if (grad := entry.parameter.grad) is not None and grad.to_dense().any():
                same = torch.allclose(grad.to_dense(), total.to_dense(), 0, 0, equal_nan=True)
                if not same:
                    return True
        return False

    def describe(self, number: int) -> str:
        return f"{self.what}, {self.buffers.groups[number].label},"

    def _advance(self) -> None:
        transfers, scratch = self.transfers, self.scratch
        while self._advanced < self._started:
            if not transfers[self._advanced].advance(self.describe(self._advanced)):
                break
            self._advanced += 1
        while self._started < self.issued and scratch.after[self._started] <= self._advanced:
            self.buffers.streams.use()
            transfers[self._started].start(scratch.places[self._started])
            self._started += 1
