"""Every rank gets the whole sum."""

from __future__ import annotations

import itertools
from collections.abc import Container

import torch

from ascwfbp.reducer.snapshot import Grads
from ascwfbp.reducer.transfers.transfer import Transfer


class AllReduce(Transfer):
    def pack(self, grads: Grads) -> bool:
        return self.packer.pack(self.group.batch, grads)

    def start(self, scratch: tuple[torch.Tensor, ...]) -> None:
        self._sum(self.group.messages)
        for _, work in self._running:
            self.lanes.note(("transfer", self.group.number), work)

    def wait(self, what: str) -> None:
        while self._running:
            sums, work = self._running[0]
            self.packer.buffers.streams.use()
            self.lanes.follow(work, what)
            if sums is not None:
                self.packer.scale_sum(sums)
            del self._running[0]

    def resend(self, grads: Grads, stale: Container[int], what: str) -> None:
        buffers = self.packer.buffers
        buffers.streams.use(grads)
        first = self.group.batch.indices.start
        for is_stale, run in itertools.groupby(self.group.batch.indices, stale.__contains__):
            if is_stale:
                indices = list(run)
                batch = buffers.batch(range(indices[0], indices[-1] + 1))
                self.packer.pack(batch, [grads[index - first] for index in indices])
        self._sum(buffers.messages(span for index, span in self.group.slices if index in stale))

    def deliver(self, grads: Grads, used: list[bool], may_lend: bool) -> None:
        self.packer.deliver(self.group.batch.indices, grads, used, may_lend)

    def _sum(self, messages: list[torch.Tensor]) -> None:
        for message in messages:
            work = self.lanes.all_reduce(self.group.lane, message, self.group.awaited)
            self._running.append((message, work))
