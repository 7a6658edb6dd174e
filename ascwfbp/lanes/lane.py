"""What every transport provides."""

from __future__ import annotations

from datetime import timedelta
from typing import Protocol

import torch

# The libraries' own timeouts count from an operation's launch, when nobody may be waiting for it
# yet. So they are set out of reach, and `Lanes.wait` keeps the deadline.
LIBRARY_TIMEOUT = timedelta(days=14)


class Work(Protocol):
    def wait(self, seconds: float) -> bool:
        """Whether the operation finished in time. Raises RuntimeError if it failed."""


class Lane(Protocol):
    """A communicator whose operations run one after another, beside those of other lanes."""

    def all_reduce(self, buffer: torch.Tensor) -> Work:
        """Start summing a contiguous buffer over the ranks, in place."""

    def release(self) -> bool:
        """Free the lane without blocking. False if an operation still needs it: try again."""
