"""Runs a schedule, one round for each step.

In a round every rank issues every transfer exactly once, in the schedule's order. When to issue
is each rank's own guess, and what leaves early is provisional: `seal` says which gradients were
used, and whether any changed after it left. Those go again in a correction. So a wrong guess costs
time, never the result.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Collection
from typing import NamedTuple

import torch

from ascwfbp.compat.devices import is_gpu
from ascwfbp.lanes import Lanes
from ascwfbp.reducer.buffers import Batch, Buffers, as_message
from ascwfbp.reducer.entries import Entry, Wire
from ascwfbp.reducer.packer import Packer
from ascwfbp.reducer.round import Round
from ascwfbp.reducer.scratch import Scratch
from ascwfbp.reducer.snapshot import Grads, changed, grads_of, versions_of
from ascwfbp.reducer.sparse import reduce_sparse
from ascwfbp.solver import Schedule


class Contents(NamedTuple):
    """What this rank has put into a round."""

    used: list[bool]  # Whether it had each gradient.
    stale: bool  # One got more, or was dropped, after it was packed.
    fits: bool  # Each has a place in the buffers.


class Reducer:
    """Reads each parameter's `.grad`, and leaves writing it to the round. Not thread-safe."""

    def __init__(
        self, lanes: Lanes, layout: dict[str, Entry], schedule: Schedule, wire: Wire
    ) -> None:
        self.pack_seconds = 0.0  # Spent in the latest round.
        self._lanes, self._wire = lanes, wire
        self._entries = [layout[name] for name in schedule.tensor_bytes]
        self._sparse = [entry for entry in layout.values() if entry.gathered]
        self._parameters = [entry.parameter for entry in self._entries]
        self._packer = Packer(self._entries, schedule, wire)
        self._scratch = Scratch(lanes, self.buffers)
        self.group_of = {
            self._entries[index].name: number
            for number, group in enumerate(self.buffers.groups)
            for index in group.batch.indices
        }
        self.on_gpu = any(is_gpu(entry.device) for entry in self._entries)
        self._awaited: list[int] = []
        self._stale: list[int] = []
        self.expect(self.group_of)

    @property
    def buffers(self) -> Buffers:
        return self._packer.buffers

    def expect(self, names: Collection[str]) -> None:
        """Between rounds: from now on a group waits for these gradients, and for no others."""
        self._awaited = [0] * len(self.buffers.groups)
        for name in names:
            if name in self.group_of:
                self._awaited[self.group_of[name]] += 1
        self._reset()

    def ready(self, names: list[str], issue: bool, pass_ended: bool) -> None:
        """Expected gradients are complete: issue the groups that waited for them. Never blocks.

        The last group waits for the end of the pass, and a lone one for the vote.
        """
        buffers, missing = self.buffers, self._missing
        for number in map(self.group_of.get, names):
            if number is not None:
                missing[number] -= 1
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

    def seal(self, what: str) -> Contents:
        """Pack the rest, and unless the update is split, issue it. It may be called again."""
        if not self.buffers.splits_update:
            self.issue_all()
        while self._packed < len(self._missing):
            self._pack_next()
        self._round.what = what
        grads = grads_of(self._parameters)
        self._stale = changed(self._sent, self._versions, grads)
        unchecked = [self._entries[index] for index in self._stale] + self._sparse
        fits = all(e.parameter.grad is None or e.accepts(e.parameter.grad) for e in unchecked)
        grads += [entry.parameter.grad for entry in self._sparse]
        return Contents([g is not None for g in grads], bool(self._stale), fits and self._fits)

    def collect_arrived(self) -> str:
        """Use the wait for the vote. Returns the first group that is missing, in words."""
        return "" if self.buffers.splits_update else self._round.collect_arrived()

    def complete(self, used: list[bool], stale: bool) -> Round:
        """A collective, once all have sealed. If the update is split, sums may still travel."""
        sent = self._round
        try:
            if stale or self.buffers.sharded or not self.buffers.splits_update:
                sent.collect_all()
            if stale:
                self._correct(self._stale, sent.what)
            sent.used = used
            for entry in itertools.compress(self._sparse, used[len(self._entries) :]):
                sent.sparse[entry] = reduce_sparse(self._lanes, entry, self._wire, sent.what)
            return sent
        finally:
            self._reset()

    def abandon(self) -> None:
        """A collective, once all have sealed. Wait for the transfers, and ignore them."""
        self._round.collect_all()
        self._reset()

    def _reset(self) -> None:
        self._missing = list(self._awaited)
        self._packed = 0
        self._sent: Grads = []
        self._versions: list[int] = []
        self._round = Round(self._lanes, self._packer, self._scratch)
        self._stale = []
        self._fits = True

    def _pack_next(self) -> None:
        if self._packed == 0:
            self._packer.begin()
            self._round = Round(self._lanes, self._packer, self._scratch)  # New buffers, perhaps.
            self.pack_seconds = 0.0
        batch = self.buffers.groups[self._packed].batch
        self._packed += 1
        grads = self._pack(batch)
        start = batch.indices.start
        self._sent[start:] = grads
        self._versions[start:] = versions_of(grads)

    def _pack(self, batch: Batch) -> Grads:
        began = time.perf_counter()
        grads = grads_of(self._parameters[batch.indices.start : batch.indices.stop])
        self._fits &= self._packer.pack(batch, grads)
        self.pack_seconds += time.perf_counter() - began
        return grads

    def _issue_next(self) -> None:
        if self._round.issued == self._packed:
            self._pack_next()
        self._round.issue()

    def _correct(self, stale: list[int], what: str) -> None:
        """Send again each run of gradients that is stale on any rank."""
        what += ", the correction,"
        mask = torch.zeros(len(self._entries) + 2, dtype=torch.int32, device="cpu")
        mask[1:][stale] = 1
        edges = self._lanes.combine(mask, what).ne(0).diff().nonzero().flatten().tolist()
        messages = []
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            batch = self.buffers.batch(range(start, stop))
            self._pack(batch)
            messages += [as_message(region) for region in batch.regions]
        works = [self._lanes.all_reduce(0, message) for message in messages]
        for message, work in zip(messages, works, strict=True):
            self._lanes.wait(work, what)
            self._packer.scale_sum(message)
