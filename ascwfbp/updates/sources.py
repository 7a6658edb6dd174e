"""The two ways to a unit's new weights: update it here, or gather what its owners made of it."""

from __future__ import annotations

from ascwfbp.compat import torch_private
from ascwfbp.lanes import Work
from ascwfbp.reducer import Round
from ascwfbp.updates.pending import Unit
from ascwfbp.updates.stepper import Stepper


class SummedGradients:
    def __init__(self, sent: Round, stepper: Stepper) -> None:
        self._sent, self._stepper = sent, stepper
        self.has_arrived, self.collect = sent.has_arrived, sent.collect

    def apply(self, unit: Unit) -> None:
        """`.grad` is the script's by now, so it holds the sum only for this moment."""
        self._sent.buffers.streams.use()
        pairs, total = unit.used(self._sent.used), self._sent.packer.total
        theirs = [parameter.grad for _, parameter in pairs]
        try:
            for index, parameter in pairs:
                parameter.grad = total(index)
            self._stepper.step((parameter, parameter) for _, parameter in pairs)
        finally:
            for (_, parameter), grad in zip(pairs, theirs, strict=True):
                parameter.grad = grad


class GatheredWeights:
    def __init__(self, sent: Round) -> None:
        self._sent = sent
        self._works: dict[int, list[Work]] = {}

    def issue(self, number: int) -> None:
        """This rank's part of the group now holds new weights.

        They take the lane of their sums, which on NCCL nobody has confirmed yet. If those failed,
        this fails too, so no rank is given weights that were made from garbage.
        """
        lanes, group = self._sent.lanes, self._sent.buffers.groups[number]
        works = self._works[number] = []
        for message in group.messages if group.is_scattered else ():
            works.append(lanes.all_gather(group.lane.exactly(), message))
            lanes.note(("gather", number), works[-1])

    def has_arrived(self, number: int) -> bool:
        return all(work.is_done() for work in self._works[number])

    def collect(self, number: int) -> None:
        self._sent.buffers.streams.use()
        for work in self._works[number]:
            self._sent.lanes.follow(work, f"{self._sent.describe(number)} gathering the weights,")
        self._works[number] = []

    def apply(self, unit: Unit) -> None:
        self._sent.buffers.streams.use()
        pairs, views = unit.used(self._sent.used), self._sent.buffers.views
        torch_private.copy_all([p for _, p in pairs], [views[index] for index, _ in pairs])
