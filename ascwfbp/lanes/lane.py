"""What every transport provides."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

# The libraries' own timeouts count from an operation's launch, when nobody may be waiting for it
# yet. So they are set out of reach, and `Lanes.wait` keeps the deadline.
LIBRARY_TIMEOUT = timedelta(days=14)


def part_range(length: int, rank: int, size: int) -> range:
    """The elements of a buffer that a rank owns: equal parts, and the rest for the last rank."""
    each = length // size
    return range(rank * each, length if rank == size - 1 else (rank + 1) * each)


def part_of(buffer: torch.Tensor, rank: int, size: int) -> torch.Tensor:
    part = part_range(len(buffer), rank, size)
    return buffer[part.start : part.stop]


class Runs(NamedTuple):
    """An all-to-all: two flat buffers, and the length of each rank's run in them."""

    outgoing: torch.Tensor
    sent: list[int]
    incoming: torch.Tensor
    received: list[int]

    def start(self, group: Any) -> Any:
        return group.alltoall_base(
            self.incoming, self.outgoing, self.received, self.sent, dist.AllToAllOptions()
        )

    def as_bytes(self) -> Runs:
        """NCCL takes only some types, even where it merely moves them."""
        width = self.incoming.element_size()
        outgoing, incoming = self.outgoing.view(torch.uint8), self.incoming.view(torch.uint8)
        sent, received = ([n * width for n in lengths] for lengths in (self.sent, self.received))
        return Runs(outgoing, sent, incoming, received)

    def by_direction(self, rank: int) -> tuple[Runs, Runs]:
        """What goes to the same or a higher rank, and what goes to a lower one."""
        sent, received, size = self.sent, self.received, len(self.sent)
        down, up = self.outgoing.tensor_split([sum(sent[:rank])])
        edge = rank + 1
        from_below, from_above = self.incoming.tensor_split([sum(received[:edge])])
        return (
            Runs(up, [0] * rank + sent[rank:], from_below, received[:edge] + [0] * (size - edge)),
            Runs(down, sent[:rank] + [0] * (size - rank), from_above, [0] * edge + received[edge:]),
        )


class Work(Protocol):
    def wait(self, seconds: float) -> bool:
        """Whether the operation finished in time. Raises RuntimeError if it failed."""

    def is_done(self) -> bool:
        """Whether `wait` would return or raise at once. Any thread may ask."""


Moves = Iterator[Work]  # A collective of several operations. Each must end before it goes on.


class AllOf:
    def __init__(self, *works: Work) -> None:
        self._works = works

    def wait(self, seconds: float) -> bool:
        return all(work.wait(seconds) for work in self._works)

    def is_done(self) -> bool:
        return all(work.is_done() for work in self._works)


class LastMove(AllOf):
    """After it, its collective sends nothing more, and shares no memory with the next."""


class Collectives(Protocol):
    """A communicator whose operations run one after another, beside those of other lanes."""

    def all_reduce(self, buffer: torch.Tensor, awaited: bool = False) -> Work:
        """Start summing a flat buffer over the ranks, in place.

        `awaited` says that the caller waits next, which is worth some scratch memory to shorten.
        """

    def reduce_scatter(self, buffer: torch.Tensor, scratch: torch.Tensor | None = None) -> Work:
        """Start summing this rank's `part_range` in place. The rest of the buffer is undefined.

        `scratch` is `Lanes.scratch_bytes` of the CPU's memory, which it may use until waited for.
        """

    def all_gather(self, buffer: torch.Tensor) -> Work:
        """Start filling the other ranks' parts of the buffer with what they hold there."""


class Releasable(Protocol):
    def release(self) -> bool:
        """Free the lane without blocking. False if an operation still needs it: try again."""


class Lane(Collectives, Releasable, Protocol):
    """One that joins each rank to every other."""

    def exchange(self, runs: Runs, run_bytes: int) -> Work:
        """Start sending each rank a run of one flat buffer, and filling another with theirs.

        `run_bytes` is a typical run's size if data goes both ways, and the same on all ranks.
        """
