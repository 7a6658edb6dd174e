"""What every kind of transfer provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container

import torch

from ascwfbp.lanes import Lanes, Work
from ascwfbp.reducer.buffers import Group
from ascwfbp.reducer.packer import Packer
from ascwfbp.reducer.snapshot import Grads


class Transfer(ABC):
    """One group's journey in one round. Its methods are in the order of their calls.

    Each `grads` has the gradients of `group.batch`. Only `wait` and `resend` may block.
    """

    def __init__(self, lanes: Lanes, packer: Packer, group: Group) -> None:
        self.lanes, self.packer, self.group = lanes, packer, group
        self._running: list[tuple[torch.Tensor | None, Work]] = []  # With the sums that each makes.

    @abstractmethod
    def pack(self, grads: Grads) -> bool:
        """False if a gradient has another form than the ranks agreed on."""

    @abstractmethod
    def start(self, scratch: tuple[torch.Tensor, ...]) -> None: ...

    def advance(self, what: str) -> bool:
        """During backward, take up a later phase if its time has come. True once none is left.

        Transfers advance in the schedule's order, but at moments that differ between the ranks.
        So a phase that communicates needs a lane that no first phase uses.
        """
        return True

    def has_arrived(self) -> bool:
        return all(work.is_done() for _, work in self._running)

    @abstractmethod
    def wait(self, what: str) -> None:
        """On a GPU it may be only the stream that waits, until `Lanes.confirm`."""

    def lacked_room(self) -> bool:
        """After `wait` and `Lanes.confirm`: whether it must go again. The same on all ranks."""
        return False

    @abstractmethod
    def resend(self, grads: Grads, stale: Container[int], what: str) -> None:
        """A collective after `wait`. Start again for the entries that are stale on any rank."""

    def commit(self) -> None:  # noqa: B027
        """Nothing will be sent again. Only now may it learn something for later rounds."""

    def make_whole(self) -> None:  # noqa: B027
        """A collective after `wait`. Start fetching whatever of the sums other ranks hold."""

    @abstractmethod
    def deliver(self, grads: Grads, used: list[bool], may_lend: bool) -> None:
        """Set `.grad` to the sum, for each entry that any rank has `used`."""
