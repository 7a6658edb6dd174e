"""What every transport provides."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Protocol

import torch

if TYPE_CHECKING:
    from ascwfbp.lanes.halves import Runs

# The libraries' own timeouts count from an operation's launch, when nobody may be waiting for it
# yet. So they are set out of reach, and `Lanes.wait` keeps the deadline.
LIBRARY_TIMEOUT = timedelta(days=14)


def part_range(length: int, rank: int, size: int) -> range:
    """The elements of a buffer that a rank owns."""
    return range(length * rank // size, length * (rank + 1) // size)


class Work(Protocol):
    def wait(self, seconds: float) -> bool:
        """Whether the operation finished in time. Raises RuntimeError if it failed."""

    def is_done(self) -> bool:
        """Whether `wait` would return or raise at once. Any thread may ask."""


class TorchWork:
    """An operation of a torch group, and what is left to do here once it has finished."""

    def __init__(self, work: Any, then: Callable[[], object] | None = None) -> None:
        self._work, self._then = work, then

    def wait(self, seconds: float) -> bool:
        if not self._finishes(seconds):
            return False
        then, self._then = self._then, None
        if then is not None:
            then()
        return True

    def is_done(self) -> bool:
        return bool(self._work.is_completed())

    def _finishes(self, seconds: float) -> bool:
        raise NotImplementedError


class Lane(Protocol):
    """A communicator whose operations run one after another, beside those of other lanes."""

    def all_reduce(self, buffer: torch.Tensor, awaited: bool = False) -> Work:
        """Start summing a flat buffer over the ranks, in place.

        `awaited` says that the caller waits next, which is worth some scratch memory to shorten.
        """

    def reduce_scatter(self, buffer: torch.Tensor) -> Work:
        """Start summing this rank's `part_range` in place. The rest of the buffer is undefined."""

    def all_gather(self, buffer: torch.Tensor) -> Work:
        """Start filling the other ranks' parts of the buffer with what they hold there."""

    def exchange(self, runs: Runs, run_bytes: int) -> Work:
        """Start sending each rank a run of one flat buffer, and filling another with theirs.

        `run_bytes` is a typical run's size if data goes both ways, and the same on all ranks.
        """

    def release(self) -> bool:
        """Free the lane without blocking. False if an operation still needs it: try again."""
