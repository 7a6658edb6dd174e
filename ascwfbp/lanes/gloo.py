"""A lane on a Gloo group. Gloo's own threads do the work, so it never waits for the GIL."""

from __future__ import annotations

from collections import deque
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ascwfbp import torch_private
from ascwfbp.lanes.lane import LIBRARY_TIMEOUT, Work


class GlooWork:
    def __init__(self, work: Any) -> None:
        self._work = work

    def wait(self, seconds: float) -> bool:
        try:
            self._work.wait(timedelta(seconds=max(seconds, 1e-3)))  # Zero would mean forever.
        except RuntimeError:
            if not self._work.is_completed():
                return False
            self._work.wait()  # Raises unless the operation finished just after the timeout.
        return True


class GlooLane:
    """Takes CPU and CUDA buffers. Gloo stages the latter through pinned memory."""

    def __init__(self, store: dist.Store, rank: int, size: int, address: str) -> None:
        self._group = torch_private.gloo_group(store, rank, size, address, LIBRARY_TIMEOUT)
        # If Gloo's worker dropped the last reference to an operation, it would need the GIL
        # for its tensors, and asking for the GIL during the interpreter's exit aborts.
        self._started: deque[Any] = deque()

    def all_reduce(self, buffer: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> Work:
        return self._keep(self._group.allreduce([buffer], op))

    def broadcast(self, buffer: torch.Tensor, root: int) -> Work:
        return self._keep(self._group.broadcast(buffer, root))

    def all_gather(self, outputs: list[torch.Tensor], buffer: torch.Tensor) -> Work:
        return self._keep(self._group.allgather([outputs], [buffer]))

    def release(self) -> bool:
        # Gloo cannot cancel an operation, and dropping a busy group blocks.
        if self._started and not self._started[-1].is_completed():
            return False
        self._group = None
        self._started.clear()
        return True

    def _keep(self, work: Any) -> Work:
        while len(self._started) > 1 and self._started[1].is_completed():
            self._started.popleft()
        self._started.append(work)
        return GlooWork(work)
