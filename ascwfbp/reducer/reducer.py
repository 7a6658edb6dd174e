"""Runs a schedule, one round for each step.

In a round every rank issues every transfer exactly once, in the schedule's order. When to issue
is each rank's own guess, and what leaves early is provisional: `seal` says which gradients were
used, and whether any changed after it left. Those go again in a correction. So a wrong guess costs
time, never the result.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ascwfbp.compat.devices import is_gpu
from ascwfbp.lanes import Lanes
from ascwfbp.reducer.buffers import Buffers
from ascwfbp.reducer.entries import Entry, Summing
from ascwfbp.reducer.packer import Packer
from ascwfbp.reducer.round import Round
from ascwfbp.reducer.scratch import Scratch
from ascwfbp.reducer.snapshot import Snapshot
from ascwfbp.solver import Schedule


class Contents(NamedTuple):
    """What this rank has put into a round."""

    used: NDArray[np.bool_]  # Whether it had each gradient.
    stale: bool  # One got more, or was dropped, after it was packed.
    fits: bool  # Each has a place in the buffers.


class Reducer:
    """Reads each parameter's `.grad`, and leaves writing it to the round. Not thread-safe."""

    def __init__(
        self, lanes: Lanes, layout: dict[str, Entry], schedule: Schedule, summing: Summing
    ) -> None:
        self.pack_seconds = 0.0  # Spent in the latest round.
        self._lanes = lanes
        self._packer = Packer([layout[name] for name in schedule.tensor_bytes], schedule, summing)
        self.entries = self._packer.entries
        self._scratch = Scratch(lanes, self.buffers)
        self.group_of = {
            self.entries[index].name: group.number
            for group in self.buffers.groups
            for index in group.batch.indices
        }
        groups = self.buffers.groups
        self._tied = {  # Each one's index, and the group that packs its first share.
            self.entries[index].name: (index, next(g.number for g in groups if index in g.carries))
            for index in (group.batch.indices.start for group in groups if group.is_tied)
        }
        self.on_gpu = any(is_gpu(entry.device) for entry in self.entries)
        self._packed: int = 0
        self._fits: bool = True
        self._stale: list[int] = []
        self.expect(self.group_of)

    @property
    def buffers(self) -> Buffers:
        return self._packer.buffers

    def expect(self, names: Collection[str]) -> None:
        """Between rounds: from now on a group waits for these gradients, and for no others."""
        counts = Counter(map(self.group_of.get, names))
        self._awaited_shares = {name for name in self._tied if name in names}
        counts.update(self._tied[name][1] for name in self._awaited_shares)
        self._awaited = [counts[group.number] for group in self.buffers.groups]
        self._reset()

    def awaits_share(self, name: str) -> bool:
        return name in self._missing_shares and self._tied[name][1] >= self._packed

    def share_ready(self, name: str, share: torch.Tensor) -> None:
        """A tied table's gradient so far, in memory that is ours. Call `ready` next."""
        index, number = self._tied[name]
        self._packer.shares[index] = share
        self._missing_shares.remove(name)
        self._missing[number] -= 1

    def ready(self, names: list[str], issue: bool, pass_ended: bool) -> None:
        """Expected gradients are complete: issue the groups that waited for them. Never blocks.

        The last group waits for the end of the pass, and a lone one for the vote.
        """
        buffers, missing = self.buffers, self._missing
        for number, count in Counter(map(self.group_of.get, names)).items():
            if number is not None:
                missing[number] -= count
        for name in self._missing_shares.intersection(names if self._missing_shares else ()):
            self._missing_shares.remove(name)
            missing[self._tied[name][1]] -= 1
        last_too = pass_ended and len(missing) > 1 and not buffers.splits_update
        stop = len(missing) - (not last_too) if issue else 0
        if buffers.splits_update and names and max(missing) <= 0:
            # Backward is over. The vote, which every update waits for, overtakes what is deferred.
            stop = min(stop, self.group_of.get(names[-1], stop) + 1)
        while self._round.issued < stop and missing[self._round.issued] <= 0:
            self._issue_next()

    def issue_all(self) -> None:
        """Whether or not their gradients have come."""
        while self._round.issued < len(self._missing):
            self._issue_next()

    def seal(self, what: str, now: Snapshot) -> Contents:
        """Pack the rest, and unless the update is split, issue it. It may be called again.

        `now` begins with the gradients of `entries`.
        """
        if not self.buffers.splits_update:
            self.issue_all()
        while self._packed < len(self._missing):
            self._pack_next()
        self._round.what = what
        changed = self._sent.changed(now)
        fits = all((grad := now.grads[i]) is None or self.entries[i].accepts(grad) for i in changed)
        self._stale = changed
        used = np.array(now.versions[: len(self.entries)]) >= 0
        return Contents(used, bool(self._stale), fits and self._fits)

    def collect_arrived(self) -> str:
        """Use the wait for the vote. Returns the first group that is missing, in words."""
        return "" if self.buffers.splits_update else self._round.collect_arrived()

    def complete(self, used: list[bool], stale: bool) -> Round:
        """A collective, once all have sealed. If the update is split, sums may still travel."""
        sent = self._round
        try:
            if stale:
                mask = torch.zeros(len(self.entries), dtype=torch.int32, device="cpu")
                mask[self._stale] = 1
                self._lanes.combine(mask, f"{sent.what}, the correction,")
                sent.resend(set(mask.nonzero().flatten().tolist()))
            sent.commit(used)
            return sent
        finally:
            self._reset()

    def abandon(self) -> None:
        """A collective, once all have sealed. Wait for the transfers, and ignore them."""
        self._round.collect_all()
        self._reset()

    def _reset(self) -> None:
        self._missing, self._missing_shares = list(self._awaited), set(self._awaited_shares)
        self._packer.shares.clear()
        self._round = Round(self._lanes, self._packer, self._scratch)
        self._sent = Snapshot([None] * len(self.entries), [-1] * len(self.entries))
        self._packed, self._fits = 0, True

    def _pack_next(self) -> None:
        if self._packed == 0:
            self.pack_seconds = 0.0
            if self._packer.begin():
                self._round = Round(self._lanes, self._packer, self._scratch)
        began, transfer = time.perf_counter(), self._round.transfers[self._packed]
        self._packed += 1
        grads, indices = self._round.grads(transfer), transfer.group.batch.indices
        packed, shares = grads, self._packer.shares
        if shares and not transfer.group.is_tied:
            packed = [shares.get(index, grad) for index, grad in zip(indices, grads, strict=True)]
        # With no share, what counts is the table's gradient as its first group found it.
        sees_grads = indices.start in shares or not transfer.group.is_tied
        self.buffers.streams.use(packed)
        self._fits &= transfer.pack(packed)
        self.pack_seconds += time.perf_counter() - began
        if sees_grads:
            place = slice(indices.start, indices.stop)
            self._sent.grads[place], self._sent.versions[place] = Snapshot.of(grads)

    def _issue_next(self) -> None:
        if self._round.issued == self._packed:
            self._pack_next()
        self._round.issue()
