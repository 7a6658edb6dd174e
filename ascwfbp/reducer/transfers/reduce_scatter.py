"""Each rank gets its part of the sum, for half the traffic of the whole."""

from __future__ import annotations

import torch

from ascwfbp.reducer.transfers.all_reduce import AllReduce


class ReduceScatter(AllReduce):
    """What goes again is summed whole, since the ranks' parts are cut from entire messages."""

    def start(self, scratch: tuple[torch.Tensor, ...]) -> None:
        for message, place in zip(self.group.messages, scratch, strict=True):
            work = self.lanes.reduce_scatter(self.group.lane, message, place)
            self.lanes.note(("transfer", self.group.number), work)
            self._running.append((self.lanes.own_part(message), work))

    def advance(self, what: str) -> bool:
        """Adding up the parts that have come frees their scratch for a later group."""
        if self.has_arrived():
            self.wait(what)
        return not self._running

    def make_whole(self) -> None:
        for message in self.group.messages:
            work = self.lanes.all_gather(self.group.lane, message)
            self.lanes.note(("gather", self.group.number), work)
            self._running.append((None, work))
