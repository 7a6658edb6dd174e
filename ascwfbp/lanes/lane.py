"""What every transport provides."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, Protocol

import torch

if TYPE_CHECKING:
    from ascwfbp.lanes.halves import Runs

# The libraries' own timeouts count from an operation's launch, when nobody may be waiting for it
# yet. So they are set out of reach, and `Lanes.wait` keeps the deadline.
LIBRARY_TIMEOUT = timedelta(days=14)


def part_range(length: int, rank: int, size: int) -> range:
    """The elements of a buffer that a rank owns: equal parts, and the rest for the last rank."""
    each = length // size
    return range(rank * each, length if rank == size - 1 else (rank + 1) * each)


class Work(Protocol):
    def wait(self, seconds: float) -> bool:
        """Whether the operation finished in time. Raises RuntimeError if it failed."""

    def is_done(self) -> bool:
        """Whether `wait` would return or raise at once. Any thread may ask."""


class Lane(Protocol):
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

    def exchange(self, runs: Runs, run_bytes: int) -> Work:
        """Start sending each rank a run of one flat buffer, and filling another with theirs.

        `run_bytes` is a typical run's size if data goes both ways, and the same on all ranks.
        """

    def release(self) -> bool:
        """Free the lane without blocking. False if an operation still needs it: try again."""
