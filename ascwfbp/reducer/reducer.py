"""Runs a schedule, one round for each step.

In a round every rank issues every transfer exactly once, in the schedule's order. When to issue
is each rank's own guess, and what leaves early is provisional: the last transfer waits for
`finish` and carries flags that say which gradients were used, and whether any changed after it
left. Those go again in a correction. So a wrong guess costs time, never the result.

On a GPU, and where a schedule overlaps or is sharded, the flags are a message of their own.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Collection

import torch

from ascwfbp.devices import is_gpu
from ascwfbp.lanes import Lanes
from ascwfbp.reducer.buffers import Batch, as_message
from ascwfbp.reducer.flags import HEADER, Signal, read_flags, write_flags
from ascwfbp.reducer.layout import Entry, Wire
from ascwfbp.reducer.packer import Packer
from ascwfbp.reducer.round import Round
from ascwfbp.reducer.snapshot import Grads, changed, grads_of, versions_of
from ascwfbp.reducer.sparse import reduce_sparse
from ascwfbp.solver import Schedule

REFUSED = Signal.NEW_LAYOUT | Signal.ALTERED | Signal.OUT_OF_STEP


class Reducer:
    """Reads each parameter's `.grad`, and writes it only inside `finish`. Not thread-safe."""

    def __init__(
        self, lanes: Lanes, layout: dict[str, Entry], schedule: Schedule, wire: Wire
    ) -> None:
        self.pack_seconds = 0.0  # Spent in the latest round.
        self._lanes, self._wire = lanes, wire
        self._entries = [layout[name] for name in schedule.tensor_bytes]
        self._sparse = [entry for entry in layout.values() if entry.gathered]
        self._parameters = [entry.parameter for entry in self._entries]
        self._packer = Packer(self._entries, schedule, wire, HEADER + len(layout))
        self.group_of = {
            self._entries[index].name: number
            for number, group in enumerate(self._packer.buffers.groups)
            for index in group.batch.indices
        }
        self.on_gpu = any(is_gpu(entry.device) for entry in self._entries)
        self._awaited: list[int] = []
        self.expect(self.group_of)

    def expect(self, names: Collection[str]) -> None:
        """Between rounds: from now on a group waits for these gradients, and for no others."""
        self._awaited = [0] * len(self._packer.buffers.groups)
        for name in names:
            if name in self.group_of:
                self._awaited[self.group_of[name]] += 1
        self._reset()

    def ready(self, names: list[str], issue: bool = True) -> None:
        """Expected gradients are complete: issue the groups that waited for them. Never blocks."""
        buffers, missing = self._packer.buffers, self._missing
        buffers.streams.note()  # Backward may make each gradient on another stream.
        for number in map(self.group_of.get, names):
            if number is not None:
                missing[number] -= 1
        stop = len(missing) - 1 if issue else 0
        if buffers.splits_update and names and max(missing) <= 0:
            # Backward is over. The flags, which every update waits for, overtake what is deferred.
            stop = min(stop, self.group_of.get(names[-1], stop) + 1)
        while missing[self._issued] <= 0 and self._issued < stop:
            self._pack_next()
            self._issue_next()

    def issue_all_but_last(self) -> None:
        """Whether or not their gradients have come."""
        while self._issued < len(self._missing) - 1:
            self._pack_next()
            self._issue_next()

    def finish(
        self,
        step: int,
        signals: Signal,
        arrived: Callable[[], None] | None = None,
        follow: bool = False,
    ) -> tuple[Signal, Round]:
        """Close the round, and return the signals of all ranks. `arrived` marks the wait's end.

        A signal in REFUSED leaves each `.grad` untouched. Otherwise it holds the sum if the round
        says `delivered`, as it does unless the schedule splits the update and nobody wants WHOLE.

        A rank that is to `follow` issues nothing until the flags, which must be apart, show that
        another does. If all follow, nothing is sent.
        """
        try:
            apart = self._packer.buffers.flags_apart
            follow = follow and apart and not self._issued
            while self._packed < len(self._missing):
                self._pack_next()
                if self._packed < len(self._missing) and not apart:
                    self._issue_next()
            sent, buffers = self._round, self._packer.buffers
            sent.what = f"Step {step}"
            agreement = f"{sent.what}, the agreement that ends it,"
            grads = grads_of(self._parameters)
            stale = changed(self._sent, self._versions, grads)
            self._write_flags(step, signals if follow else signals | Signal.LAUNCHING, grads, stale)
            flags = self._lanes.sum_now(buffers.flags) if apart else None
            if follow and flags is not None:
                self._lanes.wait(flags, agreement)
                if Signal.LAUNCHING not in (signals := read_flags(buffers.flags)[0]):
                    sent.delivered = True
                    return signals, sent
            while self._issued < self._packed:
                self._issue_next()
            if not buffers.splits_update or buffers.sharded:
                sent.collect_all()
            if flags is not None:
                self._lanes.wait(flags, agreement)
            if arrived is not None:
                arrived()
            signals, used = read_flags(buffers.flags)
            sent.delivered = not buffers.splits_update or Signal.WHOLE in signals
            if signals & (REFUSED | Signal.STALE) or sent.delivered:
                sent.collect_all()
            if not signals & REFUSED:
                self._complete(sent, grads, used, stale if Signal.STALE in signals else None)
            return signals & ~Signal.LAUNCHING, sent
        finally:
            self._reset()

    def _complete(
        self, sent: Round, grads: Grads, used: list[bool], stale: list[int] | None
    ) -> None:
        if sent.delivered and sent.buffers.sharded:
            sent.gather_sums()
        if stale is not None:
            self._correct(stale, sent.what)
        if sent.delivered:
            self._packer.deliver(grads, used)
        sent.used, sent.was_empty = used, all(grad is None for grad in grads)
        sent.sparse = list(itertools.compress(self._sparse, used[len(self._entries) :]))
        for entry in sent.sparse:
            reduce_sparse(self._lanes, entry, self._wire, sent.what)

    def _reset(self) -> None:
        self._missing = list(self._awaited)
        self._packed = self._issued = 0
        self._sent: Grads = []
        self._versions: list[int] = []
        self._round = Round(self._lanes, self._packer)
        self._fits = True

    def _pack_next(self) -> None:
        if self._packed == 0:
            self._packer.begin()
            self._round = Round(self._lanes, self._packer)  # The buffers may be new.
            self.pack_seconds = 0.0
        batch = self._packer.buffers.groups[self._packed].batch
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
        self._issued += 1
        urgent = self._issued == len(self._missing) or self._round.buffers.splits_update
        self._round.issue(awaited=urgent)

    def _write_flags(self, step: int, signals: Signal, grads: Grads, stale: list[int]) -> None:
        """`stale` are the gradients that are no longer what was sent."""
        unchecked = [self._entries[index] for index in stale] + self._sparse
        fits = all(e.parameter.grad is None or e.accepts(e.parameter.grad) for e in unchecked)
        if not (fits and self._fits):
            signals |= Signal.NEW_LAYOUT
        if stale:
            signals |= Signal.STALE
        grads = grads + [entry.parameter.grad for entry in self._sparse]
        write_flags(self._packer.buffers.flags, signals, step, [g is not None for g in grads])

    def _correct(self, stale: list[int], what: str) -> None:
        """Send again each run of gradients that is stale on any rank."""
        what += ", the correction,"
        mask = torch.zeros(len(self._entries) + 2, dtype=torch.int32, device="cpu")
        mask[1:][stale] = 1
        edges = self._lanes.combine(mask, what).ne(0).diff().nonzero().flatten().tolist()
        messages = []
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            batch = self._packer.buffers.batch(range(start, stop))
            self._pack(batch)
            messages += [as_message(region) for region in batch.regions]
        works = [self._lanes.all_reduce(0, message) for message in messages]
        for message, work in zip(messages, works, strict=True):
            self._lanes.wait(work, what)
            self._packer.scale_sum(message)
